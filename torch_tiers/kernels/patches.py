"""An image's windows as the rows of a matrix, and back. csrc/patches.cpp is the other side."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from torch_tiers.errors import TiersError
from torch_tiers.kernels import library

_CALL = struct.Struct("32q").pack
_AXES = 3


class Window(NamedTuple):
    """Along one dimension of space, as a convolution has it."""

    size: int = 1
    step: int = 1
    padding: int = 0
    dilation: int = 1

    def positions(self, length: int) -> int:
        return (length + 2 * self.padding - self.dilation * (self.size - 1) - 1) // self.step + 1


class Patches:
    """The windows over `image`, [samples, channels, *space], by sample and then by position.

    Each is a row of `cols` values, by channel and then by place. By default a window is a pixel.
    """

    def __init__(self, image: Tensor, windows: Sequence[Window] = ()) -> None:
        (samples, channels, *space), (sample, channel, *strides) = image.shape, image.stride()
        windows = windows or [Window()] * len(space)
        axes = [(1, 0, Window())] * (_AXES - len(space))
        axes += zip(space, strides, windows, strict=True)
        self.count = samples * math.prod(window.positions(n) for n, _, window in axes)
        self.cols = channels * math.prod(window.size for window in windows)
        self._image = image
        self._fields = [image.data_ptr(), image.itemsize, samples, sample, channels, channel]
        for length, stride, window in axes:
            self._fields += length, stride, *window, window.positions(length)

    def read(self, first: int, rows: Tensor) -> None:
        """Fills `rows` with the windows from number `first` on."""
        self._copy(first, rows, fills_image=False)

    def write(self, first: int, rows: Tensor) -> None:
        """The reverse, for windows that are pixels."""
        self._copy(first, rows, fills_image=True)

    def _copy(self, first: int, rows: Tensor, *, fills_image: bool) -> None:
        (count, cols), (row_stride, col_stride) = rows.shape, rows.stride()
        fits = (cols, col_stride, rows.dtype) == (self.cols, 1, self._image.dtype) and rows.is_cpu
        call = _CALL(*self._fields, rows.data_ptr(), row_stride, first, count, fills_image)
        if not fits or library.opened().tt_copy_patches(call):
            raise TiersError(
                f"Rows of shape {list(rows.shape)} from {first} on do not fit {self.count} "
                f"patches of {self.cols} values."
            )
