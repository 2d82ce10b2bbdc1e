"""Finds the parts of a module that are worth recomputing, from its structure alone."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from torch import nn

from torch_tiers._base.mixins import original_class

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


@dataclass(frozen=True)
class Block:
    """A module's forward, or the run of an `nn.Sequential`'s layers from `start` to `stop`."""

    module: nn.Module
    start: int | None = None
    stop: int | None = None


def find_blocks(module: nn.Module) -> list[Block]:
    """The members of the module's stacks of layers; failing that its parts; failing that itself."""
    found = [Block(member) for member in _stacked(module)] or _parts(module)
    return list(dict.fromkeys(found))


def has_forward(module: nn.Module) -> bool:
    """False for a module that only holds others."""
    return original_class(module).forward is not nn.Module.forward  # type: ignore[attr-defined]


def _stacked(module: nn.Module) -> list[nn.Module]:
    children = list(module.children())
    is_container, found = isinstance(module, _CONTAINERS), []
    repeated = _repeated(children) if is_container else set()
    for child in children:
        is_member = is_container and _is_composite(child)
        if is_member and (original_class(child) in repeated or not _holds_stack(child)):
            found.append(child)
        else:
            found += _stacked(child)
    return found


def _repeated(layers: list[nn.Module]) -> set[type]:
    """The classes whose layers repeat. Stages of growing width do not."""
    counts = Counter(
        (original_class(layer), sum(map(_size, layer.parameters()))) for layer in layers
    )
    return {kind for (kind, _), count in counts.items() if count > 1}


def _size(weight: nn.Parameter) -> int:
    return 0 if nn.parameter.is_lazy(weight) else weight.numel()


def _holds_stack(module: nn.Module) -> bool:
    for inner in module.modules():
        if isinstance(inner, _CONTAINERS):
            classes = [original_class(child) for child in inner.children() if _is_composite(child)]
            if len(set(classes)) < len(classes):
                return True
    return False


def _is_composite(module: nn.Module) -> bool:
    """Whether it likely runs several ops. One op saves only its input, as a recomputation would."""
    if not has_forward(module):
        return False
    if any(True for _ in module.children()):
        return True
    return _has_matrix(module) and not type(module).__module__.startswith("torch.")


def _has_matrix(module: nn.Module) -> bool:
    return any(weight.dim() > 1 for weight in module.parameters())


def _parts(module: nn.Module) -> list[Block]:
    if _is_chain(module):
        return _segments(module)
    inner = [child for child in module.children() if _is_composite(child)]
    only_wraps = len(inner) == 1 and len(list(module.children())) == 1
    found = []
    for child in inner:
        found += _parts(child) if only_wraps or _is_chain(child) else [Block(child)]
    return found or ([Block(module)] if has_forward(module) else [])


def _is_chain(module: nn.Module) -> bool:
    return original_class(module).forward is nn.Sequential.forward  # type: ignore[attr-defined]


def _segments(chain: nn.Module) -> list[Block]:
    """Runs of about √n weighted layers, which makes the inputs plus one run the smallest.

    A run starts at a layer with weights, since an activation may work in place on its input.
    """
    assert isinstance(chain, nn.Sequential)
    weighted = [index for index, layer in enumerate(chain) if _has_matrix(layer)]
    length = max(1, round(math.sqrt(len(weighted))))
    starts = [0, *weighted[length::length]]
    return [Block(chain, a, b) for a, b in zip(starts, [*starts[1:], None], strict=True)]
