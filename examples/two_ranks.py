"""LoRA on several ranks. Each streams the frozen base, and only the adapters are synchronised.

torchrun --standalone --nproc-per-node 2 examples/two_ranks.py
torchrun --standalone --nproc-per-node 2 examples/two_ranks.py --fsdp
accelerate launch --multi_gpu --num_processes 2 examples/two_ranks.py

accelerate needs --multi_gpu to start several ranks, even on a CPU.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import torch.distributed as dist

import torch_tiers as tt
from torch_tiers.integrations.distributed import fully_shard

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--ram", default="512MiB", help="for each rank")
parser.add_argument(
    "--text", type=Path, help="a UTF-8 file; by default, Python's language reference"
)
parser.add_argument("--tokens", type=int, default=256)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--fsdp", action="store_true", help="shard the adapters, in place of DDP")
args = parser.parse_args()
if "RANK" not in os.environ:
    parser.error("start this with torchrun or accelerate launch --multi_gpu, as --help shows")

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

tokenizer = tt.load_tokenizer(args.model)
text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n".join(topics.values())
ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids
if ids.numel() < args.tokens:
    parser.error(f"the text has only {ids.numel()} tokens: lower --tokens")
batches = ids.unfold(1, args.tokens, args.tokens).unbind(1)

model = tt.from_pretrained(
    args.model, format="q4", ram=args.ram, device="cpu", context=args.tokens, training=True
)
# FSDP2 does not copy rank 0's adapters to the others, so all draw the same ones.
torch.manual_seed(0)
model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
if args.fsdp:
    model = fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (ranks,)))
else:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = tt.AdamW(model.parameters(), lr=1e-3, max_grad_norm=1.0)


@tt.training_step(model, optimizer)
def step(batch):
    return model(input_ids=batch, labels=batch).loss


for index in range(args.steps):
    loss = step(batches[(index * ranks + rank) % len(batches)])
    dist.all_reduce(loss)
    if rank == 0:
        print(f"step {index + 1}: loss {loss / ranks:.3f}")
dist.destroy_process_group()
