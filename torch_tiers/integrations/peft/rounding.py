"""How the base was rounded while an adapter trained, as the adapter's folder tells it.

An adapter learns to offset the rounding of its base. Over weights that are rounded in another way,
or not at all, it gives another and worse model than the one that was trained.
"""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from torch_tiers._base.paths import PathLike, as_path
from torch_tiers.checkpoints.lazy_tensor import original_values
from torch_tiers.errors import FormatError, StorageError
from torch_tiers.quant.codecs import FORMATS
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.tensor import plain_values, whole_weight
from torch_tiers.storage import StoredFile
from torch_tiers.storage.temporary import temporary
from torch_tiers.tiers.module.weights_file import read_file

CONFIG_NAME = "adapter_config.json"
BASE_NAME = "adapter_base.safetensors"
FIELD, KEY = "auto_mapping", "torch_tiers"
"""Where the config has it. peft keeps any key in this field, and warns of a field that it lacks."""

_WEIGHTS_NAME = "adapter_model.safetensors"
_CARD_BYTES = 1 << 16
_SAMPLE_VALUES = 32
# What saving a weight in bfloat16 or int8 may change it by.
_ROUNDING = 0.02


@dataclass(frozen=True)
class Rounding:
    folder: Path
    format: str | dict[str, str] | None
    """As `from_pretrained` takes it. None is the checkpoint's own."""
    is_in_checkpoint: bool = False
    """Whether only a checkpoint that is quantized already has that rounding."""
    has_weights: bool = False
    """Whether the packed weights lie beside the adapter, since no format's name repeats them."""
    changed: tuple[str, list[float]] | None = None
    """A weight that had been written since the load, as by a merge, and its `first_values`."""

    @classmethod
    def read(cls, adapter_folder: PathLike) -> Rounding | None:
        """None if the folder does not say, as when plain peft has trained the adapter last."""
        folder = as_path(adapter_folder)
        field = read_config(folder).get(FIELD)
        if not isinstance(field, dict) or KEY not in field:
            return _from_card(folder)
        try:
            format = (entry := field[KEY])["format"]
            if "digest" in entry and entry["digest"] != _digest(folder):
                return None
            if format is not None and not isinstance(format, str):
                format = {name: each for each, names in format.items() for name in names}
            changed = None
            if "changed" in entry:
                name, values = entry["changed"]
                changed = str(name), [*map(float, values)]
            flags = entry["in_checkpoint"] is True, entry["weights"] is True
            return cls(folder, format, *flags, changed)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise StorageError(
                f"The entry {FIELD}.{KEY} in {folder / CONFIG_NAME} is damaged ({error!r}). Save "
                "the adapter again, or remove the entry to use the base as it is."
            ) from error

    def entry(self) -> dict[str, Any]:
        """What `read` finds in the config."""
        format: Any = self.format
        if isinstance(self.format, dict):
            format = {}
            for name, each in self.format.items():
                format.setdefault(each, []).append(name)
        return {
            "format": format,
            "in_checkpoint": self.is_in_checkpoint,
            "weights": self.has_weights,
        } | ({"changed": self.changed} if self.changed else {})

    def check_values(self, model: Any) -> None:
        """Refuses a base that lacks the change which the base of the training had."""
        name, wanted = self.changed or ("", [])
        if (tensor := dict(model.named_parameters(remove_duplicate=False)).get(name)) is None:
            return
        found = first_values(original_values(tensor))
        if len(found) != len(wanted) or math.dist(found, wanted) > _ROUNDING * math.hypot(*wanted):
            raise FormatError(
                f"The adapter in {self.folder} was trained over a model that had been changed "
                f"since it was loaded, as by merge_and_unload, and this base has another {name}. "
                "Name a folder that the changed model was saved or merged to as the base."
            )

    def check(self, is_quantized: bool) -> None:
        """Refuses a checkpoint from which the base of the training cannot be made."""
        if self.is_in_checkpoint and not is_quantized:
            base = read_config(self.folder).get("base_model_name_or_path") or "its base"
            raise FormatError(
                f"The adapter in {self.folder} was trained over quantized weights that cannot be "
                f"made again from these floats, and would give other answers. Name {base} if that "
                "is quantized. Otherwise convert the base with the options of the training, and "
                "name that folder."
            )

    def weights(self, layouts: Mapping[str, Layout]) -> dict[str, torch.Tensor]:
        """The packed weights beside the adapter that have these layouts. None is read yet."""
        if not self.has_weights:
            return {}
        if not (path := self.folder / BASE_NAME).is_file():
            raise StorageError(
                f"{path} is missing. It holds the rounded base that the adapter was trained over, "
                "so copy it along with the adapter."
            )
        return {
            name: tensor
            for name, tensor in read_file(StoredFile(path)).items()
            if (weight := whole_weight(tensor)) and weight.layout == layouts.get(name)
        }


def first_values(weight: torch.Tensor) -> list[float]:
    return plain_values(weight.detach()[:1].float()).flatten()[:_SAMPLE_VALUES].tolist()


def read_config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / CONFIG_NAME).read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise _unreadable(folder / CONFIG_NAME, error) from error


def read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    path = folder / _WEIGHTS_NAME
    try:
        if not path.exists() and path.with_suffix(".bin").exists():
            path = path.with_suffix(".bin")
            return torch.load(path, "cpu", weights_only=True)
        return load_file(path)
    except (OSError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
        raise _unreadable(path, error) from error


def sign(folder: Path) -> None:
    """Binds the entry to the adapter's present values, once both are saved.

    peft keeps the entry when it trains the adapter on, over a base of which that says nothing.
    """
    if not any((folder / _WEIGHTS_NAME).with_suffix(x).exists() for x in (".safetensors", ".bin")):
        return  # It is saved as a `variant`.
    config = read_config(folder)
    config[FIELD][KEY]["digest"] = _digest(folder)
    with temporary(folder) as path:
        path.write_text(json.dumps(config, indent=2), encoding="utf-8")
        path.replace(folder / CONFIG_NAME)


def _digest(folder: Path) -> str:
    """Of the low-rank factors in bfloat16, so that saving them again in that keeps it."""
    digest = hashlib.sha256()
    for name, tensor in sorted(read_tensors(folder).items()):
        if ".lora_" in name:
            digest.update(tensor.detach().bfloat16().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def _unreadable(path: Path, error: Exception) -> StorageError:
    return StorageError(
        f"{path} cannot be read ({error}). Name a folder that peft's save_pretrained wrote."
    )


def _from_card(folder: Path) -> Rounding | None:
    """Earlier releases left a tag in the README: a format, or `mixed` where none would do."""
    if not (folder / "README.md").is_file():
        return None
    with (folder / "README.md").open("rb") as card:
        found = re.search(rb"^- torch_tiers:(\w+)\s*$", card.read(_CARD_BYTES), re.M)
    if found is None:
        return None
    name = found[1].decode()
    return Rounding(folder, name) if name in FORMATS else Rounding(folder, None, True)
