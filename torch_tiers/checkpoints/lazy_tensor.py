"""A tensor that has not been read yet."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torch_tiers._base import torch_private
from torch_tiers.checkpoints import expressions
from torch_tiers.checkpoints.expressions import Box, Recipe
from torch_tiers.errors import TiersError
from torch_tiers.quant.tensor import call_converted, plain_values, whole_weight

aten = torch.ops.aten

_HANDLERS: dict[Any, Callable[..., Any]] = {}
_dropping_writes = contextvars.ContextVar("dropping_writes", default=False)


class Deferred(torch.Tensor):
    """A read-only CPU tensor with a shape and a dtype, whose values are read a piece at a time.

    Views, casts, `cat` and `stack` give another `Deferred`. Any other op reads its inputs and
    gives a plain tensor. Casts do not compound: each is from the stored values.

    >>> table = Deferred.from_rows((4, 2), torch.float32, lambda a, b: torch.ones(b - a, 2))
    >>> table.t().half().rows(0, 1)
    tensor([[1., 1., 1., 1.]], dtype=torch.float16)
    """

    _recipe: Recipe

    def __new__(cls, recipe: Recipe, dtype: torch.dtype | None = None) -> Deferred:
        # A view of a normal tensor must not be an inference tensor.
        with torch.inference_mode(False):
            like = torch.empty(recipe.shape, dtype=dtype or recipe.dtype, device="meta")
            self = torch_private.wrapper_tensor(
                cls, like.shape, like.stride(), 0, like.dtype, torch.device("cpu")
            )
        assert isinstance(self, Deferred)
        self._recipe = recipe
        return self

    @classmethod
    def from_rows(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype,
        rows: Callable[[int, int], torch.Tensor],
        payload: object = None,
    ) -> Deferred:
        """The tensor whose rows `start:stop` are `rows(start, stop)`. A scalar has one row.

        Two tensors of one shape with the same `payload` object are taken to be equal.
        """
        return cls(expressions.Computed(tuple(shape), dtype, rows, payload))

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Deferred:
        """Stands for a plain tensor, or for a stored weight, which is then the payload."""

        def rows(start: int, stop: int) -> torch.Tensor:
            return plain_values(torch.atleast_1d(tensor)[start:stop])

        payload = tensor if whole_weight(tensor) else None
        return cls.from_rows(tensor.shape, tensor.dtype, rows, payload)

    @property
    def stored_dtype(self) -> torch.dtype:
        """The dtype before any cast."""
        return self._recipe.dtype

    @property
    def payload(self) -> Any:
        """What `from_rows` was given, through casts and `detach`; None once rearranged."""
        return self._recipe.payload if isinstance(self._recipe, expressions.Computed) else None

    def rows(self, start: int, stop: int) -> torch.Tensor:
        """`self[start:stop]` as a plain, contiguous tensor. A scalar has one row."""
        recipe = expressions.reshaped(self._recipe, self.shape or (1,))
        box = expressions.whole(recipe.shape)
        return _read(recipe, (box[0][start:stop], *box[1:]), self.dtype)

    def read(self) -> torch.Tensor:
        """The whole of it, as a plain, contiguous tensor."""
        return _read(self._recipe, expressions.whole(self.shape), self.dtype)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        # torch's own setter would take the shape and the dtype, and keep the old values.
        if not _dropping_writes.get():
            new = _deferred(values)
            torch.Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
            self._recipe = new._recipe

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = _HANDLERS[op](op, *args, **kwargs) if op in _HANDLERS else NotImplemented
        if result is NotImplemented and torch_private.is_composite(op):
            # Under `inference_mode`, composites such as `reshape` arrive whole.
            result = op.decompose(*args, **kwargs)
        return _evaluate(op, args, kwargs) if result is NotImplemented else result


@contextlib.contextmanager
def dropping_writes() -> Iterator[None]:
    """In this thread, a write to a `Deferred` does nothing, where it would otherwise raise."""
    token = _dropping_writes.set(True)
    try:
        yield
    finally:
        _dropping_writes.reset(token)


def _read(recipe: Recipe, box: Box, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False), torch.no_grad():
        return recipe.read(box, dtype)


def _deferred(tensor: torch.Tensor) -> Deferred:
    return tensor if isinstance(tensor, Deferred) else Deferred.of(tensor.detach().clone())


def _plain(value: Any) -> Any:
    return value.read() if isinstance(value, Deferred) else value


def _evaluate(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    for position, name in torch_private.written_arguments(op):
        target = args[position] if position < len(args) else kwargs.get(name)
        if isinstance(target, Deferred):
            if _dropping_writes.get():
                return target
            raise TiersError(f"{op} cannot write to {target}, which has not been read yet.")
    return call_converted(op, _plain, args, kwargs)


def _implements(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        _HANDLERS.update(dict.fromkeys(ops, handler))
        return handler

    return register


def _on_meta(op: Any, tensor: Deferred, *args: Any, **kwargs: Any) -> Any:
    """The op's result without values, so that torch checks the arguments and gives the shape."""
    return op(torch.empty(tensor.shape, device="meta"), *args, **kwargs)


@_implements(aten.detach.default, aten.alias.default, aten.clone.default)
def _same(op: Any, tensor: Deferred, **_: Any) -> Deferred:
    return Deferred(tensor._recipe, tensor.dtype)


@_implements(aten._to_copy.default)
def _cast(
    op: Any,
    tensor: Deferred,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: Any,
) -> Any:
    dtype = dtype or tensor.dtype
    if device is not None and device.type == "meta":
        return torch.empty(tensor.shape, dtype=dtype, device=device)
    truncated = not tensor.is_floating_point() and tensor.dtype not in (tensor.stored_dtype, dtype)
    if (device is not None and device.type != "cpu") or (
        truncated and dtype != tensor.stored_dtype
    ):
        return NotImplemented
    return Deferred(tensor._recipe, dtype)


@_implements(
    aten.view.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
def _reshape(op: Any, tensor: Deferred, *args: Any) -> Deferred:
    shape = _on_meta(op, tensor, *args).shape
    return Deferred(expressions.reshaped(tensor._recipe, shape), tensor.dtype)


@_implements(aten.t.default, aten.transpose.int, aten.permute.default)
def _permute(op: Any, tensor: Deferred, *args: Any) -> Deferred:
    # Each dimension's size is its number, so the result's shape is the order.
    dims = op(torch.empty(tuple(range(tensor.ndim)), device="meta"), *args).shape
    return Deferred(expressions.permuted(tensor._recipe, dims), tensor.dtype)


@_implements(aten.expand.default)
def _expand(op: Any, tensor: Deferred, *args: Any, **kwargs: Any) -> Deferred:
    shape = tuple(_on_meta(op, tensor, *args, **kwargs).shape)
    source = expressions.reshaped(tensor._recipe, (1,) * (len(shape) - tensor.ndim) + tensor.shape)
    return Deferred(expressions.Expanded(shape, source.dtype, source), tensor.dtype)


@_implements(aten.slice.Tensor)
def _slice(
    op: Any,
    tensor: Deferred,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Deferred:
    _on_meta(aten.slice.Tensor, tensor, dim, start, end, step)
    indices = range(tensor.shape[dim])[start:end:step]
    return Deferred(expressions.sliced(tensor._recipe, dim % tensor.ndim, indices), tensor.dtype)


@_implements(aten.select.int)
def _select(op: Any, tensor: Deferred, dim: int, index: int) -> Deferred:
    shape = _on_meta(aten.select.int, tensor, dim, index).shape
    index %= tensor.shape[dim]
    one = expressions.sliced(tensor._recipe, dim % tensor.ndim, range(index, index + 1))
    return Deferred(expressions.reshaped(one, shape), tensor.dtype)


@_implements(aten.unbind.int)
def _unbind(op: Any, tensor: Deferred, dim: int = 0) -> list[Deferred]:
    return [_select(op, tensor, dim, index) for index in range(tensor.shape[dim])]


@_implements(aten.split.Tensor, aten.split_with_sizes.default)
def _split(op: Any, tensor: Deferred, sizes: Any, dim: int = 0) -> list[Deferred]:
    parts, start = [], 0
    for part in _on_meta(op, tensor, sizes, dim):
        parts.append(_slice(op, tensor, dim, start, start + part.shape[dim]))
        start += part.shape[dim]
    return parts


@_implements(aten.cat.default)
def _cat(op: Any, tensors: Sequence[torch.Tensor], dim: int = 0) -> Any:
    first = tensors[0]
    if not -first.ndim <= dim < first.ndim:
        return NotImplemented
    dim %= first.ndim
    if len({(t.dtype, t.ndim, t.shape[:dim], t.shape[dim + 1 :]) for t in tensors}) > 1:
        return NotImplemented
    parts = tuple(_deferred(tensor)._recipe for tensor in tensors)
    shape = (*first.shape[:dim], sum(part.shape[dim] for part in parts), *first.shape[dim + 1 :])
    stored_dtype = functools.reduce(torch.promote_types, {part.dtype for part in parts})
    return Deferred(expressions.Joined(shape, stored_dtype, parts, dim), first.dtype)


@_implements(aten.stack.default)
def _stack(op: Any, tensors: Sequence[torch.Tensor], dim: int = 0) -> Any:
    if len({tensor.shape for tensor in tensors}) > 1:
        return NotImplemented
    return _cat(op, [_reshape(aten.unsqueeze.default, _deferred(t), dim) for t in tensors], dim)


@_implements(aten.constant_pad_nd.default)
def _pad(op: Any, tensor: Deferred, pad: Sequence[int], value: float = 0) -> Any:
    # transformers pads the bias of every tied head, nearly always by nothing.
    return NotImplemented if any(pad) else _same(op, tensor)


@_implements(aten.empty_like.default, aten.zeros_like.default, aten.ones_like.default)
def _like(op: Any, tensor: Deferred, **options: Any) -> torch.Tensor:
    return op(torch.empty((), dtype=tensor.dtype, device="cpu").expand(tensor.shape), **options)


@_implements(aten.equal.default)
def _equal(op: Any, left: torch.Tensor, right: torch.Tensor) -> Any:
    if left.shape != right.shape:
        return False
    if not isinstance(left, Deferred) or not isinstance(right, Deferred):
        return NotImplemented
    if left.dtype == right.dtype and left._recipe == right._recipe:
        return True
    limit = math.ceil(expressions.PIECE_BYTES / 2 / left.dtype.itemsize)
    return all(
        torch.equal(_read(left._recipe, box, left.dtype), _read(right._recipe, box, right.dtype))
        for box in expressions.pieces(expressions.whole(left.shape), limit)
    )
