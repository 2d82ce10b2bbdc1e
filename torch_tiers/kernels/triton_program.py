"""Turns the stages of a decoder program into launches. Importing this module imports Triton.

A launch has all its arguments, and neither allocates nor waits. So a CUDA graph can capture it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tiers._base.units import round_up
from torch_tiers.kernels import triton_latent, triton_launch, triton_matrices
from torch_tiers.kernels.gpu_ops import (
    MOST_MATRICES,
    MOST_OPS,
    MOST_VECTORS,
    Area,
    Heads,
    Pages,
    Queries,
    Recurrence,
    RowOp,
    power_of_two,
    tile_keys,
)
from torch_tiers.kernels.layout import ALL_GRIDS, PANEL, TILE
from torch_tiers.kernels.triton_attention import attend_kernel
from torch_tiers.kernels.triton_delta import convolve_kernel, delta_kernel, window_kernel
from torch_tiers.kernels.triton_launch import TERMS, Launcher
from torch_tiers.kernels.triton_pages import move_kernel
from torch_tiers.kernels.triton_products import CHAINS
from torch_tiers.kernels.triton_rounding import RECORD_BYTES
from torch_tiers.kernels.triton_rows import row_kernel

Launch = Callable[[], None]

_FLOATS_AT_ONCE, _FLOAT_COLS_AT_ONCE = 4096, 1024
_CONVOLVED_COLS = 128
_launchers: dict[object, Launcher] = {}


class Cache(NamedTuple):
    """One layer's pages."""

    layer: int
    pages: Pages
    panel_bytes: int
    exact: Tensor | None
    """In int32, each feature's place among the exact ones or -1, and then those features."""


class Factor(NamedTuple):
    """One matrix of a product, and the first columns of its input and of its result."""

    data: Tensor
    bias: Tensor | None
    rows: int
    out_col: int
    x_col: int


_NO_CACHE = Cache(0, Pages(), 0, None)


def record_bytes(tiles: int, rows: int, dtype: torch.dtype) -> int:
    """For up to `rows` tokens of so many tiles."""
    together = triton_launch.tiling_for(rows, TERMS[dtype], False).tokens
    return round_up(rows, together) * tiles * TERMS[dtype] * RECORD_BYTES.value


class Launches:
    """Makes those for `rows` tokens in these buffers. Callers vouch for all sizes."""

    def __init__(
        self, areas: Sequence[Tensor], partials: Tensor, records: Tensor, inputs: Tensor, rows: int
    ) -> None:
        self._areas, self._partials, self._records, self._inputs = areas, partials, records, inputs
        self.rows, self._device, self._dtype = rows, inputs.device, areas[Area.HIDDEN].dtype
        self._index, self._terms = triton_launch.index_of(self._device), TERMS[self._dtype]
        self._is_turing = triton_launch.is_turing(self._index)
        self._together = triton_launch.tiling_for(rows, self._terms, False).tokens
        self._cols = tuple(area.shape[1] for area in areas[: Area.LOGITS])

    def embed(self, data: Tensor, format: str, rows: int) -> Launch:
        out, tokens = self._areas[Area.HIDDEN][: self.rows], self._inputs[: self.rows]
        kernels = triton_launch.kernels_for(format, out.shape[1], self._device)
        return functools.partial(kernels.unpack, data, rows, tokens, out)

    def row_ops(
        self, ops: tuple[RowOp, ...], vectors: Sequence[Tensor], cache: Cache | None
    ) -> Launch:
        layer, pages, panel_bytes, exact = cache or _NO_CACHE
        unused = [self._partials] * (MOST_VECTORS - len(vectors))
        buffers = *self._areas[: Area.LOGITS], self._partials, self._records, self._inputs
        arguments = *buffers, self._or_unused(exact), *vectors, *unused, layer, panel_bytes
        warps = min(max(max(op.block for op in ops) // 256, 4), 16)
        return _launch(
            self._index,
            row_kernel,
            (max(op.groups for op in ops), self.rows),
            (*arguments, self._together),
            (*ops, *[None] * (MOST_OPS - len(ops)), self._cols, pages, self._terms),
            num_warps=warps,
            maxnreg=min(2048 // warps, 255),
        )

    def attend(self, queries: Queries, cache: Cache) -> Launch:
        layer, pages, panel_bytes, exact = cache
        buffers = self._areas[Area.ROW], self._partials, self._inputs, self._or_unused(exact)
        exact_count = 0 if exact is None else len(exact) - pages.width
        members = max(power_of_two(queries.heads // pages.heads), 16)
        keys = tile_keys(pages, self._dtype, not self._is_turing)
        return _launch(
            self._index,
            attend_kernel,
            (pages.heads * pages.splits, self.rows),
            (*buffers, layer, panel_bytes, exact_count),
            (self._cols[Area.ROW], queries, pages, members, keys),
            num_warps=8,
            maxnreg=255,
        )

    def attend_to_latent(self, queries: Queries, cache: Cache) -> Launch:
        layer, pages, panel_bytes, _ = cache
        buffers = self._areas[Area.ROW], self._areas[Area.WIDE], self._partials, self._inputs
        keys = tile_keys(pages, self._dtype, not self._is_turing)
        return _launch(
            self._index,
            triton_latent.latent_kernel,
            (-(-queries.heads // triton_latent.MEMBERS.value) * pages.splits, self.rows),
            (*buffers, layer, panel_bytes),
            (self._cols[Area.ROW], self._cols[Area.WIDE], queries, pages, keys),
            num_warps=8,
            maxnreg=255,
            num_stages=1,
        )

    def by_head(self, format: str | None, data: Tensor, heads: Heads, *, absorbs: bool) -> Launch:
        """Into the latent's space, or out of it. Without a format, `data` is floats."""
        own = format and triton_launch.kernels_for(format, heads.rank, self._device)
        book, grid = (own.book, own.grid) if own else (None, None)
        parts = -(-heads.rank // (TILE * triton_latent.TILES.value))
        return _launch(
            self._index,
            triton_latent.absorb_kernel if absorbs else triton_latent.expand_kernel,
            (heads.heads * (parts if absorbs else heads.cols // PANEL), self.rows),
            (data, book, self._areas[Area.ROW], self._areas[Area.WIDE]),
            (heads, grid, self._cols[Area.ROW], self._cols[Area.WIDE]),
            num_warps=4,
        )

    def convolve(self, net: Recurrence, vectors: Sequence[Tensor | None], layer: int) -> Launch:
        """`vectors` are the taps, their optional bias, the log rates and the gates' bias."""
        return _launch(
            self._index,
            convolve_kernel,
            (-(-net.cols // _CONVOLVED_COLS), self.rows),
            (self._areas[Area.ROW], self._inputs, *vectors, layer),
            (net, _CONVOLVED_COLS),
            num_warps=4,
        )

    def delta_rule(self, net: Recurrence, layers: Tensor, *, commits: bool) -> Launch:
        row = self._areas[Area.ROW]
        return delta_rule(row, self._inputs, layers, self.rows, net, commits=commits)

    def packed(self, format: str, cols: int, factors: Sequence[Factor], out: Area) -> Launch:
        """Of the records with packed matrices."""
        own = triton_launch.kernels_for(format, cols, self._device)
        tiling = own.tiling(self.rows, self._dtype)
        panels = -(-max(each.rows for each in factors) // PANEL)
        sizes = cols, own.grid, self._terms, tiling.unroll, tiling.tokens
        return _launch(
            self._index,
            triton_matrices.packed_kernel,
            (panels * -(-self.rows // tiling.tokens), len(factors)),
            (*self._factors(factors, out), self._records, own.book),
            (*sizes, self._is_turing, factors[0].bias is not None),
            num_warps=CHAINS.value // (4 if tiling.tokens == 1 else 1),
            maxnreg=tiling.registers,
        )

    def floats(
        self, cols: int, factors: Sequence[Factor], out: Area, x: Area, scale: float | None
    ) -> Launch:
        """With a `scale`, so many times the results are added to `out`."""
        block = min(power_of_two(cols), _FLOAT_COLS_AT_ONCE)
        rows, source = min(_FLOATS_AT_ONCE // block, 64), self._areas[x]
        is_aligned = not any(each.data.data_ptr() % 16 for each in factors)
        x_cols = (each.x_col for each in _three(factors))
        return _launch(
            self._index,
            triton_matrices.floats_kernel,
            (-(-max(each.rows for each in factors) // rows) * self.rows, len(factors)),
            (*self._factors(factors, out), source, *x_cols, source.shape[1], float(scale or 0)),
            (cols, rows, block, is_aligned, scale is not None, factors[0].bias is not None),
            num_warps=4,
        )

    def experts(
        self, format: str, cols: int, stack: Factor, picks: int, shares_input: bool
    ) -> Launch:
        """`stack.rows` are one expert's, and its `x_col` is that of the route in `Area.WIDE`."""
        own = triton_launch.kernels_for(format, cols, self._device)
        tiling, grid, wide = own.tiling(1, self._dtype), ALL_GRIDS[format], self._areas[Area.WIDE]
        places = stack.x_col, stack.out_col, wide.shape[1]
        slice_bytes = stack.rows // PANEL * grid.panel_bytes(cols)
        sizes = cols, own.grid, self._terms, tiling.unroll, stack.rows, picks
        return _launch(
            self._index,
            triton_matrices.experts_kernel,
            (stack.rows // PANEL, self.rows * picks),
            (stack.data, stack.bias, self._records, wide, *places, slice_bytes, own.book),
            (*sizes, shares_input, self._is_turing),
            num_warps=CHAINS.value // 4,
            maxnreg=tiling.registers,
        )

    def _or_unused(self, tensor: Tensor | None) -> Tensor:
        return self._partials if tensor is None else tensor

    def _factors(self, factors: Sequence[Factor], out: Area) -> tuple[object, ...]:
        data, biases, rows, cols, _ = zip(*_three(factors), strict=True)
        target = self._areas[out]
        biases = (*map(self._or_unused, biases),)
        return *data, *biases, *rows, *cols, target, target.shape[1], self.rows


def delta_rule(
    row: Tensor, inputs: Tensor, layers: Tensor, rows: int, net: Recurrence, *, commits: bool
) -> Launch:
    """See `delta_kernel`. If it `commits`, only the dtype of `row` counts."""
    index = triton_launch.index_of(row.device)
    if not net.heads:  # All there is to do is to commit.
        size = len(layers) * -(-net.cols // _CONVOLVED_COLS), rows
        constants = net, _CONVOLVED_COLS
        return _launch(index, window_kernel, size, (row, inputs, layers), constants, num_warps=4)
    lines = power_of_two(net.key_width)
    part = min(_FLOATS_AT_ONCE // lines, power_of_two(net.value_width))
    programs = net.heads * -(-net.value_width // part)
    return _launch(
        index,
        delta_kernel,
        (len(layers) * programs, rows),
        (row, inputs, layers, int(commits)),
        (net, lines, part, power_of_two(-(-net.cols // programs))),
        num_warps=4,
        maxnreg=255,
    )


def move(
    table: Tensor, layers: Tensor, places: Tensor, path: Tensor, start: int, cache: Cache
) -> None:
    """See `move_kernel`. All four are int64, and `places` are `gpu_ops.token_places`."""
    token_bytes = len(places) // 2
    numbers = table.shape[1], start, len(path), cache.panel_bytes, token_bytes
    _launch(
        triton_launch.index_of(table.device),
        move_kernel,
        (cache.pages.heads, len(layers)),
        (table, layers, places, path, *numbers),
        (cache.pages, power_of_two(token_bytes)),
        num_warps=4,
    )()


def _launch(
    index: int,
    kernel: Any,
    programs: tuple[int, int],
    arguments: tuple[Any, ...],
    constants: tuple[object, ...],
    **options: int,
) -> Launch:
    types = (*[getattr(each, "dtype", each is None) for each in arguments],)
    key = id(kernel), index, types, constants, *options.values()
    if (launcher := _launchers.get(key)) is None:
        launcher = _launchers[key] = Launcher(kernel, index, *constants, **options)
    return functools.partial(launcher.launch, programs[0], *arguments, depth=programs[1])


def _three(factors: Sequence[Factor]) -> list[Factor]:
    return [*factors, *[factors[0]] * (MOST_MATRICES - len(factors))]
