"""The kinds of checkpoint that can be opened. A new kind is a file here and a row below."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch_tiers.checkpoints import (
    auto_round,
    bitsandbytes,
    compressed_tensors,
    fp8,
    gptq,
    mxfp4,
    packed,
)
from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.checkpoints.parts import Packing
from torch_tiers.checkpoints.scaled import Expected
from torch_tiers.errors import FormatError

Quantization = Mapping[str, Any]
"""What a config says of how its weights were quantized: its `quantization_config`."""


@dataclass(frozen=True)
class Importer:
    """One kind of checkpoint. It is recognised from the config, before any weight is downloaded.

    `read` gives one tensor of the true shape for each weight, however many the files store for
    it. A quantized one is `LazyTensor.from_rows` of a function that decodes it, marked by `coded`
    with the format that takes it, or else `LazyTensor.of` a `QuantizedTensor`.
    """

    name: str
    recognises: Callable[[Quantization | None], bool]
    read: Callable[[Sequence[Path], Quantization], dict[str, LazyTensor]]
    is_quantized: bool = True
    """Whether the config alone does not tell how each weight is stored, and `auto` keeps them."""
    check: Callable[[Quantization], None] | None = None
    """Raises for settings that `read` would get wrong."""
    expect: Callable[[Quantization, str, int], Expected | None] | None = None
    """How a module's weight of 2 or 3 dimensions is likely to be stored. None stands for floats."""
    inputs_last: bool = False
    """Whether a quantized layer is [outputs, inputs] even where the model has its transpose."""
    packing: Packing | None = None


FLOATS = Importer("floats", lambda quantization: quantization is None, fp8.read, is_quantized=False)
PACKED = Importer("its own packed folders", packed.recognises, packed.read)
_WORDS = Packing(".qweight", ".weight", (".qzeros", ".scales"))

IMPORTERS = [
    FLOATS,
    PACKED,
    Importer("FP8, ModelOpt", fp8.recognises, fp8.read, check=fp8.check, expect=fp8.expect),
    Importer(
        "MXFP4",
        mxfp4.recognises,
        mxfp4.read,
        expect=mxfp4.expect,
        packing=Packing("_blocks", "", ("_scales",)),
    ),
    Importer(
        "GPTQ, AWQ",
        gptq.recognises,
        gptq.read,
        check=gptq.check,
        expect=gptq.expect,
        inputs_last=True,
        packing=_WORDS,
    ),
    Importer(
        "AutoRound",
        auto_round.recognises,
        auto_round.read,
        check=auto_round.check,
        expect=auto_round.expect,
        inputs_last=True,
        packing=_WORDS,
    ),
    Importer(
        "compressed-tensors",
        compressed_tensors.recognises,
        compressed_tensors.read,
        check=compressed_tensors.check,
        expect=compressed_tensors.expect,
        packing=Packing(".weight_packed", ".weight", (".weight_scale",)),
    ),
    Importer("bitsandbytes' 4 bits", bitsandbytes.recognises, bitsandbytes.read),
]


def find_importer(quantization: Quantization | None, label: str = "The checkpoint") -> Importer:
    """`label` names the checkpoint, should no importer know its kind."""
    for importer in IMPORTERS:
        if importer.recognises(quantization):
            if importer.check is not None and quantization is not None:
                importer.check(quantization)
            return importer
    *others, last = (importer.name for importer in IMPORTERS if importer is not PACKED)
    method = (quantization or {}).get("quant_method") or "a library"
    raise FormatError(
        f"{label} is already quantized, by {method}, and torch_tiers reads only "
        f"{', '.join(others)} and {last}. Load the model that it was made from."
    )
