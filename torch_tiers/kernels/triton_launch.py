"""Launches the Triton kernels. Importing this module imports Triton."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from triton.runtime import driver

from torch_tiers.kernels import triton_kernels
from torch_tiers.kernels.layout import GRIDS, PANEL, TILE

_UNPACK_TILES = 4
_PRODUCT_TILES = 16
_GROUPED_TOKENS = _GROUPED_ROWS = 32
_GROUPED_DEPTH = 32
# Up to so many tokens for each matrix of a stack, each token is multiplied by itself.
_TOKENS_APART = 2


class _Launcher:
    """One kernel with its constants, for arguments of one set of types on one device.

    Triton's own call works out the types and looks for their build every time, which takes longer
    than a GPU takes to multiply one token.
    """

    __slots__ = ("_build", "_constants", "_index", "_kernel")

    def __init__(self, kernel: Any, index: int, *constants: object) -> None:
        self._kernel, self._index, self._constants = kernel, index, constants
        self._build: Any = None

    def launch(self, programs: int, *arguments: object) -> None:
        index = self._index
        if index >= 0 and torch.cuda.current_device() != index:
            with torch.cuda.device(index):  # Triton launches there, wherever its arguments are.
                self.launch(programs, *arguments)
        elif self._build is None:  # Triton's interpreter never gives one.
            launch = self._kernel[programs, 1, 1]
            self._build = launch(*arguments, *self._constants, enable_fp_fusion=True)
        else:
            stream = driver.active.get_current_stream(index)
            self._build[programs, 1, 1](*arguments, *self._constants, stream=stream)


class Kernels:
    """The kernels for matrices of one format and width, on one device. Callers check the sizes."""

    def __init__(self, format: str, cols: int, index: int) -> None:
        self._cols, self._index = cols, index
        self._grid = triton_kernels.constants_of(GRIDS[format])
        self._launchers: dict[object, _Launcher] = {}

    def unpack(self, data: Tensor, rows: int, indices: Tensor | None, out: Tensor) -> None:
        """Fills a contiguous `out` with the first rows, or with those at int64 `indices`."""
        key = "unpack", out.dtype, indices is None
        launcher = self._launchers.get(key) or self._add(key, "unpack_kernel", _UNPACK_TILES)
        programs = -(-len(out) // PANEL) * -(-self._cols // (TILE * _UNPACK_TILES))
        launcher.launch(programs, data, indices, out, rows, len(out))

    def multiply(
        self,
        data: Tensor,
        rows: int,
        x: Tensor,
        tokens: int,
        bias: Tensor | None,
        out: Tensor,
        out_stride: int,
    ) -> None:
        """`out = x @ W.T + bias` for a few tokens. Only the rows of `out` may lie apart."""
        key = x.dtype if bias is None else (x.dtype, bias.dtype)
        launcher = self._launchers.get(key) or self._add(key, "product_kernel", _PRODUCT_TILES, 1)
        launcher.launch(
            -(-rows // PANEL) * tokens, data, x, bias, None, out, rows, tokens, out_stride, 0
        )

    def grouped(self, data: Tensor, x: Tensor, ends: Tensor, out: Tensor) -> None:
        """As `gpu.PackedMatrix.grouped`, on contiguous tensors. `ends` is int32."""
        (tokens, rows), count = out.shape, len(ends)
        if tokens <= _TOKENS_APART * count:
            key, sizes = ("apart", x.dtype, count), (_PRODUCT_TILES, 1 << (count - 1).bit_length())
            launcher = self._launchers.get(key) or self._add(key, "product_kernel", *sizes)
            launcher.launch(
                -(-rows // PANEL) * tokens, data, x, None, ends, out, rows, tokens, rows, count
            )
            return
        key, tiles = ("grouped", x.dtype, 0), _GROUPED_DEPTH // (4 * self._grid.low_bits)
        blocks = tiles, _GROUPED_TOKENS, _GROUPED_ROWS
        launcher = self._launchers.get(key) or self._add(key, "grouped_kernel", *blocks)
        launcher.launch(count * -(-rows // _GROUPED_ROWS), data, x, ends, out.zero_(), rows, tokens)

    def _add(self, key: object, name: str, *sizes: int) -> _Launcher:
        kernel = getattr(triton_kernels, name)
        launcher = _Launcher(kernel, self._index, self._cols, self._grid, *sizes)
        return self._launchers.setdefault(key, launcher)


@functools.cache
def kernels_for(format: str, cols: int, device: torch.device) -> Kernels:
    return Kernels(format, cols, _index_of(device))


def _index_of(device: torch.device) -> int:
    """-1 for the interpreter, which runs on the CPU."""
    return device.index if device.type == "cuda" else -1


def try_out(device: torch.device) -> None:
    """Compiles and launches a kernel twice, and so raises whatever keeps Triton from running."""
    data = torch.zeros(GRIDS["q4"].panel_bytes(TILE), dtype=torch.uint8, device=device)
    x, out = (
        data.new_zeros(1, TILE, dtype=torch.float32),
        data.new_empty(PANEL, dtype=torch.float32),
    )
    for _ in range(2):
        kernels_for("q4", TILE, device).multiply(data, PANEL, x, 1, None, out, PANEL)
