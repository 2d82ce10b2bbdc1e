"""The formats: a `Codec` for each, one file for each family, and the registry of them all."""

from __future__ import annotations

import torch

from torch_tiers.errors import FormatError
from torch_tiers.quant.codecs.base import Codec, FixedScales, Loss
from torch_tiers.quant.codecs.bitsandbytes import BitsandbytesCodec
from torch_tiers.quant.codecs.floats import FloatCodec
from torch_tiers.quant.codecs.grids import GridCodec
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
    "register",
]

FORMATS: dict[str, Codec] = {}
"""Those that a caller may ask for."""
STORED_FORMATS: dict[str, Codec] = {}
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


def find_format(name: object) -> Codec:
    """The format that a caller named."""
    if isinstance(name, str) and name.lower() in FORMATS:
        return FORMATS[name.lower()]
    raise FormatError(f"{name!r} is not a format. Choose one of {', '.join(FORMATS)} or auto.")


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
