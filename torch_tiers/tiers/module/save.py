"""What a file holds of a module."""

from __future__ import annotations

import io
from collections.abc import Hashable, Iterator, Mapping

import torch
from torch import nn

from torch_tiers._base.notes import read_notes
from torch_tiers.errors import FormatError
from torch_tiers.quant import parameters
from torch_tiers.quant.tensor import weight_of
from torch_tiers.tiers.module.weights_file import STORED_NOTES, FileContents, TensorToWrite

_EXTRA_STATE = "_extra_state"


def contents_of(
    named: Mapping[str, torch.Tensor], module: nn.Module, source: str | None = None
) -> FileContents:
    """Tensors that show the same memory are stored once."""
    tensors, aliases = {}, {}
    first: dict[Hashable, str] = {}
    for name, tensor in named.items():
        if tensor.is_meta or nn.parameter.is_lazy(tensor):
            raise FormatError(f"{name} has no values to save. Load or initialise it first.")
        if not parameters.is_ordinary(tensor):
            raise FormatError(
                f"{name} is a {type(tensor).__name__} of layout {tensor.layout}, which cannot be "
                "stored. Make it a dense tensor, or save with torch.save."
            )
        if (stored := first.setdefault(parameters.values_key(tensor), name)) == name:
            tensors[name] = TensorToWrite(tensor)
        else:
            aliases[name] = stored
    own = read_notes(module)
    is_widened = any(weight.is_widened for weight in map(weight_of, named.values()) if weight)
    metadata = {
        "source": source or type(module).__name__,
        "format": "mixed" if is_widened else own.get("format"),
        "skipped": own.get("skipped", {}),
        **{topic: own[topic] for topic in STORED_NOTES if topic in own},
    }
    return FileContents(tensors, aliases, metadata)


def named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """All that a module on `meta` lacks: non-persistent buffers and extra state included."""
    named = {name: slot.tensor for slot in parameters.slots(module) for name in slot.names}
    named |= dict(module.named_buffers(remove_duplicate=False))
    for name, part in with_extra_state(module):
        torch.save(part.get_extra_state(), file := io.BytesIO())
        named[name] = torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
    return named


def with_extra_state(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for prefix, part in module.named_modules():
        if type(part).get_extra_state is not nn.Module.get_extra_state:
            yield f"{prefix}.{_EXTRA_STATE}" if prefix else _EXTRA_STATE, part
