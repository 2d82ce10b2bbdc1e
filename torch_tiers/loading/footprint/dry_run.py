"""Runs a module's own code on tensors without data, to see how much memory it would take.

Activations are on `meta`. Small tensors of integers and flags, such as tokens, positions and masks,
are real, since code branches on them. Where one depends on an activation, it gets the value that
ordinary data would give: nothing is NaN, no two numbers are equal, and the first expert wins.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_tiers._base.mixins import original_class
from torch_tiers._base.torch_private import (
    child_table,
    tensor_tables,
    uncompile,
    without_modes,
    written_arguments,
)
from torch_tiers._base.units import MiB
from torch_tiers.loading.footprint.live_bytes import LiveBytes, is_channels_last, tensors_among
from torch_tiers.loading.footprint.memoized import forgetting_results

aten = torch.ops.aten

# A recurrence that is written as a loop over tokens could otherwise keep a plan busy for minutes.
_MOST_OPS = 400_000
_LARGEST_REAL_INPUT_BYTES = 8 * MiB
_CPU, _META = torch.device("cpu"), torch.device("meta")
_MODULE_STATE = frozenset(vars(nn.Module()))
_USUAL_FLAGS = {
    **dict.fromkeys((aten.ne, aten.gt, aten.ge, aten.all), True),
    **dict.fromkeys((aten.eq, aten.lt, aten.le, aten.any, aten.isnan, aten.isinf), False),
}
_RANKINGS = (aten.topk, aten.sort)
_CHOICES = (aten.argmax, aten.argmin, aten.max, aten.min)
# Code that sees `meta` picks its arguments for a GPU, and the CPU kernel refuses them.
_SHAPE_ONLY = (aten.histc.default,)
_written = functools.cache(written_arguments)


class NeedsData(Exception):
    """The work cannot go on without the values of an activation, or would take too long."""


def _on_meta(tensor: Tensor) -> Tensor:
    """The same shape, strides and dtype without data."""
    with without_modes():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def meta_example(example: Any) -> Any:
    """Within a dry run, an input whose small tensors of integers and flags are still real."""
    if isinstance(example, Mapping):
        return {name: meta_example(value) for name, value in example.items()}
    if type(example) in (list, tuple):
        return type(example)(map(meta_example, example))
    if not isinstance(example, Tensor):
        return example
    if _is_float(example) or example.is_meta or example.nbytes > _LARGEST_REAL_INPUT_BYTES:
        return torch.empty(example.shape, dtype=example.dtype, device=_META)
    with without_modes():
        return example.to(_CPU, copy=True)


def meta_twin(module: nn.Module) -> Any:
    """The same classes, settings and ties, with frozen tensors on `meta` and no hooks or mixins."""
    copies: dict[int, Any] = {}

    def copy(value: Any) -> Any:
        if id(value) not in copies and isinstance(value, Tensor):
            empty = torch.empty(value.shape, dtype=value.dtype, device=_META)
            is_parameter = isinstance(value, nn.Parameter)
            copies[id(value)] = nn.Parameter(empty, requires_grad=False) if is_parameter else empty
        elif id(value) not in copies and type(value) in (dict, list):
            # A module may cache results in one, and the original must not get those.
            copies[id(value)] = own = type(value)(value)
            for key, each in value.items() if type(value) is dict else enumerate(value):
                own[key] = copy(each)
        elif id(value) not in copies and isinstance(value, nn.Module):
            twin: nn.Module = object.__new__(original_class(value))
            copies[id(value)] = twin
            nn.Module.__init__(twin)
            settings = {k: v for k, v in vars(value).items() if k not in _MODULE_STATE}
            settings.pop("forward", None)
            sources = settings, child_table(value), *tensor_tables(value)
            targets = vars(twin), child_table(twin), *tensor_tables(twin)
            for source, target in zip(sources, targets, strict=True):
                target.update({name: copy(each) for name, each in source.items()})
            uncompile(twin)
            twin.training = False
        return copies.get(id(value), value)

    with torch.inference_mode(False):
        return copy(module)


@contextlib.contextmanager
def dry_run(
    twin: nn.Module, real_bytes: int = MiB, cuda_major: int | None = None
) -> Iterator[LiveBytes]:
    """Counts what the block would allocate. No tensor over `real_bytes` gets memory.

    Attention is fused as on a CPU, or as on a CUDA device of that compute capability.

    twin = meta_twin(module)
    with dry_run(twin) as counter:
        twin(torch.empty(8, 512, device="meta"))
    """
    counter = _DryOps([*twin.parameters(), *twin.buffers()], real_bytes)
    with (
        forgetting_results(twin),
        torch.inference_mode(False),
        torch.no_grad(),
        _DryFunctions(cuda_major),
        counter,
    ):
        yield counter


class _DryOps(LiveBytes):
    """Computes an op if all of its inputs are real and its result is small, and else its shape."""

    def __init__(self, given: list[Tensor], real_bytes: int) -> None:
        super().__init__(given)
        self._real_bytes, self._ops = real_bytes, 0
        # torch works out most shapes in Python, which takes ten times as long as looking them up.
        self._shapes: dict[Hashable, Any] = {}

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._ops += 1
        if self._ops > _MOST_OPS:
            raise NeedsData(f"it takes more than {_MOST_OPS:,} ops")
        if op.is_view or torch.Tag.inplace_view in op.tags or op is aten._unsafe_view.default:
            return op(*args, **kwargs)
        inputs = tensors_among((*args, *kwargs.values()))
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        is_known = not is_random and not any(tensor.is_meta for tensor in inputs)
        if written := _written(op):
            if is_known:
                return op(*args, **kwargs)
            if written == [(0, "self")]:
                return args[0]
        if torch.Tag.data_dependent_output in op.tags:
            return op(*args, **kwargs) if is_known else _usual_number(op, inputs[0])
        if is_known and torch.Tag.dynamic_output_shape in op.tags:
            return op(*args, **kwargs)
        result = self._shaped(op, args, kwargs)
        outputs = tensors_among((result,))
        if any(tensor.nbytes > self._real_bytes for tensor in outputs if not _is_float(tensor)):
            return result
        if not is_known:
            return _with_usual_values(op, result, args, kwargs)
        # Floats that start as constants are filled with activations later, in place.
        is_blank = not inputs or op.overloadpacket.__name__.startswith("new_")
        floats = [tensor for tensor in outputs if _is_float(tensor) and tensor.ndim]
        if op in _SHAPE_ONLY or (floats and (is_blank or floats[0].nbytes > self._real_bytes)):
            return result
        return op(*args, **(kwargs | {"device": _CPU} if "device" in kwargs else kwargs))

    def _shaped(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The op's result on `meta`."""
        if op is aten.index.Tensor:
            args = args[0], [index for each in args[1] for index in _as_positions(each)]
        key = op, _described(args), _described(tuple(kwargs.items()))
        if (known := self._shapes.get(key)) is not None:
            return _made(known)
        args = _all_on_meta(args)
        kwargs = {k: _META if k == "device" else _all_on_meta(v) for k, v in kwargs.items()}
        result = _OWN_SHAPES.get(op, op)(*args, **kwargs)
        shared = {id(t.untyped_storage()) for t in tensors_among((*args, *kwargs.values()))}
        outputs = tensors_among((result,))
        if outputs and not any(id(tensor.untyped_storage()) in shared for tensor in outputs):
            self._shapes[key] = _Shapes.of(result)
        return result


class _Shapes(tuple[Any, ...]):
    """The sizes, strides and dtype of one result, as opposed to a tuple of results."""

    @classmethod
    def of(cls, result: Any) -> Any:
        if isinstance(result, Tensor):
            return cls((result.shape, result.stride(), result.dtype))
        return type(result)(map(cls.of, result)) if type(result) in (list, tuple) else result


def _made(shapes: Any) -> Any:
    if isinstance(shapes, _Shapes):
        return torch.empty_strided(shapes[0], shapes[1], dtype=shapes[2], device=_META)
    return type(shapes)(map(_made, shapes)) if type(shapes) in (list, tuple) else shapes


def _described(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, (list, tuple)):
        return tuple(map(_described, value))
    return type(value), value


def _all_on_meta(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_all_on_meta(each) for each in value]
    return _on_meta(value) if isinstance(value, Tensor) and not value.is_meta else value


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _as_positions(index: Tensor | None) -> list[Tensor | None]:
    """A mask as the positions that it picks. One without data picks them all."""
    if index is None or index.dtype != torch.bool or not index.ndim:
        return [index]
    count = index.numel() if index.is_meta else int(index.count_nonzero())
    return [torch.empty(count, dtype=torch.int64, device=_META)] * index.ndim


def _usual_number(op: Any, tensor: Tensor) -> Any:
    """For `item` and `equal`. A count that is guessed could hide memory, so none is."""
    if op is not aten._local_scalar_dense.default or tensor.dtype == torch.bool:
        return True
    if _is_float(tensor):
        return 1.0
    raise NeedsData("it reads a count that depends on the data")


def _with_usual_values(op: Any, result: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    kind = op.overloadpacket
    if kind in _USUAL_FLAGS:
        return torch.full(result.shape, _USUAL_FLAGS[kind], dtype=result.dtype, device=_CPU)
    if kind in _RANKINGS and result[1].ndim:
        values, places = result
        position = 2 if kind is aten.topk else 1
        dim = args[position] if len(args) > position else kwargs.get("dim", -1)
        places = places.movedim(dim, -1)
        ranks = torch.arange(places.shape[-1], device=_CPU).expand(places.shape)
        return values, ranks.movedim(-1, dim).contiguous()
    if kind in _CHOICES and isinstance(result, tuple):
        return result[0], torch.zeros(result[1].shape, dtype=torch.int64, device=_CPU)
    if kind in _CHOICES[:2]:
        return torch.zeros(result.shape, dtype=torch.int64, device=_CPU)
    return result


def _grouped_product(x: Tensor, stack: Tensor, offs: Tensor | None = None, *_: Any) -> Tensor:
    """torch's own rule for the shape takes only bfloat16."""
    groups = (len(offs),) if offs is not None and x.ndim == stack.ndim == 2 else ()
    return x.new_empty((*groups, *x.shape[:-1], stack.shape[-1]))


def _convolution(x: Tensor, *args: Any) -> Tensor:
    """A real device keeps the channels last, and `meta` does not."""
    result: Tensor = aten.convolution.default(x, *args)
    return result.contiguous(memory_format=torch.channels_last) if is_channels_last(x) else result


_OWN_SHAPES: dict[Any, Any] = {
    aten.convolution.default: _convolution,
    aten._grouped_mm.default: _grouped_product,
    aten.histc.default: lambda x, bins=100, *_, **__: x.new_empty(bins),
    aten.nonzero.default: lambda x: x.new_empty((x.numel(), x.ndim), dtype=torch.int64),
    aten.masked_select.default: lambda x, mask: x.new_empty(max(x.numel(), mask.numel())),
}


class _DryFunctions(TorchFunctionMode):
    """The functions that decide by device before any op is seen."""

    def __init__(self, cuda_major: int | None) -> None:
        super().__init__()
        self._cuda_major = cuda_major

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Keys of a subclass say for themselves what attention over them takes.
        if func is F.scaled_dot_product_attention and set(types) <= {Tensor}:
            return _attention(self._cuda_major, *args, **kwargs)
        if func in (torch.tensor, torch.as_tensor) and not isinstance(args[0], Tensor):
            kwargs = kwargs | {"device": _CPU}
        return func(*args, **kwargs)


def _attention(
    cuda_major: int | None,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Fused where torch fuses it. On `meta` it would always write out the scores."""
    parts, mask = (query, key, value), attn_mask
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.empty(mask.shape, dtype=query.dtype, device=_META)
    elif mask is not None and not mask.is_meta:
        mask = _on_meta(mask)
    is_even = all(p.ndim == 4 and p.stride(-1) == 1 for p in parts)
    is_even = is_even and len({(len(p), p.shape[-1]) for p in parts}) == 1
    if cuda_major is not None:
        # Only the flash kernel takes fewer heads of keys than of queries.
        has_flash = cuda_major >= 8 and query.itemsize == 2 and mask is None
        has_other = query.shape[:-2] == key.shape[:-2]
        has_other = has_other and (cuda_major >= 8 or query.dtype != torch.bfloat16)
        is_even = is_even and (has_flash or has_other)
    if dropout_p or not is_even or (mask is not None and (mask.requires_grad or mask.ndim == 3)):
        return F.scaled_dot_product_attention(*parts, mask, dropout_p, is_causal, **options)
    return aten._scaled_dot_product_flash_attention_for_cpu(*parts, attn_mask=mask)[0]
