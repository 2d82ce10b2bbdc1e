"""Changes what one module does by giving it a generated subclass, which can be taken away.

A mixin is a class at the top level of an importable module. It has no `__init__` and reaches the
original through `super()`. Its state belongs in the module's `__dict__`, and may be missing: a
slice of an `nn.Sequential` is a new instance of the same class.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from torch_tiers._base.pickling import reduce_module
from torch_tiers.errors import TiersError

_Recipe = tuple[type, tuple[type, ...]]

_RECIPE = "_tiers_recipe"
_generated: weakref.WeakValueDictionary[_Recipe, type] = weakref.WeakValueDictionary()


def add_mixin(module: nn.Module, mixin: type) -> None:
    """Puts `mixin` in front of the module's class and its earlier mixins, unless it is there.

    The class keeps its name and the signature of its `forward`, and the module still copies and
    pickles.

        class Doubled(nn.Module):
            def forward(self, *args, **kwargs):
                return 2 * super().forward(*args, **kwargs)

        add_mixin(layer, Doubled)
    """
    if not has_mixin(module, mixin):
        base, mixins = _recipe(type(module))
        module.__class__ = _subclass(base, (mixin, *mixins))


def view_with(module: nn.Module, mixin: type) -> Any:
    """Another object over the module's own attributes, which has `mixin` too."""
    base, mixins = _recipe(type(module))
    view = _new(base, (mixin, *mixins))
    object.__setattr__(view, "__dict__", vars(module))
    return view


def remove_mixin(module: nn.Module, mixin: type) -> None:
    """Takes `mixin` away if it is there. With the last one gone, the class is the original."""
    if not has_mixin(module, mixin):
        return
    if not can_remove_mixin(module, mixin):
        raise TiersError(
            f"Another library has subclassed this {type(module).__name__} since torch_tiers "
            "changed it, as fully_shard and parametrize do. Undo that first."
        )
    base, mixins = _recipe(type(module))
    module.__class__ = _subclass(base, tuple(other for other in mixins if other is not mixin))


def has_mixin(module: nn.Module, mixin: type) -> bool:
    """Whether the module has `mixin`."""
    return isinstance(module, mixin)


def can_remove_mixin(module: nn.Module, mixin: type) -> bool:
    """Whether the module has `mixin`, and no other library's subclass lies on top of it."""
    return mixin in _recipe(type(module))[1]


def mixins_of(module: nn.Module) -> tuple[type, ...]:
    """The mixins that can be taken from the module, newest first."""
    return _recipe(type(module))[1]


def original_class(module: nn.Module) -> type:
    """The class that the module would have without its mixins."""
    return _recipe(type(module))[0]


def _recipe(cls: type) -> _Recipe:
    return vars(cls).get(_RECIPE, (cls, ()))


def _subclass(base: Any, mixins: tuple[type, ...]) -> type:
    if not mixins:
        return base
    if (known := _generated.get((base, mixins))) is not None:
        return known

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        # Pickle finds a class by its name, and this one's name leads to the original.
        if (reduced := reduce_module(self, base)) is not None:
            return reduced
        _, _, *state = base.__reduce_ex__(self, max(protocol, 2))
        return (_new, (base, mixins), *state)

    # transformers looks up what a model can do by its class's module and name.
    namespace: dict[str, Any] = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__reduce_ex__": reduce,
        _RECIPE: (base, mixins),
    }
    if forwards := [vars(mixin)["forward"] for mixin in mixins if "forward" in vars(mixin)]:
        namespace["forward"] = _disguised(forwards[0], base.forward)
    cls = type(base)(base.__name__, (*mixins, base), namespace)
    _generated[base, mixins] = cls
    return cls


def _disguised(function: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    # Not `functools.wraps`: accelerate follows `__wrapped__` to its end, which skips the mixins.
    forward.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    forward.__doc__ = original.__doc__
    return forward


def _new(base: type, mixins: tuple[type, ...]) -> nn.Module:
    return object.__new__(_subclass(base, mixins))
