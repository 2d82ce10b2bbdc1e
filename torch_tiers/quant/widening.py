"""Giving a packed weight new values without rounding them.

The weight widens to floats, in the place where it is. It remembers its packed bytes, and takes them
back when a later write undoes the earlier ones, as unmerging an adapter does.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from torch_tiers.quant.layout import Layout, Rows
from torch_tiers.quant.weight import Origin, Record, Weight

_UNRELATED_COSINE = 0.1
# Undoing a rotation or a norm sums over a row, which errs by more than one rounding of float32.
_LEAST_EPSILON = 4e-6
_ERROR_IN_EPSILONS = 0.75
"""Bounds what the few roundings of one write add to a row, relative to its norm."""


class _Norms(NamedTuple):
    """Row by row: of the packed values, of new ones, and of their difference."""

    old: torch.Tensor
    new: torch.Tensor
    change: torch.Tensor
    """From the packed values as the dtype of the new ones shows them."""
    exact_change: torch.Tensor

    @property
    def is_unrelated(self) -> bool:
        old, new, change = (float(rows.norm()) for rows in self[:3])
        return abs(old**2 + new**2 - change**2) / 2 < _UNRELATED_COSINE * old * new

    def has_error(self, relative: float) -> bool:
        return math.isclose(self.exact_change.norm(), relative * self.new.norm(), rel_tol=1e-5)


def assign(
    weight: Weight, values: Callable[[Layout], Rows], dtype: torch.dtype, *, is_load: bool = False
) -> None:
    """Gives all of a weight new `values`, which can be had as the rows of any layout.

    What `is_load` comes from a state dict. If that holds the floats that the weight was packed
    from, or those of another model altogether, the weight stays packed.
    """

    def rows(layout: Layout) -> Rows:
        fetch = values(layout)
        return lambda start, stop: fetch(start, stop).to(weight.blob.device, dtype)

    if not weight.fixed or (weight.holds(dtype) and not weight.is_widened):
        weight.overwrite(rows, dtype)
        return
    origin = weight.origin or Origin.of(weight)
    found = _compare(origin, rows(origin.layout), dtype)
    distance = float(found.change.norm())
    # Each write has been rounded to its dtype by whoever computed it.
    epsilon = max(torch.finfo(dtype).eps, _LEAST_EPSILON)
    rounding = _ERROR_IN_EPSILONS * epsilon * torch.maximum(found.old, found.new)
    noise = (origin.noise**2 + rounding**2).sqrt()
    is_undone = distance < origin.distance and bool((found.change <= noise).all())
    if not distance or is_undone or (is_load and found.has_error(origin.error)):
        weight.narrow()
    elif is_load and found.is_unrelated:
        record = Record(weight.record.name, weight.record.source_bytes)
        layout = origin.layout
        weight.become(Weight.encode(rows(layout), layout, weight.blob.like, record, fixed=True))
    else:
        weight.origin = replace(origin, distance=distance, noise=noise)
        weight.overwrite(rows, dtype)


def _compare(origin: Origin, rows: Rows, dtype: torch.dtype) -> _Norms:
    norms, layout = [], origin.layout
    for start in range(0, layout.rows, layout.tile_rows):
        stop = min(start + layout.tile_rows, layout.rows)
        new = rows(start, stop)
        old = torch.empty(new.shape, dtype=torch.float32, device=new.device)
        layout.decode(origin.data.read(*layout.byte_range(start, stop)).to(new.device), old)
        parts = _row_norms(old), _row_norms(new), _row_norms(new - old.to(dtype))
        norms.append(torch.stack([*parts, _row_norms(new - old)]))
    return _Norms(*torch.cat(norms, 1))


def _row_norms(rows: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(rows.float(), dim=1).cpu().double()
