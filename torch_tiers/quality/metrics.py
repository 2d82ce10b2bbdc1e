"""How far one model's predictions are from another's."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from torch_tiers._base.display import Rows, Tabular
from torch_tiers._base.units import format_size

_CHUNK_ELEMENTS = 1 << 18


@dataclass
class Tally:
    """Sums over predictions. Those with a next token count towards perplexity as well."""

    tokens: int = 0
    targets: int = 0
    agreed: int = 0
    divergence: float = 0.0
    surprise: float = 0.0
    original_surprise: float = 0.0

    def add(self, original: torch.Tensor, logits: torch.Tensor, targets: torch.Tensor) -> None:
        """Both logits are [tokens, vocabulary]. `targets` follow the first of those tokens."""
        step = chunk_rows(logits.shape[1])
        for start in range(0, len(logits), step):
            p, q = (
                x[start : start + step].to("cpu", torch.float64).log_softmax(-1)
                for x in (original, logits)
            )
            wanted = targets[start : start + step, None].cpu()
            self.tokens += len(p)
            self.targets += len(wanted)
            self.agreed += int((p.argmax(-1) == q.argmax(-1)).sum())
            self.surprise -= float(q.gather(1, wanted).sum())
            self.original_surprise -= float(p.gather(1, wanted).sum())
            # A token that the original rules out adds nothing, where the product would be NaN.
            self.divergence += float((p - q).masked_fill_(p.isneginf(), 0).mul_(p.exp()).sum())

    @property
    def kl(self) -> float:
        return max(self.divergence / self.tokens, 0.0)

    @property
    def top1(self) -> float:
        return self.agreed / self.tokens

    @property
    def perplexities(self) -> tuple[float, float]:
        """Of the model, and of the original."""
        sums = torch.tensor([self.surprise, self.original_surprise], dtype=torch.float64)
        ours, theirs = (sums / self.targets).exp().tolist()
        return ours, theirs


def chunk_rows(cols: int) -> int:
    """How many rows of logits are widened at a time."""
    return max(_CHUNK_ELEMENTS // cols, 1)


@dataclass(frozen=True, repr=False)
class Quality(Tabular):
    """A converted model against its original weights. It prints as a table."""

    kl: float
    """The mean KL divergence of its predictions from the original's, in nats."""
    top1: float
    """The share of tokens at which both have the same first choice."""
    perplexity: float
    original_perplexity: float
    tokens: int
    context: int
    is_whole_text: bool
    format: str | None
    weight_bytes: int
    bits: float
    """The mean bits a weight, over the whole model."""

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for `json.dumps`."""
        return dataclasses.asdict(self)

    def _rows(self) -> Rows:
        part = "all" if self.is_whole_text else "the first"
        return [
            ("Format", self.format or "as given"),
            ("Weights", f"{format_size(self.weight_bytes)}, {self.bits:.2f} bits each"),
            ("Text", f"{part} {self.tokens:,} tokens, {self.context} at a time"),
            ("KL divergence", f"{self.kl:.4g}"),
            ("Top-1 agreement", f"{self.top1:.1%}"),
            ("Perplexity", f"{self.perplexity:.2f}, from {self.original_perplexity:.2f}"),
        ]
