"""Counts the bytes of the tensors that are alive while some work runs."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_tiers._base.torch_private import DispatchMode, in_backward
from torch_tiers._base.units import KiB, MiB
from torch_tiers.memory.heap import TIGHT_THRESHOLD_BYTES

aten = torch.ops.aten

# Freed tensors leave holes in the heap, which stay resident until the next trim. Measured.
_HEAP_SLACK = 1 / 8
# Tiles of fused attention and packed panels of a matrix product, for each thread.
_KERNEL_BYTES = MiB
# What autograd and our tape keep of an op until the step ends, even if it is recomputed. Measured.
# A recurrence that is written as a loop makes a dozen such nodes for each token in each block.
NODE_BYTES = KiB
# More tensors than a block of straight code has alive at once, so a loop is collecting results.
_LOOP_TENSORS = 32
_PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}
_WANT_CONTIGUOUS = {
    aten._softmax.default,
    aten._safe_softmax.default,
    aten._log_softmax.default,
    aten.native_layer_norm.default,
    aten.native_layer_norm_backward.default,
}


def with_heap_slack(nbytes: int) -> int:
    """The resident memory that it takes to make and free tensors of `nbytes` at their peak."""
    return int(nbytes * (1 + _HEAP_SLACK))


def with_kernel_scratch(live_bytes: int) -> int:
    return with_heap_slack(live_bytes) + _KERNEL_BYTES * torch.get_num_threads()


class LiveBytes(DispatchMode):
    """Follows the storages that ops return, and adds the copies that kernels make inside.

    The nodes of autograd's graph count too. The storages of `given` tensors are someone else's.
    """

    def __init__(self, given: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0
        # What small tensors have left in the heap. Only other small ones can use it again.
        self._idle_bytes = 0
        # Holes that cannot merge: those that live tensors fence in now, and the most so far.
        self._fenced_bytes = self._lost_bytes = self._last_hole_bytes = 0
        self._given = {id(s): s for s in (t.untyped_storage() for t in filter(has_storage, given))}
        self._watched: dict[int, weakref.ref[Any]] = {}
        self._earlier = 0  # How many of them there were when this block or pass began.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.run(op, args, kwargs or {})
        in_graph = torch.is_grad_enabled() and any(t.requires_grad for t in tensors_among(args))
        self.live_bytes += NODE_BYTES * in_graph
        if op.is_view:
            return result
        outputs = tensors_among((result,))
        for tensor in outputs:
            self.count(tensor, in_graph=in_graph)
        inner_bytes = self._inner_bytes(op, tensors_among(args), outputs)
        # The slack that callers add is for holes, and so these need none.
        hole_bytes = self._idle_bytes + int(self._lost_bytes / (1 + _HEAP_SLACK))
        self.peak_bytes = max(self.peak_bytes, self.live_bytes + hole_bytes + inner_bytes)
        return result

    def restart_peak(self) -> None:
        self.peak_bytes, self._earlier = self.live_bytes, len(self._watched)

    def forget_holes(self) -> None:
        """After work that the real model will not do."""
        self._lost_bytes, self._earlier = 0, len(self._watched)

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The op's result."""
        return op(*args, **kwargs)

    def count(self, tensor: Tensor, *, in_graph: bool = False) -> None:
        """Counts the tensor's storage until it is freed, once however often it is shown."""
        if not has_storage(tensor):
            return
        storage = tensor.untyped_storage()
        key, nbytes = id(storage), storage.nbytes()
        # Our staging and workspace buffers cannot be resized, and are planned for apart.
        if key in self._watched or key in self._given or not storage.resizable():
            return

        heap_bytes = nbytes if nbytes < TIGHT_THRESHOLD_BYTES else 0
        fenced_bytes = self._fenced_by(heap_bytes, in_graph)

        def free(_: object) -> None:
            del self._watched[key]
            self.live_bytes -= nbytes
            self._idle_bytes += heap_bytes
            self._fenced_bytes -= fenced_bytes
            self._last_hole_bytes = heap_bytes or self._last_hole_bytes

        self._watched[key] = weakref.ref(storage, free)
        self.live_bytes += nbytes
        self._idle_bytes = max(self._idle_bytes - heap_bytes, 0)
        if fenced_bytes:
            self._fenced_bytes += fenced_bytes
            self._lost_bytes = max(self._lost_bytes, self._fenced_bytes)

    def _fenced_by(self, heap_bytes: int, in_graph: bool) -> int:
        """The hole that a new tensor may spoil, as an aligned block fits none of its own size."""
        if in_graph or not heap_bytes:
            return heap_bytes  # Nodes lie on either side of it.
        is_collected = len(self._watched) - self._earlier > _LOOP_TENSORS and not in_backward()
        return self._last_hole_bytes * is_collected

    def _inner_bytes(self, op: Any, inputs: list[Tensor], outputs: list[Tensor]) -> int:
        """What a CPU kernel holds only while it runs."""
        if not inputs or not outputs:
            return 0
        result = outputs[0]
        if op is aten.convolution.default:
            if is_channels_last(inputs[0]):
                return 2 * _dense_bytes(inputs[1])  # Only the filters are reordered, twice.
            # oneDNN reorders the filters and the input, and once that is freed the result.
            return _dense_bytes(inputs[1]) + max(map(_dense_bytes, (inputs[0], result)))
        if op is aten.convolution_backward.default:
            return sum(map(_dense_bytes, (*inputs, *outputs)))
        if op in _PRODUCTS:
            loose = (t for t in inputs if t.ndim > 1 and 1 not in t.stride()[-2:])
            # Backward sums a half-precision product with a stored weight in fp32.
            is_widened = result.element_size() == 2 and op is aten.mm.default and in_backward()
            return sum(map(_dense_bytes, loose)) + 4 * result.numel() * is_widened
        if op in _WANT_CONTIGUOUS:
            return sum(_dense_bytes(t) for t in inputs if not t.is_contiguous())
        if torch.Tag.pointwise in op.tags and result.is_floating_point():
            # An input of another dtype is cast into a copy first.
            others = (t.numel() for t in inputs if t.dtype not in (result.dtype, torch.bool))
            return sum(others) * result.element_size()
        return 0


def tensors_among(values: Iterable[Any]) -> list[Tensor]:
    """The tensors in an op's arguments or results, which nest only as lists and tuples."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_among(value)
    return found


def has_storage(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided


def is_channels_last(tensor: Tensor) -> bool:
    return tensor.is_contiguous(memory_format=torch.channels_last) and not tensor.is_contiguous()


def _dense_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
