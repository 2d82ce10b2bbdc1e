"""Calibration: record a module at work, then round its weights one matrix at a time.

Every matrix is fitted to the inputs that the original weights give it. No result depends on
another, so one calibration serves any mix of formats.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from torch_tiers._base.progress import progress_bar
from torch_tiers._base.torch_private import tensors_in
from torch_tiers._base.units import MiB
from torch_tiers.errors import BudgetError, FormatError, StorageError, TiersError
from torch_tiers.memory.heap import trim_heap
from torch_tiers.quality import gptq, hessian
from torch_tiers.quality.recording import Recording, Trace, frozen
from torch_tiers.quality.spool import Spool
from torch_tiers.quant import parameters
from torch_tiers.quant.blob import Blob
from torch_tiers.quant.codecs import Loss
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.parameters import Slot
from torch_tiers.quant.tensor import rows_of, whole_weight
from torch_tiers.quant.weight import Record, Weight

METHOD_VERSION = 2
"""Part of a cache entry's key. It rises when the same data would give other bytes."""

_CHUNK_BYTES = 12 * MiB
_UNSEEN = "no example was multiplied by it"
_UNUSABLE = "its inputs were all zero, or not finite"


@dataclass
class Calibrated:
    """By name: the weights, what each adds to the loss, and why others were left out.

    For logits the loss is a second-order estimate of KL divergence. It serves to rank weights.
    """

    weights: dict[str, Weight] = field(default_factory=dict)
    losses: dict[str, float] = field(default_factory=dict)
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
    """The weights of the narrowest format, since the others add next to nothing to its loss."""
    tables = (nn.Embedding, nn.EmbeddingBag)
    packed = {
        slot.name: layout
        for slot in slots
        if (layout := layouts.get(slot.name)) is not None
        and layout.format.can_calibrate
        and not any(isinstance(holder, tables) for holder, _ in slot.holders)
    }
    least = min((layout.format.bits for layout in packed.values()), default=0)
    return {name: layout for name, layout in packed.items() if layout.format.bits == least}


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
    values: Mapping[str, torch.Tensor] | None = None,
    progress: bool | None = None,
) -> Calibrated:
    """Leaves the module as it was. `values` are the weights, if the module's own are a cast."""
    slots = {slot.name: slot for slot in parameters.slots(module)}
    waiting, result = dict(layouts), Calibrated()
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
        total = sum(layouts[name].nbytes for name in traces)
        with progress_bar("Calibrating: rounding", total, progress) as advance, _exact():
            for name in list(traces):
                slot, layout = slots[name], waiting.pop(name)
                trim_heap()
                if by_rows := traces.pop(name):
                    tensor = (values or {}).get(name, slot.tensor)
                    _round(name, tensor, layout, by_rows, new_blob(slot, layout), result)
                else:
                    result.left_out[name] = _UNSEEN
                del by_rows
                advance(layout.nbytes)
    trim_heap()
    return result


def _record(
    module: nn.Module,
    examples: Sequence[Any],
    layouts: Mapping[str, Layout],
    new_spool: Callable[[], Spool],
    progress: bool | None,
    with_gradients: bool,
) -> dict[str, dict[tuple[int, int], Trace]]:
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
    rows, loss, costs, step = rows_of(tensor, layout), Loss(), [], gptq.tile_rows(layout.cols)
    is_calibrated = False
    for start, stop, trace in _spans(by_rows, layout.rows):
        factor = hessian.factor(trace.inputs, layout.cols, trace.samples) if trace else None
        is_calibrated |= factor is not None
        for first in range(start, stop, step):
            tile = rows(first, min(first + step, stop))
            try:
                if trace is None or factor is None:
                    data = layout.encode(tile, loss)
                else:
                    data, errors = gptq.encode(tile, layout, factor, loss)
                    if trace.effects is not None and trace.is_measured:
                        effects = trace.effects[first - start :][: len(errors)].double()
                        weight = float(torch.cat(trace.weights).sum())
                        costs.append(float(effects @ errors.double()) / weight / 2)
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
    if costs and math.isfinite(sum(costs)):
        result.losses[name] = sum(costs)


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
