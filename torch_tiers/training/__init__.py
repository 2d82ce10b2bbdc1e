"""Training in less memory: checkpointing, activation offload, the optimizer and the whole step."""

from torch_tiers.training.optim.adamw import AdamW
from torch_tiers.training.recompute.checkpoint import checkpoint
from torch_tiers.training.recompute.estimates import Estimate, estimate_checkpointing
from torch_tiers.training.recompute.strategies import (
    Adaptive,
    EveryN,
    LargeLayersOnly,
    NoCheckpoint,
    RecomputeAll,
    Strategy,
)
from torch_tiers.training.step import TrainingStep, training_step

__all__ = [
    "AdamW",
    "Adaptive",
    "Estimate",
    "EveryN",
    "LargeLayersOnly",
    "NoCheckpoint",
    "RecomputeAll",
    "Strategy",
    "TrainingStep",
    "checkpoint",
    "estimate_checkpointing",
    "training_step",
]
