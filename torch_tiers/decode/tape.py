"""Records the torch calls that depend on some inputs, to make them again on other values."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_tiers.quant import products
from torch_tiers.quant.tensor import whole_weight

# What these give, unless it is a tensor, follows from shapes and dtypes alone.
_DESCRIBING = frozenset(
    {"__get__", "__len__", "size", "dim", "numel", "element_size", "stride", "is_contiguous"}
)
# These may give their argument back, and then do so for any other of its shape and dtype.
_CONVERTING = frozenset({"to", "float", "contiguous", "type_as", "dropout"})
_SHAPED_BY_VALUES = frozenset({"nonzero", "argwhere", "masked_select", "unique"})
_SCALARS = bool, int, float, str, slice, type(None)
_SMALL_ELEMENTS = 1 << 16


class Diverged(Exception):
    """A value on which the recorded code branched is another one now."""


@dataclass(frozen=True)
class _Value:
    number: int


class _Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: list[int]
    writes: list[int]
    """The numbers of its result, or of those in a tuple of them."""
    kind: str
    """One of "tensor", "tuple", "in place" and "check"."""
    expected: Any = None


class _Active(threading.local):
    recorder: Recorder | None = None


_active = _Active()


class Recorder(TorchFunctionMode):
    """A tensor that does not depend on `inputs` is taken as a constant."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._values = list(inputs)  # Held, so that no id is used twice.
        self._numbers = {id(tensor): number for number, tensor in enumerate(inputs)}
        self._calls: list[_Call] = []
        self._is_sound, self._has_effect = True, False

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        _active.recorder = self
        try:
            with self:
                yield
        finally:
            _active.recorder = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._note(func, args, kwargs or {}, result)
        return result

    def note_effect(self, function: Callable[..., Tensor], args: Any, result: Tensor) -> None:
        """Adds a call that changes something else, so that nothing may diverge after it."""
        self._is_sound &= not self._has_effect and self.knows(args)
        self._has_effect = True
        self._note(function, args, {}, result)

    def knows(self, value: Any) -> bool:
        """Whether it depends on the inputs."""
        reads: list[int] = []
        self._encode(value, reads)
        return bool(reads)

    def _note(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        reads: list[int] = []
        encoded = self._encode(args, reads), self._encode(kwargs, reads)
        name = getattr(function, "__name__", "")
        if not reads or (name in _CONVERTING and result is args[0]):
            return
        self._is_sound &= name not in _SHAPED_BY_VALUES and "out" not in kwargs
        tensors = result if isinstance(result, (tuple, list)) else (result,)
        if name == "__setitem__" or (args and result is args[0]):
            self._is_sound &= id(args[0]) in self._numbers
            self._calls.append(_Call(function, *encoded, reads, [], "in place"))
        elif tensors and all(isinstance(tensor, Tensor) for tensor in tensors):
            writes = [*range(len(self._values), len(self._values) + len(tensors))]
            self._values += tensors
            self._numbers.update(zip(map(id, tensors), writes, strict=True))
            kind = "tuple" if tensors is result else "tensor"
            self._calls.append(_Call(function, *encoded, reads, writes, kind))
        elif name not in _DESCRIBING:
            self._is_sound &= not self._has_effect and isinstance(result, (*_SCALARS, list))
            self._calls.append(_Call(function, *encoded, reads, [], "check", result))

    def _encode(self, value: Any, reads: list[int]) -> Any:
        if (number := self._numbers.get(id(value))) is not None:
            reads.append(number)
            return _Value(number)
        if type(value) in (tuple, list):
            return type(value)([self._encode(item, reads) for item in value])
        if type(value) is dict:
            return {key: self._encode(item, reads) for key, item in value.items()}
        return value

    def tape(self, result: Tensor) -> Tape | None:
        """The calls that lead to `result`, or None if they cannot be made again."""
        if not self._is_sound or not self._has_effect or id(result) not in self._numbers:
            return None
        wanted, calls = {number := self._numbers[id(result)]}, []
        for call in reversed(self._calls):
            if not call.writes or not wanted.isdisjoint(call.writes):
                wanted.update(call.reads)
                calls.append(call)
        return Tape(calls[::-1], number)


@contextlib.contextmanager
def unrecorded() -> Iterator[Recorder | None]:
    """Hides a block's calls from this thread's recorder, if it has one, and gives that."""
    if (recorder := _active.recorder) is None:
        yield None
        return
    _active.recorder = None
    recorder.__exit__(None, None, None)
    try:
        yield recorder
    finally:
        _active.recorder = recorder.__enter__()


class Tape:
    def __init__(self, calls: list[_Call], result: int) -> None:
        self._calls, self._result = calls, result
        self._steps = [
            (call, _getter(call.args), _getter(call.kwargs)) for call in map(_direct, calls)
        ]

    def run(self, inputs: Sequence[Tensor]) -> Tensor:
        """Raises `Diverged` only before it has made the call that has an effect."""
        values = dict(enumerate(inputs))
        for call, args, kwargs in self._steps:
            result = call.function(*args(values), **kwargs(values))
            if call.kind == "tensor":
                values[call.writes[0]] = result
            elif call.kind == "tuple":
                values.update(zip(call.writes, result, strict=True))
            elif call.kind == "check" and result != call.expected:
                raise Diverged
        return values[self._result]

    def outline(self) -> object:
        """Equal for two tapes that do the same with the same constants. It holds no tensor."""
        return [
            (call.function.__name__, _outline(call.args), _outline(call.kwargs), call.expected)
            for call in self._calls
        ]


def _direct(call: _Call) -> _Call:
    """The embedding and the head skip the dispatch that has led to their kernels once."""
    if call.function not in (F.embedding, F.linear) or len(call.args) < 2:
        return call
    x, table, *rest = call.args
    if (weight := whole_weight(table)) is None or (run := table._run) is None:
        return call
    if call.function is F.linear and len(rest) == 1:
        return call._replace(function=products.linear, args=(x, weight, run, *rest))
    if call.function is F.embedding and not (rest or run.flipped or call.kwargs.get("max_norm")):
        return call._replace(
            function=products.gather, args=(weight, run, x, table._dtype), kwargs={}
        )
    return call


def _getter(value: Any) -> Callable[[dict[int, Tensor]], Any]:
    """A function that puts present values in the places of recorded ones."""
    if type(value) is _Value:
        number = value.number
        return lambda values: values[number]
    if type(value) in (tuple, list) and value:
        kind, getters = type(value), [*map(_getter, value)]
        return lambda values: kind([get(values) for get in getters])
    if type(value) is dict and value:
        named = [(key, _getter(item)) for key, item in value.items()]
        return lambda values: {key: get(values) for key, get in named}
    return lambda _: value


def _outline(value: Any) -> object:
    if type(value) in (tuple, list):
        return [*map(_outline, value)]
    if type(value) is dict:
        return {key: _outline(item) for key, item in value.items()}
    if isinstance(value, nn.Parameter):
        return value.shape
    if isinstance(value, Tensor):
        # A large constant is not worth comparing, and equals no other.
        is_small = value.numel() <= _SMALL_ELEMENTS
        return (value.shape, hash((*value.flatten().tolist(),))) if is_small else object()
    return value if isinstance(value, (*_SCALARS, _Value)) else type(value)
