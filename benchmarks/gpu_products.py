"""Packed products on a GPU, beside torch's in bfloat16 and the card's own bandwidth.

    python benchmarks/gpu_products.py [--formats q4 ...] [--tokens 1 8 ...] [--tilings]

A time is that of one product in a CUDA graph, the rounding of its activations included. The graph
takes 256 MiB of weights in turn, so that none comes from a cache. Each result is checked first.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
import torch.nn.functional as F

from torch_tiers import kernels
from torch_tiers.kernels import gpu, triton_launch
from torch_tiers.kernels.triton_launch import Tiling

# The attention's output, and the feed-forward part, of Llama 3 8B.
SHAPES = ((4096, 4096), (14336, 4096), (4096, 14336))
CYCLE_BYTES = 256 * 2**20
DISTINCT_ROWS = 64
DTYPE = torch.bfloat16


def microseconds(works):
    """The median of nine replays, for each of the works."""
    graph, times = torch.cuda.CUDAGraph(), []
    works[0]()
    with torch.cuda.graph(graph):
        for work in works:
            work()
    for _ in range(9):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / len(works))
    return statistics.median(times)


def copies(tensor):
    return [tensor.clone() for _ in range(-(-CYCLE_BYTES // tensor.nbytes))]


def tiled(tiling):
    if tiling is None:
        return contextlib.nullcontext()
    return mock.patch.object(triton_launch, "tiling_for", lambda *_: tiling)


def checked(format, shape, tokens, tiling):
    """The bytes of a weight and an input, whose product has been compiled and found right."""
    (rows, cols), repeats = shape, shape[0] // DISTINCT_ROWS
    data = kernels.quantize(torch.randn(DISTINCT_ROWS, cols), format).data
    values = kernels.Matrix(data, format, DISTINCT_ROWS, cols).dequantize(torch.float32).cuda()
    data, x = data.cuda().repeat(repeats), torch.randn(tokens, cols, dtype=DTYPE, device="cuda")
    with tiled(tiling):
        found = gpu.PackedMatrix(data, format, rows, cols).linear(x)
    wanted = (x.float() @ values.t()).repeat(1, repeats)
    if not (error := float((found - wanted).norm() / wanted.norm())) < 0.01:
        raise ValueError(f"{format} of {shape} by {tokens} tokens in {tiling} is {error:.1%} off.")
    return data, x


def compile_only(case):
    checked(*case)


def packed_time(format, shape, tokens, tiling):
    data, x = checked(format, shape, tokens, tiling)
    matrices = [gpu.PackedMatrix(each, format, *shape) for each in copies(data)]
    with tiled(tiling):
        return microseconds([lambda matrix=matrix: matrix.linear(x) for matrix in matrices])


def float_time(shape, tokens):
    weights = copies(torch.randn(shape, dtype=DTYPE, device="cuda"))
    x = torch.randn(tokens, shape[1], dtype=DTYPE, device="cuda")
    return microseconds([lambda weight=weight: F.linear(x, weight) for weight in weights])


def tilings_of(tokens):
    groups = [group for group in (1, 8, 16, 32) if tokens / 4 <= group < max(2 * tokens, 9)]
    return list(map(Tiling._make, itertools.product(groups, (1, 2, 4), (64, 128))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=kernels.PACKED_FORMATS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 8, 16, 32, 64, 65])
    parser.add_argument("--tilings", action="store_true", help="time every way to cut the work")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device.")
    cases = [
        (format, shape, tokens, tiling)
        for format, shape, tokens in itertools.product(arguments.formats, SHAPES, arguments.tokens)
        for tiling in (tilings_of(tokens) if arguments.tilings else [None])
    ]
    workers, spawn = min(len(os.sched_getaffinity(0)), 16), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, spawn, torch.set_num_threads, [1]) as pool:
        list(
            pool.map(compile_only, {(f, s[1], n, t): (f, s, n, t) for f, s, n, t in cases}.values())
        )

    source = torch.randn(CYCLE_BYTES, device="cuda")
    rate = 2 * source.nbytes / microseconds([source.neg] * 4)
    print(f"{torch.cuda.get_device_name()}: a negation reads and writes {rate / 1000:.0f} GB/s.\n")
    heads = " | ".join(f"{tokens} tokens, µs" for tokens in arguments.tokens)
    print(f"| Format | Shape | {heads} | First column, of the bandwidth |")
    print("|---" * (len(arguments.tokens) + 3) + "|")

    def show(format, shape, times, nbytes):
        cells = " | ".join(f"{time:.1f}" for time in times)
        share = nbytes / times[0] / rate
        print(f"| {format} | {shape[0]} by {shape[1]} | {cells} | {share:.0%} |", flush=True)

    for shape in SHAPES:
        times = [float_time(shape, tokens) for tokens in arguments.tokens]
        show("torch, bfloat16", shape, times, shape[0] * shape[1] * DTYPE.itemsize)
    for (format, shape), some in itertools.groupby(cases, lambda case: case[:2]):
        best = []
        for tokens, choices in itertools.groupby(some, lambda case: case[2]):
            times = sorted((packed_time(*case), case[3]) for case in choices)
            best.append(times[0][0])
            if arguments.tilings:
                print(tokens, *(f"{'.'.join(map(str, way))}={time:.1f}" for time, way in times))
        show(format, shape, best, shape[0] // 16 * kernels.panel_bytes(format, shape[1]))


if __name__ == "__main__":
    main()
