"""A matrix stored as codes and scales, whoever packed it: its values, and its rows of blocks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.errors import StorageError
from torch_tiers.kernels.ggml import NVFP4_COLS
from torch_tiers.kernels.layout import IMPORTED_GRIDS
from torch_tiers.quant.codecs import FORMATS, STORED_FORMATS
from torch_tiers.quant.layout import Rows

BLOCK = 32
"""Columns that share a scale in `q4`, `q4_min` and `mxfp4`."""
DECODED_FORMAT = "int8"
"""Takes what no format holds exactly. Its rounding is a fifth of FP8's own."""
FP8_SPAN = IMPORTED_GRIDS["fp8"].span
"""Columns that share a scale in `fp8`."""

_BLOCK_BYTES = {"q4": 18, "q4_min": 20, "mxfp4": 17}
# The E2M1 numbers of the OCP Microscaling specification, by code.
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)


@dataclass(frozen=True)
class Expected:
    """How a config says that a weight is stored."""

    kind: str
    holder: str | None = None
    """The format that holds its codes, if one does."""
    is_transposed: bool = False
    """Whether the model has it with inputs first."""


@dataclass(frozen=True)
class ScaledMatrix:
    """A weight is `scale * (code - zero)`. The rows of a stack's matrices are numbered through."""

    name: str
    kind: str
    shape: tuple[int, ...]
    codes: Rows
    """[rows, cols], in any dtype."""
    scales: Rows
    """[rows, groups], in any float dtype."""
    groups: int | Callable[[], Tensor]
    """How many neighbouring columns make a group, or else the group of each column."""
    zeros: Rows | int = 0
    is_4_bit: bool = False
    """Whether the codes are uint8 below 16."""

    def lazy(self, *, inputs_last: bool = True) -> LazyTensor:
        """It keeps its codes if they have 4 bits and no block of ours spans two groups."""
        groups, cols = self.groups, self.shape[-1]
        if not self.is_4_bit or cols % BLOCK or not isinstance(groups, int):
            return self._coded(None, inputs_last)
        return self._coded(integer_holder(groups, self.zeros == 8), inputs_last)

    def _coded(self, holder: str | None, inputs_last: bool) -> LazyTensor:
        values = stacked(self.shape, torch.float32, self._values)
        if holder is None:
            return values.coded(self.kind, FORMATS[DECODED_FORMAT], inputs_last=inputs_last)
        return values.coded(self.kind, FORMATS[holder], _blocks(self.shape, holder, self._ggml))

    def _values(self, start: int, stop: int) -> Tensor:
        values = self.codes(start, stop).to(torch.float32, copy=True)
        scales = self.scales(start, stop).float()
        zeros = self.zeros if isinstance(self.zeros, int) else self.zeros(start, stop).float()
        size, cols = self.groups, self.shape[-1]
        if isinstance(size, int) and cols % size == 0:
            offsets = zeros if isinstance(zeros, int) else zeros[..., None]
            values.view(len(values), -1, size).sub_(offsets).mul_(scales[..., None])
            return values
        index = torch.arange(cols, device="cpu") // size if isinstance(size, int) else size()
        values -= zeros if isinstance(zeros, int) else zeros.index_select(1, index)
        return values.mul_(scales.index_select(1, index))

    def _ggml(self, start: int, stop: int) -> Tensor:
        """Q4_0 blocks, or Q4_1 where there are zero points."""
        assert isinstance(self.groups, int)
        index = torch.arange(0, self.shape[-1], BLOCK, device="cpu") // self.groups
        numbers = [self.scales(start, stop).float()]
        if self.zeros != 8:
            zeros = self.zeros if isinstance(self.zeros, int) else self.zeros(start, stop)
            numbers.append(-numbers[0] * zeros)
        header = torch.stack(numbers, -1).half()
        if not header.isfinite().all():
            raise StorageError(
                f"{self.name} has a scale that is NaN, infinite or too large for float16. "
                "Fetch the checkpoint again."
            )
        return _join(header.index_select(1, index).view(torch.uint8), self.codes(start, stop))


def integer_holder(group_size: int | None, is_symmetric: bool) -> str | None:
    """The format that holds 4-bit integers in such groups. None stands for a whole row."""
    if group_size is not None and group_size % BLOCK:
        return None
    return "q4" if is_symmetric else "q4_min"


def mxfp4_matrix(name: str, pairs: LazyTensor, exponents: LazyTensor) -> LazyTensor:
    """From two E2M1 codes a byte, and one biased power of two for each 32 columns."""
    shape = (*pairs.shape[:-1], 2 * pairs.shape[-1])
    if shape[-1] % BLOCK or exponents.shape != (*shape[:-1], shape[-1] // BLOCK):
        raise misfit(name, shape, exponents)
    read_pairs, read_exponents = rows_in(pairs), rows_in(exponents)

    def checked(start: int, stop: int) -> Tensor:
        found = read_exponents(start, stop).view(torch.uint8)
        if int(found.max()) == 255:
            raise _not_a_number(name)
        return found

    def ggml(start: int, stop: int) -> Tensor:
        return _join(checked(start, stop)[..., None], unpack_along(read_pairs(start, stop), 4))

    def scales(start: int, stop: int) -> Tensor:
        return powers_of_two(checked(start, stop))

    matrix = ScaledMatrix(name, "MXFP4", shape, fp4_rows(pairs), scales, BLOCK)
    return matrix.lazy().coded("MXFP4", FORMATS["mxfp4"], _blocks(shape, "mxfp4", ggml))


def fp8_holder(group_size: int | None) -> str | None:
    """The format that holds E4M3 codes in such groups. None stands for a whole row."""
    return None if group_size is not None and group_size % FP8_SPAN else "fp8"


def kept_as_fp8(matrix: ScaledMatrix, *, inputs_last: bool) -> LazyTensor:
    """For E4M3 codes without zero points, in groups that `fp8_holder` takes."""
    size, cols = matrix.groups, matrix.shape[-1]
    assert isinstance(size, int)
    firsts = range(0, cols, FP8_SPAN)

    def rows(start: int, stop: int) -> Tensor:
        codes = matrix.codes(start, stop).view(torch.uint8)
        scales = matrix.scales(start, stop).float()[:, [first // size for first in firsts]]
        if int((codes & 0x7F).max()) == 0x7F or not scales.isfinite().all():
            raise _not_a_number(matrix.name, "a code or a scale")
        return torch.cat([scales[..., None].view(torch.uint8).flatten(1), codes], 1)

    stored = stacked((*matrix.shape[:-1], 4 * len(firsts) + cols), torch.uint8, rows)
    return matrix.lazy().coded(matrix.kind, STORED_FORMATS["fp8"], stored, inputs_last)


def kept_as_nvfp4(
    matrix: ScaledMatrix, pairs: LazyTensor, scales: LazyTensor, overall: Callable[[], Tensor]
) -> LazyTensor:
    """From two E2M1 codes a byte, an E4M3 scale for each 16, and the scales' common factor."""
    read_pairs, read_scales, count = (
        rows_in(pairs),
        rows_in(scales),
        -(-matrix.shape[-1] // NVFP4_COLS),
    )

    def rows(start: int, stop: int) -> Tensor:
        local, factor = read_scales(start, stop).view(torch.uint8), overall().reshape(1, 1)
        if int(local.max()) >= 0x7F or not factor.isfinite():
            raise _not_a_number(matrix.name, "a scale that is negative, or one")
        low, high = unpack_along(read_pairs(start, stop), 4).view(len(local), -1, 2, 8).unbind(2)
        groups = (
            F.pad(x, (0, 0, 0, 4 * count - x.shape[1])) for x in (local[..., None], low | high << 4)
        )
        blocks = torch.cat([x.reshape(len(x), count, -1) for x in groups], -1).flatten(1)
        return torch.cat([factor.view(torch.uint8).expand(len(blocks), -1), blocks], 1)

    row_bytes = 4 + STORED_FORMATS["nvfp4"].ggml_row_bytes(count * NVFP4_COLS)
    stored = stacked((*matrix.shape[:-1], row_bytes), torch.uint8, rows)
    return matrix.lazy().coded(matrix.kind, STORED_FORMATS["nvfp4_scaled"], stored)


def fp4_rows(pairs: LazyTensor) -> Rows:
    """The numbers that pairs of E2M1 codes stand for."""
    read = rows_in(pairs)

    def rows(start: int, stop: int) -> Tensor:
        codes = unpack_along(read(start, stop), 4)
        table = torch.tensor(_FP4, dtype=torch.float32, device="cpu")
        return table.index_select(0, codes.view(-1).int()).view(codes.shape)

    return rows


def powers_of_two(exponents: Tensor) -> Tensor:
    """E8M0 scales, which are often stored as plain bytes."""
    return exponents.view(torch.float8_e8m0fnu).float()


def unpack_along(words: Tensor, bits: int) -> Tensor:
    """uint8 codes of 4 or 8 bits from words that hold neighbours in a row, lowest bits first."""
    data = words.contiguous().view(torch.uint8)
    return data if bits == 8 else torch.stack((data & 15, data >> 4), -1).flatten(-2)


def unpacked_down(words: Rows, bits: int, places: Sequence[int] | None = None) -> Rows:
    """The same from int32 words that hold neighbours in a column, each at its place in `places`."""
    count = 32 // bits

    def rows(start: int, stop: int) -> Tensor:
        held = words(start // count, -(-stop // count))
        codes = unpack_along(held, bits).view(len(held), -1, count).transpose(1, 2)
        ordered = codes if places is None else codes[:, list(places)]
        return ordered.reshape(len(held) * count, -1)[start % count :][: stop - start]

    return rows


def rows_in(tensor: LazyTensor) -> Rows:
    """The rows of a matrix, or of a stack's matrices in turn."""
    matrix = tensor.reshape(-1, tensor.shape[-1])
    assert isinstance(matrix, LazyTensor)
    return matrix.rows


def stacked(shape: Sequence[int], dtype: torch.dtype, rows: Rows) -> LazyTensor:
    """The inverse of `rows_in`."""
    tensor = LazyTensor.from_rows((math.prod(shape[:-1]), shape[-1]), dtype, rows).reshape(shape)
    assert isinstance(tensor, LazyTensor)
    return tensor


def misfit(name: str, shape: Sequence[int], *parts: Tensor) -> StorageError:
    found = " and ".join(f"{tuple(x.shape)} of {str(x.dtype).split('.')[1]}" for x in parts)
    return StorageError(
        f"{name} of shape {tuple(shape)} does not fit its scales or zero points, {found}. "
        "Check quantization_config, or fetch the checkpoint again."
    )


def _not_a_number(name: str, what: str = "a scale") -> StorageError:
    return StorageError(f"{name} has {what} that is NaN. Fetch the checkpoint again.")


def _blocks(shape: Sequence[int], holder: str, rows: Rows) -> LazyTensor:
    return stacked((*shape[:-1], shape[-1] // BLOCK * _BLOCK_BYTES[holder]), torch.uint8, rows)


def _join(header: Tensor, codes: Tensor) -> Tensor:
    """A ggml block is its header, then 16 bytes whose high halves hold the last 16 codes."""
    low, high = codes.reshape(len(codes), -1, 2, BLOCK // 2).unbind(2)
    return torch.cat((header, low | high << 4), -1).flatten(1)
