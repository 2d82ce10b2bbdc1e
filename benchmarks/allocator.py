"""Forward and backward of a transformer layer, on torch's allocator and on caching_allocator.

    python benchmarks/allocator.py [--json]

Each side runs in its own process. Faults, misses and time count from the third step on.
"""

import argparse
import contextlib
import hashlib
import json
import resource
import statistics
import subprocess
import sys
import time

import torch
from harness import unbind

from torch_tiers import hardware
from torch_tiers._base.units import format_size
from torch_tiers.memory.allocator import caching_allocator

WARM_UP_STEPS = 2
SIZES = {"batch": 320, "tokens": 128, "width": 256, "steps": 8}


def page_faults():
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


def run_side(options):
    torch.manual_seed(0)
    imported_bytes = hardware.resident_bytes()
    width = options.width
    layer = torch.nn.TransformerEncoderLayer(
        width, max(width // 64, 1), 4 * width, dropout=0.0, batch_first=True
    )
    inputs = torch.randn(options.batch, options.tokens, width, requires_grad=True)
    digest = hashlib.sha256()

    def step():
        layer.zero_grad()
        inputs.grad = None
        faults, start = page_faults(), time.perf_counter()
        outputs = layer(inputs)
        outputs.square().mean().backward()
        seconds, faults = time.perf_counter() - start, page_faults() - faults
        for tensor in (outputs, inputs.grad, *(weight.grad for weight in layer.parameters())):
            digest.update(tensor.detach().contiguous().numpy())
        return seconds, faults

    with caching_allocator() if options.side == "pooled" else contextlib.nullcontext() as pool:
        for _ in range(WARM_UP_STEPS):
            step()
        early_misses = pool.misses if pool else None
        seconds, faults = zip(*(step() for _ in range(options.steps - WARM_UP_STEPS)), strict=True)
    return {
        "step_seconds": statistics.median(seconds),
        "faults_per_step": statistics.mean(faults),
        "peak_bytes": hardware.peak_resident_bytes() - imported_bytes,
        "misses": pool.misses - early_misses if pool else None,
        "digest": digest.hexdigest(),
    }


def compare(options):
    with caching_allocator():  # Any compiling happens here, outside both measurements.
        sizes = {name: getattr(options, name) for name in SIZES}
    command = [sys.executable, __file__, *(f"--{name}={size}" for name, size in sizes.items())]
    default, pooled = (
        json.loads(subprocess.check_output([*command, f"--side={side}"], preexec_fn=unbind))
        for side in ("default", "pooled")
    )
    return {
        "cpu": hardware.detect().cpu_name,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        **sizes,
        "activation_bytes": 4 * options.batch * options.tokens * options.width,
        "default": default,
        "pooled": pooled,
        "identical": default["digest"] == pooled["digest"],
        "fault_ratio": pooled["faults_per_step"] / max(default["faults_per_step"], 1),
        "speedup": default["step_seconds"] / pooled["step_seconds"],
        "peak_ratio": pooled["peak_bytes"] / default["peak_bytes"],
    }


def show(result):
    def both(field, spell):
        return [spell(result[side][field]) for side in ("default", "pooled")]

    print(f"{result['cpu']}, {result['threads']} threads, torch {result['torch']}")
    print(
        f"{result['batch']} x {result['tokens']} tokens of width {result['width']}: "
        f"{format_size(result['activation_bytes'])} an activation, {result['steps']} steps\n"
    )
    faults = both("faults_per_step", "{:,.0f}".format)
    seconds = both("step_seconds", "{:.3f}".format)
    peaks = both("peak_bytes", format_size)
    rows = [
        ("", "default", "pooled", "result", "target"),
        ("Outputs and gradients", "", "", "same" if result["identical"] else "DIFFER", "same"),
        ("Misses from step 3", "", "", str(result["pooled"]["misses"]), "0"),
        ("Page faults a step", *faults, f"{result['fault_ratio']:.2%}", "< 5%"),
        ("Seconds a step", *seconds, f"{result['speedup']:.2f}x speed", ">= 1.15x"),
        ("Peak above imports", *peaks, f"{result['peak_ratio']:.2f}x", "<= 1.25x"),
    ]
    for label, *cells in rows:
        print(f"{label:<22}" + "".join(f"{cell:>13}" for cell in cells))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, size in SIZES.items():
        parser.add_argument(f"--{name}", type=int, default=size, help=f"default {size}")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_argument("--side", choices=["default", "pooled"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.steps <= WARM_UP_STEPS:
        parser.error(f"--steps must be above {WARM_UP_STEPS}")
    if options.side:
        print(json.dumps(run_side(options)))
    elif options.json:
        print(json.dumps(compare(options), indent=2))
    else:
        show(compare(options))


if __name__ == "__main__":
    main()
