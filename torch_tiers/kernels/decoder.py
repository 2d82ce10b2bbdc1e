"""The native decoder block. csrc/torch_tiers.h declares the other side.

The library checks that sizes agree with one another. Callers vouch for the addresses.
"""

from __future__ import annotations

import enum
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_tiers.kernels.layout import DTYPE_NUMBERS, GRIDS
from torch_tiers.kernels.native import Native

MOST_HEAD_WIDTH = 256
PRODUCT_STEPS = (1, 2, 3, 5, 7, 8, 10)
"""The steps that multiply by the query, key, value, output, gate, up and down matrices."""
STEPS = 12

_SIZES = struct.Struct("13q6d").pack
_ADDRESSES = struct.Struct("29q").pack
_STEPS = struct.Struct("6q").pack
_WHOLE_BLOCK = _STEPS(0, STEPS, 0, 0, 0, 0)

pack_pass = struct.Struct("19q").pack
"""Packs the fields of a `tt_pass`."""


class Mask(enum.IntEnum):
    SEE_ALL = 0
    SEE_EARLIER = 1
    SEE_WHERE_TRUE = 2
    ADD_TO_SCORES = 3


@dataclass(frozen=True)
class BlockShape:
    """All of a block but its weights."""

    width: int
    inner_width: int
    heads: int
    kv_heads: int
    head_width: int
    score_scale: float
    residual_scale: float
    epsilons: tuple[float, ...]
    """Of the norms before attention, before the MLP, of each query and of each key."""

    @property
    def matrix_shapes(self) -> list[tuple[int, int]]:
        width, inner = self.width, self.inner_width
        query, key = self.heads * self.head_width, self.kv_heads * self.head_width
        attention = [(query, width), (key, width), (key, width), (width, query)]
        return [*attention, (inner, width), (inner, width), (width, inner)]

    @property
    def vector_sizes(self) -> list[int]:
        """Of the four norms' weights, then of the seven biases."""
        norms = [self.width] * 2 + [self.head_width] * 2
        return norms + [rows for rows, _ in self.matrix_shapes]


class BlockKernel:
    """Runs blocks of one shape, whole or a few steps at a time."""

    def __init__(self, native: Native, shape: BlockShape, formats: Sequence[str]) -> None:
        self._native = native
        self._sizes = _SIZES(
            native.number,
            *(shape.width, shape.inner_width, shape.heads, shape.kv_heads, shape.head_width),
            *(GRIDS[format].number for format in formats),
            *(shape.score_scale, shape.residual_scale, *shape.epsilons),
        )
        self._bare = self._sizes + _ADDRESSES(*[0] * 29)
        self._last_answer: tuple[object, int] = None, 0

    def workspace_bytes(self, dtype: torch.dtype, tokens: int) -> int:
        """Negative if the library does not take these sizes."""
        question, nbytes = self._last_answer
        if question != (dtype, tokens):
            nbytes = self._native.workspace_bytes(self._bare, DTYPE_NUMBERS[dtype], tokens)
            self._last_answer = (dtype, tokens), nbytes
        return nbytes

    def bind(self, vectors: Sequence[int], dtype: torch.dtype, matrices: Sequence[int]) -> bytes:
        """A `tt_block` from addresses. 0 is no vector, or a matrix that is to come in pieces."""
        fields = [field for address in vectors for field in (address, DTYPE_NUMBERS[dtype])]
        return self._sizes + _ADDRESSES(*fields, *matrices)

    def run(self, block: bytes, run: bytes) -> None:
        self._native.run_block(block, run, _WHOLE_BLOCK)

    def run_all(self, blocks: Sequence[bytes], runs: Sequence[bytes]) -> None:
        self._native.run_blocks(blocks, runs, _WHOLE_BLOCK)

    def run_steps(self, block: bytes, run: bytes, first: int, end: int) -> None:
        self._native.run_block(block, run, _STEPS(first, end, 0, 0, 0, 0))

    def run_piece(
        self, block: bytes, run: bytes, step: int, row: int, end: int, data: Tensor
    ) -> None:
        """Multiplies by rows `row:end` of a step's matrix, which are `data`."""
        steps = _STEPS(step, step + 1, data.data_ptr(), data.numel(), row, end - row)
        self._native.run_block(block, run, steps)
