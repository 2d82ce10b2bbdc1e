"""A copy that stands where torch promises a view. A write to it would be lost, so it raises."""

from __future__ import annotations

from typing import Any

import torch

from torch_tiers._base.torch_private import (
    Op,
    without_subclass_functions,
    wrapper_tensor,
)
from torch_tiers.quant.geometry import Geometry
from torch_tiers.quant.tensor import call_converted
from torch_tiers.quant.writes import lost_write, written

_Tensor = torch.Tensor
_READS = (_Tensor.tolist, _Tensor.data_ptr, _Tensor.untyped_storage, _Tensor.__repr__)
_COPIES = (_Tensor.__reduce_ex__, _Tensor.__deepcopy__)
EXPORTS = (_Tensor.numpy, _Tensor.__array__, _Tensor.__dlpack__)
"""The functions whose callers expect to share a tensor's memory."""


def export(func: Any, name: str, values: _Tensor, *args: Any, **options: Any) -> Any:
    """One of `EXPORTS`, of a copy of the values of the weight `name`."""
    if func is _Tensor.__dlpack__:
        if not options.get("copy"):  # torch takes no notice of DLPack's read-only flag.
            raise lost_write(name, "DLPack without copy=True")
        return func(values, *args, **options)
    array = func(values, *args, **options)
    array.flags.writeable = False
    return array


class ReadOnlyCopy(_Tensor):
    """Its views are read-only too. Any other op gives a plain tensor."""

    _copy: _Tensor
    _name: str

    @staticmethod
    def __new__(cls: type[ReadOnlyCopy], values: _Tensor, name: str) -> ReadOnlyCopy:
        with torch.inference_mode(False):  # A view must share its base's version counter.
            self = wrapper_tensor(cls, *Geometry.of(values), values.dtype, values.device)
        assert isinstance(self, ReadOnlyCopy)
        self._copy, self._name = values, name
        return self

    def __init__(self, *args: object) -> None:
        """Takes the arguments that `__new__` has used."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in EXPORTS:
            return export(func, args[0]._name, args[0]._copy, *args[1:], **kwargs)
        if func in _READS or func in _COPIES:
            return func(args[0]._copy, *args[1:], **kwargs)
        with without_subclass_functions():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Op, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for target in written(func, args, kwargs):
            if isinstance(target, cls):
                raise lost_write(target._name, "a view in another dtype")
        result = call_converted(func, _plain, args, kwargs)
        if not func.is_view or not isinstance(args[0], cls):
            return result

        def guarded(tensor: _Tensor) -> _Tensor:
            # Under `inference_mode`, ops that may or may not copy arrive whole.
            is_view = tensor.untyped_storage() is args[0]._copy.untyped_storage()
            return cls(tensor, args[0]._name) if is_view else tensor

        return guarded(result) if isinstance(result, _Tensor) else [*map(guarded, result)]


def _plain(value: Any) -> Any:
    return value._copy if isinstance(value, ReadOnlyCopy) else value
