"""Where each name in `torch_tiers.__all__` is defined."""

# ruff: noqa: F401

from torch_tiers.api import (
    evaluate,
    from_pretrained,
    load,
    load_tokenizer,
    materialize,
    offload,
    optimize,
    plan,
    quantize,
    report,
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
from torch_tiers.tiers.module.report import Report
from torch_tiers.tiers.plan.forecast import Plan
from torch_tiers.tiers.plan.policies import Hybrid, KeepOnGpu, OffloadToDisk, OffloadToRam, Smart
from torch_tiers.tiers.streamed.tensor import StreamedTensor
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
