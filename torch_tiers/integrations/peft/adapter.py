"""Reading the folder that peft writes for a LoRA or DoRA adapter."""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from torch_tiers._base.paths import PathLike, as_path
from torch_tiers.errors import FormatError, StorageError
from torch_tiers.integrations.peft.base_tag import read_tag

_PREFIX = "base_model.model."
_PARTS = {
    "lora_A.weight": "down",
    "lora_B.weight": "up",
    "lora_B.bias": "bias",
    "lora_embedding_A": "down",
    "lora_embedding_B": "up",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
}
# With these the adapter is not a sum with the weights, and its tensors' names do not show it.
_UNMERGEABLE = (
    "alora_invocation_tokens",
    "arrow_config",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
# Other starts, such as PiSSA's, move a part of the weights into the adapter.
_STARTS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_WAY_OUT = "Use peft's merge_and_unload on a model from from_pretrained with a float format."


@dataclass(frozen=True)
class LowRank:
    """A layer's weight gains `scale * up @ down`. With a `magnitude`, it then takes that norm."""

    scale: float
    down: torch.Tensor
    up: torch.Tensor
    bias: torch.Tensor | None = None
    magnitude: torch.Tensor | None = None


@dataclass(frozen=True)
class Adapter:
    """`updates` are by module. `whole` holds the tensors that replace the model's, by name."""

    folder: Path
    updates: dict[str, LowRank]
    whole: dict[str, torch.Tensor]
    copied_modules: tuple[str, ...]
    base_format: str | None
    """What the base was packed in while the adapter trained, if its folder says so."""

    @classmethod
    def open(cls, adapter_folder: PathLike) -> Adapter:
        folder = as_path(adapter_folder)
        config, tensors = _read(folder)
        _check_kind(config, folder)
        parts: dict[str, dict[str, torch.Tensor]] = {}
        whole = {}
        for key, tensor in tensors.items():
            holder, marker, rest = key.removeprefix(_PREFIX).partition(".lora_")
            if not marker:
                whole[holder.replace(".base_layer.", ".")] = tensor
            elif (part := _PARTS.get(f"lora_{rest}")) is None:
                raise FormatError(f"{key} in {folder} is not part of LoRA or DoRA. {_WAY_OUT}")
            elif not tensor.isfinite().all():
                raise FormatError(f"{key} in {folder} holds NaN or infinity. Use an earlier one.")
            else:
                parts.setdefault(holder, {})[part] = tensor.float()
        updates = {name: _low_rank(name, each, config, folder) for name, each in parts.items()}
        copied = tuple(config.get("modules_to_save") or ())
        return cls(folder, updates, whole, copied, read_tag(folder))

    def is_copy(self, name: str) -> bool:
        """Whether the tensor belongs to one of peft's `modules_to_save`."""
        return any(f"{module}." in name for module in self.copied_modules)


def _read(folder: Path) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    path = folder / "adapter_config.json"
    try:
        config = dict(json.loads(path.read_text(encoding="utf-8")))
        path = folder / "adapter_model.safetensors"
        if not path.exists() and path.with_suffix(".bin").exists():
            path = path.with_suffix(".bin")
            return config, torch.load(path, "cpu", weights_only=True)
        return config, load_file(path)
    except (OSError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
        raise StorageError(
            f"{path} cannot be read ({error}). Name a folder that peft's save_pretrained wrote."
        ) from error


def _check_kind(config: dict[str, Any], folder: Path) -> None:
    reasons = [name for name in _UNMERGEABLE if config.get(name)]
    if config.get("peft_type") != "LORA":
        reasons.insert(0, f"peft_type={config.get('peft_type')!r}")
    if (
        str(start := config.get("init_lora_weights", True)).lower()
        not in _STARTS_THAT_KEEP_THE_BASE
    ):
        reasons.append(f"init_lora_weights={start!r}")
    if reasons:
        raise FormatError(
            f"The adapter in {folder} has {reasons[0]}, so it is not plain LoRA or DoRA. {_WAY_OUT}"
        )


def _low_rank(
    name: str, parts: dict[str, torch.Tensor], config: dict[str, Any], folder: Path
) -> LowRank:
    wanted = {"down", "up", *["magnitude"] * bool(config.get("use_dora"))}
    if not wanted <= parts.keys() or parts["up"].shape[1:2] != parts["down"].shape[:1]:
        raise StorageError(f"The adapter in {folder} has only a part of its tensors for {name}.")
    if "bias" in parts and "magnitude" in parts:
        raise FormatError(f"The adapter in {folder} has both lora_bias and DoRA. {_WAY_OUT}")
    patterns = config.get("alpha_pattern") or {}
    matches = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", name))
    alpha, rank = next(matches, config.get("lora_alpha")), len(parts["down"])
    if not isinstance(alpha, int | float):
        raise StorageError(f"The config of the adapter in {folder} has no lora_alpha.")
    return LowRank(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank), **parts)
