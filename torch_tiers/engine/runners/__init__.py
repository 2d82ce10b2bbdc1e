"""A runner takes flat rows of some sequences to the logits that were asked for."""

from __future__ import annotations

from typing import Protocol

from torch import Tensor

from torch_tiers.engine.sequence import Rows


class Runner(Protocol):
    """Between its passes, only it may touch a sequence's cache, until `Runners.settle`."""

    def prompt_rows(self, wanted: int, past: int) -> int:
        """How many tokens of prompts fit in a pass, of `wanted` that follow `past` others."""

    def run(self, parts: list[Rows]) -> Tensor:
        """The wanted logits of all parts, in float32. It counts no token as computed.

        The rows of a sequence that is cancelled meanwhile may be left out, with its cache torn.
        """

    def accept(self, trees: list[Rows]) -> None:
        """Of the last pass's trees, keeps the rows that their sequences have accepted."""
