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
from torch_tiers.checkpoints.coding import Coded, Coding, coding_of, repacked
from torch_tiers.checkpoints.expressions import Box, Expression
from torch_tiers.errors import TiersError
from torch_tiers.quant.codecs import FLOAT_FORMATS, Codec
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.tensor import call_converted, plain_values, whole_weight

aten = torch.ops.aten

_HANDLERS: dict[Any, Callable[..., Any]] = {}
_dropping_writes = contextvars.ContextVar("dropping_writes", default=False)


class LazyTensor(torch.Tensor):
    """A read-only CPU tensor with a shape and a dtype, whose values are read a piece at a time.

    Views, casts, `cat` and `stack` give another `LazyTensor`. Any other op reads its inputs and
    gives a plain tensor. Casts do not compound: each is from the stored values.

    >>> table = LazyTensor.from_rows((4, 2), torch.float32, lambda a, b: torch.ones(b - a, 2))
    >>> table.t().half().rows(0, 1)
    tensor([[1., 1., 1., 1.]], dtype=torch.float16)
    """

    _expression: Expression

    def __new__(cls, expression: Expression, dtype: torch.dtype | None = None) -> LazyTensor:
        # A view of a normal tensor must not be an inference tensor.
        with torch.inference_mode(False):
            like = torch.empty(expression.shape, dtype=dtype or expression.dtype, device="meta")
            self = torch_private.wrapper_tensor(
                cls, like.shape, like.stride(), 0, like.dtype, torch.device("cpu")
            )
        assert isinstance(self, LazyTensor)
        self._expression = expression
        return self

    @classmethod
    def from_rows(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype,
        rows: Callable[[int, int], torch.Tensor],
        payload: object = None,
    ) -> LazyTensor:
        """The tensor whose rows `start:stop` are `rows(start, stop)`. A scalar has one row.

        Two tensors of one shape with the same `payload` object are taken to be equal.
        """
        return cls(expressions.Computed(tuple(shape), dtype, rows, payload))

    @classmethod
    def of(cls, tensor: torch.Tensor) -> LazyTensor:
        """Stands for a plain tensor, or for a stored weight, which is then the payload."""

        def rows(start: int, stop: int) -> torch.Tensor:
            return plain_values(torch.atleast_1d(tensor)[start:stop])

        payload = tensor if whole_weight(tensor) else None
        return cls.from_rows(tensor.shape, tensor.dtype, rows, payload)

    def coded(
        self, kind: str, format: Codec, blocks: LazyTensor | None = None, inputs_last: bool = True
    ) -> LazyTensor:
        """The same values, marked as decoded from rows that were quantized to `kind`.

        Unless the caller asks for another, they are stored in `format`. If that holds them
        exactly, `blocks` is uint8 [..., bytes of a row], as `format.from_source` takes it.
        `inputs_last` says that products are known to run along the rows.
        """
        rows = None if blocks is None else blocks._expression
        coding = Coding(kind, format, self.ndim - 1, rows, inputs_last)
        return LazyTensor(Coded(tuple(self.shape), self.stored_dtype, self._expression, coding))

    @property
    def coding(self) -> Coding | None:
        """What `coded` said, followed through views, `cat` and `stack`."""
        return coding_of(self._expression)

    @property
    def stored_dtype(self) -> torch.dtype:
        """The dtype before any cast."""
        return self._expression.dtype

    @property
    def payload(self) -> Any:
        """What `from_rows` was given, through casts and `detach`; None once rearranged."""
        return (
            self._expression.payload if isinstance(self._expression, expressions.Computed) else None
        )

    def rows(self, start: int, stop: int) -> torch.Tensor:
        """`self[start:stop]` as a plain, contiguous tensor. A scalar has one row."""
        expression = expressions.reshaped(self._expression, self.shape or (1,))
        box = expressions.whole(expression.shape)
        return _read(expression, (box[0][start:stop], *box[1:]), self.dtype)

    def read(self) -> torch.Tensor:
        """The whole of it, as a plain, contiguous tensor."""
        return _read(self._expression, expressions.whole(self.shape), self.dtype)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        # torch's own setter would take the shape and the dtype, and keep the old values.
        if not _dropping_writes.get():
            new = _lazy(values)
            torch.Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
            self._expression = new._expression

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor(shape={tuple(self.shape)}, dtype={self.dtype})"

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


def values_for(tensor: torch.Tensor, layout: Layout | None, name: str) -> torch.Tensor:
    """What to store in `layout`: the checkpoint's codes if it holds them, or else the values."""
    coding = tensor.coding if isinstance(tensor, LazyTensor) else None
    if coding is not None and layout is not None and coding.is_kept_by(layout):
        return repacked(coding, layout, name, tensor.dtype)
    return original_values(tensor)


def original_values(tensor: torch.Tensor) -> torch.Tensor:
    """A parameter as its checkpoint has it, before any cast."""
    if not isinstance(tensor, LazyTensor):
        return tensor
    if isinstance(tensor.payload, torch.Tensor):
        return tensor.payload
    return (
        tensor.detach().to(tensor.stored_dtype) if tensor.stored_dtype in FLOAT_FORMATS else tensor
    )


@contextlib.contextmanager
def dropping_writes() -> Iterator[None]:
    """In this thread, a write to a `LazyTensor` does nothing, where it would otherwise raise."""
    token = _dropping_writes.set(True)
    try:
        yield
    finally:
        _dropping_writes.reset(token)


def _read(expression: Expression, box: Box, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False), torch.no_grad():
        return expression.read(box, dtype)


def _lazy(tensor: torch.Tensor) -> LazyTensor:
    return tensor if isinstance(tensor, LazyTensor) else LazyTensor.of(tensor.detach().clone())


def _plain(value: Any) -> Any:
    return value.read() if isinstance(value, LazyTensor) else value


def _evaluate(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    for position, name in torch_private.written_arguments(op):
        target = args[position] if position < len(args) else kwargs.get(name)
        if isinstance(target, LazyTensor):
            if _dropping_writes.get():
                return target
            raise TiersError(f"{op} cannot write to {target}, which has not been read yet.")
    return call_converted(op, _plain, args, kwargs)


def _implements(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        _HANDLERS.update(dict.fromkeys(ops, handler))
        return handler

    return register


def _on_meta(op: Any, tensor: LazyTensor, *args: Any, **kwargs: Any) -> Any:
    """The op's result without values, so that torch checks the arguments and gives the shape."""
    return op(torch.empty(tensor.shape, device="meta"), *args, **kwargs)


@_implements(aten.detach.default, aten.alias.default, aten.clone.default)
def _same(op: Any, tensor: LazyTensor, **_: Any) -> LazyTensor:
    return LazyTensor(tensor._expression, tensor.dtype)


@_implements(aten._to_copy.default)
def _cast(
    op: Any,
    tensor: LazyTensor,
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
    return LazyTensor(tensor._expression, dtype)


@_implements(
    aten.view.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
def _reshape(op: Any, tensor: LazyTensor, *args: Any) -> LazyTensor:
    shape = _on_meta(op, tensor, *args).shape
    return LazyTensor(expressions.reshaped(tensor._expression, shape), tensor.dtype)


@_implements(aten.t.default, aten.transpose.int, aten.permute.default)
def _permute(op: Any, tensor: LazyTensor, *args: Any) -> LazyTensor:
    # Each dimension's size is its number, so the result's shape is the order.
    dims = op(torch.empty(tuple(range(tensor.ndim)), device="meta"), *args).shape
    return LazyTensor(expressions.permuted(tensor._expression, dims), tensor.dtype)


@_implements(aten.expand.default)
def _expand(op: Any, tensor: LazyTensor, *args: Any, **kwargs: Any) -> LazyTensor:
    shape = tuple(_on_meta(op, tensor, *args, **kwargs).shape)
    source = expressions.reshaped(
        tensor._expression, (1,) * (len(shape) - tensor.ndim) + tensor.shape
    )
    return LazyTensor(expressions.Expanded(shape, source.dtype, source), tensor.dtype)


@_implements(aten.slice.Tensor)
def _slice(
    op: Any,
    tensor: LazyTensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> LazyTensor:
    _on_meta(aten.slice.Tensor, tensor, dim, start, end, step)
    indices = range(tensor.shape[dim])[start:end:step]
    return LazyTensor(
        expressions.sliced(tensor._expression, dim % tensor.ndim, indices), tensor.dtype
    )


@_implements(aten.select.int)
def _select(op: Any, tensor: LazyTensor, dim: int, index: int) -> LazyTensor:
    shape = _on_meta(aten.select.int, tensor, dim, index).shape
    index %= tensor.shape[dim]
    one = expressions.sliced(tensor._expression, dim % tensor.ndim, range(index, index + 1))
    return LazyTensor(expressions.reshaped(one, shape), tensor.dtype)


@_implements(aten.unbind.int)
def _unbind(op: Any, tensor: LazyTensor, dim: int = 0) -> list[LazyTensor]:
    return [_select(op, tensor, dim, index) for index in range(tensor.shape[dim])]


@_implements(aten.split.Tensor, aten.split_with_sizes.default)
def _split(op: Any, tensor: LazyTensor, sizes: Any, dim: int = 0) -> list[LazyTensor]:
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
    parts = tuple(_lazy(tensor)._expression for tensor in tensors)
    shape = (*first.shape[:dim], sum(part.shape[dim] for part in parts), *first.shape[dim + 1 :])
    stored_dtype = functools.reduce(torch.promote_types, {part.dtype for part in parts})
    return LazyTensor(expressions.Joined(shape, stored_dtype, parts, dim), first.dtype)


@_implements(aten.stack.default)
def _stack(op: Any, tensors: Sequence[torch.Tensor], dim: int = 0) -> Any:
    if len({tensor.shape for tensor in tensors}) > 1:
        return NotImplemented
    return _cat(op, [_reshape(aten.unsqueeze.default, _lazy(t), dim) for t in tensors], dim)


@_implements(aten.constant_pad_nd.default)
def _pad(op: Any, tensor: LazyTensor, pad: Sequence[int], value: float = 0) -> Any:
    # transformers pads the bias of every tied head, nearly always by nothing.
    return NotImplemented if any(pad) else _same(op, tensor)


@_implements(aten.empty_like.default, aten.zeros_like.default, aten.ones_like.default)
def _like(op: Any, tensor: LazyTensor, **options: Any) -> torch.Tensor:
    return op(torch.empty((), dtype=tensor.dtype, device="cpu").expand(tensor.shape), **options)


@_implements(aten.equal.default)
def _equal(op: Any, left: torch.Tensor, right: torch.Tensor) -> Any:
    if left.shape != right.shape:
        return False
    if not isinstance(left, LazyTensor) or not isinstance(right, LazyTensor):
        return NotImplemented
    if left.dtype == right.dtype and left._expression == right._expression:
        return True
    limit = math.ceil(expressions.PIECE_BYTES / 2 / left.dtype.itemsize)
    return all(
        torch.equal(
            _read(left._expression, box, left.dtype), _read(right._expression, box, right.dtype)
        )
        for box in expressions.pieces(expressions.whole(left.shape), limit)
    )
