"""Guesses the tokens that a sequence's grammar leaves no choice about."""

from __future__ import annotations

from torch_tiers.engine.drafters import Drafter, Guesses, Node


class Forced(Drafter):
    name = "grammar"

    def guess(self, node: Node) -> Guesses:
        sampler = node.sequence.sampler
        if sampler is None or sampler.grammar is None:
            return {}
        path, each = list[int](), node
        while each.parent is not None:
            path.insert(0, each.token)
            each = each.parent
        return dict.fromkeys(sampler.grammar.forced(path)[:1], 1.0)
