"""The second moments of a matrix's inputs, factored for error feedback."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from torch_tiers.storage.buffers import pages

Inputs = Callable[[], Iterable[torch.Tensor]]
"""Gives the input rows in fp32 chunks, each row scaled by the root of its weight."""

BAND = 64
_LEAST_DAMPING = 0.01
# Less would gain a little on text like the examples, and lose much more on any other.
_DAMPING_AT_ONE_SAMPLE_A_COLUMN = 0.8
_ATTEMPTS = 4


@dataclass(frozen=True)
class Factor:
    """`H[order][:, order] = Uᵀ diag(pivots) U`, with U upper triangular and ones on its diagonal.

    `order` runs from the least active input to the most. `bands[k]` is rows `k * BAND` onwards of
    U from the diagonal to the right, so only half of the matrix is ever held.
    """

    order: torch.Tensor
    pivots: torch.Tensor
    bands: list[torch.Tensor]
    unit: float
    """What the pivots are multiplied by to be in the inputs' own units."""
    undamped: torch.Tensor
    """The share of each entry of the diagonal that is not damping, in that order."""

    def prices(self) -> torch.Tensor:
        """For each input, what its squared error costs once the others have made up for it."""
        return (self.pivots * self.undamped * self.unit)[self.order.argsort()]


def factor_bytes(cols: int) -> int:
    return 4 * sum(min(BAND, cols - start) * (cols - start) for start in range(0, cols, BAND))


def factor(inputs: Inputs, cols: int, samples: float, ridge: float = 0.0) -> Factor | None:
    """None if the inputs are all zero or not finite. `samples` is how many rows they are worth.

    The fewer the samples, the less the correlations between inputs can be trusted, and the more
    is added to the diagonal. With none to speak of, error feedback fades to plain rounding.
    `ridge` is added too: it is the price of an error that no other column can make up for.
    """
    diagonal = torch.zeros(cols, dtype=torch.float64, device="cpu")
    for chunk in inputs():
        diagonal += chunk.square().sum(0)
    if not diagonal.isfinite().all() or not diagonal.any():
        return None
    # The usual mean would be set by a few huge features, and would drown all others.
    unit = float(diagonal[diagonal > 0].median())
    order = diagonal.argsort(stable=True)
    share = _LEAST_DAMPING + _DAMPING_AT_ONE_SAMPLE_A_COLUMN * math.sqrt(cols / samples)
    squares = diagonal[order] / unit
    damping = share * (1 + squares) + ridge / unit
    for _ in range(_ATTEMPTS):
        bands = _accumulate(inputs, order, unit)
        if (pivots := _decompose(bands, damping.float())) is not None:
            undamped = (squares + ridge / unit) / (squares + damping)
            return Factor(order, pivots, bands, unit, undamped.float())
        del bands
        damping *= 10
    return None


def _accumulate(inputs: Inputs, order: torch.Tensor, unit: float) -> list[torch.Tensor]:
    cols = len(order)
    shapes = [(min(BAND, cols - start), cols - start) for start in range(0, cols, BAND)]
    flat = pages(factor_bytes(cols)).view(torch.float32).split([a * b for a, b in shapes])
    bands = [part.view(shape) for part, shape in zip(flat, shapes, strict=True)]
    for chunk in inputs():
        x = chunk.index_select(1, order).mul_(unit**-0.5)
        for index, band in enumerate(bands):
            rest = x[:, index * BAND :]
            band.addmm_(rest[:, :BAND].t(), rest)
    return bands


def _decompose(bands: list[torch.Tensor], damping: torch.Tensor) -> torch.Tensor | None:
    """Cholesky in place. Returns the pivots, or None if rounding has made one of them negative."""
    pivots = []
    for index, (band, extra) in enumerate(zip(bands, damping.split(BAND), strict=True)):
        band.diagonal().add_(extra)
        for distance, earlier in enumerate(reversed(bands[:index]), start=1):
            rest = earlier[:, distance * BAND :]
            band.addmm_(rest[:, :BAND].t(), rest, alpha=-1)
        lower, failure = torch.linalg.cholesky_ex(band[:, : len(band)])
        if failure or not lower.isfinite().all():
            return None
        band.copy_(torch.linalg.solve_triangular(lower, band, upper=False))
        pivots.append(lower.diagonal().square())
    for band, squares in zip(bands, pivots, strict=True):
        band.div_(squares.sqrt()[:, None])
    return torch.cat(pivots)
