"""A small model guesses the next tokens, and one pass of the large one checks them all."""

from __future__ import annotations

from typing import Any

from torch_tiers.engine.engine import Engine
from torch_tiers.engine.runners.choice import Runners
from torch_tiers.engine.scheduler import Scheduler
from torch_tiers.engine.sequence import Rows, Sequence
from torch_tiers.kv.snapshot import can_cut

_MOST_GUESSES = 12
# Guessing ends once the whole chain is less likely than this.
_LEAST_CHANCE = 0.1


class DraftModel:
    """It follows each sequence with one of its own, whose cache never keeps a guess."""

    def __init__(self, model: Any, vocabulary: int) -> None:
        self._model, self._scheduler = model, Scheduler(Engine.of(model), most_running=1 << 30)
        # Either model may pad its table with rows that no token has.
        self._vocabulary = min(vocabulary, len(model.get_input_embeddings().weight))
        self._shadows: dict[Sequence, Sequence] = {}

    def grow(self, parts: list[Rows], runners: Runners) -> None:
        (part, *others), sequence = parts, parts[0].sequence
        if others or len(part.tokens) > 1 or not part.wanted:
            return
        end = min(sequence.most_tokens - 1, runners.usual_length or sequence.most_tokens)
        count = min(_MOST_GUESSES, end - len(sequence.tokens))
        if count <= 0 or not _takes_guesses(runners, sequence):
            return
        shadow, chance = self._follow(sequence), 1.0
        chain = [shadow.tokens[-1]]
        while (
            len(chain) <= count
            and chance > _LEAST_CHANCE
            and _takes_guesses(self._scheduler.runners, shadow)
        ):
            self._scheduler.run_pass([Rows(shadow, chain[:], 1, [*range(-1, len(chain) - 1)])])
            assert shadow.logits is not None
            likeliest = shadow.logits[0, : self._vocabulary].softmax(0).max(0)
            chain.append(int(likeliest.indices))
            chance *= float(likeliest.values)
            shadow.accepted = -1
            self._scheduler.tidy()
        part.tokens += chain[1:]
        part.parents, part.wanted = [*range(-1, len(chain) - 1)], len(chain)

    def learn(self, part: Rows) -> None:
        pass

    def forget(self, sequence: Sequence) -> None:
        if (shadow := self._shadows.pop(sequence, None)) is not None:
            shadow.is_done = True
            self._scheduler.tidy()

    def _follow(self, sequence: Sequence) -> Sequence:
        """Gives its shadow, with all but the last token computed."""
        if (shadow := self._shadows.get(sequence)) is None:
            shadow = Sequence((), sequence.most_tokens, owner=sequence.owner)
            self._scheduler.waiting.append(self._shadows.setdefault(sequence, shadow))
        new = [min(token, self._vocabulary - 1) for token in sequence.tokens[len(shadow.tokens) :]]
        shadow.drop_logits()
        shadow.tokens.extend(new[:-1])
        if len(shadow.tokens) > shadow.computed:
            self._scheduler.logits([shadow])
        self._scheduler.tidy()
        shadow.tokens.extend(new[-1:])
        return shadow


def _takes_guesses(runners: Runners, sequence: Sequence) -> bool:
    if sequence.cache is None or runners.native is not None:
        return sequence.cache is not None
    layers = sequence.cache.layers
    return not runners.why_uncut() and all(can_cut(each, sequence.most_tokens) for each in layers)
