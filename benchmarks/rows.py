"""What a product costs against its count of rows, which is what a pass over drafts pays.

    python benchmarks/rows.py [--formats q4 iq2_xxs] [--kernels avx2] [--rows 1 8 32]

Figures are the least CPU time of one thread, in ms, for a weight of 24,576 by 2,048. Weights are
random bytes, taken in turn from 256 MiB so that they come from RAM.
"""

import argparse
import itertools
import os
import time

import torch

from torch_tiers import kernels
from torch_tiers.kernels.layout import ALL_GRIDS
from torch_tiers.storage import pages

FEATURES, WIDTH, POOL_BYTES, ROUNDS = 24576, 2048, 256 << 20, 7
FORMATS = "q4", "q4_k", "q6_k", "int8", "iq2_xxs", "iq3_xxs", "iq1_s", "tq2_0", "nvfp4", "fp8"


def milliseconds(pool, format, counts):
    nbytes = FEATURES // kernels.PANEL * kernels.panel_bytes(format, WIDTH)
    pieces = pool[: len(pool) // nbytes * nbytes].split(nbytes)
    matrices = itertools.cycle([kernels.Matrix(data, format, FEATURES, WIDTH) for data in pieces])
    x, out = torch.randn(max(counts), WIDTH), torch.zeros(max(counts), FEATURES)
    best = dict.fromkeys(counts, float("inf"))
    for _, count in itertools.product(range(ROUNDS), counts):
        matrix, start = next(matrices), time.thread_time()
        matrix.linear(x[:count], out=out[:count])
        best[count] = min(best[count], 1000 * (time.thread_time() - start))
    return best.values()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--formats", nargs="+", choices=ALL_GRIDS, default=FORMATS)
    parser.add_argument("--kernels", nargs="+", default=[kernels.kernel_name()])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 4, 5, 6, 8, 12, 16, 24, 32])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    # As scales of any kind these bytes are normal numbers, and so take no slow path.
    pool = pages(POOL_BYTES).random_(0x28, 0x3C)
    print("| Set | Format |", " | ".join(map(str, arguments.rows)), "|")
    print("|---" * (2 + len(arguments.rows)) + "|")
    for kernel, format in itertools.product(arguments.kernels, arguments.formats):
        os.environ["TORCH_TIERS_KERNEL"] = kernel
        cells = " | ".join(f"{ms:.2f}" for ms in milliseconds(pool, format, arguments.rows))
        print(f"| `{kernel}` | `{format}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
