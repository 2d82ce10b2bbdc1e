"""The kernels alone: products, packing, unpacking and the cost of a call.

    python benchmarks/products.py [--kernels avx2 avx512_vnni] [--formats q4] [--json]

Each figure is the best of several passes, as other work on the machine only ever slows one.
Products and unpacking walk through weights far larger than the cache, as a model's layers do.
"""

import argparse
import itertools
import json
import math
import os
import random
import time

import torch
from rich.console import Console
from rich.table import Table

from torch_tiers import hardware, kernels
from torch_tiers._base.units import MiB
from torch_tiers.kernels.layout import PLAIN_FORMATS
from torch_tiers.quant.layout import LEAST_COLS

FEW_TOKENS = (2, 4, 8)
MANY_TOKENS = 256
SMALL_CALLS = 500
PASS_BYTES = 64 * MiB


def best_seconds(works, seconds):
    """Times the works turn about: on a shared host the bandwidth drifts, and all must see that."""
    best, deadline = {}, time.perf_counter() + seconds
    while not best or time.perf_counter() < deadline:
        for name, work in random.sample(list(works.items()), len(works)):
            start = time.perf_counter()
            work()
            best[name] = min(best.get(name, math.inf), time.perf_counter() - start)
    return best


def plain_reads(floats):
    """torch's ways of reading RAM, each on the next piece. Which is fastest depends on the CPU."""
    pieces, vector = itertools.cycle(floats), floats[0, 0].clone()
    return {
        "mv": lambda: torch.mv(next(pieces), vector),
        "dot": lambda: torch.dot(*next(pieces).view(2, -1)),
        "sum": lambda: next(pieces).sum(),
    }


def stored(weight, format):
    if format in PLAIN_FORMATS:
        return weight.to(PLAIN_FORMATS[format]).flatten().view(torch.uint8)
    return kernels.quantize(weight, format).data


def measure(weight, format, room, floats, seconds):
    rows, cols = weight.shape
    data = stored(weight, format)
    copies = room[: len(room) // len(data) * len(data)].view(-1, len(data)).copy_(data)
    matrices = itertools.cycle([kernels.Matrix(copy, format, rows, cols) for copy in copies])

    def products(tokens, count):
        x = torch.randn(tokens, cols)
        return lambda: [next(matrices).linear(x) for _ in range(count)]

    count, reads = math.ceil(PASS_BYTES / len(data)), plain_reads(floats)
    few = best_seconds(reads | {n: products(n, count) for n in (1, *FEW_TOKENS)}, seconds / 2)

    small = kernels.Matrix(stored(weight[:16, :32], format), format, 16, 32)
    x = torch.randn(1, 1, 32)
    works = {
        "many": products(MANY_TOKENS, 1),
        "calls": lambda: [small.linear(x) for _ in range(SMALL_CALLS)],
    }
    if format in kernels.PACKED_FORMATS:
        panels = max(1, MiB // (4 * cols * kernels.PANEL))
        tile = torch.empty(panels * kernels.PANEL, cols)
        gradient, sums = torch.randn(MANY_TOKENS, rows), torch.zeros(MANY_TOKENS, cols)
        if kernels.is_native(gradient):
            works["back"] = lambda: next(matrices).add_transposed(gradient, sums)
        works["pack"] = lambda: kernels.quantize(weight, format)
        works["unpack"] = lambda: unpack_in_tiles(next(matrices), tile)
    rest = best_seconds(works, seconds / 2)
    return {
        "ram_bytes_a_second": PASS_BYTES / min(few[name] for name in reads),
        "bytes_a_second": count * len(data) / few[1],
        **{f"cost_of_{tokens}": few[tokens] / few[1] for tokens in FEW_TOKENS},
        "ops_a_second": 2 * MANY_TOKENS * weight.numel() / rest.pop("many"),
        "back_ops_a_second": 2 * MANY_TOKENS * weight.numel() / rest.pop("back", math.inf),
        "call_seconds": rest.pop("calls") / SMALL_CALLS,
        **{f"{name}ed_a_second": weight.numel() / taken for name, taken in rest.items()},
    }


def unpack_in_tiles(matrix, tile):
    """As an exact backward pass does it."""
    format, rows, cols = matrix.format, matrix.rows, matrix.cols
    pieces = matrix.data.split(len(tile) // kernels.PANEL * kernels.panel_bytes(format, cols))
    for first, piece in zip(range(0, rows, len(tile)), pieces, strict=True):
        out = tile[: rows - first]
        kernels.Matrix(piece, format, *out.shape).dequantize(out.dtype, out)


def show(report):
    print(f"{report['cpu']}, {report['threads']} threads")
    print(f"Weights of {report['rows']} by {report['cols']}, fp32 activations")
    table = Table("Kernel", "Format", box=None)
    for title in (
        "RAM\nGB/s",
        "1 token\nGB/s",
        "Of\nRAM",
        "Of\nq4",
        "Cost of\n" + ", ".join(map(str, FEW_TOKENS)) + " tokens",
        f"{MANY_TOKENS} tokens\nGOP/s",
        "Backward\nGOP/s",
        "Pack\nG/s",
        "Unpack\nG/s",
        "Call\nµs",
    ):
        table.add_column(title, justify="right")
    shares = {
        (row["kernel"], row["format"]): row["bytes_a_second"] / row["ram_bytes_a_second"]
        for row in report["results"]
    }
    for row in report["results"]:
        ram, share = row["ram_bytes_a_second"], shares[row["kernel"], row["format"]]
        # Shares of RAM are compared, since the bandwidth drifts from one line to the next.
        share_of_q4 = shares.get((row["kernel"], "q4"))
        rates = (row.get(key) for key in ("packed_a_second", "unpacked_a_second"))
        table.add_row(
            row["kernel"],
            row["format"],
            f"{ram / 1e9:.1f}",
            f"{row['bytes_a_second'] / 1e9:.1f}",
            f"{share:.0%}",
            f"{share / share_of_q4:.0%}" if share_of_q4 else "",
            ", ".join(f"{row[f'cost_of_{tokens}']:.2f}" for tokens in FEW_TOKENS),
            f"{row['ops_a_second'] / 1e9:.0f}",
            f"{row['back_ops_a_second'] / 1e9:.0f}" if row["back_ops_a_second"] else "",
            *("" if rate is None else f"{rate / 1e9:.2f}" for rate in rates),
            f"{row['call_seconds'] * 1e6:.1f}",
        )
    Console(width=130).print(table)


def main():
    available = kernels.available_kernels()
    formats = (*kernels.PACKED_FORMATS, *PLAIN_FORMATS)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kernels", nargs="+", choices=available, default=available[:0:-1])
    parser.add_argument("--formats", nargs="+", choices=formats, default=kernels.PACKED_FORMATS)
    parser.add_argument("--rows", type=int, default=8192)
    parser.add_argument("--cols", type=int, default=2048)
    parser.add_argument("--weights-mib", type=int, default=512, help="how much to walk through")
    parser.add_argument("--seconds", type=float, default=6.0, help="spent on each line")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.rows < kernels.PANEL or options.cols < LEAST_COLS:
        parser.error(f"the weights must be at least {kernels.PANEL} by {LEAST_COLS}")

    torch.manual_seed(0)
    weight = torch.randn(options.rows, options.cols, dtype=torch.bfloat16)
    room = torch.empty(max(options.weights_mib * MiB, 2 * weight.nbytes), dtype=torch.uint8)
    floats = torch.ones(math.ceil(len(room) / PASS_BYTES), PASS_BYTES // (4 * 4096), 4096)
    results = []
    for kernel in options.kernels or available:
        os.environ["TORCH_TIERS_KERNEL"] = kernel
        for format in options.formats:
            figures = measure(weight, format, room, floats, options.seconds)
            results.append({"kernel": kernel, "format": format, **figures})
    report = {
        "cpu": hardware.detect().cpu_name,
        "threads": torch.get_num_threads(),
        "rows": options.rows,
        "cols": options.cols,
        "results": results,
    }
    print(json.dumps(report)) if options.json else show(report)


if __name__ == "__main__":
    main()
