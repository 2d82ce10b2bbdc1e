"""Rounding what is written to a packed weight, and keeping count of what that adds up to.

A write that is made from the old values, such as a merge, is rounded a second time, and the errors
of such writes add up. They are followed in a sketch: each row's sum under fixed random signs, whose
norm estimates that of the rows. The sketch also shows when a write undoes the earlier ones, and
then the first bytes come back, if a file still holds them.
"""

from __future__ import annotations

import functools
import math
import warnings
from dataclasses import dataclass, replace

import torch

from torch_tiers.errors import TiersWarning
from torch_tiers.quant.blob import Blob
from torch_tiers.quant.codecs import Loss
from torch_tiers.quant.layout import Layout, Rows
from torch_tiers.storage import Extent

Span = tuple[int, int]

_LOST_SHARE_LIMIT = 0.5
_DRIFT_LIMIT = 0.01  # The kernels' own tolerance.
_UNRELATED_COSINE = 0.1
# An undo that divides or rotates, as DoRA's does, bends the errors that it carries along.
_UNDO_SLACK = 0.5
_FAR = 4


@dataclass(eq=False)
class Family:
    """Weights that were packed or copied together. They give one warning between them."""

    size: int = 0
    original_size: int | None = None
    """For a deep copy, the size of the family that it was taken from."""
    _named: str | None = None

    def for_copies(self) -> Family:
        return Family(original_size=self.size)

    @property
    def is_copy(self) -> bool:
        return self.original_size is not None

    @property
    def is_copy_of_a_part(self) -> bool:
        return self.size < (self.original_size or 0)

    def speaks_through(self, name: str) -> bool:
        """Only the weight that gave the first warning gives more, so a merge warns once."""
        self._named = self._named or name
        return self._named == name


@dataclass(frozen=True)
class Drift:
    """How far writes have taken a packed weight from its first values, in two sketches."""

    source: Extent | None
    """The first bytes, if a file holds them."""
    first_error: float
    first: torch.Tensor
    """Of the first values. NaN for a row that has not been written."""
    added: torch.Tensor
    """Of all that rounding has added since."""
    replaced: Drift | None = None
    """That of earlier values, which these seem unrelated to. A rotation can still be undone."""
    last: torch.Tensor | None = None
    """Of the last write's change, if that was to the whole weight."""
    reach: float = 0.0
    """The norms of those roundings, summed. An undo ends no further from the first values."""

    @classmethod
    def none(cls, rows: int, source: Extent | None, error: float) -> Drift:
        added = torch.zeros(rows, dtype=torch.float64, device="cpu")
        return cls(source, error, torch.full_like(added, math.nan), added)

    def is_undone(self, part: slice, old: torch.Tensor, asked: torch.Tensor, noise: float) -> bool:
        """Whether the rows would be back at their first values, if nothing had been rounded."""
        first, carried = self.first[part], self.added[part]
        away, size = asked - first, float(carried.norm())
        last = self.last if len(asked) == len(self.first) else None
        if last is not None and (asked - old + last).norm() <= _FAR * noise:
            # Taking back the last sum bends no error, so whatever else is left is an earlier sum.
            return size > 0 and bool(min((away - carried).norm(), away.norm()) <= _FAR * noise)
        if (old - first).norm() > _FAR * size:
            # What undoes so large a change may turn the errors, and keeps only their size.
            return bool(away.norm() <= (1 + _UNDO_SLACK) * size + noise)
        nearest = min((away - carried).norm(), away.norm())
        return size > 0 and bool(nearest <= _UNDO_SLACK * size + noise)


@dataclass(frozen=True)
class Harm:
    lost: float
    """The share of this write's change that rounding took."""
    drifted: float
    """The relative error that all writes have added."""

    def warn(self, name: str, format: str) -> None:
        warnings.warn(
            f"{self.lost:.0%} of a write to {name} was lost in rounding to {format}, and writes "
            f"have made that weight drift by {self.drifted:.1%} in all. This is said once for all "
            "the weights of a model. To merge an adapter exactly, save it and run `torch-tiers "
            "convert MODEL FOLDER --adapter ADAPTER --format bf16`. For other writes, such as "
            "PiSSA's start, load a float format or call materialize first.",
            TiersWarning,
            stacklevel=2,
        )


@dataclass(frozen=True)
class Rounded:
    """A write that is ready to be stored."""

    tiles: list[torch.Tensor]
    drift: Drift
    error: float
    """The weight's relative error from its exact values."""
    harm: Harm | None = None
    """What the caller should hear of."""


@dataclass(frozen=True)
class _Write:
    """New bytes, and the sketches and squared norms of the rows before, as asked and as stored."""

    tiles: list[torch.Tensor]
    loss: Loss
    dtype: torch.dtype
    old: torch.Tensor
    asked: torch.Tensor
    stored: torch.Tensor
    squared_old: float
    squared_new: float
    squared_change: float

    @property
    def is_unrelated(self) -> bool:
        overlap = (self.squared_old + self.squared_new - self.squared_change) / 2
        return abs(overlap) <= _UNRELATED_COSINE * math.sqrt(self.squared_old * self.squared_new)


def round_write(
    layout: Layout, blob: Blob, drift: Drift, spans: list[Span], rows: Rows, edit: bool
) -> Rounded | None:
    """The new bytes of `spans`, which follow each other. None if no value changes.

    An `edit` keeps the blocks that still serve best. Other new values are rounded afresh.
    """
    write, part = _encode(layout, blob, spans, rows, edit), slice(spans[0][0], spans[-1][1])
    if not write.squared_change:
        return None
    tiles, error, norm = write.tiles, write.loss.relative, math.sqrt(write.squared_new)
    is_whole = len(write.asked) == layout.rows
    first = drift.first.clone()
    first[part] = torch.where(first[part].isnan(), write.old, first[part])
    drift = replace(drift, first=first)
    # The caller's own arithmetic has rounded too, to the dtype of the values.
    noise = torch.finfo(write.dtype).eps / 3 * math.sqrt(max(write.squared_old, write.squared_new))
    has_first_error = is_whole and error and math.isclose(error, drift.first_error, rel_tol=1e-5)
    if has_first_error and (write.stored - first).norm() <= _FAR * noise:
        # These are the very values that the weight was made from.
        return Rounded(tiles, Drift.none(layout.rows, drift.source, error), error)

    def is_undone(earlier: Drift) -> bool:
        if not earlier.is_undone(part, write.old, write.asked, noise):
            return False
        # A sketch is blind to some changes, such as a swap of two columns of the same sign.
        limit = 2 * earlier.reach + _FAR * noise
        return earlier.source is None or _distance(layout, earlier.source, spans, rows) <= limit

    known = [drift, drift.replaced if is_whole else None]
    undone = next((earlier for earlier in known if earlier and is_undone(earlier)), None)
    drift = undone or drift
    added = drift.added.clone()
    lost = min(math.sqrt(write.loss.squared_error / write.squared_change), 1.0)
    if undone is None:
        added[part] += write.stored - write.asked
    elif undone.source is None:
        added[part] = write.stored - undone.first[part]
    else:
        tiles = [undone.source.read(*layout.byte_range(*span)) for span in spans]
        added[part], lost = 0.0, 0.0
    last = write.asked - write.old if is_whole else None
    reach = drift.reach + math.sqrt(write.loss.squared_error) if added.any() else 0.0
    had_drifted = bool(drift.added.any())
    drift = replace(drift, added=added, last=last, reach=reach)
    if undone is None and is_whole and write.is_unrelated:
        fresh = Drift.none(layout.rows, None, error)
        return Rounded(tiles, replace(fresh, replaced=replace(drift, replaced=None)), error)

    # The rows that were written stand for the others.
    whole_norm = (norm or math.sqrt(write.squared_old)) * math.sqrt(layout.rows / len(write.asked))
    drifted = float(added.norm()) / whole_norm
    # A change that outweighs the old values makes a new weight, and is rounded as any new one is.
    is_new = write.squared_change >= 2 * write.squared_old and not had_drifted
    is_harmful = lost > _LOST_SHARE_LIMIT or (drifted > _DRIFT_LIMIT and not is_new)
    harm = Harm(lost, drifted) if is_harmful else None
    return Rounded(tiles, drift, math.hypot(drift.first_error, drifted), harm)


def _encode(layout: Layout, blob: Blob, spans: list[Span], rows: Rows, edit: bool) -> _Write:
    loss, tiles, sketches = Loss(), [], []
    squared_old = squared_new = squared_change = 0.0
    for span in spans:
        values = rows(*span).to(blob.device)
        previous = blob.read(*layout.byte_range(*span))
        held = torch.empty(values.shape, dtype=values.dtype, device=blob.device)
        layout.decode(previous, held)
        change, before = _squared(values.float() - held.float()), _sketch(held)
        squared_old += _squared(held)
        squared_new += _squared(values)
        squared_change += change
        tiles.append(layout.encode(values, loss, previous if edit or not change else None).clone())
        layout.decode(tiles[-1], held)
        sketches.append(torch.stack([before, _sketch(values), _sketch(held)]))
    old, asked, stored = torch.cat(sketches, 1)
    squares = squared_old, squared_new, squared_change
    return _Write(tiles, loss, values.dtype, old, asked, stored, *squares)


def _distance(layout: Layout, source: Extent, spans: list[Span], rows: Rows) -> float:
    """The norm of what `rows` differ by from the values in `source`."""
    squared = 0.0
    for span in spans:
        values = rows(*span).cpu()
        layout.decode(
            source.read(*layout.byte_range(*span)), held := values.new_empty(values.shape)
        )
        squared += _squared(values.float() - held.float())
    return math.sqrt(squared)


def _squared(values: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(values.float())) ** 2


def _sketch(values: torch.Tensor) -> torch.Tensor:
    signs = _signs(values.shape[1]).to(values.device)
    return (values * signs).sum(1).cpu().double()


@functools.lru_cache(maxsize=8)
def _signs(cols: int) -> torch.Tensor:
    with torch.inference_mode(False):
        bits = torch.randint(2, (cols,), generator=torch.Generator().manual_seed(0), device="cpu")
        return bits.float() * 2 - 1
