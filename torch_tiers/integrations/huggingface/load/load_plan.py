"""From a source and the caller's wishes to each weight's layout and the budget's division."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torch_tiers import hardware
from torch_tiers._base.torch_private import tensors_in
from torch_tiers._base.units import KiB, MiB
from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.errors import FormatError
from torch_tiers.integrations.huggingface.load.footprint import Footprint, footprint
from torch_tiers.integrations.huggingface.source.architecture import setting
from torch_tiers.integrations.huggingface.source.corpus import Corpus
from torch_tiers.quant import parameters
from torch_tiers.quant.codecs import FLOAT_FORMATS
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.parameters import Slot
from torch_tiers.quant.selection import (
    Formats,
    Skip,
    check_calibratable,
    check_formats,
    label,
    select,
    skipped_names,
)
from torch_tiers.quant.tensor import whole_weight
from torch_tiers.tiers.machine import read_machine
from torch_tiers.tiers.module.needs import needs_of
from torch_tiers.tiers.module.weights_file import FileContents, TensorToWrite, is_worth_moving
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.plan.budget_split import BudgetSplit, split_budget
from torch_tiers.tiers.plan.forecast import Plan, TokenCost, forecast

# Measured: code that is paged in on first use, threads' stacks, and the tiles of a conversion.
_OVERHEAD_BYTES = 44 * MiB
_OBJECT_BYTES_PER_PARAMETER = 12 * KiB
# transformers' eager code, for each block of each decoded token.
_SECONDS_PER_BLOCK = 3e-4


@dataclass(frozen=True)
class Wishes:
    """The arguments of `from_pretrained` that are not about budgets or files."""

    format: Formats | None = "auto"
    batch: int = 1
    context: int = 1024
    example: Any = None
    training: bool = False
    skip: Skip = ()
    calibration: Corpus | None = None
    bits: float | None = None

    def check(self) -> None:
        if self.format not in (None, "auto"):
            check_formats(self.format)
        if self.calibration is not None:
            check_calibratable(self.format)
        if self.bits is None:
            return
        if self.format != "auto":
            raise FormatError(f'bits= is for format="auto", not for {self.format!r}. Drop one.')
        if not isinstance(self.bits, numbers.Real) or not 4.5 <= self.bits < math.inf:
            raise FormatError(
                f"bits={self.bits!r} is out of reach. With their scales, q4 takes 4.5 bits a "
                "weight and int8 takes 8.5: ask for something in between."
            )


@dataclass(frozen=True)
class Blueprint:
    """`layouts` holds every weight that goes on the tiers, by name."""

    format: str | None
    slots: list[Slot]
    layouts: dict[str, Layout]
    skipped: dict[str, str]
    footprint: Footprint
    division: BudgetSplit
    chosen: str | None = None
    """What `auto` chose, and why."""
    step: int | None = None
    """Which of its sizes `auto` took for a budget."""
    narrowest: dict[str, Layout] | None = None
    """The layouts in which `auto` has none of its weights widened, unless it chose int8."""
    calibration: dict[str, Any] | None = None

    @property
    def note(self) -> dict[str, Any]:
        """What a report tells of the conversion."""
        told = {"chosen": self.chosen, "calibration": self.calibration}
        return {"format": self.format, "skipped": self.skipped} | {
            k: v for k, v in told.items() if v
        }

    def contents(self, metadata: Mapping[str, Any], without: Container[str] = ()) -> FileContents:
        """The file of converted weights, but for those that another file holds."""
        tensors = {
            slot.name: TensorToWrite(original_values(slot.tensor), self.layouts[slot.name])
            for slot in self.slots
            if slot.name in self.layouts and slot.name not in without
        }
        told = {"format": self.format, "skipped": self.skipped, "step": self.step}
        return FileContents(tensors, {}, {**metadata, **told})

    def with_file(self, file_bytes: int) -> Blueprint:
        """The same with the weights in a stored file, if the cap on the disk allows one."""
        budget = self.division.budget
        if budget.disk_bytes is not None and budget.disk_bytes < file_bytes:
            return self
        needs = dataclasses.replace(self.division.needs, stored_bytes=file_bytes)
        return dataclasses.replace(self, division=split_budget(needs, budget))

    def plan(self, model: Any, stored_dtype: torch.dtype) -> Plan:
        original_bytes = sum(slot.tensor.numel() for slot in self.slots) * stored_dtype.itemsize
        config = model.config.get_text_config()
        experts = setting(config, "num_local_experts", "num_experts", "n_routed_experts", default=1)
        routes = setting(config, "num_experts_per_tok", "moe_topk", default=experts)
        blocks = setting(config, "num_hidden_layers", default=1)
        workload = TokenCost(min(routes / experts, 1.0), blocks * _SECONDS_PER_BLOCK)
        machine = read_machine(self.division.budget)
        plan = forecast(self.division, machine, self.format, self.layouts, original_bytes, workload)
        return dataclasses.replace(plan, chosen=self.chosen)


def activation_dtype(
    asked: Any, stored_dtype: torch.dtype, format: Formats | None, device: torch.device
) -> torch.dtype:
    """The checkpoint's dtype, unless fp32 is wanted or half precision would be slow."""
    if asked not in (None, "auto"):
        dtype = getattr(torch, asked, None) if isinstance(asked, str) else asked
        if dtype not in FLOAT_FORMATS:
            raise FormatError(f"dtype={asked!r} is not float32, bfloat16 or float16.")
        return dtype
    if isinstance(format, str) and format.lower() == "fp32":
        return torch.float32
    is_slow = device.type == "cpu" and stored_dtype not in hardware.fast_half_dtypes()
    return torch.float32 if stored_dtype.itemsize == 2 and is_slow else stored_dtype


def original_values(tensor: torch.Tensor) -> torch.Tensor:
    """A parameter as its checkpoint has it, before any cast."""
    if not isinstance(tensor, LazyTensor):
        return tensor
    if isinstance(tensor.payload, torch.Tensor):
        return tensor.payload
    return (
        tensor.detach().to(tensor.stored_dtype) if tensor.stored_dtype in FLOAT_FORMATS else tensor
    )


def choose_layouts(
    model: Any, slots: list[Slot], format: Formats | None, skip: Skip, stored_dtype: torch.dtype
) -> tuple[dict[str, Layout], dict[str, str]]:
    """The layouts of the weights that go on the tiers, and why others are not converted."""
    if format is None:
        skipped_names(slots, skip)
        layouts, skipped = {}, {}
    else:
        selection = select(model, slots, format, skip)
        layouts, skipped = dict(selection.layouts), dict(selection.skipped)
    for slot in slots:
        values = original_values(slot.tensor)
        if not (slot.tensor.is_meta or isinstance(slot.tensor, LazyTensor)):
            if layouts.pop(slot.name, None):
                skipped[slot.name] = "new, and so left to be trained"
        elif slot.name in layouts:
            continue
        elif (weight := whole_weight(values)) is not None and (format is None or not weight.fixed):
            layouts[slot.name] = weight.layout
        elif is_worth_moving(values):
            dtype = stored_dtype if values.is_meta else values.dtype
            layouts[slot.name] = Layout.of(values.shape, FLOAT_FORMATS[dtype])
    return layouts, skipped


def draw(model: Any, wishes: Wishes, budget: Budget, stored_dtype: torch.dtype) -> Blueprint:
    """For any format but `auto`. `model` is an outline on `meta`, or has `LazyTensor` weights."""
    slots = parameters.slots(model)
    layouts, skipped = choose_layouts(model, slots, wishes.format, wishes.skip, stored_dtype)
    batch, context = _extent(wishes)
    use = footprint(
        model, batch=batch, context=context, dtype=model.dtype, training=wishes.training
    )
    needs = needs_of(model, slots, layouts)
    tiles = (min(layout.tile_rows, layout.rows) * layout.cols * 4 for layout in layouts.values())
    needs = dataclasses.replace(
        needs,
        kv_bytes=use.kv_bytes,
        activation_bytes=use.activation_bytes,
        workspace_bytes=max(needs.workspace_bytes, *tiles, 0),
        overhead_bytes=_OVERHEAD_BYTES + len(slots) * _OBJECT_BYTES_PER_PARAMETER,
        occasion=f"batch={batch}, context={context}" if batch > 1 else f"context={context}",
        remedy="lower batch or context" if batch > 1 else "lower context",
    )
    format = None if wishes.format is None else label(wishes.format)
    return Blueprint(format, slots, layouts, skipped, use, split_budget(needs, budget))


def _extent(wishes: Wishes) -> tuple[int, int]:
    """The batch and context, raised to those of the example."""
    example = dict(wishes.example) if isinstance(wishes.example, Mapping) else wishes.example
    batch, context = wishes.batch, wishes.context
    for tensor in tensors_in(example):
        if isinstance(tensor, torch.Tensor) and tensor.ndim > 1:
            batch = max(batch, len(tensor))
            context = context if tensor.is_floating_point() else max(context, tensor.shape[1])
    return batch, context
