"""The formats."""

from dataclasses import dataclass

import torch

from torch_tiers.errors import FormatError
from torch_tiers.quant.codecs.base import Loss

__all__ = ["Loss"]


@dataclass(frozen=True)
class Format:
    name: str
    dtype: torch.dtype | None = None
    """The dtype of a float format's values. A packed format has none."""
    for_tables: str | None = None
    """The format that embeddings and the output head take instead, as they suffer most."""
    from_bitsandbytes: bool = False

    @property
    def packed(self) -> bool:
        return self.dtype is None

    @property
    def native(self) -> bool:
        """Whether it is packed for our own kernels."""
        return self.packed and not self.from_bitsandbytes


FORMATS = {
    format.name: format
    for format in (
        Format("fp32", torch.float32),
        Format("fp16", torch.float16),
        Format("bf16", torch.bfloat16),
        Format("int8"),
        Format("q4", for_tables="int8"),
        Format("q4_min", for_tables="int8"),
        Format("nf4", for_tables="int8", from_bitsandbytes=True),
    )
}
# Nobody asks for these, but a weight that has one is offloaded and saved as it is.
STORED_FORMATS = FORMATS | {
    "fp64": Format("fp64", torch.float64),
    "fp4": Format("fp4", from_bitsandbytes=True),
}
FLOAT_FORMATS = {format.dtype: format for format in STORED_FORMATS.values() if format.dtype}


def find_format(name: object) -> Format:
    """The format that a caller named."""
    if isinstance(name, str) and name.lower() in FORMATS:
        return FORMATS[name.lower()]
    raise FormatError(f"{name!r} is not a format. Choose one of {', '.join(FORMATS)} or auto.")
