"""Models of any family with random packed weights, made without ever holding their floats."""

import functools

import accelerate
import torch
import transformers
from random_llama import DTYPE, _packed_bytes

from torch_tiers.integrations.huggingface import patches
from torch_tiers.quant import parameters
from torch_tiers.quant.blob import MemoryBlob
from torch_tiers.quant.selection import select
from torch_tiers.quant.tensor import wrap
from torch_tiers.quant.weight import Record, Weight


def packed_model(class_name, settings, format="q4", *, shares_bytes=False):
    """With `shares_bytes`, weights of one shape have one memory. That is only for saving."""
    model_class = getattr(transformers, class_name)
    with torch.inference_mode(False), accelerate.init_empty_weights():
        model = model_class._from_config(model_class.config_class(**settings), dtype=DTYPE).eval()
    slots = parameters.slots(model)
    layouts = select(model, slots, format).layouts
    packed_bytes = functools.cache(_packed_bytes) if shares_bytes else _packed_bytes
    for slot in slots:
        old = slot.tensor
        if (layout := layouts.get(slot.name)) is not None:
            blob = MemoryBlob(packed_bytes(layout), layout.panel_bytes)
            new = wrap(Weight(layout, blob, Record(slot.name, old.nbytes), fixed=True), old.dtype)
        elif old.ndim == 1:
            new = torch.ones(old.shape, dtype=old.dtype)
        else:
            new = (torch.randn(old.shape) / 50).to(old.dtype)
        new = torch.nn.Parameter(new, requires_grad=False)
        for holder, attribute in slot.holders:
            setattr(holder, attribute, new)
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):  # DeepSeek V4 looks some picks up by the token.
            table.copy_(
                torch.rand(len(table), model.config.n_routed_experts).topk(table.shape[1])[1]
            )
    patches.apply(model)
    return model
