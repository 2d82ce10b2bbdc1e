"""What each checkpoint strategy saves and costs, on a stack of 24 transformer layers.

    python benchmarks/checkpointing.py [--json]

Memory is the bytes of live tensors as torch's profiler counts them, which owes nothing to the
estimates. Exits with 1 if a saving, an estimate or a gradient misses its target.
"""

import argparse
import json
import sys
import time

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from torch_tiers import hardware
from torch_tiers._base.units import format_size
from torch_tiers.training import (
    Adaptive,
    EveryN,
    LargeLayersOnly,
    NoCheckpoint,
    RecomputeAll,
    checkpoint,
    estimate_checkpointing,
)

SIZES = {"blocks": 24, "tokens": 256, "width": 256, "steps": 3}
LEAST_SAVING = {EveryN(2): 0.40, EveryN(4): 0.65, RecomputeAll(): 0.80}
MOST_ESTIMATE_ERROR = 0.10
STRATEGIES = [NoCheckpoint(), *LEAST_SAVING, LargeLayersOnly("1MiB"), Adaptive("64MiB")]


def forward(model, x):
    model.zero_grad()
    torch.manual_seed(0)
    return model(x.clone()).square().mean()


def kept_bytes(model, x):
    """What the forward pass has allocated and not freed."""
    model.zero_grad()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        loss = forward(model, x)
    del loss
    return sum(event.self_cpu_memory_usage for event in profiler.events())


def step_seconds(model, x):
    started = time.perf_counter()
    forward(model, x).backward()
    return time.perf_counter() - started


def measure(blocks, tokens, width, steps):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, activation="gelu", batch_first=True)
    model = nn.TransformerEncoder(layer, blocks, enable_nested_tensor=False)
    x = torch.randn(1, tokens, width)
    forward(model, x).backward()
    expected = [weight.grad for weight in model.parameters()]
    estimates = estimate_checkpointing(model, x, STRATEGIES)
    # In turns, so that a busy spell of the machine falls on every strategy alike.
    rounds = [
        [step_seconds(checkpoint(model, each), x) for each in STRATEGIES] for _ in range(steps)
    ]
    rows = []
    for strategy, seconds in zip(STRATEGIES, map(min, zip(*rounds, strict=True)), strict=True):
        kept = kept_bytes(checkpoint(model, strategy), x)
        forward(model, x).backward()
        found = [weight.grad for weight in model.parameters()]
        row = {
            "strategy": repr(strategy),
            "recomputed": estimates[strategy].recomputed,
            "kept_bytes": kept,
            "saving": 1 - kept / rows[0]["kept_bytes"] if rows else 0.0,
            "estimate_error": estimates[strategy].kept_bytes / kept - 1,
            "seconds": seconds,
            "identical": all(map(torch.equal, found, expected)),
        }
        row["on_target"] = (
            row["identical"]
            and row["saving"] >= LEAST_SAVING.get(strategy, 0)
            and abs(row["estimate_error"]) <= MOST_ESTIMATE_ERROR
        )
        rows.append(row)
    return rows


def print_table(rows):
    print("| Strategy | Recomputed | Kept | Saving | Estimate off by | Step time | Gradients |")
    print("|---|---|---|---|---|---|---|")
    for row in rows:
        print(
            f"| `{row['strategy']}` | {row['recomputed']} | {format_size(row['kept_bytes'])} "
            f"| {row['saving']:.1%} | {row['estimate_error']:+.1%} "
            f"| {row['seconds'] / rows[0]['seconds']:.2f}x "
            f"| {'identical' if row['identical'] else 'DIFFERENT'} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", action="store_true")
    for name, default in SIZES.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    sizes = {name: getattr(options, name) for name in SIZES}
    rows, cpu_name = measure(**sizes), hardware.detect().cpu_name
    if options.json:
        print(json.dumps({"cpu": cpu_name, **sizes, "rows": rows}, indent=2))
    else:
        print(f"{cpu_name}, {torch.get_num_threads()} threads, {sizes}")
        print(f"A step without checkpointing takes {rows[0]['seconds']:.2f} s.\n")
        print_table(rows)
    sys.exit(0 if all(row["on_target"] for row in rows) else 1)


if __name__ == "__main__":
    main()
