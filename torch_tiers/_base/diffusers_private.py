"""Every private name of diffusers that the package uses. Each raises when it is gone.

Importing this does not import diffusers.
"""

from __future__ import annotations

import sys
from typing import Any

CLASS_KEY = "_class_name"
"""Where a config of diffusers names its class."""


def is_pipeline(value: object) -> bool:
    loaded = sys.modules.get("diffusers.pipelines.pipeline_utils")
    return loaded is not None and isinstance(value, loaded.DiffusionPipeline)


def is_model(value: object) -> bool:
    """Whether it is a model that can be built again from its config."""
    loaded = sys.modules.get("diffusers.models.modeling_utils")
    is_theirs = loaded is not None and isinstance(value, loaded.ModelMixin)
    return is_theirs and "_internal_dict" in vars(value)


def is_model_class(kind: object) -> bool:
    loaded = sys.modules.get("diffusers.models.modeling_utils")
    return loaded is not None and isinstance(kind, type) and issubclass(kind, loaded.ModelMixin)


def from_original_names(model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """The tensors of a single file as the model has them, by diffusers' own conversion."""
    from diffusers.loaders import single_file_model as theirs

    name = theirs._get_single_file_loadable_mapping_class(type(model))
    if name is None or model.state_dict().keys() <= tensors.keys():
        return tensors
    convert = theirs.SINGLE_FILE_LOADABLE_CLASSES[name]["checkpoint_mapping_fn"]
    return dict(convert(config=dict(model.config), checkpoint=tensors))


def rename_old_keys(model: Any, tensors: dict[str, Any]) -> None:
    """Attention blocks of early checkpoints have other names."""
    model._fix_state_dict_keys_on_load(tensors)


def stays_float32(model: Any, name: str) -> bool:
    kept = model._keep_in_fp32_modules or ()
    return any(part in name.split(".") for part in ([kept] if isinstance(kept, str) else kept))


def set_origin(model: Any, name: str) -> None:
    model.register_to_config(_name_or_path=name)
