"""Trains every weight of a model in fp32 within 1 GiB. It takes 6 GB of disk, and 4 GB to save.

python examples/plain_loop.py --output tuned
python examples/plain_loop.py --model tuned --resume
python examples/plain_loop.py --spare-disk
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch_tiers as tt

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--ram", default="1GiB")
parser.add_argument(
    "--text", type=Path, help="a UTF-8 file; by default, Python's language reference"
)
parser.add_argument("--tokens", type=int, default=256)
parser.add_argument("--steps", type=int, default=5)
parser.add_argument("--output", help="a folder for the weights and the optimizer")
parser.add_argument("--resume", action="store_true", help="take the optimizer from --model too")
parser.add_argument(
    "--spare-disk",
    action="store_true",
    help="int8 moments and updates in backward, without clipping: 6 bytes a parameter, not 16",
)
args = parser.parse_args()

tokenizer = tt.load_tokenizer(args.model)
text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n".join(topics.values())
ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids
if ids.numel() < args.tokens:
    parser.error(f"the text has only {ids.numel()} tokens: lower --tokens")
batches = ids.unfold(1, args.tokens, args.tokens).unbind(1)

model = tt.from_pretrained(
    args.model, format="fp32", ram=args.ram, context=args.tokens, training=True
)
options = {"state_format": "int8"} if args.spare_disk else {"max_grad_norm": 1.0}
optimizer = tt.AdamW(model.parameters(), lr=2e-5, **options)
if args.resume:
    optimizer.load(args.model)
done = int(max((state["step"] for state in optimizer.state.values()), default=0))


@tt.training_step(model, optimizer, update_in_backward=args.spare_disk)
def step(batch):
    return model(input_ids=batch, labels=batch).loss


for index in range(done, done + args.steps):
    print(f"step {index + 1}: loss {step(batches[index % len(batches)]):.3f}")
if args.output:
    model.save_pretrained(args.output)
    optimizer.save(args.output)
print(tt.report(model))
