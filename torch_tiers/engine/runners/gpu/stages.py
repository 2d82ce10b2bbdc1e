"""The stages that a model's programs are lowered to. Each is one launch, or work for the host."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from torch_tiers.engine.runners.gpu.misses import Misses
from torch_tiers.engine.runners.gpu.weights import Matrix
from torch_tiers.kernels.decoder import Span
from torch_tiers.kernels.gpu_ops import Heads, Queries, RowOp


class RowOps(NamedTuple):
    ops: tuple[RowOp, ...]
    vectors: list[Tensor]
    layer: int | None
    """The block whose pages the ops need."""


class Attend(NamedTuple):
    queries: Queries
    layer: int


class ByHead(NamedTuple):
    """Takes each head into the latent's space, or out of it."""

    matrix: Matrix
    heads: Heads
    absorbs: bool


class Convolve(NamedTuple):
    vectors: list[Tensor | None]
    layer: int


class DeltaRule(NamedTuple):
    layer: int


class Product(NamedTuple):
    """The buffers of its spans are areas."""

    matrix: Matrix
    bias: Tensor | None
    x: Span
    out: Span
    scale: float | None = None
    """Unless None, so many times the result is added to `out`."""


@dataclass
class Products:
    """Alike but for their rows, and independent. Each is one chunk, or a whole matrix."""

    members: list[Product] = field(default_factory=list)


class TurnToLoad(NamedTuple):
    """The products that follow find this load of streamed chunks in its slot."""

    load: int


class PickedExperts(NamedTuple):
    """One stack's products with the experts that each token's route names."""

    stack: Matrix
    bias: Tensor | None
    experts: int
    picks: int
    route_col: int
    out_col: int
    is_first: bool
    is_whole: bool
    """Whether both stacks are. Otherwise the host looks the experts up."""


class FindExperts(NamedTuple):
    misses: Misses


class ComputeMisses(NamedTuple):
    misses: Misses


Launch = RowOps | Attend | ByHead | Convolve | DeltaRule | Products | PickedExperts
Stage = Launch | TurnToLoad | FindExperts | ComputeMisses
