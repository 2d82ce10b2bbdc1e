"""Module hooks that tell the store when a pass begins and ends. Results never depend on them."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import nn

from torch_tiers.tiers.runtime.store import Store

_KEY = "_tiers_hooks"


class _Watch:
    """A copy of a module shares its weights' store. A pickled one has none."""

    def __init__(self, store: Store | None, is_outermost: bool, plain_bytes: int = 0) -> None:
        self._store = None if store is None else weakref.ref(store)
        self._is_outermost = is_outermost
        self._plain_bytes = plain_bytes

    def enter(self, module: nn.Module, args: object) -> None:
        if not torch.compiler.is_compiling() and self._store and (store := self._store()):
            if module.training and torch.is_grad_enabled():
                store.expect_backward(_plain_bytes(module, store.device) - self._plain_bytes)
            store.enter_pass(self, self._is_outermost)

    def leave(self, module: nn.Module, args: object, output: object) -> None:
        if not torch.compiler.is_compiling() and self._store and (store := self._store()):
            store.leave_pass(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Watch:
        return self

    def __reduce__(self) -> Any:
        return _Watch, (None, False)


def _plain_bytes(module: nn.Module, device: torch.device) -> int:
    own = (p for p in module.parameters() if type(p) is nn.Parameter)
    return sum(p.nbytes for p in own if p.device == device and not p.is_sparse)


def watch(module: nn.Module, store: Store) -> None:
    """Hooks the module, and the parts that are called by themselves, such as an encoder."""
    unwatch(module)
    parts = [child for child in module.children() if next(child.children(), None) is not None]
    for part in (module, *parts):
        if isinstance(part, (torch.jit.ScriptModule, nn.ModuleList, nn.ModuleDict)):
            continue
        watcher = _Watch(store, part is module, _plain_bytes(part, store.device))
        part.__dict__[_KEY] = (
            part.register_forward_pre_hook(watcher.enter, prepend=True),
            part.register_forward_hook(watcher.leave, always_call=True),
        )


def unwatch(module: nn.Module) -> None:
    """Removes our hooks from the module and everything in it."""
    for part in module.modules():
        for hook in part.__dict__.pop(_KEY, ()):
            hook.remove()
