"""The models of `--embedding` and `--reranker`, and their share of the budget."""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from typing import Any

from torch_tiers import api
from torch_tiers._base.units import MiB, format_size
from torch_tiers.cli import options
from torch_tiers.errors import TiersError
from torch_tiers.integrations.huggingface.encoders import Encoder, Encoding, Pooling, Relevance
from torch_tiers.integrations.huggingface.source.model_source import Source
from torch_tiers.integrations.huggingface.traits import resolve_traits
from torch_tiers.loading.load_plan import PROCESS_OVERHEAD_BYTES
from torch_tiers.tiers.machine import BudgetOptions

# An encoder that would take more of the RAM than this is streamed in part.
_LARGEST_SHARE = 1 / 4


@dataclass(frozen=True)
class PlannedEncoder:
    """It runs on the CPU, under a budget of its own that the language model's leaves out."""

    name: str
    encoding: Encoding
    head: Pooling | Relevance
    keywords: dict[str, Any]
    file_bytes: int

    @classmethod
    def of(
        cls, name: str, kind: type[Pooling | Relevance], main: dict[str, Any], ram_bytes: int
    ) -> PlannedEncoder:
        """`main` are the language model's keywords, and `ram_bytes` is for all models."""
        import transformers

        head = kind.of(source := Source.open(name))
        encoding = Encoding.of(source, resolve_traits(source, None).tokenizer())
        keywords: dict[str, Any] = {
            # Fewer bits would move near neighbours past each other.
            "format": None if main["format"] is None or source.importer.is_quantized else "int8",
            "model_class": transformers.AutoModel if kind is Pooling else None,
            **{"context": encoding.longest, "gpu": 0, "offload_folder": main.get("offload_folder")},
        }
        plan = api.plan(name, **keywords)
        margin_bytes = max(plan.weight_bytes // 16, 8 * MiB)  # What a budget keeps free.
        wanted_bytes = plan.least_ram_bytes + plan.weight_bytes + margin_bytes
        most_bytes = int(ram_bytes * _LARGEST_SHARE) + PROCESS_OVERHEAD_BYTES
        keywords["ram"] = max(min(wanted_bytes, most_bytes), plan.least_ram_bytes)
        return cls(name, encoding, head, keywords, plan.file_bytes)

    @property
    def ram_bytes(self) -> int:
        """Threads and code are in each model's budget, and in the process once."""
        return max(self.keywords["ram"] - PROCESS_OVERHEAD_BYTES, 0)

    def load(self, arguments: argparse.Namespace) -> Encoder:
        progress = options.progress_of(arguments)
        model = api.from_pretrained(self.name, progress=progress, **self.keywords)
        return Encoder(self.name, model, self.encoding, self.head)


def plan_encoders(
    arguments: argparse.Namespace, keywords: dict[str, Any], ram_bytes: int
) -> tuple[dict[str, PlannedEncoder], dict[str, Any]]:
    """By their fields of `Service`, and the language model's keywords with what they leave."""
    asked = {
        "embedder": (arguments.embedding, Pooling),
        "reranker": (arguments.reranker, Relevance),
    }
    planned = {
        role: PlannedEncoder.of(name, kind, keywords, ram_bytes)
        for role, (name, kind) in asked.items()
        if name is not None
    }
    if not planned:
        return planned, keywords
    taken_bytes = sum(each.ram_bytes for each in planned.values())
    rest: dict[str, Any] = keywords | {"ram": max(ram_bytes - taken_bytes, 1)}
    if "disk" in keywords:
        disk_bytes = BudgetOptions(disk=keywords["disk"]).resolve().disk_bytes or 0
        rest["disk"] = max(disk_bytes - sum(each.file_bytes for each in planned.values()), 0)
    shortest: dict[str, Any] = {"context": arguments.context or 1}
    least_bytes = api.plan(arguments.model, **shortest, **rest).least_ram_bytes
    if least_bytes + taken_bytes > ram_bytes:
        raise TiersError(
            f"{' and '.join(each.name for each in planned.values())} would take "
            f"{format_size(taken_bytes)} of the {format_size(ram_bytes)} of RAM, and "
            f"{arguments.model} needs {format_size(least_bytes, at_least=True)}. Raise --ram."
        )
    if "ram" not in keywords:  # `auto` keeps to an earlier choice only while the RAM is not named.
        del rest["ram"]
    return planned, rest
