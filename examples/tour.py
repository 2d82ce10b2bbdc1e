"""A tour of the parts, with numbers measured as it runs. It downloads nothing.

python examples/tour.py
"""

import copy

import torch
from torch import nn

import torch_tiers as tt

MIB = 2**20
torch.manual_seed(0)

print("Formats, on a 1024 by 1024 weight")
weight = torch.randn(1024, 1024)
for format in ("fp32", "bf16", "int8", "q4_min", "q4", "nf4"):
    packed = tt.quantize(weight, format)
    print(f"  {format:7}{packed.nbytes / MIB:5.2f} MiB, error {packed.error(weight):.2%}")

print("\nPlacement of an int8 encoder as its budget shrinks")
layers = (nn.TransformerEncoderLayer(512, 8, batch_first=True) for _ in range(8))
encoder, x = nn.Sequential(*layers), torch.randn(1, 32, 512)
net = tt.optimize(tt.quantize(copy.deepcopy(encoder), "int8"))
with torch.no_grad():
    resident = net(x)
    for ram in ("64MiB", "24MiB", "12MiB"):
        is_same = torch.equal(tt.offload(net, ram=ram, gpu=0, example=x)(x), resident)
        report = tt.report(net)
        print(
            f"  {ram}: {report.ram_bytes / MIB:4.1f} MiB in RAM, "
            f"{report.disk_bytes / MIB:4.1f} MiB on disk, same bits: {is_same}"
        )

print("\nActivations that a training step keeps")
strategies = [tt.NoCheckpoint(), tt.EveryN(2), tt.RecomputeAll()]
estimates = tt.estimate_checkpointing(encoder, torch.randn(2, 128, 512), strategies)
for strategy, estimate in estimates.items():
    print(f"  {strategy!r:16}{estimate.kept_bytes / MIB:6.1f} MiB, {estimate.saving:.0%} saved")

print("\nA streamed tensor")
chunks = (torch.rand(1024, 512) for _ in range(32))
rows = tt.StreamedTensor.from_chunks(chunks, format="int8", limit="8MiB")
mean = sum(chunk.sum() for chunk in rows.chunks()) / rows.shape.numel()
print(f"  {rows}: {rows.nbytes / MIB:.0f} MiB on disk, mean {mean:.3f}")

print("\nThe pool")
pool = tt.MemoryPool(limit="16MiB")
for _ in range(100):
    pool.empty((1024, 1024)).fill_(1)
print(f"  {pool.hits} hits, {pool.misses} miss, peak {pool.peak_bytes / MIB:.0f} MiB")
