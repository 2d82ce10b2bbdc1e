"""The GPUs that torch can use: CUDA (and ROCm, which torch calls CUDA), XPU and MPS."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import torch

from torch_tiers.errors import TiersWarning


@dataclass(frozen=True)
class Gpu:
    """One GPU. `capability` is CUDA's; `bf16` says whether it has bfloat16 without emulation."""

    device: torch.device
    name: str
    memory_bytes: int
    capability: tuple[int, int] | None
    bf16: bool


def find_gpus() -> tuple[Gpu, ...]:
    """Every GPU, the preferred kind first. Only properties are read, which needs no context."""
    gpus: list[Gpu] = []
    for kind, find in (("CUDA", _cuda_gpus), ("XPU", _xpu_gpus), ("MPS", _mps_gpus)):
        try:
            gpus += find()
        except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            # A broken driver, or a child forked after its parent started the driver.
            message = f"{kind} is present but cannot be used, and is left out: {error}"
            warnings.warn(message, TiersWarning, stacklevel=3)
    return tuple(gpus)


def half_dtype(gpu: Gpu) -> torch.dtype | None:
    """The best half dtype that `gpu` multiplies faster than float32."""
    if gpu.bf16:
        return torch.bfloat16
    has_tensor_cores = gpu.capability is None or gpu.capability >= (7, 0)
    return torch.float16 if has_tensor_cores else None


def _cuda_gpus() -> list[Gpu]:
    gpus = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        found = torch.cuda.get_device_properties(index)
        device, capability = torch.device("cuda", index), (found.major, found.minor)
        gpus.append(Gpu(device, found.name, found.total_memory, capability, found.major >= 8))
    return gpus


def _xpu_gpus() -> list[Gpu]:
    gpus = []
    for index in range(torch.xpu.device_count() if torch.xpu.is_available() else 0):
        found = torch.xpu.get_device_properties(index)
        device, bf16 = torch.device("xpu", index), found.has_bfloat16_conversions
        gpus.append(Gpu(device, found.name, found.total_memory, None, bf16))
    return gpus


def _mps_gpus() -> list[Gpu]:
    if not torch.backends.mps.is_available():
        return []
    # torch does not say which Apple GPUs emulate bfloat16; all have float16.
    name, memory_bytes = torch.backends.mps.get_name(), torch.mps.recommended_max_memory()
    return [Gpu(torch.device("mps"), name, memory_bytes, None, False)]
