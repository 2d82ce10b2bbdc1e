"""Writing a pipeline or a model of diffusers to a packed folder."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch

from torch_tiers._base import diffusers_private, transformers_private
from torch_tiers._base.paths import PathLike
from torch_tiers.checkpoints.packed import QUANT_METHOD
from torch_tiers.errors import TiersError
from torch_tiers.storage import staged_folder
from torch_tiers.tiers.module.save import contents_of, named_tensors
from torch_tiers.tiers.module.weights_file import WEIGHTS_NAME

_CONFIG = "config.json"
_LAST = WEIGHTS_NAME, "*_config.json", _CONFIG


def save_model(model: Any, folder: PathLike) -> None:
    with staged_folder(folder, _LAST) as staging:
        _write_model(model, staging)


def save_pipeline(pipeline: Any, folder: PathLike) -> None:
    """Each component gets a subfolder, as from diffusers."""
    components = {name: each for name, each in pipeline.components.items() if each is not None}
    for name, component in components.items():
        if getattr(component, "peft_config", None):
            raise TiersError(
                f"The pipeline's {name} holds an adapter, which its config cannot describe. Call "
                "unload_lora_weights() first, and load the adapter again over the saved pipeline."
            )
        if not hasattr(component, "save_pretrained"):
            kind = type(component).__name__
            raise TiersError(f"The pipeline's {name}, a {kind}, cannot be saved. Set it to None.")
    # An old tokenizer's files would win over the new one's. A model's config names its weights.
    stale = [name for name, each in components.items() if not isinstance(each, torch.nn.Module)]
    with staged_folder(folder, (*_LAST, pipeline.config_name), stale) as staging:
        for name, component in components.items():
            if diffusers_private.is_model(component):
                (staging / name).mkdir()
                _write_model(component, staging / name)
            elif transformers_private.is_model(component):
                _write_transformers_model(component, staging / name)
            else:
                component.save_pretrained(staging / name)
        pipeline.save_config(staging)


def _write_model(model: Any, folder: Path) -> None:
    """diffusers refuses a quantizer that it does not know, and so takes no older floats instead."""
    contents = contents_of(named_tensors(model), model)
    contents.write(folder / WEIGHTS_NAME)
    config = json.loads(model.to_json_string())
    config["quantization_config"] = {"quant_method": QUANT_METHOD, "version": contents.version}
    (folder / _CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")


def _write_transformers_model(model: Any, folder: Path) -> None:
    from torch_tiers.integrations.huggingface import export

    contents = contents_of(named_tensors(model), model)
    export.write_folder(model, contents, folder, None, model.dtype, packed=True, progress=False)
