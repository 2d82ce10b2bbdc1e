"""The weights of some programs, as the native library takes them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter, getitem
from typing import Any

import torch
from torch import Tensor, nn

from torch_tiers._base.units import MiB, round_up
from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.fusion.program import Program, Slot
from torch_tiers.kernels import library
from torch_tiers.kernels.decoder import NativeProgram
from torch_tiers.kernels.layout import DTYPE_NUMBERS
from torch_tiers.kernels.native import MatrixFields
from torch_tiers.quant.blob import Blob, MemoryBlob
from torch_tiers.quant.holds import Hold
from torch_tiers.quant.tensor import WeightTensor, unpacked, whole_weight

_LARGE_BYTES = MiB
_LINE_BYTES = 64
_stored_form = attrgetter(
    "_geometry", "_dtype", "_weight.layout", "_weight.blob.device", "_weight.blob.table_address"
)
_blob = attrgetter("_weight.blob")
_resident = attrgetter("_weight.blob.resident")
_plain_form = attrgetter("dtype", "shape", "is_cpu")


@dataclass(frozen=True)
class Binding:
    """The programs over their weights' present addresses."""

    programs: list[NativeProgram]
    streamed: list[int]
    """Where, in what is held with this binding, the blobs are that come in chunks."""
    names: list[str]
    """Of all the programs' weights, for a trace."""
    dtype: torch.dtype
    float_dtypes: frozenset[torch.dtype]
    """Those in which a good part of the matrices is stored unpacked."""
    _workspaces: dict[int, int] = field(default_factory=dict)

    def workspace_bytes(self, tokens: int) -> int:
        if (nbytes := self._workspaces.get(tokens)) is None:
            sizes = [program.workspace_bytes(self.dtype, tokens) for program in self.programs]
            if min(sizes) < 0:
                raise NotFusable("there are no tokens, or a size is beyond the native limits")
            self._workspaces.clear()
            nbytes = self._workspaces[tokens] = max(sizes)
        return nbytes


class _Group:
    """Some slots, to be looked up at once."""

    def __init__(self, slots: list[Slot], numbers: Sequence[int]) -> None:
        self.numbers = numbers
        self._tables = [slots[number].table for number in numbers]
        self._names = [slots[number].name for number in numbers]

    def read(self) -> list[Any]:
        return [*map(getitem, self._tables, self._names)]


class Weights:
    """Looks the tensors up at every call and keeps none: they may be replaced or evicted.

    A token's weights flush the interpreter from the CPU's caches, which makes each line of Python
    here several times dearer than usual. So a call only compares, in loops that run in C.
    """

    def __init__(self, programs: Sequence[Program]) -> None:
        if (native := library.load()) is None:
            raise NotFusable("the native kernels are not in use")
        self._native, self._programs = native, programs
        self._ops = [[*map(bytes, program.ops)] for program in programs]
        self._slots = slots = [slot for program in programs for slot in program.slots]
        groups: list[list[int]] = [[], [], []]
        stored, fetched, plain = groups
        for number, slot in enumerate(slots):
            is_ours = isinstance(slot.table[slot.name], WeightTensor)
            (plain if not is_ours else stored if slot.is_matrix else fetched).append(number)
        self._stored, self._fetched, self._plain = (_Group(slots, group) for group in groups)
        self._bound: tuple[list[object], Binding | None] = [], None
        self.bind()

    def make_room(self, nbytes: int) -> None:
        if self._stored.numbers:
            slot = self._slots[self._stored.numbers[0]]
            slot.table[slot.name]._weight.blob.make_room(nbytes)

    def bind(self, room: Tensor | None = None) -> tuple[Binding, list[Any]]:
        """Also gives the memory that must be held while the binding is used.

        With `room`, streamed matrices are read into it, for many calls.
        Raises `Replaced` once a tensor is gone or of another kind.
        """
        try:
            stored, plain = self._stored.read(), self._plain.read()
            plain += map(_values, self._fetched.read())
            blobs, held = [*map(_blob, stored)], [*map(_resident, stored)]
            if room is not None:
                held = [*_read_into(room, blobs, held)]
            forms: list[object] = [
                [0 if data is None else data.data_ptr() for data in held],
                [*map(_stored_form, stored)],
                [*map(type, plain)],
                [*map(Tensor.data_ptr, plain)],
                [*map(_plain_form, plain)],
                [*map(Tensor.stride, plain)],
            ]
        except (KeyError, AttributeError, TypeError):
            raise Replaced("a weight or a bias is no parameter") from None
        known, binding = self._bound
        if binding is None or forms != known:
            binding = self._bind_anew(stored, held, plain)
            self._bound = forms, binding
        return binding, blobs + held + plain

    def held(self) -> tuple[Binding, Callable[[], list[Any] | None]]:
        """As `bind`, for many calls. The function gives what to hold, or None after a change.

        It trusts that no tensor has been replaced. Stored bytes are free to go between the calls.
        """
        hold, plain = Hold(), self._plain.read()
        binding, held = self.bind()
        addresses = [*map(Tensor.data_ptr, plain)]
        views = zip(held[::-1], map(_resident, self._fetched.read()[::-1]), strict=False)
        if any(data is None or data.data_ptr() != view.data_ptr() for view, data in views):
            once = iter([held])  # A copy would miss a write to its weight.
            return binding, lambda: next(once, None)
        if (memory := hold.memory) is not None:
            memory += [*held, *(tensor.detach() for tensor in plain)]
        return binding, lambda: hold.memory if addresses == [*map(Tensor.data_ptr, plain)] else None

    def _bind_anew(self, stored: list[Any], held: list[Any], plain: list[Any]) -> Binding:
        slots, fields, tensors = self._slots, {}, {}
        for number, tensor, data in zip(self._stored.numbers, stored, held, strict=True):
            fields[number], tensors[number] = _stored_fields(slots[number], tensor, data), tensor
        numbers = *self._plain.numbers, *self._fetched.numbers
        for number, tensor in zip(numbers, plain, strict=True):
            fields[number], tensors[number] = _plain_fields(slots[number], tensor), tensor
        matrices = [number for number, slot in enumerate(slots) if slot.is_matrix] or [0]
        dtype, *others = {tensors[n].dtype for n in matrices if not slots[n].has_own_dtype}
        if others or dtype not in DTYPE_NUMBERS:
            raise NotFusable("the weights' dtypes disagree, or are float64")
        least_bytes = max(_LARGE_BYTES, max(fields[n][1] for n in matrices) // 16)
        large = {fields[n][2] for n in matrices if fields[n][1] >= least_bytes}
        float_dtypes = frozenset(key for key, format in DTYPE_NUMBERS.items() if format in large)
        streamed = [index for index, data in enumerate(held) if data is None]
        if len({_blob(stored[index]).store for index in streamed}) > 1:
            raise NotFusable("the weights are streamed under several budgets")
        tables, names = [0] * len(slots), [slot.name for slot in slots]
        for number, tensor in zip(self._stored.numbers, stored, strict=True):
            tables[number], names[number] = _blob(tensor).table_address, tensor._weight.record.name
        natives, start = [], 0
        for program, ops in zip(self._programs, self._ops, strict=True):
            own = range(start, start := start + len(program.slots))
            matrices_and_cols = [fields[number] for number in own], program.cols
            natives.append(
                NativeProgram(self._native, ops, *matrices_and_cols, tables[own.start : own.stop])
            )
        return Binding(natives, streamed, names, dtype, float_dtypes)


class Replaced(NotFusable):
    """The programs have to be written again."""


def _read_into(room: Tensor, blobs: list[Blob], held: list[Tensor | None]) -> Iterator[Any]:
    for blob, data in zip(blobs, held, strict=True):
        if data is None and blob.nbytes <= len(room):
            data, room = room[: blob.nbytes], room[round_up(blob.nbytes, _LINE_BYTES) :]
            blob.copy_to(MemoryBlob(data, blob.granule_bytes))
        yield data


def _values(tensor: Any) -> Tensor:
    """A few floats. Where the library can widen them as they are stored, nothing is copied."""
    weight = whole_weight(tensor)
    if weight is not None and (data := weight.blob.resident) is not None:
        dtype = weight.layout.format.dtype
        if dtype in DTYPE_NUMBERS and tensor._dtype in (dtype, torch.float32):
            return data.view(dtype).view(weight.layout.shape)
    return unpacked(tensor)


def _stored_fields(slot: Slot, tensor: Any, data: Tensor | None) -> MatrixFields:
    weight = whole_weight(tensor)
    if weight is None:
        raise NotFusable("a weight is a view of another")
    layout, codec = weight.layout, weight.layout.format
    if not codec.can_fuse and codec.dtype not in DTYPE_NUMBERS:
        raise NotFusable(f"the native program does not read {codec.name}")
    if weight.blob.device.type != "cpu":
        raise NotFusable("the weights are not on the CPU")
    if (layout.rows, layout.cols, layout.transposed) != (slot.rows, slot.cols, slot.is_transposed):
        raise NotFusable("a weight is stored in another shape than its layer multiplies by")
    if data is None and not weight.blob.table_address:
        raise NotFusable("a weight is still being loaded")
    format = codec.number if codec.dtype is None else DTYPE_NUMBERS[codec.dtype]
    return 0 if data is None else data.data_ptr(), layout.nbytes, format, slot.rows, slot.cols


def _plain_fields(slot: Slot, tensor: Any) -> MatrixFields:
    if isinstance(tensor, WeightTensor):
        raise Replaced("a weight has just been stored")
    if not tensor.is_cpu:
        raise NotFusable("the weights are not on the CPU")
    shape: tuple[int, ...] = slot.rows, slot.cols
    if slot.slices:
        shape = slot.slices, slot.rows // slot.slices, slot.cols
    is_plain = type(tensor) in (nn.Parameter, Tensor)
    tensor = tensor.mT if slot.is_transposed and tensor.ndim > 1 else tensor
    if (slot.is_transposed and not tensor.is_contiguous()) or (
        tensor.shape != shape if slot.is_matrix or slot.rows > 1 else tensor.numel() != slot.cols
    ):
        raise NotFusable("a weight is stored in another shape than its layer multiplies by")
    if not (
        is_plain
        and tensor.dtype in DTYPE_NUMBERS
        and tensor.is_contiguous()
        and not tensor.is_neg()
        and tensor.data_ptr()
    ):
        raise NotFusable("a weight has an unusual class, dtype or layout")
    return tensor.data_ptr(), tensor.nbytes, DTYPE_NUMBERS[tensor.dtype], slot.rows, slot.cols
