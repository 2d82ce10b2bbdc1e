"""Notices when the modules that were probed are changed or hooked."""

from __future__ import annotations

import itertools
from collections.abc import Sized
from operator import attrgetter, is_, itemgetter
from typing import Any

from torch import nn

from torch_tiers._base.mixins import original_class
from torch_tiers._base.torch_private import child_table, forward_hook_tables
from torch_tiers._base.transformers_private import ATTENTION_KEY, CAPTURING_HOOKS_MODULE
from torch_tiers.decode import linear

_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.ParameterDict
_SETTING_TYPES = bool, int, float, str, tuple, type(None)
_forward_of = attrgetter("forward")
_is_training = itemgetter("training")


class Entries:
    """Whether some entries of dictionaries are the same objects, and some containers as long.

    It is asked at every call, so its loops run in C.
    """

    def __init__(self, entries: list[tuple[dict[str, Any], str]], containers: list[Sized]) -> None:
        self._tables = [table for table, _ in entries]
        self._names = [name for _, name in entries]
        self._values = [*map(dict.get, self._tables, self._names)]
        self._containers, self._lengths = containers, [*map(len, containers)]

    def are_unchanged(self) -> bool:
        values = map(dict.get, self._tables, self._names)
        return all(map(is_, values, self._values)) and self._lengths == [
            *map(len, self._containers)
        ]


class Watch:
    """Whether all inside a module is as it was.

    It holds the parts but not the module, which holds it, so that no cycle keeps weights alive.
    """

    def __init__(self, module: nn.Module) -> None:
        inside = [part for part in module.modules() if part is not module]
        self._parts = parts = [part for part in inside if type(part) not in _CONTAINERS]
        self._classes = list({original_class(part) for part in (module, *parts)})
        self._hook_tables = list(
            {id(table): table for part in parts for table in forward_hook_tables(part)}.values()
        )
        tables = [table for part in (module, *inside) if (table := child_table(part))]
        entries = [(table, name) for table in tables for name in table]
        entries += [(vars(part), name) for part in parts for name in ("forward", *_settings(part))]
        configs = (vars(part).get("config") for part in (module, *parts))
        for config in {id(each): each for each in configs if hasattr(each, "__dict__")}.values():
            entries += [(vars(config), name) for name in (ATTENTION_KEY, *_settings(config))]
        self._entries = Entries(entries, [*tables])
        self._own_names = _settings(module)
        self._trainable = [vars(part) for part in parts if _differs_in_training(part)]
        self._state = list(self._read(module))

    def _read(self, module: nn.Module) -> itertools.chain[object]:
        return itertools.chain(
            map(type, self._parts),
            map(_forward_of, self._classes),
            map(module.__dict__.get, self._own_names),
        )

    def is_unchanged(self, module: nn.Module) -> bool:
        return self._entries.are_unchanged() and all(map(is_, self._read(module), self._state))

    def has_training_part(self) -> bool:
        return any(map(_is_training, self._trainable))

    def has_hooks(self) -> bool:
        return has_hooks(self._hook_tables)


def has_hooks(tables: list[dict[int, Any]]) -> bool:
    """transformers' own hooks stay once installed, and are idle until outputs are wanted."""
    if not any(tables):
        return False
    hooks = itertools.chain.from_iterable(table.values() for table in tables)
    return any(getattr(hook, "__module__", None) != CAPTURING_HOOKS_MODULE for hook in hooks)


def _settings(part: object) -> list[str]:
    """Of a module or a config."""
    if isinstance(part, nn.Module) and linear.is_linear(part):
        return []
    public = ((k, v) for k, v in vars(part).items() if k[0] != "_" and k != "training")
    return [name for name, value in public if isinstance(value, _SETTING_TYPES) or name == "config"]


def _differs_in_training(part: nn.Module) -> bool:
    """Such as attention, which then drops out. Norms, products and activations do the same."""
    if isinstance(part, nn.Dropout):
        return part.p > 0
    return bool(child_table(part)) and not linear.is_linear(part)
