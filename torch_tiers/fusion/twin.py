"""A module's classes and settings over small random weights, for the probe to run."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from torch_tiers._base.mixins import original_class
from torch_tiers._base.torch_private import child_table, uncompile
from torch_tiers.fusion import linear

WIDTH = 32
"""Of a twin's hidden states."""
_RANK = 4
_WIDTH_SETTINGS = "hidden_dim", "hidden_size", "input_size"
_POOL = 8191  # A prime, so that no two rows of a matrix are alike.
_MODULE_STATE = frozenset(vars(nn.Module()))


@functools.cache
def _pool() -> Tensor:
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False):
        return torch.randn(_POOL, generator=generator, dtype=torch.float32, device="cpu")


class Random:
    """Normal numbers that leave torch's generator alone, and cost no more than a copy."""

    def __init__(self) -> None:
        self._start = 0

    def __call__(self, *shape: int) -> Tensor:
        count, start = math.prod(shape), self._start
        self._start = (start + count + 101) % _POOL
        return _pool().repeat((start + count) // _POOL + 1)[start : start + count].view(shape)


def bare_copy(module: nn.Module, *, deep: bool = True) -> Any:
    """The same classes and settings, without tensors, hooks or mixins. If `deep`, with children."""
    twin: Any = object.__new__(original_class(module))
    nn.Module.__init__(twin)
    settings = vars(module).items()
    vars(twin).update((k, v) for k, v in settings if k not in _MODULE_STATE and k != "forward")
    uncompile(twin)
    twin.training = False
    children = child_table(module).items() if deep else ()
    child_table(twin).update((k, None if v is None else bare_copy(v)) for k, v in children)
    return twin


def narrow(twin: nn.Module) -> None:
    """Sets whatever it calls the width of the hidden states."""
    vars(twin).update(dict.fromkeys(vars(twin).keys() & _WIDTH_SETTINGS, WIDTH))


def give(twin: nn.Module, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        parameter = None if tensor is None else nn.Parameter(tensor, requires_grad=False)
        twin.register_parameter(name, parameter)


def fill_linear(layer: Any, rows: int, cols: int, gain: float | Tensor, random: Random) -> None:
    """Outputs are about `gain` times as large as inputs. It is a number, a row or a column."""
    base, gains = linear.base_of(layer), torch.as_tensor(gain, dtype=torch.float32, device="cpu")
    bias = random(rows) * gains.expand(rows, cols).amin(1)
    give(base, weight=random(rows, cols) * (gains / cols**0.5), bias=bias)
    if linear.is_transposed(base):
        # The program reads these only when packed, which puts them in a Linear's order.
        base.__class__ = nn.Linear
    if linear.has_adapter(layer):
        # The switches are copies, as a forward may unmerge. Variants are refused when switched on.
        vars(layer).update(merged_adapters=[], lora_variant={})
        for name, down in layer.lora_A.items():
            give(down, weight=random(_RANK, cols) / cols**0.5, bias=None)
            small = gains.expand(rows, cols).amin(1, keepdim=True) / _RANK
            give(layer.lora_B[name], weight=random(rows, _RANK) * small, bias=None)
