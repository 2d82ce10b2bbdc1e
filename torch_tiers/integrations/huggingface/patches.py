"""What we change on a transformers model beside its weights, and how that is undone."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from torch_tiers.checkpoints.packed import QUANT_METHOD
from torch_tiers.integrations import model_methods
from torch_tiers.integrations.bitsandbytes import was_taken_over
from torch_tiers.integrations.huggingface import experts, mtp, on_gpu, scoring
from torch_tiers.integrations.huggingface.export import SavePretrained
from torch_tiers.integrations.peft import recording


def apply(module: torch.nn.Module) -> None:
    """Has each transformers model in `module` save, save adapters and run experts our way."""
    for model in module.modules():
        if isinstance(model, transformers.PreTrainedModel):
            recording.adapt(model, module)
            SavePretrained.install(model)
            on_gpu.adapt(model)
            mtp.drop_if_left_behind(model)
    experts.adopt(module)
    model_methods.adapt(module)


def remove(module: Any) -> None:
    """Undoes `apply`, and takes away the marks of a `TiersConfig`."""
    model_methods.release(module)
    experts.release(module)
    for model in module.modules():
        if SavePretrained.remove(model):
            recording.release(model)
            scoring.remove_chunked_scoring(model)
            method = getattr(model, "quantization_method", None)
            if method == QUANT_METHOD or (method and was_taken_over(model)):
                model.hf_quantizer.remove_quantization_config(model)
