"""When a sequence takes a prefix from the pool, and when it leaves one there."""

from __future__ import annotations

from collections.abc import Iterable

from transformers import DynamicCache

from torch_tiers._base.loops import add_looped_layers
from torch_tiers.engine.engine import Engine, new_pool
from torch_tiers.engine.identity import digest
from torch_tiers.engine.room import Room
from torch_tiers.engine.runners.choice import Runners
from torch_tiers.engine.sequence import Sequence
from torch_tiers.kv import snapshot
from torch_tiers.kv.pool import KvPool, common_length, thinned
from torch_tiers.kv.prefix_folder import VERSION

# Fewer tokens are not worth waiting for, or a snapshot of their own.
_FEWEST_SHARED, _FEWEST_BETWEEN_MARKS = 32, 256
# Between snapshots within a long message, and within an answer.
_PROMPT_STRIDE, _ANSWER_STRIDE = 2048, 64
# A chat template ends with so many tokens at most, which the next turn may have in another form.
_OPENING_TOKENS = 16


class Prefixes:
    """Without the engine's pool, only the sequences of one scheduler share, while they run."""

    def __init__(self, engine: Engine, room: Room, runners: Runners) -> None:
        self._engine, self._room, self._runners = engine, room, runners
        if engine.pool is not None:
            engine.keep_prefixes(room)
        self._pool: KvPool | None = engine.pool

    def scope_of(self, sequence: Sequence) -> tuple[str, int] | None:
        """A digest of all that its cache depends on besides its tokens, and the model's writes.

        None if that is not known.
        """
        if sequence.owner is None or self._runners.why_uncut():
            return None
        if sequence.is_long and self._runners.rotation.is_dynamic:
            return None
        engine, plan = self._engine, self._room.plan
        if (
            model := ("", 0) if engine.pool is None else engine.identity.read(engine.model)
        ) is None:
            return None
        form = plan and (plan.kv_format, plan.pages_cache), self._runners.native is None
        return digest([repr((VERSION, sequence.owner, sequence.is_long, form)), model[0]]), model[1]

    def should_wait(self, sequence: Sequence, running: Iterable[Sequence]) -> bool:
        """Whether another is about to compute its start. One that has done so hands it over."""
        tokens = sequence.tokens[:-1]
        others = (
            each for each in running if each.owner == sequence.owner and each.owner is not None
        )
        pairs = ((common_length(each.tokens, tokens), each) for each in others)
        common, other = max(pairs, key=lambda pair: pair[0], default=(0, None))
        if other is None or common < _FEWEST_SHARED or not self._may_share(other):
            return False
        if sequence.is_long != other.is_long or (found := self.scope_of(sequence)) is None:
            return False
        if self._engine.pool is not None and found != (other.scope, other.model_writes):
            return False
        scope, self._pool = found[0], self._pool or new_pool(self._room)
        if common < self._pool.find(scope, tokens)[1] + _FEWEST_SHARED:
            return False
        if other.computed < min(common, other.prompt_tokens):
            return True
        self._leave(other, scope)
        return False

    def resume(self, sequence: Sequence) -> None:
        """Its cache is empty, and gets as much of its tokens as has been computed before."""
        if self._pool is None or not self._is_usual(sequence):
            return
        if (found := self.scope_of(sequence)) is None:
            return
        sequence.computed, sequence.snapshots = self._pool.resume(
            sequence.cache, found[0], sequence.tokens[:-1], lambda n: self._room.reviewing(0, n, 1)
        )
        sequence.reused = min(sequence.computed, sequence.prompt_tokens)
        self._engine.note["reused_tokens"] += sequence.reused
        if self._engine.pool is not None:
            sequence.scope, sequence.model_writes = found
            if not all(snapshot.can_cut(x, sequence.most_tokens) for x in sequence.cache.layers):
                sequence.marks = _marks(sequence, self._engine.end_tokens)

    def take_snapshot(self, sequence: Sequence) -> None:
        """It has reached its next mark."""
        assert self._pool is not None
        self._runners.settle(sequence)
        taken = {sequence.computed: self._pool.snapshot(sequence.cache)}
        sequence.snapshots = thinned(sequence.snapshots | taken)
        later = [mark for mark in sequence.marks if mark > sequence.computed]
        sequence.marks = later or [sequence.computed + _ANSWER_STRIDE]

    def keep(self, sequence: Sequence) -> None:
        if sequence.scope is not None and self._is_sound(sequence):
            self._leave(sequence, sequence.scope)

    def notice_change(self, running: list[Sequence], *, is_stamped: bool) -> None:
        """A cache that two states of the model have filled is not kept, even if the first returns.

        `is_stamped` says that the native runner has seen a write, which may be a harmless one.
        """
        if self._engine.pool is None:  # The model's identity is not worth its cost for one call.
            spoiled = running if is_stamped else []
            self._pool = None if is_stamped else self._pool
        elif is_stamped or self._engine.identity.is_touched():
            spoiled = [each for each in running if each.scope and not self._is_sound(each)]
        else:
            return
        for sequence in spoiled:
            sequence.stop_sharing()

    def forget(self) -> None:
        if self._pool is not None:
            self._pool.clear()

    def _is_sound(self, sequence: Sequence) -> bool:
        return (sequence.scope, sequence.model_writes) == self.scope_of(sequence)

    def _is_usual(self, sequence: Sequence) -> bool:
        """A caller's cache may have other kinds of layers than the config gives."""
        if not sequence.is_shared:
            return True
        usual = DynamicCache(config=self._engine.model.config)
        add_looped_layers(usual, self._engine.model.config)
        return [*map(snapshot.kind, sequence.cache.layers)] == [*map(snapshot.kind, usual.layers)]

    def _may_share(self, other: Sequence) -> bool:
        if self._engine.pool is not None:
            return other.scope is not None
        layers = other.cache.layers if type(other.cache) is DynamicCache else [None]
        return all(snapshot.can_cut(layer, len(other.tokens)) for layer in layers)

    def _leave(self, sequence: Sequence, scope: str) -> None:
        assert self._pool is not None
        self._runners.settle(sequence)
        tokens = sequence.tokens[: sequence.computed]
        self._pool.keep(sequence.cache, scope, tokens, sequence.snapshots)


def _marks(sequence: Sequence, end_tokens: frozenset[int]) -> list[int]:
    """The ends of some messages, and always where a client's own copy of the answer will begin."""
    length, start = len(sequence.tokens), sequence.computed
    ends = [at + 1 for at in range(start, length - 1) if sequence.tokens[at] in end_tokens]
    last = (
        ends[-1] if ends and length - ends[-1] <= _OPENING_TOKENS else length - _OPENING_TOKENS // 2
    )
    marks = [start]
    for mark in sorted({*ends, *range(start + _PROMPT_STRIDE, last, _PROMPT_STRIDE)}):
        # The first message is what chats have in common.
        gap = _FEWEST_BETWEEN_MARKS if marks[-1] else _FEWEST_SHARED
        if mark - marks[-1] >= gap and mark < last:
            marks.append(mark)
    return [*marks[1:], last if last > start else length + _ANSWER_STRIDE]
