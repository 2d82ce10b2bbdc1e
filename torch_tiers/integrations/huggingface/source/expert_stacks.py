"""Stacks for the experts that a quantizer has stored one by one.

Quantizers take only linear layers, so they cut a stack into those. transformers joins them again
only for the models whose float checkpoints have them apart too.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from torch_tiers._base import transformers_private
from torch_tiers.errors import StorageError

MATRICES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
"""Those of one expert that make a slice of each stack."""

_SINGLE = re.compile(r"(.*experts)\.(\d+)\.(gate|up|down)_proj\.weight")


def experts_to_stack(model: Any) -> Any:
    """One of its modules of experts, if they are only such stacks and nothing else joins them."""
    own = (x for x in model.modules() if dict(x.named_parameters()).keys() == MATRICES.keys())
    found = next((x for x in own if x.down_proj.ndim == 3), None)
    return None if found is None or transformers_private.joins_experts(model) else found


def parts_of_stacks(model: Any, names: Iterable[str]) -> dict[str, list[list[str]]]:
    """By the name of each stack that is to be made, the names of each expert's matrices."""
    names, counts = set(names), defaultdict[str, int](int)
    for match in filter(None, map(_SINGLE.fullmatch, names)):
        counts[match[1]] += 1
    if not counts or experts_to_stack(model) is None:
        return {}
    found = {
        f"{module}.{stack}": [
            [f"{module}.{index}.{part}.weight" for part in parts] for index in range(-(-count // 3))
        ]
        for module, count in counts.items()
        for stack, parts in MATRICES.items()
    }
    if missing := {name for stack in found.values() for each in stack for name in each} - names:
        raise StorageError(f"The checkpoint lacks {min(missing)}. Fetch it again.")
    return found


def with_stacks(model: Any, stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """A checkpoint's tensors, with single experts joined and turned as the model has them."""
    if not (stacks := parts_of_stacks(model, stored)):
        return stored
    experts, found = experts_to_stack(model), dict(stored)
    (_, rows, cols), down = experts.gate_up_proj.shape, experts.down_proj.shape[1:]
    has_inputs_first = down == (cols // 2, rows)
    for name, singles in stacks.items():
        matrices = [[found.pop(part) for part in parts] for parts in singles]
        if len({matrix.shape for parts in matrices for matrix in parts}) > 1:
            raise StorageError(
                f"The experts of {name} differ in shape. Fetch the checkpoint again."
            )
        stack = torch.cat([torch.stack(same) for same in zip(*matrices, strict=True)], 1)
        found[name] = stack.mT if has_inputs_first else stack
    return found
