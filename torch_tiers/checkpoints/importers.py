"""The kinds of checkpoint that can be opened. A new kind is a file here and a row below."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch_tiers.checkpoints import bitsandbytes, containers, packed
from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.errors import FormatError

Quantization = Mapping[str, Any]
"""What a config says of how its weights were quantized: its `quantization_config`."""


@dataclass(frozen=True)
class Importer:
    """One kind of checkpoint. It is recognised from the config, before any weight is downloaded.

    `read` gives one tensor of the true shape for each weight, however many the files store for
    it. Where one of our formats holds a weight's values exactly, that tensor is `LazyTensor.of` a
    `QuantizedTensor`. Otherwise it is `LazyTensor.from_rows` of a function that decodes them.
    """

    name: str
    recognises: Callable[[Quantization | None], bool]
    read: Callable[[Sequence[Path], Quantization], dict[str, LazyTensor]]
    is_quantized: bool = True
    """Whether the config alone does not tell how each weight is stored, and `auto` keeps them."""


FLOATS = Importer(
    "floats",
    lambda quantization: quantization is None,
    lambda files, _: containers.read_tensors(files),
    is_quantized=False,
)
PACKED = Importer("its own packed folders", packed.recognises, packed.read)

IMPORTERS = [
    FLOATS,
    PACKED,
    Importer("bitsandbytes' 4 bits", bitsandbytes.recognises, bitsandbytes.read),
]


def find_importer(quantization: Quantization | None, label: str = "The checkpoint") -> Importer:
    """`label` names the checkpoint, should no importer know its kind."""
    for importer in IMPORTERS:
        if importer.recognises(quantization):
            return importer
    *others, last = (importer.name for importer in IMPORTERS if importer is not PACKED)
    method = (quantization or {}).get("quant_method") or "a library"
    raise FormatError(
        f"{label} is already quantized, by {method}, and torch_tiers reads only "
        f"{', '.join(others)} and {last}. Load the model that it was made from."
    )


def open_checkpoint(
    files: Iterable[Path], quantization: Quantization | None = None
) -> dict[str, LazyTensor]:
    """Every weight by name, not yet read.

    >>> tensors = open_checkpoint(source.weight_files())  # doctest: +SKIP
    >>> tensors["lm_head.weight"].rows(0, 16)  # doctest: +SKIP
    """
    return find_importer(quantization).read(list(files), quantization or {})
