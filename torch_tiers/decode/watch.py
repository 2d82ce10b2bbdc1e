"""Notices when the modules that were probed are changed or hooked."""

from __future__ import annotations

import itertools
from operator import attrgetter, is_, itemgetter

from torch import nn

from torch_tiers._base.mixins import original_class
from torch_tiers._base.torch_private import child_table, forward_hook_tables
from torch_tiers._base.transformers_private import (
    CAPTURING_HOOKS_MODULE,
)

_SETTINGS = (
    *("variance_epsilon", "eps", "residual_multiplier"),
    *("head_dim", "scaling", "layer_idx", "is_causal", "use_rope", "config"),
)
_forward_of = attrgetter("forward")
_is_training = itemgetter("training")


class Watch:
    """Whether all inside a module is as it was. It is asked at every call, so its loops run in C.

    It holds the parts but not the module, which holds it, so that no cycle keeps weights alive.
    """

    def __init__(self, module: nn.Module) -> None:
        self._parts = parts = [part for part in module.modules() if part is not module]
        self._classes = list({original_class(part) for part in (module, *parts)})
        self._hook_tables = list(
            {id(table): table for part in parts for table in forward_hook_tables(part)}.values()
        )
        entries = [(child_table(m), name) for m in (module, *parts) for name in child_table(m)]
        entries += [(vars(part), "forward") for part in parts]
        entries += [
            (vars(part), name) for part in parts for name in _SETTINGS if name in vars(part)
        ]
        self._tables = [table for table, _ in entries]
        self._names = [name for _, name in entries]
        self._own_names = [name for name in _SETTINGS if name in vars(module)]
        self._parents = [vars(part) for part in parts if child_table(part)]
        self._state = list(self._read(module))

    def _read(self, module: nn.Module) -> itertools.chain[object]:
        return itertools.chain(
            map(dict.get, self._tables, self._names),
            map(type, self._parts),
            map(_forward_of, self._classes),
            map(module.__dict__.get, self._own_names),
        )

    def is_unchanged(self, module: nn.Module) -> bool:
        return all(map(is_, self._read(module), self._state))

    def has_training_part(self) -> bool:
        """Such as attention, which then drops out. The pattern's leaves do the same in any mode."""
        return any(map(_is_training, self._parents))

    def has_hooks(self) -> bool:
        """transformers' own hooks stay once installed, and are idle until outputs are wanted."""
        if not any(self._hook_tables):
            return False
        hooks = itertools.chain.from_iterable(table.values() for table in self._hook_tables)
        return any(getattr(hook, "__module__", None) != CAPTURING_HOOKS_MODULE for hook in hooks)
