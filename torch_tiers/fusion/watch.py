"""Notices when the modules that were probed, or their code, are changed or hooked."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sized
from operator import is_, itemgetter
from typing import Any

from torch import Tensor, nn
from transformers import cache_utils

from torch_tiers._base.code_reach import Reach
from torch_tiers._base.mixins import original_class
from torch_tiers._base.torch_private import child_table, forward_hook_tables
from torch_tiers._base.transformers_private import CAPTURING_HOOKS_MODULE
from torch_tiers.fusion import linear
from torch_tiers.kv.paged_cache import CompressedLayer

_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.ParameterDict
_SETTING_TYPES = bool, int, float, str, tuple, type(None)
_INHERITED_STATE = frozenset(vars(nn.Module()))
# A program writes to these caches itself, in place of their `update`.
_CACHES = (
    *(cache_utils.DynamicCache, cache_utils.DynamicSlidingWindowLayer),
    *(cache_utils.StaticCache, cache_utils.StaticSlidingWindowLayer),
    *(cache_utils.LinearAttentionLayer, cache_utils.LinearAttentionAndFullAttentionLayer),
    CompressedLayer,
)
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
    """Whether all inside a module, and all the code that it may run, is as it was.

    It holds the parts but not the module, which holds it, so that no cycle keeps weights alive.
    """

    def __init__(
        self,
        module: nn.Module,
        within: Iterable[nn.Module] | None = None,
        describe: Callable[[Any], str] | None = None,
    ) -> None:
        """`within` are the modules to watch, if not all that it has. `Reach` takes `describe`."""
        inside = [part for part in within or module.modules() if part is not module]
        self._parts = parts = [part for part in inside if type(part) not in _CONTAINERS]
        self._hook_tables = list(
            {id(table): table for part in parts for table in forward_hook_tables(part)}.values()
        )
        found = (vars(part).get("config") for part in (module, *parts))
        configs = list({id(each): each for each in found if hasattr(each, "__dict__")}.values())
        # A `forward` on the module itself is around its fused one, and runs either way.
        own = {name: value for name, value in vars(module).items() if name != "forward"}
        states = [vars(each) for each in (*parts, *configs)]
        classes = dict.fromkeys([original_class(module), *map(type, (*parts, *configs)), *_CACHES])
        self.reach = reach = Reach(classes, [own, *states], strings_in([own, *states]), describe)
        is_patched = any("forward" in vars(part) for part in parts)
        self.users_code = "a forward inside the block is patched" if is_patched else reach.foreign
        self.objection = self.users_code or _objection(module, parts, reach)
        """Why no program may stand for the module, whatever a probe says, or empty."""
        tables = [table for part in (module, *inside) if (table := child_table(part))]
        entries = [(table, name) for table in tables for name in table]
        entries += [(vars(part), name) for part in parts for name in _settings(part, reach)]
        entries += [(vars(config), name) for config in configs for name in vars(config)]
        # Settings such as `rope_parameters` can also be changed in place.
        read = [vars(part)[name] for part in (module, *parts) for name in _settings(part, reach)]
        read += [vars(config)[name] for config in configs for name in reach.names & {*vars(config)}]
        self._collections = [
            each.values() if type(each) is dict else each
            for each in read
            if type(each) in (dict, list)
        ]
        self._entries = Entries(entries, [*tables, *states, *self._collections])
        self._own_names, self._own_count = _settings(module, reach), len(vars(module))
        self._trainable = [vars(part) for part in parts if _differs_in_training(part)]
        self._state = list(self._read(module))

    def _read(self, module: nn.Module) -> itertools.chain[object]:
        return itertools.chain(
            map(type, self._parts), map(module.__dict__.get, self._own_names), *self._collections
        )

    def is_unchanged(self, module: nn.Module) -> bool:
        return (
            len(vars(module)) == self._own_count
            and self._entries.are_unchanged()
            and all(map(is_, self._read(module), self._state))
            and self.reach.is_unchanged()
        )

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


def strings_in(states: Iterable[dict[str, Any]]) -> frozenset[str]:
    """The settings that may name an entry of a registry, such as "sdpa" or "silu"."""
    return frozenset(value for state in states for value in state.values() if type(value) is str)


def _objection(module: nn.Module, parts: list[nn.Module], reach: Reach) -> str:
    for part in module, *parts:
        if "weight" in vars(part) or isinstance(vars(part).get("bias"), Tensor):
            return "a weight or a bias is no parameter"
        for name in _settings(part, reach):
            # A program holds settings as numbers, and would miss a change in place.
            if isinstance(vars(part)[name], Tensor):
                return f"{type(part).__name__}.{name} is a tensor, but no parameter or buffer"
    return ""


def _settings(part: nn.Module, reach: Reach) -> list[str]:
    """Its attributes that the code or a matcher may read."""
    state = {name: value for name, value in vars(part).items() if name not in _INHERITED_STATE}
    if linear.is_linear(part):  # An adapter's switches need no new probe.
        return [name for name, value in state.items() if callable(value)]
    return [
        name
        for name, value in state.items()
        if name in reach.names or (name[0] != "_" and isinstance(value, _SETTING_TYPES))
    ]


def _differs_in_training(part: nn.Module) -> bool:
    """Such as attention, which then drops out. Norms, products and activations do the same."""
    if isinstance(part, nn.Dropout):
        return part.p > 0
    return bool(child_table(part)) and not linear.is_linear(part)
