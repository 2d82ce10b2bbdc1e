"""The products of backward through an fp32 weight, by the faster of torch's BLAS and our kernel."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from torch_tiers import hardware
from torch_tiers._base.torch_private import has_modes, in_backward
from torch_tiers.kernels import library, training

# Below this along any side, the kernel's tiles are partly empty, or the call outweighs them.
_LEAST_SIDE = 64
_LEAST_TERMS = 1 << 23

_blas_is_narrow = functools.cache(hardware.blas_is_narrow)


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`."""
    return training.mix(a, b, b.new_empty(len(a), b.shape[1])) if _is_ours(a, b) else a @ b


def add_product(out: Tensor, a: Tensor, b: Tensor) -> None:
    """`out += a @ b`."""
    if _is_ours(a, b, out) and out.is_contiguous():
        training.mix(a, b, out, start=out)
    else:
        out.addmm_(a, b)


def _is_ours(a: Tensor, b: Tensor, *others: Tensor) -> bool:
    sides = *a.shape, b.shape[1]
    if min(sides) < _LEAST_SIDE or a.numel() * sides[2] < _LEAST_TERMS:
        return False
    # Forward keeps torch's bits, and autograd or a mode would not see the kernel.
    if not in_backward() or torch.is_grad_enabled() or has_modes():
        return False
    tensors = a, b, *others
    are_plain = all(type(x) is Tensor and x.dtype is torch.float32 for x in tensors)
    is_wide = are_plain and _blas_is_narrow() and all(map(library.is_native, tensors))
    return is_wide and library.kernel_name().startswith("avx512")
