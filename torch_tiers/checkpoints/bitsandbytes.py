"""Checkpoints that bitsandbytes has quantized: several stored tensors make one weight."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch

from torch_tiers.checkpoints.lazy_tensor import Deferred
from torch_tiers.errors import StorageError
from torch_tiers.integrations.bitsandbytes import repacked
from torch_tiers.quant.codecs import bitsandbytes as four_bit

_STATE = re.compile(r"(.*)\.quant_state\.bitsandbytes__(?:nf4|fp4)")


def fold_four_bit(stored: dict[str, Deferred]) -> dict[str, Deferred]:
    """The checkpoint with each quantized weight as one tensor of its true shape."""
    folded = dict(stored)
    for name in (match[1] for match in map(_STATE.fullmatch, stored) if match):
        parts = {key: folded.pop(key) for key in stored if key.startswith(f"{name}.")}
        if name not in stored:
            raise StorageError(f"The checkpoint has the scales of {name}, and not its values.")
        codes = functools.partial(_codes, stored[name].reshape(-1))
        tensor = repacked(name, codes, functools.partial(_state, name, parts))
        if stored[name].numel() * stored[name].itemsize != -(-tensor.numel() // 2):
            raise StorageError(f"{name} has too few or too many bytes for {tuple(tensor.shape)}.")
        folded[name] = Deferred.of(tensor)
    return folded


def _codes(flat: Any, start: int, stop: int) -> torch.Tensor:
    """bitsandbytes may store its bytes as a wider dtype."""
    size = flat.itemsize
    data = flat.rows(start // size, -(-stop // size)).view(torch.uint8)
    return data[start % size :][: stop - start]


def _state(name: str, parts: dict[str, Deferred]) -> Any:
    values = {key: part.read() for key, part in parts.items()}
    try:
        return four_bit.functional().QuantState.from_dict(values, torch.device("cpu"))
    except (AssertionError, KeyError, ValueError) as error:
        raise StorageError(f"The quantization state of {name} is damaged ({error!r}).") from error
