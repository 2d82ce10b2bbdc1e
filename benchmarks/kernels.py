"""The kernels alone: products, packing, unpacking and the cost of a call.

    python benchmarks/kernels.py [--kernels avx2 avx512_vnni] [--formats q4] [--json]

Each figure is the best of several passes, as other work on the machine only ever slows one.
Products and unpacking walk through weights far larger than the cache, as a model's layers do.
"""

import argparse
import json
import os
import time

import torch
from rich.console import Console
from rich.table import Table

from torch_tiers import hardware, kernels
from torch_tiers.kernels.layout import PLAIN_FORMATS
from torch_tiers.units import MiB

FEW_TOKENS = (2, 4, 8)
MANY_TOKENS = 256
SMALL_CALLS = 500


def best_seconds(work, seconds):
    best, deadline = float("inf"), time.perf_counter() + seconds
    while best == float("inf") or time.perf_counter() < deadline:
        start = time.perf_counter()
        work()
        best = min(best, time.perf_counter() - start)
    return best


def best_in_turn(work, matrices, run, seconds):
    """Seconds a matrix, timing `run` of them at once and going round them all."""
    turn = 0

    def several():
        nonlocal turn
        for matrix in matrices[turn : turn + run]:
            work(matrix)
        turn = turn + run if turn + 2 * run <= len(matrices) else 0

    return best_seconds(several, seconds) / run


def stored(weight, format):
    if format in PLAIN_FORMATS:
        return weight.to(PLAIN_FORMATS[format]).view(-1).view(torch.uint8)
    return kernels.quantize(weight, format).data


def measure(weight, format, room, options):
    rows, cols = weight.shape
    data, seconds = stored(weight, format), options.seconds
    copies = room[: len(room) // len(data) * len(data)].view(-1, len(data)).copy_(data)
    matrices = [kernels.Matrix(copy, format, rows, cols) for copy in copies]

    def product(tokens, run):
        x = torch.randn(tokens, cols)
        return best_in_turn(lambda m: m.linear(x), matrices, min(run, len(matrices)), seconds)

    one = product(1, run=8)
    figures = {"bytes_a_second": len(data) / one}
    figures |= {f"cost_of_{tokens}": product(tokens, run=8) / one for tokens in FEW_TOKENS}
    figures["ops_a_second"] = 2 * MANY_TOKENS * weight.numel() / product(MANY_TOKENS, run=1)
    if format in kernels.PACKED_FORMATS:
        packing = best_seconds(lambda: kernels.quantize(weight, format), seconds)
        figures["packed_a_second"] = weight.numel() / packing
        figures["unpacked_a_second"] = weight.numel() / unpacking(matrices, seconds)

    small = kernels.Matrix(stored(weight[:16, :32], format), format, 16, 32)
    x = torch.randn(1, 1, 32)
    calls = best_seconds(lambda: [small.linear(x) for _ in range(SMALL_CALLS)], seconds / 4)
    return figures | {"call_seconds": calls / SMALL_CALLS}


def unpacking(matrices, seconds):
    """Seconds a matrix, to fp32 in tiles of about 1 MiB, as a backward pass does it."""
    format, rows, cols = matrices[0].format, matrices[0].rows, matrices[0].cols
    panels = max(1, MiB // (4 * cols * kernels.PANEL))
    tile = torch.empty(panels * kernels.PANEL, cols)

    def unpack(matrix):
        pieces = matrix.data.split(panels * kernels.panel_bytes(format, cols))
        for first, piece in zip(range(0, rows, len(tile)), pieces, strict=True):
            out = tile[: rows - first]
            kernels.Matrix(piece, format, *out.shape).dequantize(out.dtype, out)

    return best_in_turn(unpack, matrices, 1, seconds)


def show(report):
    ram = report["ram_bytes_a_second"]
    print(f"{report['cpu']}, {report['threads']} threads, RAM read at {ram / 1e9:.1f} GB/s")
    print(f"Weights of {report['rows']} by {report['cols']}, fp32 activations")
    table = Table("Kernel", "Format", box=None)
    for title in (
        "1 token\nGB/s",
        "Of\nRAM",
        "Cost of\n" + ", ".join(map(str, FEW_TOKENS)) + " tokens",
        f"{MANY_TOKENS} tokens\nGOP/s",
        "Pack\nG/s",
        "Unpack\nG/s",
        "Call\nµs",
    ):
        table.add_column(title, justify="right")
    for row in report["results"]:
        rates = (row.get(key) for key in ("packed_a_second", "unpacked_a_second"))
        table.add_row(
            row["kernel"],
            row["format"],
            f"{row['bytes_a_second'] / 1e9:.1f}",
            f"{row['bytes_a_second'] / ram:.0%}",
            ", ".join(f"{row[f'cost_of_{tokens}']:.2f}" for tokens in FEW_TOKENS),
            f"{row['ops_a_second'] / 1e9:.0f}",
            *("" if rate is None else f"{rate / 1e9:.2f}" for rate in rates),
            f"{row['call_seconds'] * 1e6:.1f}",
        )
    Console(width=110).print(table)


def main():
    available = kernels.available_kernels()
    formats = (*kernels.PACKED_FORMATS, *PLAIN_FORMATS)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kernels", nargs="+", choices=available, default=available[:0:-1])
    parser.add_argument("--formats", nargs="+", choices=formats, default=kernels.PACKED_FORMATS)
    parser.add_argument("--rows", type=int, default=8192)
    parser.add_argument("--cols", type=int, default=2048)
    parser.add_argument("--weights-mib", type=int, default=768, help="how much to walk through")
    parser.add_argument("--seconds", type=float, default=0.5, help="spent on each figure")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.rows < kernels.PANEL or options.cols < kernels.BLOCK:
        parser.error(f"the weights must be at least {kernels.PANEL} by {kernels.BLOCK}")

    torch.manual_seed(0)
    weight = torch.randn(options.rows, options.cols, dtype=torch.bfloat16)
    room = torch.empty(max(options.weights_mib * MiB, 2 * weight.nbytes), dtype=torch.uint8)
    ram, results = hardware.measure_ram(), []
    for kernel in options.kernels or available:
        os.environ["TORCH_TIERS_KERNEL"] = kernel
        for format in options.formats:
            figures = measure(weight, format, room, options)
            results.append({"kernel": kernel, "format": format, **figures})
    report = {
        "cpu": hardware.detect().cpu_name,
        "threads": torch.get_num_threads(),
        "ram_bytes_a_second": max(ram, hardware.measure_ram()),
        "rows": options.rows,
        "cols": options.cols,
        "results": results,
    }
    print(json.dumps(report)) if options.json else show(report)


if __name__ == "__main__":
    main()
