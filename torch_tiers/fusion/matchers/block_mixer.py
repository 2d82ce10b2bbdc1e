"""What a block keeps in the cache, if that is not the state of one half."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from transformers.cache_utils import DynamicCache, LinearAttentionAndFullAttentionLayer

from torch_tiers.fusion.matchers.attending import Attending
from torch_tiers.fusion.matchers.recurrent import Recurrent
from torch_tiers.fusion.pattern import Inputs, Options, Pattern, require
from torch_tiers.fusion.step import Step
from torch_tiers.fusion.twin import Random

RECURRENT_MASK = "mamba_attention_mask"


@dataclass(frozen=True)
class NoMixer(Inputs):
    """Of a block that is only a feed-forward part."""

    layer_index: int = -1


@dataclass(frozen=True)
class Hybrid(Inputs):
    """A recurrence and attention side by side, in one layer of the cache."""

    recurrent: Recurrent
    attention: Attending

    @property
    def layer_index(self) -> int:
        return self.attention.layer_index

    def samples(self, tokens: int, past: int, random: Random) -> dict[str, Any]:
        mask = self.recurrent.samples(tokens, past, random)["attention_mask"]
        return self.attention.samples(tokens, past, random) | {RECURRENT_MASK: mask}

    def new_cache(self) -> Any:
        cache, count = DynamicCache(), self.layer_index + 1
        cache.layers += [LinearAttentionAndFullAttentionLayer() for _ in range(count)]
        return cache

    def prepare(self, options: Options, step: Step) -> None:
        own = _step_beside(step)
        self.recurrent.prepare({**options, "attention_mask": options.get(RECURRENT_MASK)}, own)
        self.attention.prepare(options, step)
        _join(step, own)

    def open_state(self, cache: Any, shared: Any, step: Step) -> None:
        if (own := step.recurrent) is None:
            self.recurrent.open_state(cache, shared, own := _step_beside(step))
        self.attention.open_state(cache, shared, step)
        _join(step, own)


def _step_beside(step: Step) -> Step:
    own = Step(step.batch, step.tokens, step.dtype, step.make_room)
    own.tree_rows = step.tree_rows
    return own


def _join(step: Step, own: Step) -> None:
    commits = own.commit, step.commit
    step.recurrent, step.extra, step.changes_cache = own, own.extra, own.changes_cache
    step.context.recurrence = own.context.recurrence
    step.commit = lambda tokens: [commit(tokens) for commit in commits]


def mixer_of(halves: list[Pattern]) -> Inputs:
    recurrent = [half for half in halves if isinstance(half, Recurrent)]
    attending = [half for half in halves if isinstance(half, Attending)]
    require(len(recurrent) <= 1 and len(attending) <= 1, "a block has two mixers of a kind")
    if recurrent and attending:
        require(recurrent[0].layer_index == attending[0].layer_index, "a block has two layers")
        return Hybrid(recurrent[0], attending[0])
    mixers: list[Inputs] = [*recurrent, *attending, NoMixer()]
    return mixers[0]
