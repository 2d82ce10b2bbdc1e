"""Fine-tunes a 4-bit model with LoRA and transformers' Trainer, within 768 MiB.

python examples/lora_trainer.py
python examples/lora_trainer.py --resume --steps 40
python examples/lora_trainer.py --model base.gguf --format auto
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import peft
import transformers

import torch_tiers as tt

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
parser.add_argument("--format", default="q4", help="auto keeps the values of a GGUF file")
parser.add_argument("--ram", default="768MiB")
parser.add_argument(
    "--text", type=Path, help="a UTF-8 file; by default, Python's language reference"
)
parser.add_argument("--tokens", type=int, default=256)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", default="lora")
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()

tokenizer = tt.load_tokenizer(args.model)
text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n".join(topics.values())
ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
if ids.numel() < args.tokens:
    parser.error(f"the text has only {ids.numel()} tokens: lower --tokens")
data = [{"input_ids": row, "labels": row} for row in ids.unfold(0, args.tokens, args.tokens)]

model = tt.from_pretrained(
    args.model, format=args.format, ram=args.ram, context=args.tokens, training=True
)
lora = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
model = peft.get_peft_model(model, lora)

settings = transformers.TrainingArguments(
    args.output,
    max_steps=args.steps,
    per_device_train_batch_size=1,
    learning_rate=1e-3,
    logging_steps=1,
    save_steps=10,
    use_cpu=model.device.type == "cpu",
)
trainer = transformers.Trainer(model, settings, train_dataset=data)
trainer.train(resume_from_checkpoint=args.resume)
trainer.save_model()
print(tt.report(model))
print(f"To merge: torch-tiers convert {args.model} merged --adapter {args.output} --format bf16")
