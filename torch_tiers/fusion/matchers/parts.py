"""Reads the children and tensors of a module."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch import nn

from torch_tiers._base.torch_private import child_table, tensor_tables
from torch_tiers.fusion.not_fusable import NotFusable


def parts_of(module: nn.Module) -> dict[str, Any]:
    """The children that do something in inference."""
    idle = nn.Dropout, nn.Identity, type(None)
    return {name: part for name, part in child_table(module).items() if type(part) not in idle}


def tensors_of(module: nn.Module) -> dict[str, Any]:
    """Its own parameters and buffers."""
    tables = tensor_tables(module)
    return {name: value for table in tables for name, value in table.items() if value is not None}


def find(parts: Collection[str], *names: str) -> str | None:
    return next((name for name in names if name in parts), None)


def expect(module: nn.Module, parts: Collection[str | None], tensors: Collection[str] = ()) -> None:
    """Raises if the module has a part or a tensor beyond these."""
    if parts_of(module).keys() - set(parts) or tensors_of(module).keys() - set(tensors):
        raise NotFusable(f"{type(module).__name__} has other parts than the pattern")
