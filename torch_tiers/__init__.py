"""Run and train PyTorch models in less memory than they need.

import torch_tiers as tt

model = tt.from_pretrained("HuggingFaceTB/SmolLM2-1.7B-Instruct", format="q4", ram="512MiB")
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch_tiers import api as _api
from torch_tiers.api import (
    evaluate,
    from_pretrained,
    load,
    materialize,
    offload,
    optimize,
    plan,
    quantize,
    save,
)
from torch_tiers.errors import BudgetError, FormatError, StorageError, TiersError, TiersWarning
from torch_tiers.hardware import Hardware, detect
from torch_tiers.memory.allocator import caching_allocator
from torch_tiers.memory.caches import empty_cache
from torch_tiers.memory.events import trace
from torch_tiers.memory.pool import MemoryPool
from torch_tiers.quality.metrics import Quality
from torch_tiers.quant import QuantizedTensor
from torch_tiers.tiers.forecast import Plan
from torch_tiers.tiers.policies import Hybrid, KeepOnGpu, OffloadToDisk, OffloadToRam, Smart
from torch_tiers.tiers.reporting import Report, report
from torch_tiers.tiers.streamed import StreamedTensor
from torch_tiers.training import (
    AdamW,
    Adaptive,
    EveryN,
    LargeLayersOnly,
    NoCheckpoint,
    RecomputeAll,
    checkpoint,
    estimate_checkpointing,
    training_step,
)

if TYPE_CHECKING:
    from torch_tiers.integrations.huggingface.quantizer import TiersConfig as TiersConfig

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


def __getattr__(name: str) -> Any:
    # Importing transformers' registry takes seconds, so it waits for the first use.
    if name != "TiersConfig":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _api.require_transformers(name)
    from torch_tiers.integrations.huggingface.quantizer import TiersConfig

    return TiersConfig
