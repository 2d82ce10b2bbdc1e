"""Has a module that we have changed pickle as the plain module and its options.

Such a pickle names `new_module` and nothing else of this file. A copy keeps all that the module
has, since it shares its budget.
"""

from __future__ import annotations

import copy
import copyreg
import pkgutil
from collections.abc import Callable
from typing import Any

from torch import nn

# What the options are is known only to the layers above, which load when a module is pickled.
_OPTIONS = "torch_tiers.integrations.pickled_options"


def register(cls: type[nn.Module]) -> None:
    """For a class that we leave as it is. Instances that we have not changed pickle as before."""
    if cls.__reduce_ex__ is object.__reduce_ex__ and cls.__reduce__ is object.__reduce__:
        copyreg.dispatch_table.setdefault(cls, _reduce_unchanged_class)


def _reduce_unchanged_class(module: Any) -> Any:
    is_ours = pkgutil.resolve_name(f"{_OPTIONS}:is_ours")(module)
    return (is_ours and reduce_module(module, type(module))) or module.__reduce_ex__(2)


def reduce_module(module: nn.Module, plain_class: type) -> tuple[Any, ...] | None:
    """None if the class keeps its state in a form of its own."""
    state = module.__getstate__()
    return (new_module, (plain_class,), _State(module, state)) if type(state) is dict else None


class _State:
    """`copy` hands it to the new module as it is, and `pickle` as a pair of plain dicts."""

    def __init__(self, module: nn.Module, values: dict[str, Any]) -> None:
        self.module, self.values = module, values

    def __deepcopy__(self, memo: dict[int, Any]) -> _State:
        return _State(self.module, copy.deepcopy(self.values, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        split: Callable[..., Any] = pkgutil.resolve_name(f"{_OPTIONS}:split")
        return tuple, (list(split(self.module, dict(self.values))),)


def new_module(plain_class: type[nn.Module]) -> nn.Module:
    """An empty module, which applies its options once it has been given its state."""
    module = object.__new__(plain_class)

    def set_state(state: _State | tuple[dict[str, Any], dict[str, Any]]) -> None:
        del vars(module)["__setstate__"]
        if isinstance(state, _State):
            object.__setattr__(module, "__class__", type(state.module))
            module.__setstate__(state.values)
            return
        values, options = state
        module.__setstate__(values)
        if options:
            pkgutil.resolve_name(f"{_OPTIONS}:apply")(module, options)

    vars(module)["__setstate__"] = set_state
    return module
