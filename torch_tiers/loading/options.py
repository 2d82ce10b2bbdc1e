"""What the caller asks of a load. Every way into the loader builds one `LoadOptions`."""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_tiers import hardware
from torch_tiers._base.paths import PathLike
from torch_tiers.errors import FormatError, TiersError, option
from torch_tiers.kernels.kv_layout import KV_FORMATS
from torch_tiers.loading.corpus import Corpus
from torch_tiers.quant.codecs import FLOAT_FORMATS
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.selection import Formats, Skip, check_calibratable, check_formats
from torch_tiers.storage.prompt_cache import PromptCache
from torch_tiers.tiers.machine import BudgetOptions
from torch_tiers.tiers.plan.budget import Budget

DTYPE_OPTIONS = "dtype", "torch_dtype"
LEAST_BITS = 2.6
"""About the size of q2_k."""


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of `from_pretrained`, as the caller gave them.

    `format=None` asks for no conversion: each weight stays as the checkpoint stores it.
    """

    format: Formats | None = "auto"
    skip: Skip = ()
    calibration: Corpus | None = None
    bits: float | None = None
    batch: int = 1
    context: int = 1024
    kv_format: str | None = None
    prompt_cache: PromptCache | None = None
    speculate: bool = True
    draft: PathLike | None = None
    example: Any = None
    training: bool = False
    optimize: bool = True
    progress: bool | None = None
    model_class: type | None = None
    adapter: PathLike | None = None
    """The folder of an adapter, in place of one that the source holds."""
    limits: BudgetOptions = field(default_factory=BudgetOptions)
    hf_options: Mapping[str, Any] = field(default_factory=dict)
    allows: Callable[[str, Layout], bool] | None = None
    """Whether the weight of a name may have a packed layout, if a file to be written limits it."""

    @classmethod
    def of(cls, /, *, calibration: Any = None, **keywords: Any) -> LoadOptions:
        """From the keywords of `from_pretrained`. Those that are not ours are transformers'."""

        def take(kind: Any) -> dict[str, Any]:
            names = {each.name for each in dataclasses.fields(kind)}
            names -= {"limits", "hf_options", "allows"}
            return {name: keywords.pop(name) for name in names & keywords.keys()}

        size = keywords.pop("prompt_cache_size", None)
        keywords["prompt_cache"] = PromptCache.of(keywords.get("prompt_cache"), size)
        limits, own = BudgetOptions(**take(BudgetOptions)), take(cls)
        return cls(**own, calibration=Corpus.of(calibration), limits=limits, hf_options=keywords)

    @property
    def asked_dtype(self) -> Any:
        return next(filter(None, map(self.hf_options.get, DTYPE_OPTIONS)), None)

    def __post_init__(self) -> None:
        if self.format not in (None, "auto"):
            check_formats(self.format)
        if self.kv_format is not None and self.kv_format not in KV_FORMATS:
            raise FormatError(
                f"kv_format={self.kv_format!r} is not known. Choose from {', '.join(KV_FORMATS)}, "
                "or None for the activations' dtype."
            )
        if self.kv_format and self.training:
            raise FormatError(
                f"{option('kv_format=')} is for inference, as training keeps no cache. Drop it."
            )
        if self.draft is not None and not isinstance(self.draft, (str, os.PathLike)):
            raise TiersError(
                f"draft= takes a model's name or folder, not {type(self.draft).__name__}. "
                "Give a loaded model to generate, as assistant_model."
            )
        if self.draft is not None and not self.speculate:
            raise TiersError("draft= is of no use with speculate=False. Drop one.")
        if self.calibration is not None:
            check_calibratable(self.format)
        if self.bits is None:
            return
        if self.format != "auto":
            raise FormatError(
                f"{option('bits=')} is for {option('format', 'auto')}, not for {self.format!r}. "
                "Drop one."
            )
        if not isinstance(self.bits, numbers.Real) or not LEAST_BITS <= self.bits < math.inf:
            raise FormatError(
                f"{option('bits', self.bits)} is out of reach. With their scales, q2_k takes 2.6 "
                "bits a weight and int8 takes 8.5: ask for something in between."
            )


def activation_dtype(
    asked: Any, stored_dtype: torch.dtype, format: Formats | None, budget: Budget
) -> torch.dtype:
    """The checkpoint's dtype, unless fp32 is wanted or half precision would be slow."""
    if asked not in (None, "auto"):
        dtype = getattr(torch, asked, None) if isinstance(asked, str) else asked
        if dtype not in FLOAT_FORMATS:
            raise FormatError(f"dtype={asked!r} is not float32, bfloat16 or float16.")
        return dtype
    if isinstance(format, str) and format.lower() == "fp32":
        return torch.float32
    if budget.gpu_bytes:
        # float16 would be faster there, but a model that was trained in bfloat16 may overflow it.
        is_slow = stored_dtype == torch.bfloat16 and (budget.cuda_major or 8) < 8
    else:
        is_slow = stored_dtype not in hardware.fast_half_dtypes()
    return torch.float32 if stored_dtype.itemsize == 2 and is_slow else stored_dtype
