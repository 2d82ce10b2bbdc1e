"""Runs an update over stored tensors a piece at a time, reading ahead and writing behind."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch

from torch_tiers.quant.tensor import rows_of
from torch_tiers.quant.weight import Weight
from torch_tiers.training.optim.state import announce, fetch, float_weight, put, row_spans

Edit = Callable[[torch.Tensor, torch.Tensor, Mapping[str, torch.Tensor]], None]
"""Takes the same rows of a weight, its gradient and its moments, and changes all but the second."""


@dataclass(frozen=True)
class WeightUpdate:
    """One weight's update. Moments that are `fresh` count as zeros, and are not read."""

    weight: Weight
    gradient: torch.Tensor
    moments: Mapping[str, Weight]
    fresh: bool
    edit: Edit

    def spans(self) -> list[tuple[int, int]]:
        return row_spans(self.moments["exp_avg"])

    def stored_gradient(self) -> Weight | None:
        stored = float_weight(self.gradient)
        return stored if stored and stored.layout.format.dtype == self.gradient.dtype else None

    def reads(self) -> Iterator[tuple[Weight, int, int]]:
        moments = () if self.fresh else self.moments.values()
        sources = [each for each in (self.weight, self.stored_gradient(), *moments) if each]
        return ((source, start, stop) for start, stop in self.spans() for source in sources)


def stream(jobs: Sequence[WeightUpdate]) -> None:
    """Carries out the jobs. One piece is written while the next is computed."""
    announce([read for job in jobs for read in job.reads()])
    writing: Future[None] | None = None
    with ThreadPoolExecutor(1, "torch_tiers-write") as writer:
        for job in jobs:
            for start, stop in job.spans():
                edited = _edited(job, start, stop)
                if writing is not None:
                    writing.result()
                if job.weight.blob.device.type == "cpu":
                    writing = writer.submit(_put_all, start, edited)
                else:  # Another thread would copy on another stream than the one that computes.
                    _put_all(start, edited)
        if writing is not None:
            writing.result()


def _edited(job: WeightUpdate, start: int, stop: int) -> list[tuple[Weight, torch.Tensor]]:
    values = fetch(job.weight, start, stop)
    if (stored := job.stored_gradient()) is not None:
        gradient = fetch(stored, start, stop)
    else:
        gradient = rows_of(job.gradient, job.weight.layout)(start, stop)
    read = _zeros if job.fresh else fetch
    moments = {name: read(moment, start, stop) for name, moment in job.moments.items()}
    job.edit(values, gradient, moments)
    return [(job.weight, values), *((job.moments[name], rows) for name, rows in moments.items())]


def _zeros(moment: Weight, start: int, stop: int) -> torch.Tensor:
    layout = moment.layout
    return torch.zeros(
        stop - start, layout.cols, dtype=layout.format.dtype, device=moment.blob.device
    )


def _put_all(start: int, edited: list[tuple[Weight, torch.Tensor]]) -> None:
    for weight, rows in edited:
        put(weight, start, rows)
