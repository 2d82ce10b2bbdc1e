"""A block's parameters, as the native library takes them."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import compress, count, islice, repeat
from operator import attrgetter, getitem, is_not
from typing import Any

from torch import Tensor, nn

from torch_tiers._base.torch_private import tensor_tables
from torch_tiers.decode.matchers import NotFusable, Parts
from torch_tiers.kernels import library
from torch_tiers.kernels.decoder import PRODUCT_STEPS, STEPS, BlockKernel
from torch_tiers.memory import events
from torch_tiers.quant.blob import Use
from torch_tiers.quant.tensor import WeightTensor, unpacked, whole_weight
from torch_tiers.quant.weight import Weight

_MATRICES = len(PRODUCT_STEPS)
_NAMES = ("weight",) * _MATRICES + ("weight",) * 4 + ("bias",) * _MATRICES
_NO_NORM = {"weight": None}
_matrix_form = attrgetter("_geometry", "_layout", "_dtype", "_weight.blob.device")
_vector_form = attrgetter("dtype", "shape")
_resident = attrgetter("_weight.blob.resident")


def _look_up(tables: list[Any], names: Iterable[str]) -> list[Any]:
    try:
        return [*map(getitem, tables, names)]
    except KeyError:
        # It may live on as a buffer or an attribute, which the module's own code would use.
        raise NotFusable("a weight or a bias is no parameter") from None


class Parameters:
    """Looks the tensors up at every call and keeps none: they may be replaced or evicted.

    A token's weights flush the interpreter from the CPU's caches, which makes each line of Python
    here several times dearer than usual. So a call only compares, and what it compares with is
    worked out once.
    """

    def __init__(self, parts: Parts) -> None:
        self._shape = parts.shape
        products = [tensor_tables(product)[0] for product in parts.products]
        norms = [tensor_tables(norm)[0] for norm in parts.norms]
        self.tables = [*products, *[*norms, _NO_NORM, _NO_NORM][:4], *products]
        self._forms: list[object] = []
        self._bound: tuple[list[int], bytes] = [], b""
        self.read()

    def read(self) -> list[Any]:
        """The seven matrices, then the norms' weights and the biases or None."""
        tensors = _look_up(self.tables, _NAMES)
        try:
            forms: list[object] = [*map(_matrix_form, tensors[:_MATRICES])]
        except AttributeError:
            raise NotFusable("the weights are not all int8, q4 or q4_min") from None
        forms += map(type, tensors)
        for index in range(_MATRICES, len(tensors)):
            if (vector := tensors[index]) is not None:
                if isinstance(vector, WeightTensor):
                    vector = tensors[index] = unpacked(vector)
                forms += vector.dtype, vector.is_cpu, vector.shape, vector.is_contiguous()
        if forms != self._forms:
            self._check(tensors[:_MATRICES], tensors[_MATRICES:])
            self._forms, self._bound = forms, ([], b"")
        return tensors

    def _check(self, matrices: list[Any], vectors: list[Any]) -> None:
        dtype, formats = matrices[0].dtype, []
        for tensor, shape in zip(matrices, self._shape.matrix_shapes, strict=True):
            weight = whole_weight(tensor)
            if weight is None or not weight.layout.format.can_fuse or weight.layout.transposed:
                raise NotFusable("the weights are not all int8, q4 or q4_min")
            if weight.blob.device.type != "cpu":
                raise NotFusable("the weights are not on the CPU")
            if (weight.layout.rows, weight.layout.cols) != shape or tensor.dtype != dtype:
                raise NotFusable("the weights' shapes or dtypes disagree")
            formats.append(weight.layout.format.name)
        for vector, size in zip(vectors, self._shape.vector_sizes, strict=True):
            if vector is not None and not (
                type(vector) in (nn.Parameter, Tensor)
                and (vector.dtype, vector.shape) == (dtype, (size,))
                and vector.is_cpu
                and vector.is_contiguous()
            ):
                raise NotFusable("a norm or a bias has an unusual dtype, device or shape")
        if (native := library.load()) is None:
            raise NotFusable("the native kernels are not in use")
        self.kernel, self.dtype = BlockKernel(native, self._shape, formats), dtype

    def run(self, tensors: list[Any], run: bytes) -> None:
        """Resident matrices take part in one call. The others break it up, a piece at a time."""
        held = [None] * _MATRICES if events.tracing() else [*map(_resident, tensors[:_MATRICES])]
        addresses = [0 if t is None else t.data_ptr() for t in held + tensors[_MATRICES:]]
        kernel, (known, block) = self.kernel, self._bound
        if addresses != known:
            block = kernel.bind(addresses[_MATRICES:], self.dtype, addresses[:_MATRICES])
            self._bound = addresses, block
        if all(addresses[:_MATRICES]):
            return kernel.run(block, run)
        done = 0
        for step, tensor, address in zip(PRODUCT_STEPS, tensors, addresses, strict=False):
            if address:
                continue
            if done < step:
                kernel.run_steps(block, run, done, step)
            weight: Weight = tensor._weight
            for piece in weight.pieces(0, weight.layout.rows, Use.COMPUTE):
                with events.span("compute", weight.record.name):
                    kernel.run_piece(block, run, step, *piece)
            done = step + 1
        kernel.run_steps(block, run, done, STEPS)


class ResidentParameters:
    """The same for a whole stack at once, while all of its tensors are in memory."""

    def __init__(self, blocks: list[Parameters]) -> None:
        self._blocks = blocks
        self._matrix_tables = [table for block in blocks for table in block.tables[:_MATRICES]]
        self._vector_tables = [table for block in blocks for table in block.tables[_MATRICES:]]
        self._vector_names = _NAMES[_MATRICES:] * len(blocks)
        self._bound: tuple[list[object], list[bytes]] = [], []

    def bind(self) -> tuple[list[bytes], object]:
        """Each block's `tt_block`, and what must be held while they are used."""
        matrices = _look_up(self._matrix_tables, repeat("weight"))
        slots = _look_up(self._vector_tables, self._vector_names)
        vectors: list[Any] = [*compress(slots, map(is_not, slots, repeat(None)))]
        try:
            held = [*map(_resident, matrices), *vectors]
            addresses = [*map(Tensor.data_ptr, held)]
        except (AttributeError, TypeError):
            raise NotFusable("the weights are not all packed and resident") from None
        forms: list[object] = [
            addresses,
            [*map(_matrix_form, matrices)],
            [*map(type, slots)],
            [*map(_vector_form, vectors)],
            [*map(Tensor.is_contiguous, vectors)],
        ]
        known, blocks = self._bound
        if forms != known:
            blocks = self._bind_each(addresses[: len(matrices)], slots)
            self._bound = forms, blocks
        return blocks, held

    def _bind_each(self, matrices: list[int], slots: list[Any]) -> list[bytes]:
        if any(isinstance(slot, WeightTensor) for slot in slots):
            raise NotFusable("the norms and biases are not all resident")
        vectors = iter([0 if slot is None else slot.data_ptr() for slot in slots])
        blocks = []
        for first, block in zip(count(0, _MATRICES), self._blocks):
            block.read()
            if block.dtype is not self._blocks[0].dtype:
                raise NotFusable("the blocks' dtypes disagree")
            own = [*islice(vectors, len(_NAMES) - _MATRICES)]
            blocks.append(block.kernel.bind(own, block.dtype, matrices[first : first + _MATRICES]))
        return blocks
