"""Launches the Triton kernels. Importing this module imports Triton."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime import driver

from torch_tiers.errors import TiersError
from torch_tiers.kernels import (
    reference,
    triton_codebooks,
    triton_kernels,
    triton_products,
    triton_rounding,
    triton_tiles,
)
from torch_tiers.kernels.layout import ALL_GRIDS, IMPORTED_GRIDS, PANEL, TILE, CodebookGrid

_UNPACK_TILES = 4
_ROUND_TILES = 16
_GROUPED_TOKENS = _GROUPED_ROWS = 32
# Up to so many tokens for each matrix of a stack, each token is multiplied by itself.
_TOKENS_APART = 2
# Each term holds 8 more bits of an activation.
TERMS = {torch.float16: 1, torch.bfloat16: 1, torch.float32: 3}


class Tiling(NamedTuple):
    """What one program of a product takes. None of it changes a result's bits."""

    tokens: int
    unroll: int
    registers: int


def tiling_for(tokens: int, terms: int, is_bare: bool) -> Tiling:
    """The fastest that spills no register. A bare grid is nibbles and a scale, and needs fewest."""
    if tokens <= 2:
        return Tiling(1, 2, 128)
    if tokens <= 8:
        return Tiling(8, 2, 64) if is_bare and terms == 1 else Tiling(8, 1, 128)
    return Tiling(16 if tokens <= 16 or terms > 1 else 32, 1, 128)


class Launcher:
    """One kernel with its constants, for arguments of one set of types on one device.

    Triton's own call works out the types and looks for their build every time, which takes longer
    than a GPU takes to multiply one token.
    """

    __slots__ = ("_build", "_constants", "_index", "_kernel", "_options")

    def __init__(self, kernel: Any, index: int, *constants: object, **options: int) -> None:
        self._kernel, self._index, self._constants = kernel, index, constants
        self._options = options
        self._build: Any = None

    def launch(self, programs: int, *arguments: object, depth: int = 1) -> None:
        """`depth` is the second axis of the programs."""
        index = self._index
        if index >= 0 and torch.cuda.current_device() != index:
            with torch.cuda.device(index):  # Triton launches there, wherever its arguments are.
                self.launch(programs, *arguments, depth=depth)
        elif self._build is None:  # Triton's interpreter never gives one.
            launch = self._kernel[programs, depth, 1]
            # Only what the source fuses is fused, so that all kernels round alike.
            options = self._options | {"enable_fp_fusion": False}
            self._build = launch(*arguments, *self._constants, **options)
        else:
            stream = driver.active.get_current_stream(index)
            self._build[programs, depth, 1](*arguments, *self._constants, stream=stream)


class Kernels:
    """The kernels for matrices of one format and width, on one device. Callers check the sizes."""

    def __init__(self, format: str, cols: int, device: torch.device) -> None:
        stored = ALL_GRIDS[format]
        self.grid = grid = triton_tiles.constants_of(stored)
        has_book = isinstance(stored, CodebookGrid)
        self.book = triton_codebooks.book_on(stored, device) if has_book else None
        self._cols, self._tiles, self._index = cols, -(-cols // TILE), index_of(device)
        has_more = grid.high_bits or grid.has_minimum or grid.sub_bits or grid.has_table
        self._is_bare, self._is_turing = grid.low_bits == 4 and not has_more, is_turing(self._index)
        self._launchers: dict[object, Launcher] = {}

    def unpack(self, data: Tensor, rows: int, indices: Tensor | None, out: Tensor) -> None:
        """Fills a contiguous `out` with the first rows, or with those at int64 `indices`."""
        key = "unpack", out.dtype, indices is None
        launcher = self._launchers.get(key) or self._add(
            key, triton_kernels.unpack_kernel, self.grid, _UNPACK_TILES
        )
        programs = -(-len(out) // PANEL) * -(-self._tiles // _UNPACK_TILES)
        launcher.launch(programs, data, self.book, indices, out, rows, len(out))

    def _add(self, key: object, kernel: Any, *constants: object, **options: int) -> Launcher:
        launcher = Launcher(kernel, self._index, self._cols, *constants, **options)
        return self._launchers.setdefault(key, launcher)

    def tiling(self, tokens: int, dtype: torch.dtype) -> Tiling:
        tiling = tiling_for(tokens, TERMS[dtype], self._is_bare)
        is_heavy = self.book is not None or self.grid.wide_scales  # Unrolled, these would spill.
        return tiling._replace(unroll=1) if is_heavy else tiling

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
        """`out = x @ W.T + bias`, in two launches. Only the rows of `out` may lie apart."""
        tiling = self.tiling(tokens, x.dtype)
        records = self._rounded(x, tokens, tiling.tokens)
        key = tiling, x.dtype, None if bias is None else bias.dtype
        launcher = self._launchers.get(key) or self._add_product(key, tiling, x.dtype, 1)
        programs = -(-rows // PANEL) * -(-tokens // tiling.tokens)
        if tiling.tokens == 1:
            launcher.launch(
                programs, data, self.book, records, bias, None, out, rows, tokens, out_stride, 0
            )
        else:
            launcher.launch(programs, data, self.book, records, bias, out, rows, tokens, out_stride)

    def grouped(self, data: Tensor, x: Tensor, ends: Tensor, out: Tensor) -> None:
        """As `gpu.PackedMatrix.grouped`, on contiguous tensors. `ends` is int32."""
        (tokens, rows), count = out.shape, len(ends)
        if tokens <= _TOKENS_APART * count:
            key = "apart", x.dtype, count
            launcher = self._launchers.get(key) or self._add_product(
                key, self.tiling(1, x.dtype), x.dtype, count
            )
            panels = -(-rows // PANEL) + (rows % PANEL > 0)
            records = self._rounded(x, tokens, 1)
            launcher.launch(
                panels * tokens,
                data,
                self.book,
                records,
                None,
                ends,
                out,
                rows,
                tokens,
                rows,
                count,
            )
            return
        tiles = 4 // x.element_size()  # float32 has no tensor core, and fills the registers.
        sizes = self.grid, tiles, _GROUPED_TOKENS, _GROUPED_ROWS
        launcher = self._launchers.get(("grouped", x.dtype)) or self._add(
            ("grouped", x.dtype), triton_kernels.grouped_kernel, *sizes, num_warps=8, maxnreg=255
        )
        programs = count * -(-rows // _GROUPED_ROWS)
        launcher.launch(programs, data, self.book, x, ends, out.zero_(), rows, tokens)

    def _rounded(self, x: Tensor, tokens: int, group: int) -> Tensor:
        key, terms, padded = ("round", x.dtype, group), TERMS[x.dtype], tokens + -tokens % group
        launcher = self._launchers.get(key) or self._add(
            key, triton_rounding.round_kernel, terms, group, _ROUND_TILES
        )
        nbytes = padded * self._tiles * terms * triton_rounding.RECORD_BYTES.value
        records = x.new_empty(nbytes, dtype=torch.uint8)
        launcher.launch(padded * -(-self._tiles // _ROUND_TILES), x, records, tokens)
        return records

    def _add_product(self, key: object, tiling: Tiling, dtype: torch.dtype, count: int) -> Launcher:
        chains, shared = triton_products.CHAINS.value, (self.grid, TERMS[dtype], tiling.unroll)
        if tiling.tokens == 1:
            most_count = 1 << (count - 1).bit_length()
            kernel, warps, sizes = triton_products.token_kernel, chains // 4, [most_count]
        else:
            kernel, warps, sizes = triton_products.tokens_kernel, chains, [tiling.tokens]
        # Told of its registers, the assembler issues all the loads of a step together.
        options = {"num_warps": warps, "maxnreg": tiling.registers}
        return self._add(key, kernel, *shared, *sizes, self._is_turing, **options)


@functools.cache
def kernels_for(format: str, cols: int, device: torch.device) -> Kernels:
    if format in IMPORTED_GRIDS and not _is_right(format, device):
        raise TiersError(
            f"On {device}, Triton's product in {format} differs from that of plain torch. Set "
            "TORCH_TIERS_KERNEL=reference to use plain torch."
        )
    return Kernels(format, cols, device)


@functools.cache
def _is_right(format: str, device: torch.device) -> bool:
    """Whether the products of a panel with one token and with eight are those of plain torch."""
    cols = ALL_GRIDS[format].span
    data = torch.arange(ALL_GRIDS[format].panel_bytes(cols), device="cpu") * 37 % 61
    data = data.to(torch.uint8)  # Its scales are finite.
    x = torch.arange(8 * cols, dtype=torch.float32, device="cpu").sin().view(8, cols)
    reference.dequantize(data, format, weight := x.new_empty(PANEL, cols))
    wanted, kernels = (x[:, None] * weight).sum(-1), Kernels(format, cols, device)
    data, x = data.to(device), x.to(device, torch.float16)
    for tokens in (1, 1, 8):  # The second launch of a build takes another way than the first.
        kernels.multiply(data, PANEL, x, tokens, None, out := x.new_zeros(tokens, PANEL), PANEL)
        if not (out.cpu() - wanted[:tokens]).norm() < 0.02 * wanted[:tokens].norm():
            return False
    return True


def is_turing(index: int) -> bool:
    return index >= 0 and driver.active.get_device_capability(index) < (8, 0)


def index_of(device: torch.device) -> int:
    """-1 for the interpreter, which runs on the CPU."""
    return device.index if device.type == "cuda" else -1


def try_out(device: torch.device) -> None:
    """Raises whatever keeps Triton from running, or if its products differ from plain torch's."""
    if not _is_right("q4", device):
        raise TiersError("its product differs from that of plain torch")
