"""The formats: a `Codec` for each, one file for each family, and the registry of them all."""

from __future__ import annotations

import re

import torch

from torch_tiers.errors import FormatError
from torch_tiers.quant.codecs.base import Codec, FixedScales, Loss
from torch_tiers.quant.codecs.bitsandbytes import BitsandbytesCodec
from torch_tiers.quant.codecs.floats import FloatCodec
from torch_tiers.quant.codecs.grids import GridCodec
from torch_tiers.quant.codecs.halves import HalvesCodec
from torch_tiers.quant.codecs.imported import Fp8Codec, ImportedCodec, ScaledNvfp4Codec
from torch_tiers.quant.codecs.moments import FIRST_MOMENT, SECOND_MOMENT

__all__ = [
    "FLOAT_FORMATS",
    "FORMATS",
    "STORED_FORMATS",
    "Codec",
    "FixedScales",
    "GridCodec",
    "Loss",
    "find_format",
    "in_halves",
    "register",
]

_HALVES_NAME = re.compile(r"(\w+)\+(\w+)/([1-9][0-9]{0,8})")


class _StoredFormats(dict[str, Codec]):
    """It also gives the formats in halves, which are too many to list."""

    def __missing__(self, name: str) -> Codec:
        parts = _HALVES_NAME.fullmatch(name)
        codec = parts and in_halves(self[parts[1]], self[parts[2]], int(parts[3]))
        if codec is None:
            raise KeyError(name)
        return codec


FORMATS: dict[str, Codec] = {}
"""Those that a caller may ask for."""
STORED_FORMATS: dict[str, Codec] = _StoredFormats()
"""Those that a weight or a file may have."""
FLOAT_FORMATS: dict[torch.dtype, Codec] = {}


def register(codec: Codec, *, selectable: bool = True) -> None:
    """Adds a format. One that is not `selectable` is only kept where a weight already has it."""
    if codec.name in (*STORED_FORMATS, "auto", "none") or codec.name != codec.name.lower():
        raise FormatError(f"A new format needs an unused name in lower case, not {codec.name!r}.")
    STORED_FORMATS[codec.name] = codec
    if selectable:
        FORMATS[codec.name] = codec
    if codec.dtype is not None:
        FLOAT_FORMATS.setdefault(codec.dtype, codec)


def in_halves(first: Codec, second: Codec, half_rows: int) -> Codec | None:
    """The format of a stack whose matrices have so many rows in each of two, if there is one."""
    return HalvesCodec.of(first, second, half_rows, FORMATS["int8"])


def find_format(name: object) -> Codec:
    """The format that a caller named."""
    if isinstance(name, str) and name.lower() in FORMATS:
        return FORMATS[name.lower()]
    is_imported = isinstance(name, str) and isinstance(
        STORED_FORMATS.get(name.lower()), ImportedCodec
    )
    fault = "is only kept from a checkpoint that has it" if is_imported else "is not a format"
    raise FormatError(f"{name!r} {fault}. Choose one of {', '.join(FORMATS)} or auto.")


register(FloatCodec.of("fp32", torch.float32))
register(FloatCodec.of("fp16", torch.float16))
register(FloatCodec.of("bf16", torch.bfloat16))
register(GridCodec.of("int8", noise=2.3e-5))
register(GridCodec.of("q4", for_tables="int8", noise=6.6e-3))
register(GridCodec.of("q4_min", for_tables="int8", noise=4.9e-3))
register(GridCodec.of("q2_k", for_tables="q6_k", noise=7.2e-2))
register(GridCodec.of("q3_k", for_tables="q6_k", noise=2.1e-2))
register(GridCodec.of("q4_k", for_tables="q6_k", noise=4.9e-3))
register(GridCodec.of("q5_k", for_tables="q6_k", noise=1.2e-3))
register(GridCodec.of("iq4_xs", for_tables="q6_k", noise=5.5e-3))
register(GridCodec.of("q5", for_tables="int8", noise=1.6e-3))
register(GridCodec.of("q5_min", for_tables="int8", noise=1.15e-3))
register(GridCodec.of("iq4_nl", for_tables="int8", noise=5.4e-3))
register(GridCodec.of("mxfp4", for_tables="int8", noise=1.25e-2))
register(GridCodec.of("q6_k", for_tables="int8", noise=2.75e-4))
register(BitsandbytesCodec.of("nf4", for_tables="int8"))
register(FloatCodec.of("fp64", torch.float64), selectable=False)
register(BitsandbytesCodec.of("fp4"), selectable=False)
register(FIRST_MOMENT, selectable=False)
register(SECOND_MOMENT, selectable=False)
# A stand-in has a small fraction of the error that the format itself has.
for _name in (
    *("q1_0", "q2_0", "tq1_0", "tq2_0", "iq1_s", "iq1_m"),
    *("iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"),
):
    register(ImportedCodec.of(_name, FORMATS["q6_k"]), selectable=False)
register(ImportedCodec.of("nvfp4", FORMATS["int8"]), selectable=False)
register(ScaledNvfp4Codec.of("nvfp4_scaled", FORMATS["int8"], is_in_ggml=False), selectable=False)
register(Fp8Codec.of("fp8", FORMATS["int8"], is_in_ggml=False), selectable=False)
