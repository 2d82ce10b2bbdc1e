"""Calibration: record a module at work, then round its weights one matrix at a time.

Every matrix is fitted to the inputs that the original weights give it. No result depends on
another, so formats can be chosen between the recording and the rounding.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from torch_tiers._base.progress import progress_bar
from torch_tiers._base.torch_private import tensors_in
from torch_tiers._base.units import MiB
from torch_tiers.errors import BudgetError, FormatError, StorageError, TiersError
from torch_tiers.memory.heap import trim_heap
from torch_tiers.quality import gptq, hessian, sensitivity
from torch_tiers.quality.recording import Recording, Trace, frozen
from torch_tiers.quality.spool import Spool
from torch_tiers.quant import parameters
from torch_tiers.quant.blob import Blob
from torch_tiers.quant.codecs import Loss
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.parameters import Slot
from torch_tiers.quant.selection import is_lookup_table
from torch_tiers.quant.tensor import rows_of, whole_weight
from torch_tiers.quant.weight import Record, Weight

METHOD_VERSION = 4
"""Part of a cache entry's key. It rises when the same data would give other bytes."""

_CHUNK_BYTES = 12 * MiB
_UNSEEN = "no example was multiplied by it"
_UNUSABLE = "its inputs were all zero, or not finite"

Traces = dict[str, dict[tuple[int, int], Trace]]
"""By a weight's name, and then by the rows that were used together."""
Settle = Callable[[dict[str, float]], Mapping[str, Layout]]
"""Says from the weights' sensitivities which of them are rounded, and to what."""


@dataclass
class Calibrated:
    """By name: the weights, the sensitivities if they were asked for, and who was left out."""

    weights: dict[str, Weight] = field(default_factory=dict)
    sensitivities: dict[str, float] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    unmeasured: str | None = None
    """Why no gradient could be sent back, if none could."""

    def note(self, data: str, layouts: Mapping[str, Layout]) -> dict[str, Any]:
        """What a report tells of a model that has `layouts`."""
        used = {n for n, weight in self.weights.items() if layouts.get(n) == weight.layout}
        plain = {name: why for name, why in self.left_out.items() if name in layouts}
        others = sum(x.format.packed and n not in used | set(plain) for n, x in layouts.items())
        return {
            "data": data,
            "weights": len(used),
            **({"sensitivity_not_measured": self.unmeasured} if self.unmeasured else {}),
            **(
                {"rounded_plainly": f"{others} that are tables or in another format"}
                if others
                else {}
            ),
            **{f"{name} is rounded plainly": why for name, why in plain.items()},
        }


def worth_calibrating(slots: list[Slot], layouts: Mapping[str, Layout]) -> dict[str, Layout]:
    """The weights that are multiplied by. Beside narrower ones, 8 bits add next to no loss."""
    packed = {
        slot.name: layout
        for slot in slots
        if (layout := layouts.get(slot.name)) is not None
        and layout.format.can_calibrate
        and not (is_lookup_table(slot) or isinstance(slot.holders[0][0], nn.EmbeddingBag))
    }
    return {name: layout for name, layout in packed.items() if layout.format.bits < 8} or packed


def rounding_bytes(layouts: Mapping[str, Layout]) -> int:
    """The memory that the largest of these weights takes to calibrate."""
    sizes = (hessian.factor_bytes(x.cols) + gptq.workspace_bytes(x) for x in layouts.values())
    return max(sizes, default=0) + _CHUNK_BYTES


def calibrate(
    module: nn.Module,
    examples: Sequence[Any],
    layouts: Mapping[str, Layout],
    new_spool: Callable[[], Spool],
    new_blob: Callable[[Slot, Layout], Blob],
    *,
    settle: Settle | None = None,
    values: Mapping[str, torch.Tensor] | None = None,
    progress: bool | None = None,
) -> Calibrated:
    """Leaves the module as it was. `values` are the weights, if the module's own are a cast.

    With `settle`, the weights in `layouts` are measured before any is rounded.
    """
    slots = {slot.name: slot for slot in parameters.slots(module)}
    tensors = {name: slot.tensor for name, slot in slots.items()} | dict(values or {})
    result = Calibrated()
    record = functools.partial(_recordings, module, examples, new_spool, progress, result)
    recordings: Iterable[Traces] = record(layouts)
    if settle is not None:
        whole = _measure(recordings, tensors, layouts, result, progress)
        layouts = settle(result.sensitivities)
        recordings = [{name: whole[name] for name in layouts}] if whole else record(layouts)
        whole.clear()
    for traces in recordings:
        for name in _each(traces, layouts, "rounding", progress):
            if by_rows := traces.pop(name):
                blob = new_blob(slots[name], layouts[name])
                with _exact():
                    _round(name, tensors[name], layouts[name], by_rows, blob, result)
            else:
                result.left_out[name] = _UNSEEN
            del by_rows
    trim_heap()
    return result


def _recordings(
    module: nn.Module,
    examples: Sequence[Any],
    new_spool: Callable[[], Spool],
    progress: bool | None,
    result: Calibrated,
    layouts: Mapping[str, Layout],
) -> Iterator[Traces]:
    """The traces of as many weights at a time as a spool holds. The caller empties each."""
    waiting = dict(layouts)
    while waiting:
        record = functools.partial(_record, module, examples, waiting, new_spool, progress)
        if result.unmeasured is None:
            try:
                traces = record(with_gradients=True)
            except (BudgetError, StorageError):
                raise
            except (RuntimeError, TiersError) as error:
                # Not every module can run backwards. Any other fault shows again without that.
                result.unmeasured = str(error.__cause__ or error).partition("\n")[0]
        if result.unmeasured is not None:
            traces = record(with_gradients=False)
        waiting = {name: layout for name, layout in waiting.items() if name not in traces}
        yield traces


def _each(
    traces: Traces, layouts: Mapping[str, Layout], stage: str, progress: bool | None
) -> Iterator[str]:
    total = sum(layouts[name].nbytes for name in traces)
    with progress_bar(f"Calibrating: {stage}", total, progress) as advance:
        for name in list(traces):
            trim_heap()
            yield name
            advance(layouts[name].nbytes)


def _measure(
    recordings: Iterable[Traces],
    tensors: Mapping[str, torch.Tensor],
    layouts: Mapping[str, Layout],
    result: Calibrated,
    progress: bool | None,
) -> Traces:
    """Returns the traces if one recording held them all, and else none."""
    for traces in recordings:
        for name in _each(traces, layouts, "weighing", progress):
            rows = rows_of(tensors[name], layouts[name])
            with torch.no_grad(), _exact():
                found = sensitivity.measured(rows, layouts[name], traces[name])
            if found is not None:
                result.sensitivities[name] = found
        if len(traces) == len(layouts):
            return traces
        traces.clear()
    return {}


def _record(
    module: nn.Module,
    examples: Sequence[Any],
    layouts: Mapping[str, Layout],
    new_spool: Callable[[], Spool],
    progress: bool | None,
    with_gradients: bool,
) -> Traces:
    recording = Recording(parameters.slots(module), layouts, new_spool())
    sizes = [example_size(example) for example in examples]
    seen, total = 0, sum(sizes)
    with (
        frozen(module),
        _exact(),
        torch.set_grad_enabled(with_gradients),
        progress_bar("Calibrating: measuring", total, progress) as advance,
    ):
        for example, size in zip(examples, sizes, strict=True):
            seen += size
            recording.run(module, example, seen / total)
            trim_heap()
            advance(size)
    return recording.traces


def example_size(example: Any) -> int:
    tensors = tensors_in(dict(example) if isinstance(example, Mapping) else example)
    return max([1, *(x.numel() for x in tensors if isinstance(x, torch.Tensor))])


def _exact() -> torch.autocast:
    """The caller's autocast would round the Hessian."""
    return torch.autocast("cpu", enabled=False)


@torch.no_grad()
def _round(
    name: str,
    tensor: torch.Tensor,
    layout: Layout,
    by_rows: Mapping[tuple[int, int], Trace],
    blob: Blob,
    result: Calibrated,
) -> None:
    """Rows that no usable input has reached, such as an idle expert's, are rounded plainly."""
    rows, loss, step = rows_of(tensor, layout), Loss(), gptq.tile_rows(layout.cols)
    is_calibrated = False
    for start, stop, trace in _spans(by_rows, layout.rows):
        factor = trace.factor() if trace else None
        is_calibrated |= factor is not None
        for first in range(start, stop, step):
            tile = rows(first, min(first + step, stop))
            try:
                if factor is None:
                    data = layout.encode(tile, loss)
                else:
                    data = gptq.encode(tile, layout, factor, loss)
            except FormatError as error:
                format = layout.format.name
                raise FormatError(f"{name} cannot be stored as {format}: {error}") from None
            blob.write(layout.byte_range(first, stop)[0], data)
        del factor
    if not is_calibrated:
        result.left_out[name] = _UNUSABLE
        return
    old = whole_weight(tensor)
    record = Record(name, tensor.numel() * tensor.element_size())
    record = record if old is None else replace(old.record, name=name)
    result.weights[name] = Weight(layout, blob, record.rounded(loss), fixed=True)


def _spans(
    by_rows: Mapping[tuple[int, int], Trace], rows: int
) -> list[tuple[int, int, Trace | None]]:
    """All rows in order, once each. Of traces that overlap, the first and longest counts."""
    spans: list[tuple[int, int, Trace | None]] = []
    done = 0
    for start, stop in sorted(by_rows, key=lambda span: (span[0], -span[1])):
        if start >= done:
            spans += [(done, start, None), (start, stop, by_rows[start, stop])]
            done = stop
    return [span for span in (*spans, (done, rows, None)) if span[0] < span[1]]
