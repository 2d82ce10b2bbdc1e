"""Folding the stored parts of quantized weights, so that none is dropped unnoticed."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.errors import FormatError, StorageError

REMEDY = "Load the model that it was made from."

# These only say how to round activations and the KV cache. Leaving that out loses nothing.
_FOR_ACTIVATIONS = re.compile(
    r"(.*?)[._](input|output|activation|qscale)_(scale|zero_point|global_scale|scale_ub|act)"
)
_FOR_THE_CACHE = re.compile(
    r"\.(q|k|v|kv|prob)_(scale|zero_point|global_scale)$|\.[kv]_proj\.[kv]_bias$"
)
_CHANGES_VALUES = re.compile(r"scale|zero|offset|g_idx|lora", re.IGNORECASE)
_OF_A_WEIGHT = re.compile(r"\.(weight_(scale|zero_point|packed)\w*|scales|qzeros|pre_quant_scale)$")


class Parts:
    """A checkpoint's tensors, out of which an importer takes the parts of each weight."""

    def __init__(self, tensors: Mapping[str, LazyTensor]) -> None:
        self.left = dict(tensors)
        self.folded: dict[str, LazyTensor] = {}

    def before(self, suffix: str) -> list[str]:
        """What precedes `suffix` in each name that ends with it."""
        return [name.removesuffix(suffix) for name in self.left if name.endswith(suffix)]

    def take(self, name: str, *dtypes: torch.dtype, ndim: Iterable[int] = (2,)) -> LazyTensor:
        """A part that must be there, in one of `dtypes` or else in floats."""
        if (tensor := self.left.pop(name, None)) is None:
            raise StorageError(f"The checkpoint lacks {name}. Fetch it again.")
        is_known = tensor.dtype in dtypes if dtypes else tensor.is_floating_point()
        if not is_known or tensor.ndim not in ndim or not tensor.numel():
            raise unread(f"{name} is {tensor.dtype} of shape {tuple(tensor.shape)}")
        return tensor

    def finish(self) -> dict[str, LazyTensor]:
        """Every weight by name. Raises if a tensor is left that would change what one means."""
        modules = {name.rpartition(".")[0] for name in self.folded}
        weights = self.left.keys() | self.folded.keys()
        kept = {name: x for name, x in self.left.items() if not _is_for_rounding(name, weights)}
        for name in kept:
            module, _, leaf = name.rpartition(".")
            if _OF_A_WEIGHT.search(name) or (module in modules and _CHANGES_VALUES.search(leaf)):
                raise unread(f"The checkpoint has {name}")
        return kept | self.folded


@dataclass(frozen=True)
class Packing:
    """How the names end under which a kind of checkpoint stores a weight that it renames."""

    codes: str
    weight: str
    needs: tuple[str, ...]


def weight_names(stored: Iterable[str], packing: Packing | None) -> set[str]:
    """At least those that an importer would give. Raises if the names show that it would."""
    names = set(stored)
    if smoothing := [name for name in names if name.endswith(".pre_quant_scale")]:
        raise unread(f"The checkpoint has {min(smoothing)}")
    if packing is None:
        return names
    starts = [name.removesuffix(packing.codes) for name in names if name.endswith(packing.codes)]
    if missing := {start + end for start in starts for end in packing.needs} - names:
        raise StorageError(f"The checkpoint lacks {min(missing)}. Fetch it again.")
    return names | {start + packing.weight for start in starts}


def _is_for_rounding(name: str, weights: Collection[str]) -> bool:
    """An activation's scale is named after a weight. A model's own parameter may end alike."""
    if match := _FOR_ACTIVATIONS.fullmatch(name):
        return match[1] in weights or f"{match[1]}.weight" in weights or match[1].endswith("attn")
    return _FOR_THE_CACHE.search(name) is not None


def unread(what: str) -> FormatError:
    return FormatError(f"{what}, which torch_tiers does not read. {REMEDY}")


def listed(quantization: Mapping[str, Any], *keys: str) -> list[str]:
    """The names under any of `keys`."""
    found = [quantization.get(key) or [] for key in keys]
    if not all(isinstance(x, list) and all(isinstance(name, str) for name in x) for x in found):
        raise StorageError(f"In quantization_config, {keys[0]} is not a list of names.")
    return [name for names in found for name in names]


def matches(pattern: str, name: str) -> bool:
    """Whether a config's regular expression matches the start of `name`."""
    try:
        return re.match(pattern, name) is not None
    except re.error as error:
        raise StorageError(f"In quantization_config, {pattern!r} is not valid: {error}.") from error


def is_left_float(quantization: Mapping[str, Any], module: str) -> bool:
    """Whether the config exempts the module, or one that it is in."""
    keys = "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"
    patterns = (re.escape(name).replace(r"\*", ".*") for name in listed(quantization, *keys))
    return any(matches(rf"(.*\.)?{pattern}(\.|$)", module) for pattern in patterns)
