"""Pools torch's own allocations."""

from __future__ import annotations

import torch

from torch_tiers._base.units import Size
from torch_tiers.errors import TiersError
from torch_tiers.memory.allocator.cpu import CpuAllocator
from torch_tiers.memory.allocator.cuda import CudaAllocator
from torch_tiers.memory.pool import parse_limit

__all__ = ["caching_allocator"]


def caching_allocator(
    limit: Size | None = None, *, device: str | torch.device = "cpu"
) -> CpuAllocator | CudaAllocator:
    """A block in which torch's CPU tensors, on every thread, reuse the memory of dead ones.

    `limit` bounds the bytes that are cached, and never fails an allocation. The cache is given
    back when the last open block ends; tensors that outlive it stay valid. The pool has the
    counts, `stats()` and `trim()` of a `MemoryPool`.

    The first use with each torch compiles a small library. Entering raises a `TiersError` that
    says why where that cannot be done.

    With `device="cuda"` it works on torch's CUDA allocator, where `limit` is a hard cap on live
    and cached bytes together.

        with tt.caching_allocator(limit="2GiB") as pool:
            for batch in batches:
                model(batch).sum().backward()
        print(pool.hits, pool.misses)
    """
    device = torch.device(device)
    if device.type == "cuda":
        return CudaAllocator(limit, device)
    if device.type != "cpu":
        raise TiersError(f'caching_allocator serves "cpu" and "cuda", not device="{device}".')
    return CpuAllocator(parse_limit(limit, "limit"))
