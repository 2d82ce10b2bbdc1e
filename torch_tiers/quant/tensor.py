"""The tensor subclasses: a view of a weight that fetches its values when an op needs them."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch

from torch_tiers._base.torch_private import (
    DataAssignmentHook,
    HiddenFromModuleCasts,
    Op,
    forbid_address,
    is_being_unwrapped,
    is_parameter,
    without_subclass_functions,
    wrapper_tensor,
)
from torch_tiers.errors import FormatError, StorageError, TiersError
from torch_tiers.quant import holds
from torch_tiers.quant.blob import Use
from torch_tiers.quant.bound_linear import bound_linear
from torch_tiers.quant.codecs import Loss
from torch_tiers.quant.geometry import Geometry, Run, as_run, covering_rows
from torch_tiers.quant.layout import Layout, Rows
from torch_tiers.quant.weight import Weight
from torch_tiers.quant.widening import assign
from torch_tiers.storage.spawning import picklable

Handler = TypeVar("Handler", bound=Callable[..., Any])

_FUNCTIONS: dict[object, Callable[..., Any]] = {}
_OPS: dict[Op | None, Callable[..., Any]] = {}
_STATE = ("_weight", "_key", "_known_layout", "_geometry", "_dtype", "_known_run")


def overrides(*functions: object) -> Callable[[Handler], Handler]:
    """Handles torch functions, above autograd. The handler may return `NotImplemented`."""

    def register(handler: Handler) -> Handler:
        _FUNCTIONS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def implements(*ops: Op | None) -> Callable[[Handler], Handler]:
    """Handles aten ops, below autograd. `None` is the handler of whatever the others leave."""

    def register(handler: Handler) -> Handler:
        _OPS.update(dict.fromkeys(ops, handler))
        return handler

    return register


class WeightTensor(torch.Tensor):
    """A float tensor whose values are kept elsewhere. Reads fetch them; writes go through.

    Geometry and dtype are mirrored in attributes, because asking torch for them would pass
    through `__torch_function__` again. While a graph is traced there is a key and no weight.
    """

    _weight: Weight
    _key: torch.Tensor
    _known_layout: Layout
    _geometry: Geometry
    _dtype: torch.dtype
    _known_run: Run | None
    _fixed: ClassVar[bool] = False
    _is_data = False
    """Whether it was taken from `.data`, as by a merge. Its products then round nothing."""

    @staticmethod
    def __new__(
        cls: type[WeightTensor],
        key: torch.Tensor,
        layout: Layout | None = None,
        geometry: Geometry | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        **options: object,
    ) -> WeightTensor:
        if layout is None or geometry is None or dtype is None or device is None:
            # accelerate moves a parameter by calling its class on the moved values.
            raise TiersError(
                "This model's weights are placed by torch_tiers, so another library cannot "
                "offload or rebuild them. Use tt.offload alone, or call tt.materialize first."
            )
        if torch.is_inference_mode_enabled():
            # A view must share its base's version counter, and an inference tensor has none.
            with torch.inference_mode(False):
                return WeightTensor.__new__(cls, key, layout, geometry, dtype, device)
        self = wrapper_tensor(cls, *geometry, dtype, device)
        assert isinstance(self, WeightTensor)
        self._key, self._known_layout, self._geometry, self._dtype = key, layout, geometry, dtype
        self._known_run = as_run(geometry, layout)
        if type(key) is torch.Tensor and not key.is_meta:
            self._weight = Weight.find(key)
            _data_guard.install()
            forbid_address(self)
        return self

    def __init__(self, *args: object) -> None:
        """Takes the arguments that `__new__` has used."""

    @property
    def _layout(self) -> Layout:
        """A write through another view may have widened the weight since this one was made."""
        weight = self.__dict__.get("_weight")
        return self._known_layout if weight is None else weight.layout

    @property
    def _run(self) -> Run | None:
        weight = self.__dict__.get("_weight")
        if weight is not None and (layout := weight.layout) is not self._known_layout:
            self._known_run = as_run(self._geometry, layout)
            self._known_layout = layout
        return self._known_run

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_eager = not torch.compiler.is_compiling()
        if is_eager and func is _linear and not kwargs:
            result = bound_linear(*args)
            if result is not None:
                return result
        kwargs = kwargs or {}
        with without_subclass_functions():
            if is_eager and func in _FUNCTIONS:
                result = _FUNCTIONS[func](func, *args, **kwargs)
                if result is not NotImplemented:
                    return result
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Op, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (onnx := sys.modules.get("torch.onnx")) is not None and onnx.is_in_onnx_export():
            raise TiersError(
                "ONNX cannot hold weights that torch_tiers has packed or offloaded. Export "
                "tt.materialize(model) instead."
            )
        with without_subclass_functions():
            if func in _OPS:
                result = _OPS[func](func, *args, **kwargs)
                if result is not NotImplemented:
                    return result
            return _OPS[None](func, *args, **kwargs)

    @HiddenFromModuleCasts
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        if is_being_unwrapped() and self.requires_grad:
            raise TiersError(
                "An exported program cannot train offloaded weights. Call "
                "model.requires_grad_(False) or tt.materialize(model) before torch.export."
            )
        return ["_key"], (type(self), self._layout, self._geometry, self._dtype, self.device)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor], context: Any, size: Any, stride: Any
    ) -> WeightTensor:
        cls, *arguments = context
        return cls(inner["_key"], *arguments)

    def _stable_hash_for_caching(self) -> str:
        """All that a compiled graph depends on. The key is an input, so any weight will do."""
        return repr((self.__tensor_flatten__()[1], self.requires_grad))

    @property
    def format(self) -> str:
        """The name of the format in which the values are stored."""
        return self._weight.layout.format.name

    def dequantize(self) -> torch.Tensor:
        """The values, as a plain tensor of this shape and dtype."""
        dense = unpacked(self).detach()
        return torch.empty(dense.shape, dtype=dense.dtype, device=dense.device).copy_(dense)

    @property
    def data(self) -> torch.Tensor:
        with without_subclass_functions():
            data = super().data
        vars(data)["_is_data"] = True
        return data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """Takes on other values and stays in its place."""
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            raise FormatError(f"{self._weight.record.name} can only be set to a float tensor.")
        if not isinstance(value, WeightTensor) or value._fixed != self._fixed:
            value = _stored_like(self, value)
        self._become(value)

    def _become(self, value: WeightTensor) -> None:
        with without_subclass_functions():
            torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.__dict__.update((name, value.__dict__[name]) for name in _STATE)
        self.__class__ = type(value)
        holds.release_all()

    def __deepcopy__(self, memo: dict[int, Any]) -> WeightTensor:
        if id(self._weight) not in memo:
            weight = memo[id(self._weight)] = self._weight.copy()
            weight.is_deep_copy = True
        twin = memo[id(self)] = wrap(memo[id(self._weight)], self._dtype, self._geometry)
        twin.requires_grad = self.requires_grad
        twin.__dict__.update(copy.deepcopy(attributes(self), memo))
        if self.is_leaf and self.grad is not None:
            twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        with self._weight.blob.for_caller():
            plain = picklable(self.dequantize())
        if is_parameter(self) and not isinstance(plain, torch.Tensor):
            return torch.nn.Parameter, (plain, self.requires_grad)
        if is_parameter(self):
            return torch.nn.Parameter(plain, self.requires_grad).__reduce_ex__(protocol)
        return plain.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        size, format = self._geometry.size, self._layout.format.name
        return f"{type(self).__name__}(shape={size}, dtype={self._dtype}, format={format})"


class QuantizedTensor(WeightTensor):
    """A frozen tensor in a fixed format, which acts as a float tensor of its shape and dtype.

    Products and lookups run on the stored bytes, and other ops unpack what they need. A write
    widens it to floats, and is exact.

    >>> from torch_tiers import quantize
    >>> packed = quantize(torch.ones(64, 64), "q4")
    >>> packed.format, packed.nbytes, packed.error(torch.ones(64, 64))
    ('q4', 2304, 0.0)
    """

    _fixed = True

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes that are stored."""
        return self._layout.nbytes

    def error(self, original: torch.Tensor) -> float:
        """The L2 norm of the difference from `original`, relative to that of `original`."""
        if original.shape != self.shape:
            raise FormatError(
                f"The original has the shape {tuple(original.shape)}, not {tuple(self.shape)}."
            )
        loss, step = Loss(), self._layout.tile_rows
        for ours, theirs in zip(
            torch.atleast_1d(self).split(step), torch.atleast_1d(original).split(step), strict=True
        ):
            exact = unpacked(theirs).detach().double()
            loss.squared_error += float((unpacked(ours).double() - exact).square().sum())
            loss.squared_norm += float(exact.square().sum())
        return loss.relative

    def __reduce_ex__(self, protocol: Any) -> Any:
        arguments = self._weight, self._dtype, tuple(self._geometry), is_parameter(self)
        return _unpickle, arguments


_linear = torch.nn.functional.linear


def wrap(
    weight: Weight,
    dtype: torch.dtype,
    geometry: Geometry | None = None,
    device: torch.device | None = None,
) -> WeightTensor:
    """A tensor over `weight`: all of it, unless a geometry is given."""
    cls = QuantizedTensor if weight.fixed else WeightTensor
    geometry = geometry or Geometry.whole(weight.layout.shape)
    return cls(weight.key, weight.layout, geometry, dtype, device or weight.blob.device)


def weight_of(tensor: object) -> Weight | None:
    """The weight behind a tensor of ours."""
    return tensor.__dict__.get("_weight") if isinstance(tensor, WeightTensor) else None


def tensor_view(tensor: Any) -> tuple[Geometry, torch.dtype, bool]:
    """All that a tensor of ours adds to its weight: which values it shows, and how."""
    return tensor._geometry, tensor._dtype, tensor._is_data


def is_whole(tensor: WeightTensor) -> bool:
    return tensor._geometry == Geometry.whole(tensor._layout.shape)


def whole_weight(tensor: torch.Tensor) -> Weight | None:
    """The weight behind a tensor of ours that shows all of it as it is."""
    return weight_of(tensor) if isinstance(tensor, WeightTensor) and is_whole(tensor) else None


def attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """What others have set on a tensor."""
    return {
        name: value for name, value in tensor.__dict__.items() if name not in (*_STATE, "_is_data")
    }


def unpacked(tensor: torch.Tensor, use: Use = Use.COMPUTE) -> torch.Tensor:
    """A tensor's values in plain memory, for reading. Only the rows that it covers are fetched."""
    if not isinstance(tensor, WeightTensor):
        return tensor
    weight, run = tensor._weight, tensor._run
    if run is not None and not run.flipped and weight.layout.transposed:
        return weight.unpack(run.start, run.stop, tensor._dtype, use)
    start, stop = covering_rows(tensor._geometry, weight.layout)
    if weight.layout.format.dtype == tensor._dtype and (data := weight.blob.resident) is not None:
        rows = weight.layout.as_floats(data)[start:stop]
    else:
        rows = weight.unpack(start, stop, tensor._dtype, use)
    return view_in(weight.layout.in_tensor_order(rows), start, tensor)


def view_in(rows: torch.Tensor, start: int, tensor: WeightTensor) -> torch.Tensor:
    """The view that `tensor` is, taken of contiguous values that begin at row `start`."""
    size, stride, offset = tensor._geometry
    offset = max(offset - start * tensor._layout.cols, 0) if rows.numel() else 0
    return rows.as_strided(size, stride, rows.storage_offset() + offset)


def rows_of(tensor: torch.Tensor, layout: Layout) -> Rows:
    """The rows that any tensor has in `layout`, fetched as they are asked for."""
    tensor = tensor.detach()
    if layout.transposed:
        views = functools.partial(layout.transposed_rows, tensor)
        return lambda start, stop: torch.cat([*map(plain_values, views(start, stop))])
    matrix = tensor.reshape(layout.rows, layout.cols)
    return lambda start, stop: plain_values(matrix[start:stop])


def plain_values(tensor: torch.Tensor) -> torch.Tensor:
    """The values of a tensor of any class in plain memory, for reading."""
    values = unpacked(tensor.detach(), Use.COPY)
    if type(values) is torch.Tensor:
        return values
    return torch.empty(values.shape, dtype=values.dtype, device=values.device).copy_(values)


def call_converted(op: Op, convert: Callable[[Any], Any], args: Any, kwargs: Any) -> Any:
    """Calls `op` on `convert` of each argument, and of each item of those that are lists."""

    def each(value: Any) -> Any:
        return [*map(convert, value)] if isinstance(value, (list, tuple)) else convert(value)

    return op(*map(each, args), **{name: each(value) for name, value in kwargs.items()})


def _refuse_plain_target(target: torch.Tensor, source: torch.Tensor) -> None:
    """torch would give the plain tensor our null address, and crash at its next use."""
    if isinstance(source, WeightTensor) and type(target) in (torch.Tensor, torch.nn.Parameter):
        raise FormatError(
            "A plain tensor's data cannot be a stored weight. Assign weight.dequantize() instead."
        )


_data_guard = DataAssignmentHook(_refuse_plain_target)


def _stored_like(model: WeightTensor, value: torch.Tensor) -> WeightTensor:
    old = model._weight
    if tuple(value.shape) == old.layout.shape:
        weight = old.copy()
        assign(weight, functools.partial(rows_of, value), value.dtype)
        return wrap(weight, value.dtype)
    return _refilled(old, value, fixed=old.fixed)


def _refilled(old: Weight, value: torch.Tensor, *, fixed: bool) -> WeightTensor:
    rows = functools.partial(rows_of, value)
    return wrap(old.refilled(value.shape, value.dtype, rows, fixed=fixed), value.dtype)


def thaw(tensor: WeightTensor) -> None:
    """Turns a packed tensor into a float one that can train, with its identity and in its place."""
    tensor._become(_refilled(tensor._weight, tensor, fixed=False))


def _unpickle(weight: Weight, dtype: torch.dtype, geometry: Any, as_parameter: bool) -> Any:
    geometry = Geometry(*geometry)
    if not geometry.offset >= 0 or covering_rows(geometry, weight.layout)[1] > weight.layout.rows:
        raise StorageError(f"The pickled view of {weight.record.name} lies outside its weight.")
    tensor = wrap(weight, dtype, geometry)
    return torch.nn.Parameter(tensor, requires_grad=False) if as_parameter else tensor


torch.serialization.add_safe_globals([_unpickle])
