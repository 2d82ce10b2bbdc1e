"""Run and train PyTorch models in less memory than they need.

import torch_tiers as tt

model = tt.from_pretrained("HuggingFaceTB/SmolLM2-1.7B-Instruct", format="q4", ram="512MiB")
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch_tiers._base import command, moved

# This lets `torch.load` take packed tensors, and changes nothing that torch does. All else waits
# for its first use. The command imports torch later, so that its help needs none.
if not command.is_starting():
    from torch_tiers.quant import QuantizedTensor

if TYPE_CHECKING:
    from torch_tiers.exports import *
    from torch_tiers.integrations.huggingface.tiers_config import TiersConfig as TiersConfig

__version__ = "0.1.0"

__all__ = [
    "AdamW",
    "Adaptive",
    "BudgetError",
    "EveryN",
    "FormatError",
    "Hardware",
    "Hybrid",
    "KeepOnGpu",
    "LargeLayersOnly",
    "MemoryPool",
    "NoCheckpoint",
    "OffloadToDisk",
    "OffloadToRam",
    "Plan",
    "Quality",
    "QuantizedTensor",
    "RecomputeAll",
    "Report",
    "Smart",
    "StorageError",
    "StreamedTensor",
    "TiersError",
    "TiersWarning",
    "caching_allocator",
    "checkpoint",
    "detect",
    "empty_cache",
    "estimate_checkpointing",
    "evaluate",
    "from_pretrained",
    "load",
    "load_tokenizer",
    "materialize",
    "offload",
    "optimize",
    "plan",
    "quantize",
    "report",
    "save",
    "trace",
    "training_step",
]

moved.answer_for_moved_modules()


def __getattr__(name: str) -> Any:
    if name not in (*__all__, "TiersConfig"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from torch_tiers import api, exports

    if name in __all__:
        return globals().setdefault(name, getattr(exports, name))
    # It is not among the others, since importing transformers' registry takes seconds.
    api.require_transformers(name)
    from torch_tiers.integrations.huggingface.tiers_config import TiersConfig

    return TiersConfig


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
