"""Runs a chat model in a budget that is too small for it, and shows where its weights are.

python examples/generate.py [MODEL [RAM]]
"""

import argparse

from transformers import TextStreamer

import torch_tiers as tt

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("ram", nargs="?", default="128MiB")
args = parser.parse_args()

model = tt.from_pretrained(args.model, format="q4", ram=args.ram, context=128)
tokenizer = tt.load_tokenizer(args.model)
chat = [{"role": "user", "content": "What is the capital of France?"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
model.generate(**inputs.to(model.device), max_new_tokens=24, streamer=streamer)
print(tt.report(model))
