"""`Plan`: what would go where, and how fast it would run."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch_tiers._base.display import Rows, Tabular, listed
from torch_tiers._base.units import format_size
from torch_tiers.errors import Wording, option
from torch_tiers.hardware import Bandwidth
from torch_tiers.quant.codecs import FORMATS
from torch_tiers.quant.layout import Layout
from torch_tiers.tiers.plan.budget_split import BudgetSplit
from torch_tiers.tiers.plan.drafted_speed import draft_advice, drafted_rates
from torch_tiers.tiers.plan.placement import Kind, Tier, spell_tiers, tier_totals
from torch_tiers.tiers.plan.speed import TokenBytes, TokenCost, assumption, decode_rate

# `capacity` has every format, which is too many for a line.
_SHOWN = "bf16", "int8", "q4", "q2_k"


@dataclass(frozen=True)
class MachineFacts:
    """What has been read from the machine. Each is None where it is not known."""

    free_disk_bytes: int | None
    bandwidth: Bandwidth | None


@dataclass(frozen=True, repr=False)
class Plan(Tabular):
    """Where a model's weights would go. The three tiers' bytes add up to `weight_bytes`.

    Bandwidths and the decode estimate are None until `torch-tiers detect --measure` has run.
    """

    fits: bool
    problem: str | None
    """Why it does not fit, and what would."""
    format: str | None
    formats: dict[str, str]
    original_bytes: int
    weight_bytes: int
    gpu_bytes: int
    ram_bytes: int
    disk_bytes: int
    kv_cache_bytes: int
    activation_bytes: int | None
    staging_bytes: int
    file_bytes: int
    """The disk space that is needed."""
    ram_budget_bytes: int
    gpu_budget_bytes: int
    disk_budget_bytes: int | None
    """The cap, or else the free space."""
    least_ram_bytes: int
    least_gpu_bytes: int
    times_budget: float
    """The original size over the budgets of RAM and GPU together."""
    capacity: dict[str, int]
    """By format, how many weights would stay out of the disk tier."""
    ram_bytes_per_s: float | None
    disk_bytes_per_s: float | None
    tokens_per_s: float | None
    chosen: str | None = None
    """What `auto` chose, and why."""
    activation_basis: str | None = None
    """`measured`, with any input that was assumed, or why the activations are only a bound."""
    cpu_bytes: int = 0
    """Beside a GPU, the weights in RAM or on disk that the CPU multiplies while decoding."""
    kv_format: str | None = None
    dtype: str | None = None
    """Of the activations, and of the cache unless it has a format."""
    kv_gpu_bytes: int = 0
    kv_ram_bytes: int = 0
    kv_disk_bytes: int = 0
    """Where the cache is at the end of the context. The three add up to `kv_cache_bytes`."""
    end_disk_bytes: int = 0
    """The weights that are on disk by then, since they give way to the cache."""
    end_tokens_per_s: float | None = None
    advice: str | None = None
    """If the cache spills or sends weights to disk: the ways to need less."""
    assumes: str | None = None
    """For a mixture of experts, what the speeds rest on."""
    draft_bytes: int = 0
    """The RAM that a draft model takes. `least_ram_bytes` includes it."""
    drafted_tokens_per_s: dict[str, float] | None = None
    """With drafts, on a `chat`, on `code` and on an `edit`. `tokens_per_s` is without any."""
    draft_advice: str | None = None
    """If a draft model would pay, or if the one that is named would not."""
    offloaded_bytes: int = 0
    """The activations that a training step writes to the disk. `file_bytes` includes them."""
    process_bytes: int | None = None
    """From the command: what Python and the libraries hold, which comes on top of the budget."""

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for `json.dumps`."""
        return dataclasses.asdict(self)

    def _rows(self) -> Rows:
        def tier(nbytes: int, budget_bytes: int | None, rate: float | None) -> str:
            of = "" if budget_bytes is None else f", of {format_size(budget_bytes)}"
            speed = "" if rate is None else f", read at {rate / 1e9:.1f} GB/s"
            return f"{format_size(nbytes)} of weights{of}{speed}"

        kinds = sorted(set(self.formats.values()))
        mix = [f"{list(self.formats.values()).count(name)} in {name}" for name in kinds]
        activations = "unknown: pass example"
        if self.activation_bytes is not None:
            activations = f"{format_size(self.activation_bytes)}, {self.activation_basis}"
        if self.offloaded_bytes:
            activations += f"; {format_size(self.offloaded_bytes)} more on disk"
        speed = (
            "not estimated for a GPU"
            if self.gpu_budget_bytes
            else "run torch-tiers detect --measure"
        )
        if self.tokens_per_s is not None:
            speed = f"about {self.tokens_per_s:.1f} tokens/s"
        if self.end_tokens_per_s is not None and self.kv_cache_bytes:
            speed += f" at the start, and {self.end_tokens_per_s:.1f} at the end of the context"
        by_task = (self.drafted_tokens_per_s or {}).items()
        drafted = ", ".join(f"{rate:.1f} ({task})" for task, rate in by_task)
        more_bytes = self.end_disk_bytes - self.disk_bytes
        later = f"; {format_size(more_bytes)} more at the end of the context" * (more_bytes > 0)
        return [
            ("Fits", "yes" if self.fits else f"no. {self.problem}"),
            ("Format", f"{self.format or 'as given'} (weights: {', '.join(mix) or 'none'})"),
            *listed("Chosen", [self.chosen] if self.chosen else []),
            (
                "Original",
                f"{format_size(self.original_bytes)}, {self.times_budget:.1f} times the budget",
            ),
            ("Weights", format_size(self.weight_bytes)),
            *[("GPU", tier(self.gpu_bytes, self.gpu_budget_bytes, None))]
            * bool(self.gpu_budget_bytes),
            ("RAM", tier(self.ram_bytes, self.ram_budget_bytes, self.ram_bytes_per_s)),
            *[("On the CPU", f"{format_size(self.cpu_bytes)} of weights, multiplied in decoding")]
            * bool(self.cpu_bytes),
            ("Disk", tier(self.disk_bytes, self.disk_budget_bytes, self.disk_bytes_per_s) + later),
            ("KV cache", self._cache_text()),
            *listed("Advice", [self.advice] if self.advice else []),
            ("Activations", activations),
            ("Staging", format_size(self.staging_bytes)),
            *[("Draft", f"{format_size(self.draft_bytes)} of RAM")] * bool(self.draft_bytes),
            ("Disk needed", format_size(self.file_bytes, at_least=True)),
            ("Least RAM", format_size(self.least_ram_bytes, at_least=True)),
            *listed("Process", self._process_lines()),
            *[("Least GPU", format_size(self.least_gpu_bytes, at_least=True))]
            * bool(self.gpu_budget_bytes),
            (
                "Room for",
                ", ".join(
                    f"{n / 1e6:,.0f}M in {f}" for f, n in self.capacity.items() if f in _SHOWN
                ),
            ),
            ("Decode", speed),
            *[("With drafts", f"about {drafted} tokens/s, where its blocks are fused")]
            * bool(drafted),
            *listed("Drafts", [self.draft_advice] if self.draft_advice else []),
            *listed("Assumes", [self.assumes] if self.assumes else []),
        ]

    def _process_lines(self) -> list[str]:
        if self.process_bytes is None:
            return []
        total = format_size(self.process_bytes + self.ram_budget_bytes)
        own = format_size(self.process_bytes)
        return [f"up to about {total}: the budget, and {own} for Python and its libraries"]

    def _cache_text(self) -> str:
        size, kind = format_size(self.kv_cache_bytes), self.kv_format or self.dtype
        if not (self.kv_cache_bytes and kind):
            return size
        parts = spell_tiers((self.kv_gpu_bytes, self.kv_ram_bytes, self.kv_disk_bytes))
        return f"{size} of {kind} when full: {parts}"


def _cpu_bytes(split: BudgetSplit) -> int:
    return sum(
        item.nbytes - tier_totals([split.cuts(item)], [tiers])[Tier.GPU]
        for item, tiers in zip(split.needs.items, split.tiers, strict=True)
        if item.kind is not Kind.TABLE and split.budget.cpu_tokens(item)
    )


def forecast(
    split: BudgetSplit,
    machine: MachineFacts,
    format: str | None,
    layouts: Mapping[str, Layout],
    original_bytes: int,
    workload: TokenCost | None = None,
) -> Plan:
    budget, needs, totals = split.budget, split.needs, split.totals
    problem = split.problem()
    free_bytes, rates = machine.free_disk_bytes, machine.bandwidth
    text: str | None = None if problem is None else Wording(problem)
    if text is None and free_bytes is not None and free_bytes < split.file_bytes:
        text = f"{budget.folder} has only {format_size(free_bytes)} free. "
        text += f"Set {option('offload_folder')}"
        text += f", or {needs.remedy}." if needs.cache.paged_bytes or needs.offloaded_bytes else "."
    cache, end = split.cache_totals(), split.filled
    workload = workload or TokenCost()
    is_streamed = end.totals[Tier.DISK] or (budget.gpu_bytes and end.totals[Tier.RAM])
    return Plan(
        fits=text is None,
        problem=text and Wording(text),
        format=format,
        formats={name: layout.format.name for name, layout in layouts.items()},
        original_bytes=original_bytes,
        weight_bytes=sum(totals.values()),
        gpu_bytes=totals[Tier.GPU],
        ram_bytes=totals[Tier.RAM],
        disk_bytes=totals[Tier.DISK],
        kv_cache_bytes=needs.kv_bytes,
        activation_bytes=needs.activation_bytes,
        staging_bytes=split.staging_bytes if is_streamed else 0,
        file_bytes=split.file_bytes,
        ram_budget_bytes=budget.ram_bytes,
        gpu_budget_bytes=budget.gpu_bytes,
        disk_budget_bytes=free_bytes if budget.disk_bytes is None else budget.disk_bytes,
        least_ram_bytes=split.least_ram_bytes - needs.spared_bytes,
        offloaded_bytes=needs.offloaded_bytes,
        cpu_bytes=_cpu_bytes(split),
        least_gpu_bytes=split.least_gpu_bytes,
        times_budget=original_bytes / max(budget.ram_bytes + budget.gpu_bytes, 1),
        capacity={
            name: codec.weights_in(sum(split.weight_limits)) for name, codec in FORMATS.items()
        },
        ram_bytes_per_s=rates.ram_bytes_per_s if rates else None,
        disk_bytes_per_s=rates.disk_bytes_per_s if rates else None,
        tokens_per_s=decode_rate(split, rates, workload, dict.fromkeys(Tier, 0)),
        activation_basis=None if needs.activation_bytes is None else needs.basis,
        kv_format=needs.cache.format,
        dtype=needs.cache.dtype,
        kv_gpu_bytes=cache[Tier.GPU],
        kv_ram_bytes=cache[Tier.RAM],
        kv_disk_bytes=cache[Tier.DISK],
        end_disk_bytes=end.totals[Tier.DISK],
        end_tokens_per_s=decode_rate(end, rates, workload, cache),
        advice=None if text else _advice(split),
        assumes=assumption(split, workload),
        drafted_tokens_per_s=drafted_rates(split, rates, workload),
        draft_advice=None if text else draft_advice(split, rates, workload),
    )


def _advice(split: BudgetSplit) -> str | None:
    def read_bytes(split: BudgetSplit) -> int:
        return TokenBytes.of(split).on_disk.total()

    if split.cache_totals()[Tier.DISK]:
        what = "The cache spills to disk"
    elif split.filled is not split and not read_bytes(split) and read_bytes(split.filled):
        what = "The cache sends weights to disk"
    else:
        return None
    remedy = f"Raise {option('ram')}, or {split.needs.remedy}"
    return Wording(f"{what}, which slows the end of the context. {remedy}.")
