"""Checkpoints that bitsandbytes has quantized: several stored tensors make one weight."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from torch_tiers.checkpoints.containers import read_tensors
from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.errors import FormatError, StorageError
from torch_tiers.kernels import PANEL
from torch_tiers.quant.blob import ReadOnlyBlob
from torch_tiers.quant.codecs import STORED_FORMATS
from torch_tiers.quant.codecs.bitsandbytes import BLOCK, functional, interleave
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.tensor import wrap
from torch_tiers.quant.weight import Record, Weight

_STATE = re.compile(r"(.*)\.quant_state\.bitsandbytes__(?:nf4|fp4)")


Codes = Callable[[int, int], torch.Tensor]
"""Gives a range of the bytes that bitsandbytes has packed."""


class _Repacked(ReadOnlyBlob):
    def __init__(self, codes: Codes, state: Callable[[], Any], layout: Layout) -> None:
        super().__init__(layout.nbytes, layout.panel_bytes)
        self._codes, self._state, self._layout = codes, state, layout

    def read(self, start: int, stop: int) -> torch.Tensor:
        layout, state = self._layout, self._state()
        first, last = (row * layout.cols for row in layout.row_range(start, stop - start))
        scales = state.absmax
        if state.nested:
            scales = functional().dequantize_blockwise(scales, state.state2) + state.offset
        blocks = torch.arange(first, last, BLOCK, device=scales.device) // state.blocksize
        codes = self._codes(first // 2, -(-last // 2))
        return interleave(codes.cpu(), scales[blocks].cpu(), layout.cols)


def repacked(name: str, codes: Codes, state: Callable[[], Any]) -> torch.Tensor:
    """A `QuantizedTensor` that reads its bytes from `codes`, and its scales from a `QuantState`."""
    known = state()
    shape = tuple(known.shape)
    if len(shape) != 2 or PANEL * shape[1] % BLOCK or known.blocksize % BLOCK:
        raise FormatError(
            f"{name} has the shape {shape} in blocks of {known.blocksize}. Only widths that are a "
            "multiple of 4, in blocks of 64 or more, can be taken over. Load the float model."
        )
    layout = Layout(STORED_FORMATS[known.quant_type], shape, shape[1])
    record = Record(name, shape[0] * shape[1] * known.dtype.itemsize)
    return wrap(Weight(layout, _Repacked(codes, state, layout), record, fixed=True), known.dtype)


def recognises(quantization: Mapping[str, Any] | None) -> bool:
    settings = quantization or {}
    return settings.get("quant_method") == "bitsandbytes" and bool(settings.get("load_in_4bit"))


def read(files: Sequence[Path], quantization: Mapping[str, Any]) -> dict[str, LazyTensor]:
    """Each quantized weight as one tensor of its true shape."""
    stored = read_tensors(files)
    folded = dict(stored)
    for name in (match[1] for match in map(_STATE.fullmatch, stored) if match):
        parts = {key: folded.pop(key) for key in stored if key.startswith(f"{name}.")}
        if name not in stored:
            raise StorageError(f"The checkpoint has the scales of {name}, and not its values.")
        codes = functools.partial(_codes, stored[name].reshape(-1))
        tensor = repacked(name, codes, functools.partial(_state, name, parts))
        if stored[name].numel() * stored[name].itemsize != -(-tensor.numel() // 2):
            raise StorageError(f"{name} has too few or too many bytes for {tuple(tensor.shape)}.")
        folded[name] = LazyTensor.of(tensor)
    return folded


def _codes(flat: Any, start: int, stop: int) -> torch.Tensor:
    """bitsandbytes may store its bytes as a wider dtype."""
    size = flat.itemsize
    data = flat.rows(start // size, -(-stop // size)).view(torch.uint8)
    return data[start % size :][: stop - start]


def _state(name: str, parts: dict[str, LazyTensor]) -> Any:
    values = {key: part.read() for key, part in parts.items()}
    try:
        return functional().QuantState.from_dict(values, torch.device("cpu"))
    except (AssertionError, KeyError, ValueError) as error:
        raise StorageError(f"The quantization state of {name} is damaged ({error!r}).") from error
