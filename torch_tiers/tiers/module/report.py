"""What a live module holds, and where."""

from __future__ import annotations

import copy
import dataclasses
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import nn

from torch_tiers import kernels
from torch_tiers._base.display import Rows, Tabular, listed
from torch_tiers._base.notes import read_notes
from torch_tiers._base.units import format_size
from torch_tiers.kernels import gpu
from torch_tiers.quant import parameters
from torch_tiers.quant.selection import VECTOR
from torch_tiers.quant.tensor import weight_of
from torch_tiers.quant.weight import Weight
from torch_tiers.tiers.plan.placement import Tier, spell_tiers
from torch_tiers.tiers.runtime.handle import Handle
from torch_tiers.tiers.runtime.store import store_of

_WORST = 5
_OWN_NOTES = ("format", "skipped", "budget", "source", "activation_bytes")


@dataclass(frozen=True, repr=False)
class Report(Tabular):
    """A module's weights at one moment. The three tiers' bytes add up to `weight_bytes`."""

    format: str | None
    original_bytes: int
    weight_bytes: int
    gpu_bytes: int
    ram_bytes: int
    disk_bytes: int
    bytes_read: int
    """From disk, since the module was loaded or offloaded."""
    bytes_written: int
    bytes_sent: int
    """To the GPU, for products."""
    ram_budget_bytes: int | None
    gpu_budget_bytes: int | None
    peak_bytes: int | None
    """The most RAM that the module has used, while it was loaded and since."""
    gpu_peak_bytes: int | None
    hit_rate: float | None
    """The share of experts' bytes that were found in memory."""
    kernel: str
    formats: dict[str, str]
    """By name, the format of each weight that we hold."""
    errors: dict[str, float]
    """By name and worst first, the relative L2 error of each weight that was rounded."""
    skipped: dict[str, str]
    """By name, why a parameter was not converted."""
    fallbacks: dict[str, int]
    """By op, how often packed weights were unpacked for want of a kernel."""
    notes: dict[str, Any]
    """What loading, fusion, checkpointing and training steps have to tell."""
    kv_cache_bytes: dict[str, int] | None = None
    """By tier, the pages of the KV caches that are alive. An old pickle has None."""

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for `json.dumps`."""
        return dataclasses.asdict(self)

    def _rows(self) -> Rows:
        counts = Counter(self.formats.values()).most_common()
        mix = ", ".join(f"{count} in {name}" for name, count in counts)
        was = f", from {format_size(self.original_bytes)}" * (
            self.original_bytes != self.weight_bytes
        )
        rows = [
            ("Format", f"{self.format or 'as given'}{f' (weights: {mix})' if mix else ''}"),
            ("Weights", format_size(self.weight_bytes) + was),
            *[("On the GPU", format_size(self.gpu_bytes))] * bool(self.gpu_bytes),
            ("In RAM", format_size(self.ram_bytes)),
            ("On disk", format_size(self.disk_bytes)),
            ("Read from disk", format_size(self.bytes_read)),
            *[("Written to disk", format_size(self.bytes_written))] * bool(self.bytes_written),
            *[("Sent to the GPU", format_size(self.bytes_sent))] * bool(self.bytes_sent),
        ]
        if cache := spell_tiers((self.kv_cache_bytes or {}).get(str(tier), 0) for tier in Tier):
            rows.append(("KV cache", cache))
        if self.ram_budget_bytes is not None:
            peak = "" if self.peak_bytes is None else f", peak {format_size(self.peak_bytes)}"
            rows.append(("RAM budget", format_size(self.ram_budget_bytes) + peak))
        if self.gpu_budget_bytes:
            peak = f", peak {format_size(self.gpu_peak_bytes)}" if self.gpu_peak_bytes else ""
            rows.append(("GPU budget", format_size(self.gpu_budget_bytes) + peak))
        if self.hit_rate is not None:
            rows.append(("Expert hit rate", f"{self.hit_rate:.0%}"))
        rows.append(("Kernels", self.kernel))
        worst = [f"{error:.2%}  {name}" for name, error in self.errors.items()]
        rows += listed("Worst error", worst[:_WORST])
        vectors = sum(reason == VECTOR for reason in self.skipped.values())
        skipped = [f"{name}: {why}" for name, why in self.skipped.items() if why != VECTOR]
        rows += listed("Skipped", [f"{vectors} vectors, such as norms"] * bool(vectors) + skipped)
        rows += listed("Dense fallback", [f"{op}: {n} times" for op, n in self.fallbacks.items()])
        for topic, note in self.notes.items():
            rows += listed(topic.replace("_", " ").capitalize(), _spell(note), most=12)
        return rows


def report(module: nn.Module) -> Report:
    """Sizes, placement, errors and slow paths of a module. It prints as a table.

    print(tt.report(model))
    """
    tiers, original_bytes = dict.fromkeys(Tier, 0), 0
    weights: dict[str, Weight] = {}
    slots = {parameters.values_key(slot.tensor): slot for slot in parameters.slots(module)}
    for slot in slots.values():
        nbytes, weight = parameters.stored_bytes(slot.tensor), weight_of(slot.tensor)
        original_bytes += nbytes if weight is None else weight.record.source_bytes
        if weight is not None:
            weights[slot.name] = weight
        if weight is not None and isinstance(weight.blob, Handle):
            for tier in Tier:
                tiers[tier] += weight.blob.tier_bytes(tier)
        else:
            tiers[Tier.RAM if slot.tensor.device.type in ("cpu", "meta") else Tier.GPU] += nbytes
    stores = {store for weight in weights.values() if (store := store_of(weight.blob))}
    routed = sum((store.routed_bytes for store in stores), Counter())
    peaks = sum((Counter(store.peak_bytes) for store in stores), Counter())
    gpus = [weight.blob.device for weight in weights.values() if weight.blob.device.type != "cpu"]
    told = _gather_notes(module)
    budget = told.get("budget", {})
    errors = {name: weight.record.error for name, weight in weights.items() if weight.record.error}
    return Report(
        format=told.get("format"),
        original_bytes=original_bytes,
        weight_bytes=sum(tiers.values()),
        gpu_bytes=tiers[Tier.GPU],
        ram_bytes=tiers[Tier.RAM],
        disk_bytes=tiers[Tier.DISK],
        bytes_read=sum(store.bytes_read for store in stores),
        bytes_written=sum(store.bytes_written for store in stores),
        bytes_sent=sum(store.bytes_sent for store in stores),
        ram_budget_bytes=budget.get("ram"),
        gpu_budget_bytes=budget.get("gpu"),
        peak_bytes=peaks[Tier.RAM] if stores else None,
        gpu_peak_bytes=peaks.get(Tier.GPU),
        hit_rate=1 - routed[Tier.DISK] / routed.total() if routed else None,
        kernel=gpu.kernel_name(gpus[0]) if gpus else kernels.kernel_name(),
        formats={name: weight.layout.format.name for name, weight in weights.items()},
        errors=dict(sorted(errors.items(), key=lambda pair: -pair[1])),
        skipped={
            name: why
            for name, why in told["skipped"].items()
            if name not in weights or not weights[name].fixed
        },
        fallbacks=dict(sum((w.record.slow_ops for w in weights.values()), Counter()).most_common()),
        notes={topic: copy.deepcopy(told[topic]) for topic in told if topic not in _OWN_NOTES},
        kv_cache_bytes={str(t): sum(store.pages.ledger[t] for store in stores) for t in Tier},
    )


def _gather_notes(module: nn.Module) -> dict[str, Any]:
    """The outermost note on each topic, since the module may be a wrapper such as peft's."""
    told: dict[str, Any] = {"skipped": {}}
    for prefix, part in module.named_modules():
        for topic, note in read_notes(part).items():
            if topic == "skipped":
                told[topic] |= {f"{prefix}.{name}".lstrip("."): why for name, why in note.items()}
            else:
                told.setdefault(topic, note)
    return told


def _spell(note: Any) -> list[str]:
    if not isinstance(note, dict):
        return [str(note)]
    texts = []
    for key, value in note.items():
        if isinstance(value, dict):
            value = ", ".join(_spell(value)) or None
        elif isinstance(value, bool):
            value = "yes" if value else "no"
        elif isinstance(value, float):
            value = f"{value:.3g}"
        elif isinstance(value, int) and "bytes" in key:
            key, value = key.replace("_bytes", ""), format_size(value)
        if value is not None:
            texts.append(f"{key.replace('_', ' ')}: {value}")
    return texts
