"""The memory that it takes to list a checkpoint which stores each expert by itself.

A stack of experts is one parameter of the model, but may be thousands of tensors in the files.
They are counted from the config, so that a plan and a load agree.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from torch_tiers._base import transformers_private
from torch_tiers.checkpoints.importers import Importer
from torch_tiers.integrations.huggingface.source.expert_stacks import MATRICES, experts_to_stack
from torch_tiers.quant.parameters import Slot

# Measured: its line in the header, its name, its lazy tensor, and transformers' work on it.
_BYTES_PER_TENSOR = 2560
# Codes, scales, zero points and the order of the groups.
_TENSORS_PER_QUANTIZED_MATRIX = 4
_KEY = "_tiers_tensors_per_matrix"
# Choosing formats plans one model many times.
_merged: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()


def note_importer(model: Any, importer: Importer) -> Any:
    """Returns the model. One that is not noted is taken to come from a checkpoint of floats."""
    if importer.is_quantized:
        # A kind that the config does not describe, such as our own, stores stacks whole.
        vars(model)[_KEY] = _TENSORS_PER_QUANTIZED_MATRIX if importer.expect else 0
    return model


def listing_bytes(model: Any, slots: Iterable[Slot]) -> int:
    """Python's heap keeps most of this after the load, so it is set aside for good."""
    stacks = [slot for slot in slots if slot.tensor.ndim == 3]
    if stacks and model not in _merged:
        _merged[model] = transformers_private.merged_stacks(model)
        if vars(model).get(_KEY) and experts_to_stack(model) is not None:
            _merged[model] = {stack: len(parts) for stack, parts in MATRICES.items()}
    merged = _merged.get(model, {})
    matrices = sum(len(s.tensor) * merged.get(s.name.rpartition(".")[2], 0) for s in stacks)
    return int(matrices * vars(model).get(_KEY, 1) * _BYTES_PER_TENSOR)
