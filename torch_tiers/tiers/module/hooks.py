"""Module hooks that tell the store when a pass begins and ends. Results never depend on them."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import nn

from torch_tiers._base.torch_private import view_base, without_subclass_functions
from torch_tiers.tiers.runtime.store import Store

HANDLES = "_tiers_hooks"
_WATCH = "_tiers_watch"


class _Watch:
    """A copy of a module shares its weights' store. A pickled one has none."""

    def __init__(self, store: Store | None, is_outermost: bool, plain_bytes: int = 0) -> None:
        self._store = None if store is None else weakref.ref(store)
        self._is_outermost = is_outermost
        self._plain_bytes = plain_bytes

    def store(self) -> Store | None:
        if self._store is None or torch.compiler.is_compiling() or torch.jit.is_tracing():
            return None
        return self._store()

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> None:
        if store := self.store():
            if torch.is_grad_enabled():
                store.expect_gradients(_trainable_bytes(module))
                if module.training:
                    store.expect_backward(_plain_bytes(module, store.device) - self._plain_bytes)
            store.enter_pass(self, self._is_outermost, lambda: _input_size(args, kwargs or {}))

    def leave(self, module: nn.Module, args: object, output: object) -> None:
        if store := self.store():
            has_run_out = output is None and isinstance(sys.exception(), torch.OutOfMemoryError)
            # A part leaves this to the module around it, which may be able to try again.
            if has_run_out and store.began_pass(self):
                store.recover()  # Any module may have state, so only its caller can try again.
            store.leave_pass(self, lambda: _kept_bytes(output))

    def __deepcopy__(self, memo: dict[int, Any]) -> _Watch:
        return self

    def __reduce__(self) -> Any:
        return _Watch, (None, False)


def _plain_bytes(module: nn.Module, device: torch.device) -> int:
    own = (p for p in module.parameters() if type(p) is nn.Parameter)
    return sum(p.nbytes for p in own if p.device == device and not p.is_sparse)


def _trainable_bytes(module: nn.Module) -> int:
    """In fp32, as an optimizer may hold them."""
    with without_subclass_functions():
        return 4 * sum(p.numel() for p in module.parameters() if p.requires_grad)


def _input_size(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """The elements that a call is given. A mask is left out, since it covers past tokens too."""
    inputs = (*args, *(value for name, value in kwargs.items() if "mask" not in name))
    return sum(each.numel() for each in inputs if isinstance(each, torch.Tensor))


def _kept_bytes(output: object) -> int | None:
    """The tensors in an output and in the objects that it holds, or None if they have a graph."""
    tensors, seen, waiting = [], set(), [output]
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, torch.Tensor):
            if each.grad_fn is not None:
                return None
            tensors.append(each)
        elif isinstance(each, (list, tuple)):
            waiting += each
        elif isinstance(each, Mapping):
            waiting += each.values()
        elif not callable(each) and not isinstance(each, ModuleType):
            waiting += getattr(each, "__dict__", {}).values()
    # Of a buffer such as a cache's, only the parts that are viewed need have been written.
    with without_subclass_functions():  # To be asked for its base, a lazy tensor would compute.
        viewed = {id(base) for each in tensors if (base := view_base(each)) is not each}
    return sum(each.numel() * each.element_size() for each in tensors if id(each) not in viewed)


def watch(module: nn.Module, store: Store) -> list[nn.Module]:
    """Hooks and returns the module, and the parts that are called alone, such as an encoder."""
    unwatch(module)
    parts = [child for child in module.children() if next(child.children(), None) is not None]
    for part in (module, *parts):
        if isinstance(part, (torch.jit.ScriptModule, nn.ModuleList, nn.ModuleDict)):
            continue
        watcher = _Watch(store, part is module, _plain_bytes(part, store.device))
        part.__dict__[_WATCH] = watcher
        part.__dict__[HANDLES] = (
            part.register_forward_pre_hook(watcher.enter, prepend=True, with_kwargs=True),
            part.register_forward_hook(watcher.leave, always_call=True),
        )
    return [part for part in (module, *parts) if _WATCH in part.__dict__]


def run_before(module: nn.Module, hook: Callable[[nn.Module, Any, Any], None]) -> None:
    """Calls `hook(module, args, kwargs)` before each forward, until `unwatch`."""
    handle = module.register_forward_pre_hook(hook, with_kwargs=True)
    module.__dict__[HANDLES] = (*module.__dict__.get(HANDLES, ()), handle)


def unwatch(module: nn.Module) -> None:
    """Removes our hooks from the module and everything in it."""
    for part in module.modules():
        part.__dict__.pop(_WATCH, None)
        for hook in part.__dict__.pop(HANDLES, ()):
            hook.remove()


def is_on_gpu(module: nn.Module) -> bool:
    """Whether the module itself is watched by a store on a GPU."""
    store = store_of(module)
    return store is not None and store.device.type != "cpu"


def recover(module: nn.Module) -> bool:
    """The module's GPU has run out of memory. True if weights have left it."""
    return (store := store_of(module)) is not None and store.recover()


def store_of(module: nn.Module) -> Store | None:
    watcher = module.__dict__.get(_WATCH)
    return None if watcher is None else watcher.store()


@contextmanager
def job(module: nn.Module) -> Iterator[None]:
    """This thread's passes in the block get one warning, at its end, for their highest peak."""
    if (store := store_of(module)) is None:
        yield
        return
    store.mark_job(True)
    try:
        yield
    finally:
        store.mark_job(False)
