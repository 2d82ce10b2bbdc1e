"""Which weights get the wider format, when there are bytes for only some. Pure arithmetic."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping

from torch_tiers.quant.layout import Layout


def estimated_losses(layouts: Mapping[str, Layout]) -> dict[str, float]:
    """A guess at each weight's loss in 4 bits, from its shape and its place in the model.

    Each matrix of a block loses about as much, whatever its size. One that narrows its input
    loses more, and so do the first and the last blocks.
    """
    losses = {}
    for index, (name, layout) in enumerate(layouts.items()):
        outputs = layout.shape[-2] if len(layout.shape) == 3 else layout.rows
        from_middle = abs(2 * (index + 0.5) / len(layouts) - 1)
        losses[name] = math.sqrt(layout.cols / outputs) * (1 + 3 * from_middle**6)
    return losses


def ranked(extra_bytes: Mapping[str, int], losses: Mapping[str, float]) -> list[str]:
    """The names by the loss that a byte saves, best first. An unmeasured one is taken as usual."""
    gains = {name: losses[name] / n for name, n in extra_bytes.items() if name in losses}
    usual = statistics.median(gains.values()) if gains else 0.0
    return sorted(extra_bytes, key=lambda name: -gains.get(name, usual))


def widened(order: list[str], extra_bytes: Mapping[str, int], spare_bytes: int) -> set[str]:
    """Goes down the ranking, and takes each weight for which there are still bytes."""
    chosen = set()
    for name in order:
        if extra_bytes[name] <= spare_bytes:
            chosen.add(name)
            spare_bytes -= extra_bytes[name]
    return chosen
