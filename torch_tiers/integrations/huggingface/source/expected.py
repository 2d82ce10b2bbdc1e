"""The weights of a quantized checkpoint as its config describes them, before any is downloaded."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.checkpoints.scaled import DECODED_FORMAT, Expected
from torch_tiers.errors import StorageError
from torch_tiers.integrations.huggingface.source import skeleton
from torch_tiers.integrations.huggingface.source.index_check import check_index
from torch_tiers.integrations.huggingface.source.model_source import Source
from torch_tiers.quant import parameters
from torch_tiers.quant.codecs import STORED_FORMATS
from torch_tiers.quant.layout import LEAST_COLS


def outline(source: Source, *, dtype: torch.dtype, model_class: Any = None) -> Any:
    """A model to plan with, from the checkpoint's own files only where that downloads nothing.

    Quantizers take the linear layers and experts, but for the output head and what they list.
    """
    if source.gguf is not None:
        tensors = source.gguf.tensors()
        return skeleton.build(source, dtype=dtype, model_class=model_class, tensors=tensors)
    expect = source.importer.expect
    if source.importer.is_quantized and (expect is None or source.has_weights_at_hand()):
        return skeleton.build(source, dtype=dtype, model_class=model_class)
    model = skeleton.outline(source, dtype=dtype, model_class=model_class)
    check_index(source, model, may_have_new_head=model_class is not None)
    if expect is None or source.quantization is None:
        return model
    names = {module: name for name, module in model.named_modules()}
    head = model.get_output_embeddings()
    for slot in parameters.slots(model):
        (holder, attribute), shape = slot.holders[0], slot.tensor.shape
        is_layer = isinstance(holder, (nn.Linear, Conv1D)) and len(shape) == 2
        is_stack = len(shape) == 3 and min(shape[1:]) >= LEAST_COLS
        if len(slot.holders) > 1 or holder is head or not (is_layer or is_stack):
            continue
        if (expected := expect(source.quantization, names[holder], len(shape))) is not None:
            is_transposed = expected.is_transposed or isinstance(holder, Conv1D)
            tensor = _stand_in(expected, shape, is_transposed).to(slot.tensor.dtype)
            setattr(holder, attribute, nn.Parameter(tensor))
    return model


def _stand_in(expected: Expected, shape: torch.Size, is_transposed: bool) -> torch.Tensor:
    stored = (*shape[:-2], shape[-1], shape[-2]) if is_transposed else shape
    values = LazyTensor.from_rows(stored, torch.float32, _unread)
    blocks = LazyTensor.from_rows(stored, torch.uint8, _unread) if expected.holder else None
    format = STORED_FORMATS[expected.holder or DECODED_FORMAT]
    tensor = values.coded(expected.kind, format, blocks)
    return tensor.mT if is_transposed else tensor


def _unread(start: int, stop: int) -> NoReturn:
    raise StorageError("This weight stands in for one that has not been downloaded.")
