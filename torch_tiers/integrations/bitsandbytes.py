"""Weights that bitsandbytes has quantized, taken over with the same values."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from torch_tiers._base.bitsandbytes_private import in_stored_order
from torch_tiers._base.mixins import add_mixin, has_mixin, remove_mixin
from torch_tiers._base.torch_private import tensor_tables
from torch_tiers.checkpoints.bitsandbytes import repacked
from torch_tiers.quant.blob import MemoryBlob
from torch_tiers.quant.codecs.bitsandbytes import functional
from torch_tiers.quant.tensor import wrap


class _Ordinary(nn.Module):
    """Makes a `Linear4bit` compute and store as an `nn.Linear` does, in its own dtype."""

    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        # The layer's own rule: it multiplies in `compute_dtype`, or else in that of its input.
        dtype = self.compute_dtype or x.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        return F.linear(x.to(dtype), self.weight.to(dtype), bias).to(x.dtype)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        nn.Module._save_to_state_dict(self, *args, **kwargs)


def is_taken_over(layer: nn.Module) -> bool:
    return has_mixin(layer, _Ordinary)


def mark_taken_over(layer: nn.Module) -> None:
    add_mixin(layer, _Ordinary)


def was_taken_over(module: nn.Module) -> bool:
    """Whether any layer in it is."""
    return any(map(is_taken_over, module.modules()))


@contextmanager
def taking_over(module: nn.Module) -> Iterator[None]:
    """Gives each quantized `Linear4bit` a weight of ours, and its own back if the block fails."""
    library = sys.modules.get("bitsandbytes")
    with ExitStack() as undo:
        for name, layer in module.named_modules() if isinstance(module, nn.Module) else ():
            if library is None or not isinstance(layer, library.nn.Linear4bit):
                continue
            if (state := getattr(layer.weight, "quant_state", None)) is None:
                continue
            new = _own_weight(f"{name}.weight".lstrip("."), layer.weight, state)
            parameters = tensor_tables(layer)[0]
            undo.callback(parameters.__setitem__, "weight", layer.weight)
            undo.callback(setattr, layer, "quant_state", layer.quant_state)
            undo.callback(remove_mixin, layer, _Ordinary)
            parameters["weight"], layer.quant_state = new, None
            mark_taken_over(layer)
        yield
        undo.pop_all()


def _own_weight(name: str, old: Any, state: Any) -> nn.Parameter:
    data, state = in_stored_order(functional(), old, state)
    flat = data.reshape(-1).view(torch.uint8)
    tensor: Any = repacked(name, lambda start, stop: flat[start:stop], lambda: state)
    weight = tensor._weight
    weight.move(
        weight.blob.copy_to(MemoryBlob.empty(tensor.nbytes, weight.layout.panel_bytes, data.device))
    )
    new = nn.Parameter(wrap(weight, tensor.dtype), requires_grad=False)
    # peft reads these when it puts an adapter on a `Linear4bit`.
    vars(new).update(compress_statistics=old.compress_statistics, quant_type=old.quant_type)
    return new
