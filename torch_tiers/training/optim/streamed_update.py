"""Runs an update over stored tensors a piece at a time, reading ahead and writing behind."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from torch_tiers.kernels.moments import Dither, pack, unpack
from torch_tiers.quant.codecs.moments import MomentCodec
from torch_tiers.quant.tensor import rows_of
from torch_tiers.quant.weight import Weight
from torch_tiers.training.optim.state import (
    announce,
    fetch,
    fetch_soon,
    finish_writes,
    float_weight,
    put_behind,
    row_spans,
)

PIECES_AHEAD = 3
"""How many pieces `Updates.start` leaves to be read while its caller goes on."""

Edit = Callable[[torch.Tensor, torch.Tensor, Mapping[str, torch.Tensor]], None]
"""Takes the same rows of a weight, its gradient and its moments, and changes all but the second."""

Span = tuple[int, int]
"""A run of a weight's values."""
Piece = dict[Weight, torch.Tensor]
_Fetches = dict[Weight, Callable[[], torch.Tensor]]


class Job(Protocol):
    """One weight's update, as `Updates` sees it."""

    @property
    def weight(self) -> Weight: ...

    def spans(self) -> list[Span]: ...

    def reads(self, span: Span) -> Iterator[tuple[Weight, int, int]]: ...

    def edited(self, span: Span, piece: Piece) -> Piece: ...


@dataclass(frozen=True)
class WeightUpdate:
    """One weight's update. Before the first step its moments count as zeros, and are not read."""

    weight: Weight
    gradient: torch.Tensor
    moments: Mapping[str, Weight]
    steps_done: int
    edit: Edit

    def spans(self) -> list[Span]:
        """Runs of values that are whole rows of every tensor."""
        widest = self.moments["exp_avg"]
        return [(a * widest.layout.cols, b * widest.layout.cols) for a, b in row_spans(widest)]

    def reads(self, span: Span) -> Iterator[tuple[Weight, int, int]]:
        moments = self.moments.values() if self.steps_done else ()
        sources = filter(None, (self.weight, stored_gradient(self.gradient), *moments))
        return ((source, *rows_in(source, span)) for source in sources)

    def edited(self, span: Span, piece: Piece) -> Piece:
        """What is to be written. The piece is used up."""
        values = piece[self.weight]
        if (stored := stored_gradient(self.gradient)) is not None:
            gradient = piece.pop(stored)
        else:
            gradient = rows_of(self.gradient, self.weight.layout)(*rows_in(self.weight, span))
        floats = {name: _floats(moment, span, piece) for name, moment in self.moments.items()}
        self.edit(values, gradient, {name: rows.view_as(values) for name, rows in floats.items()})
        dither = Dither.of_step(self.steps_done, span[0])
        for name, moment in self.moments.items():
            if isinstance(codec := moment.layout.format, MomentCodec):
                pack(floats[name], piece[moment], codec.is_signed, dither)
        return piece


def stored_gradient(gradient: torch.Tensor) -> Weight | None:
    """Its bytes on the tiers, if they can be used as they are."""
    stored = float_weight(gradient)
    return stored if stored and stored.layout.format.dtype == gradient.dtype else None


class Updates:
    """Carries out updates in order. Pieces are written while the next ones are computed."""

    def __init__(self) -> None:
        self._reading: deque[tuple[Job, Span, _Fetches]] = deque()
        self._written: set[Weight] = set()

    def run(self, jobs: Sequence[Job]) -> None:
        """Computes the jobs now, with the reading ahead of the weights' own store."""
        finish_writes(job.weight for job in jobs)  # A gradient that is lost must change nothing.
        work = [(job, span) for job in jobs for span in job.spans()]
        announce([read for job, span in work for read in job.reads(span)])
        for job, span in work:
            self._edit(job, span, {read[0]: fetch(*read) for read in job.reads(span)})

    def start(self, job: Job) -> None:
        """For a caller that streams weights itself. The last pieces wait for a later call."""
        if not _uses_threads(job):
            return self.run([job])
        for span in job.spans():
            if len(self._reading) == PIECES_AHEAD:
                self._edit_oldest()
            self._reading.append((job, span, {r[0]: fetch_soon(*r) for r in job.reads(span)}))

    def finish(self) -> None:
        """Also waits for the disk, so that the step whose write fails is the one that raises."""
        while self._reading:
            self._edit_oldest()
        finish_writes(self._written)

    def _edit_oldest(self) -> None:
        job, span, fetches = self._reading.popleft()
        self._edit(job, span, {weight: finish() for weight, finish in fetches.items()})

    def _edit(self, job: Job, span: Span, piece: Piece) -> None:
        self._written.add(job.weight)
        for weight, rows in job.edited(span, piece).items():
            put_behind(weight, rows_in(weight, span)[0], rows)


def _uses_threads(job: Job) -> bool:
    """On a GPU, another thread would copy on another stream than the one that computes."""
    return job.weight.blob.device.type == "cpu"


def rows_in(weight: Weight, span: Span) -> Span:
    return span[0] // weight.layout.cols, span[1] // weight.layout.cols


def _floats(moment: Weight, span: Span, piece: Piece) -> torch.Tensor:
    """A moment's rows, to be edited. The piece gains a place for them if it has none."""
    layout, (start, stop) = moment.layout, rows_in(moment, span)
    floats = layout.format.dtype or torch.float32
    if not isinstance(layout.format, MomentCodec):
        if moment not in piece:
            piece[moment] = moment._empty((stop - start, layout.cols), floats).zero_()
        return piece[moment]
    rows = moment._empty((stop - start, layout.cols), floats)
    if moment in piece:
        unpack(piece[moment], rows, layout.format.is_signed)
        return rows
    piece[moment] = moment._empty(((stop - start) * layout.panel_bytes,), torch.uint8)
    return rows.zero_()
