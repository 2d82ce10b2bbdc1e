"""Finds all the code that calling some modules may run, without running any.

It starts at their `forward` and follows every name that the code mentions: in its globals, in the
modules that those hold, and in the classes and attributes of all the parts. So it also finds
branches that a probe would not take, and more than is ever called.
"""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import chain
from operator import attrgetter, call, is_, itemgetter
from pathlib import Path
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from torch import Tensor, nn

from torch_tiers._base import code_origin
from torch_tiers._base.torch_private import forward_hook_tables

_UNSPOKEN = (
    *("forward", "__call__", "_call_impl", "__getattr__", "__getattribute__", "__getitem__"),
    *("__add__", "__sub__", "__mul__", "__rmul__", "__truediv__", "__matmul__", "__neg__"),
)
"""Methods that run though no code names them."""
# Files with a model's arithmetic. What the libraries' other functions call is their plumbing.
_FOLLOWED = (
    *("torch/nn/functional.py", "torch/nn/modules/", "peft/tuners/", "transformers/models/"),
    *("transformers/activations.py", "transformers/cache_utils.py", "transformers/integrations/"),
    *("transformers/masking_utils.py", "transformers/modeling_rope_utils.py"),
    "transformers/pytorch_utils.py",
    # Our entry in the registry of experts calls their methods.
    "torch_tiers/integrations/huggingface/experts.py",
    "torch_tiers/_base/transformers_private.py",
)
_PLUMBING = "torch/nn/modules/module.py"
_INNER_NAMES: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((MethodType, staticmethod, classmethod), ("__func__",)),
    **dict.fromkeys((functools.partial, functools.partialmethod), ("func", "args", "keywords")),
    functools.cached_property: ("func",),
    property: ("fget",),
}
_EAGER = "eager"  # It is a default, which counts as registered only once someone registers it.
_LIBRARY_OPS = "torch._ops.aten", "torch._ops.transformers"
_MUTABLE_CLASS = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_code_of = attrgetter("__code__")


class Reach:
    """What the methods of `classes` may run, for objects with the attributes in `states`.

    `keys` are the strings by which that code may pick a function from a registry.
    """

    def __init__(
        self,
        classes: Iterable[type],
        states: Iterable[Mapping[str, Any]],
        keys: Iterable[str],
        describe: Callable[[Any], str] | None = None,
    ) -> None:
        walk = _Walk(frozenset(keys))
        for cls in Tensor, *classes:
            walk.add_class(cls)
        walk.states += states
        walk.finish()
        self.foreign = walk.foreign
        """Names the first code found that is no library's, or is empty."""
        self.names = frozenset(walk.names)
        """The attributes that the code may read."""
        self.described = [] if describe is None else [f"{k} {describe(v)}" for k, v in walk.met]
        """With `describe`, each name that was followed and what it led to."""
        # One getter reads a whole table. With its first key twice, it always gives a tuple.
        self._tables = [table for table, _ in walk.tables.values()]
        self._getters = [itemgetter(keys[0], *keys) for _, keys in walk.tables.values()]
        self._registries = [registry.get for registry, _ in walk.picks]
        self._picks = [key for _, key in walk.picks]
        self._functions, self._counted = walk.functions, [*map(vars, walk.classes), *walk.counted]
        self._found, self._lengths = list(self._read()), [*map(len, self._counted)]

    def is_unchanged(self) -> bool:
        """Whether the names in modules, classes and registries still lead to the same code."""
        try:
            is_same = all(map(is_, self._read(), self._found))
        except KeyError:
            return False
        return is_same and [*map(len, self._counted)] == self._lengths

    def sources(self) -> tuple[list[Any], list[FunctionType]]:
        """The dictionaries and the functions whose changes are all that `is_unchanged` sees."""
        registries = [get.__self__ for get in self._registries]  # type: ignore[attr-defined]
        inside = (getattr(each, "__dict__", {}) for one in registries for each in (one, type(one)))
        found = [
            *self._tables,
            *self._counted,
            *registries,
            *(v for t in inside for v in t.values()),
        ]
        # A class shows its dictionary only through a proxy.
        found = [gc.get_referents(t)[0] if type(t) is MappingProxyType else t for t in found]
        return [table for table in found if isinstance(table, dict)], self._functions

    def _read(self) -> Iterator[object]:
        return chain(
            chain.from_iterable(map(call, self._getters, self._tables)),
            map(call, self._registries, self._picks),
            map(_code_of, self._functions),
        )


def foreign_in(function: Callable[..., Any], name: str) -> str:
    """As `Reach.foreign`, for one function and those that it wraps."""
    walk = _Walk(frozenset(), follows=False)
    walk.visit(function, name)
    return walk.foreign


class _Walk:
    def __init__(self, keys: frozenset[str], *, follows: bool = True) -> None:
        self._keys, self._follows = keys, follows
        self.foreign = ""
        self.names = set(_UNSPOKEN)
        self.classes: dict[type, None] = {}
        self.states: list[Mapping[str, Any]] = []
        self.counted: list[Sized] = []
        """The attributes and hooks of modules that serve as functions, which a patch adds to."""
        self.functions: list[FunctionType] = []
        """Those whose `__code__` a patch or a reload may swap."""
        self.tables: dict[int, tuple[Mapping[str, Any], list[str]]] = {}
        """Of classes and modules, each with the names that were looked up in it."""
        self.picks: list[tuple[Mapping[str, Any], str]] = []
        self.met: list[tuple[str, Any]] = []
        self._seen: dict[int, object] = {}

    def add_class(self, cls: type) -> None:
        self.classes |= dict.fromkeys(c for c in cls.__mro__ if c.__flags__ & _MUTABLE_CLASS)

    def finish(self) -> None:
        """Each method that is found may name further ones."""
        before = None
        while before != (before := (len(self.names), len(self.classes), len(self.states))):
            for cls in list(self.classes):
                for name in sorted(self.names.intersection(table := vars(cls))):
                    self._look_up(cls, table, name, f"{cls.__name__}.{name}")
            for state in list(self.states):
                for name in sorted(self.names.intersection(state)):
                    if callable(state[name]):
                        self.visit(state[name], f"the attribute {name}")

    def visit(self, value: Any, name: str) -> None:
        self.met.append((name, value))
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        kind = type(value)
        if kind is FunctionType:
            self._visit_function(value, name)
        elif inner := next((_INNER_NAMES[c] for c in kind.__mro__ if c in _INNER_NAMES), None):
            self._require(code_origin.is_library_name(kind.__module__), name, kind.__module__)
            self._visit_all((getattr(value, each) for each in inner), name)
        elif issubclass(kind, (type, BuiltinFunctionType)):
            self._require(code_origin.is_library_name(value.__module__), name, value.__module__)
        elif issubclass(kind, nn.Module):
            self.add_class(kind)
            self.states.append(vars(value))
            hooks = forward_hook_tables(value)[:2]
            self.counted += vars(value), *hooks
            self._visit_all(map(dict, hooks), f"a hook on {name}")
        elif issubclass(kind, Mapping) and code_origin.is_library_name(kind.__module__):
            self._visit_registry(value, name)
        elif callable(value):
            # TorchScript and custom ops are objects of torch's, around anyone's code.
            is_opaque = kind.__module__.startswith("torch.") and kind.__module__ != "torch._C"
            is_known = code_origin.is_library_name(kind.__module__) and not is_opaque
            is_op = getattr(value, "__module__", None) in _LIBRARY_OPS
            self._require(is_known or is_op, name, kind.__module__)
            if is_known:
                self.visit(getattr(value, "__wrapped__", None), name)

    def _visit_function(self, function: FunctionType, name: str) -> None:
        code = function.__code__
        if (file := code_origin.library_file(code)) is None:
            self.functions.append(function)
            return self._require(False, name, Path(code.co_filename).name)
        # A library's decorator may be around anyone's function.
        self._visit_all(map(_content, function.__closure__ or ()), name)
        self._visit_all(function.__defaults__ or (), name)
        if self._follows and file.startswith(_FOLLOWED) and file != _PLUMBING:
            self.functions.append(function)
            names, strings = _mentions(code)
            self.names |= names | strings
            self._visit_namespace(function.__globals__, names, set())
        return None

    def _visit_all(self, values: Iterable[Any], name: str) -> None:
        for value in values:
            self.met.append((name, value))
            is_plain = type(value) is dict
            for each in (
                [*value.values()] if is_plain else value if type(value) is tuple else [value]
            ):
                if callable(each) or (isinstance(each, Mapping) and not isinstance(each, dict)):
                    self.visit(each, name)

    def _visit_namespace(
        self, table: dict[str, Any], names: frozenset[str], seen: set[int]
    ) -> None:
        seen.add(id(table))
        for name in sorted(table.keys() & names):
            value = self._look_up(table, table, name, name)
            is_namespace = issubclass(type(value), (ModuleType, SimpleNamespace))
            if not is_namespace or id(inner := vars(value)) in seen:
                continue
            # Programs replace `warnings.warn` and the like, which compute nothing.
            if inner.get("__name__", "").partition(".")[0] not in sys.stdlib_module_names:
                self._visit_namespace(inner, names, seen)

    def _visit_registry(self, registry: Mapping[str, Any], name: str) -> None:
        if isinstance(registry, dict):
            keys = registry.keys() & self._keys
        else:
            keys = {key for key in self._keys if key == _EAGER or key in registry}
        for key in sorted(keys):
            self.picks.append((registry, key))
            found = registry.get(key)  # An index would make an activation of its class.
            for each in found if type(found) is tuple else (found,):
                if isinstance(each, type):
                    self.add_class(each)
                self.visit(each, f"{name}[{key!r}]")

    def _look_up(self, owner: object, table: Mapping[str, Any], key: str, name: str) -> Any:
        if key not in (keys := self.tables.setdefault(id(owner), (table, []))[1]):
            keys.append(key)
            self.visit(table[key], name)
        return table[key]

    def _require(self, is_library: bool, name: str, source: str) -> None:
        if not (is_library or self.foreign):
            self.foreign = f"{name} is patched or custom code, from {source}"


@functools.lru_cache(maxsize=1024)
def _mentions(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The names that it uses, and the strings that it might give to `getattr`."""
    codes = list(code_origin.nested(code))
    strings = (each for code in codes for each in code.co_consts if type(each) is str)
    names = frozenset(name for code in codes for name in code.co_names)
    return names, frozenset(filter(str.isidentifier, strings))


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable was never assigned.
        return None
