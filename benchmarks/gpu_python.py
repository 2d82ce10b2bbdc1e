"""The Python that a GPU product costs, beside a plain `F.linear`. It needs no GPU.

    python benchmarks/gpu_python.py

The device's calls are made free: its tensors have no data, and its streams, events and launches do
nothing. The plain product is so small that it too is all overhead.
"""

import argparse
import contextlib
import time
import timeit
import types

import harness
import torch
import torch.nn.functional as F
from harness import Row

import torch_tiers as tt
from torch_tiers.kernels import gpu, triton_launch
from torch_tiers.tiers import machine

DEVICE = torch.device("meta")
LAYERS, WIDTH = 96, 1024


class Free:
    """A stream, an event and a built kernel."""

    stream_id = 0

    def __init__(self, *_):
        pass

    def __getitem__(self, grid):
        return self.launch

    def launch(self, *arguments, **options):
        return self

    record_event = wait_event = query = synchronize = launch


def make_device_free():
    free, nothing = Free(), contextlib.nullcontext()
    pins = types.SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda _: 0)
    stats = {"allocated_bytes": {"all": {"current": 0, "peak": 0}}}
    backend = types.SimpleNamespace(
        Stream=Free,
        cudart=lambda: pins,
        mem_get_info=lambda _: (2**34, 2**34),
        memory_stats_as_nested_dict=lambda _: stats,
        **dict.fromkeys(("device", "stream"), lambda _: nothing),
        **dict.fromkeys(("current_stream", "set_stream"), free.launch),
        **dict.fromkeys(("current_device", "is_current_stream_capturing"), int),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved"), bool),
    )
    torch.get_device_module = lambda _: backend
    # On `meta` torch works this out in Python.
    torch.Tensor.new_empty = lambda x, *size, dtype=None: torch.empty(*size, device=DEVICE)
    torch.Tensor.record_stream = free.launch
    torch.is_autocast_enabled = "cuda".__eq__  # It refuses `meta`.
    machine.BudgetOptions._gpu = lambda *_: (DEVICE, 2**32)
    gpu._tried = lambda *_: triton_launch
    triton_launch.triton_rounding.round_kernel = triton_launch.triton_products.token_kernel = free
    triton_launch.driver = types.SimpleNamespace(
        active=types.SimpleNamespace(get_current_stream=abs)
    )


def microseconds(weights, x):
    def work():
        for weight in weights:
            F.linear(x, weight)

    return (
        min(timeit.repeat(work, timer=time.thread_time, number=1, repeat=100)) / len(weights) * 1e6
    )


def offloaded(policy):
    first = tt.quantize(torch.nn.Linear(WIDTH, WIDTH, bias=False), "q4")
    layers = [torch.nn.Linear(1, 1, bias=False) for _ in range(LAYERS)]
    for layer in layers:
        layer.weight = torch.nn.Parameter(first.weight.clone(), requires_grad=False)
        layer.weight._weight._own_blob()
    net = tt.offload(torch.nn.Sequential(*layers), ram="4GiB", policy=policy)
    return [layer.weight for layer in net]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    make_device_free()
    resident, streamed = offloaded(tt.KeepOnGpu()), offloaded(tt.OffloadToRam(0))
    x, plain = torch.empty(1, 1, WIDTH, device=DEVICE), [torch.nn.Parameter(torch.ones(8, 8))]
    with torch.no_grad():
        theirs = microseconds(plain * LAYERS, torch.ones(1, 1, 8))
        rows = [
            Row("Resident product, µs", microseconds(resident, x), "F.linear", theirs, most=2.5),
            Row("Streamed chunk, µs", microseconds(streamed, x), "F.linear", theirs),
        ]
    harness.show(rows, arguments.json)


if __name__ == "__main__":
    main()
