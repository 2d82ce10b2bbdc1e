"""A model that a `Trainer` has trained is saved with the tokenizer that it was trained with."""

import peft
import transformers
from servers import save_tiny

import torch_tiers as tt

TEMPLATE = "{% for m in messages %}Q: {{ m.content }}\n{% endfor %}A:"
ROW = {"input_ids": [5, 6, 7], "labels": [5, 6, 7]}


def test_a_merge_is_saved_with_the_trainers_template_unless_the_folder_has_one(tmp_path):
    base = save_tiny(tmp_path / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.save_pretrained(tmp_path / "users")
    original, tokenizer.chat_template = tokenizer.chat_template, TEMPLATE
    tokenizer.pad_token = tokenizer.eos_token
    model = tt.from_pretrained(base, format="int8", context=32, training=True)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    settings = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True)
    transformers.Trainer(model, settings, train_dataset=[ROW], processing_class=tokenizer).train()
    merged = model.merge_and_unload()
    for name in "merged", "users":
        merged.save_pretrained(tmp_path / name)
    tt.save(merged, tmp_path / "merged.gguf")
    for name, expected in {"merged": TEMPLATE, "merged.gguf": TEMPLATE, "users": original}.items():
        assert tt.load_tokenizer(tmp_path / name).chat_template == expected
