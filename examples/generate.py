"""Runs a chat model in a budget that is too small for it, and shows where its weights are.

python examples/generate.py [MODEL [RAM]]
"""

import sys

from transformers import AutoTokenizer, TextStreamer

import torch_tiers as tt

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
ram = sys.argv[2] if len(sys.argv) > 2 else "128MiB"

model = tt.from_pretrained(name, format="q4", ram=ram, context=128)
tokenizer = AutoTokenizer.from_pretrained(name)
chat = [{"role": "user", "content": "What is the capital of France?"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
model.generate(**inputs.to(model.device), max_new_tokens=24, streamer=streamer)
print(tt.report(model))
