"""A stored matrix and what can be computed from it."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_tiers.errors import TiersError
from torch_tiers.kernels import gpu, library
from torch_tiers.kernels.layout import PLAIN_FORMATS, check_data
from torch_tiers.kernels.native import MatrixFields, can_address

# The most elements of an input that are copied at once in order to flatten it.
_COPY_LIMIT = 1 << 18


class Matrix:
    """`data` read as a [rows, cols] matrix, in a packed format or as row-major fp16 or bf16.

    Any run of whole panels is a matrix too. `data` may have any alignment, and is not copied.
    Nothing here is recorded by autograd or changed by autocast.

        matrix = Matrix(quantize(weight, "q4").data, "q4", *weight.shape)
        y = matrix.linear(x, bias)
    """

    __slots__ = ("_data", "_format", "_native", "_shape")

    def __init__(self, data: Tensor, format: str, rows: int, cols: int) -> None:
        check_data(data, format, rows, cols)
        self._data = data
        self._format = format
        self._shape = rows, cols
        self._native = library.load() if data.is_cpu and data.data_ptr() else None

    def __reduce__(self) -> tuple[object, ...]:
        return Matrix, (self._data, self._format, *self._shape)

    @property
    def data(self) -> Tensor:
        return self._data

    @property
    def format(self) -> str:
        return self._format

    @property
    def rows(self) -> int:
        return self._shape[0]

    @property
    def cols(self) -> int:
        return self._shape[1]

    def dequantize(self, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
        """The [rows, cols] weights, in `out` if given. float16 saturates at 65504."""
        if out is None:
            out = self._data.new_empty(self._shape, dtype=dtype)
        else:
            self._check_out(out, self._shape, dtype, out.is_contiguous(), "contiguous")
        if self._unpacks_natively(out):
            assert self._native is not None
            self._native.unpack(self._fields(), None, out)
        elif out.numel():
            self._in_torch().dequantize(out)
        return out

    def gather(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        """The rows at `indices`, as [*indices.shape, cols]. Raises IndexError outside 0..rows-1."""
        rows, cols = self._shape
        if indices.is_floating_point() or indices.is_complex() or indices.dtype is torch.bool:
            raise TiersError(f"Row indices are integers, not {indices.dtype}.")
        flat = indices.to(self._data.device, torch.int64).contiguous().view(-1)
        out = self._data.new_empty((*indices.shape, cols), dtype=dtype)
        if self._unpacks_natively(out):
            assert self._native is not None
            if not self._native.unpack(self._fields(), flat, out):
                self._check_indices(flat)
                raise IndexError(f"An index left 0..{rows - 1} while its row was being read.")
        else:
            self._check_indices(flat)
            if out.numel():
                self._in_torch().gather(flat, out.view(-1, cols))
        return out

    def linear(self, x: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """`x @ W.T + bias` in the dtype of `x`, from [..., cols] to [..., rows].

        `out`, which is then what is returned, is [tokens, rows] with unit column stride, and
        does not overlap `x`. On the native kernels a packed format rounds `x` to int8 per block,
        and an output's bits depend only on its own token, row and bias.
        """
        rows, cols = self._shape
        shape = x.shape
        if not shape or shape[-1] != cols or not x.is_floating_point():
            raise TiersError(
                f"A {rows} by {cols} weight takes floats of shape [..., {cols}], not {x.dtype} of "
                f"shape {list(shape)}."
            )
        if bias is not None and bias.shape != (rows,):
            raise TiersError(f"The bias must have shape [{rows}], not {list(bias.shape)}.")
        tokens = x.numel() // cols if cols else shape[:-1].numel()
        if out is None:
            result = x.new_empty((*shape[:-1], rows))
            out_stride = rows
        else:
            strides = out.stride()
            in_rows = out.numel() == 0 or (
                len(strides) == 2
                and (strides[1] == 1 or rows == 1)
                and (strides[0] >= rows or tokens == 1)
            )
            self._check_out(out, (tokens, rows), x.dtype, in_rows, "with unit column stride")
            result, out_stride = out, strides[0]

        native = self._native
        if native is None or not (can_address(x) and (bias is None or bias.is_cpu)):
            self._linear_by_reference(x, bias, result, tokens)
            return result
        if bias is not None and not (can_address(bias) and bias.is_contiguous()):
            bias = bias.detach().to(torch.float32, copy=True).contiguous()
        if x.is_contiguous():
            native.linear(self._fields(), x, tokens, cols, 1, bias, result, out_stride)
        elif len(shape) <= 2 or x.numel() <= _COPY_LIMIT:
            flat = x.detach().reshape(tokens, cols)
            token_stride, col_stride = flat.stride()
            native.linear(
                self._fields(), flat, tokens, token_stride, col_stride, bias, result, out_stride
            )
        else:
            self._linear_in_pieces(x.detach(), bias, result.view(tokens, rows))
        return result

    def add_transposed(self, x: Tensor, out: Tensor) -> None:
        """`out += x @ W`, from [tokens, rows] to contiguous float32 [tokens, cols].

        It needs a packed format and the native kernels, which round `x` and `W` to int8 for each
        32 rows. The bits are the same if the rows are taken in runs that are multiples of 32.
        """
        rows, cols = self._shape
        if x.ndim != 2 or x.shape[1] != rows:
            raise TiersError(f"The input must have shape [tokens, {rows}], not {list(x.shape)}.")
        self._check_out(out, (len(x), cols), torch.float32, out.is_contiguous(), "contiguous")
        if not x.numel() or not cols:
            return
        if self._native is None or self._format in PLAIN_FORMATS or not can_address(x):
            raise TiersError(
                f"There is no native transposed product of {self._format} and {x.dtype} on "
                f"{x.device}. Multiply by the dequantized weight."
            )
        self._native.add_transposed(self._fields(), x, out)

    def _linear_in_pieces(self, x: Tensor, bias: Tensor | None, out: Tensor) -> None:
        step = max(1, _COPY_LIMIT // x[0].numel())
        tokens = step * x.shape[1:-1].numel()
        for piece, target in zip(x.split(step), out.split(tokens), strict=True):
            self.linear(piece.squeeze(0), bias, target)

    def _linear_by_reference(
        self, x: Tensor, bias: Tensor | None, out: Tensor, tokens: int
    ) -> None:
        rows, cols = self._shape
        for name, tensor in ("input", x), ("bias", bias):
            if tensor is not None and tensor.device != self._data.device:
                raise TiersError(
                    f"The {name} is on {tensor.device} and the weight on {self._data.device}. "
                    "Move one of them."
                )
        if cols == 0:
            out.zero_().add_(0 if bias is None else bias.detach())
        elif out.numel():
            flat = x.detach().reshape(tokens, cols)
            self._in_torch().linear(flat, bias, out.view(tokens, rows))

    def _in_torch(self) -> gpu.PackedMatrix:
        return gpu.PackedMatrix(self._data, self._format, *self._shape)

    def _fields(self) -> MatrixFields:
        # The address is read afresh, since `share_memory_` moves a tensor's bytes.
        data = self._data
        return data.data_ptr(), data.numel(), library.format_number(self._format), *self._shape

    def _unpacks_natively(self, out: Tensor) -> bool:
        if not out.is_floating_point():
            raise TiersError(f"Weights unpack to a float dtype, not {out.dtype}.")
        return self._native is not None and self._format not in PLAIN_FORMATS and can_address(out)

    def _check_indices(self, indices: Tensor) -> None:
        if len(outside := indices[(indices < 0) | (indices >= self.rows)]):
            raise IndexError(f"Index {int(outside[0])} is out of range for {self.rows} rows.")

    def _check_out(
        self, out: Tensor, shape: tuple[int, int], dtype: torch.dtype, laid_out: bool, layout: str
    ) -> None:
        device = self._data.device
        if not laid_out or out.shape != shape or out.dtype is not dtype or out.device != device:
            raise TiersError(
                f"out must be {dtype} of shape {list(shape)} on {device}, {layout}; it is "
                f"{out.dtype} of shape {list(out.shape)} on {out.device}, with strides "
                f"{list(out.stride())}."
            )
