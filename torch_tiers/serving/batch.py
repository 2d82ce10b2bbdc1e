"""Lays sequences out as one batch, over what a KV cache already holds. It moves nothing.

A cache has rows and columns, and only whole columns can be added or cropped. So each sequence takes
the row that shares most of its start, the attention mask hides the rest of that row, and its other
tokens go at the end of new columns.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

Row = list[int | None]
"""A token for each column, or None where the mask hides it."""

# Every later token pays for hidden columns, so there are at most so many for each that is saved.
_HIDDEN_PER_SAVED = 4


@dataclass(frozen=True)
class Cached:
    """What a cache holds, and what it allows."""

    rows: Sequence[Row] = ()
    can_crop: bool = False
    can_skip: bool = False
    """Whether the model can pass over hidden columns between a row's tokens."""
    switch_tokens: int | None = None
    """Past this length all keys are rotated in another way, as under `longrope`."""

    def suits(self, length: int) -> bool:
        """Whether its keys are those of a batch whose longest sequence has this length."""
        if self.switch_tokens is None:
            return True
        held = max(len(row) - row.count(None) for row in self.rows)
        return (held > self.switch_tokens) == (length > self.switch_tokens)


@dataclass(frozen=True)
class Arrangement:
    """Each list has an entry for each row of the batch."""

    order: list[int]
    """Which of the sequences the row holds."""
    rows: list[Row]
    sources: list[int]
    """The row of the cache that it goes on from, unless `kept_columns` is 0."""
    reused_tokens: list[int]
    kept_columns: int

    @property
    def computed_tokens(self) -> int:
        """Padding included."""
        return len(self.rows) * (len(self.rows[0]) - self.kept_columns)


def arrange(sequences: Sequence[Sequence[int]], cached: Cached, context: int) -> Arrangement:
    """Each sequence is shorter than `context`, and so are the rows."""
    longest, count = max(map(len, sequences)), len(sequences)
    if cached.rows and cached.suits(longest):
        reusing = _over(cached.rows, sequences)
        width, kept = len(reusing.rows[0]), reusing.kept_columns
        saved, hidden = longest - (width - kept), width - longest
        if (
            saved > 0
            and hidden <= min(_HIDDEN_PER_SAVED * saved, (context - longest) // 2)
            and (cached.can_crop or kept == len(cached.rows[0]))
            and (cached.can_skip or not any(map(_has_gap, reusing.rows)))
        ):
            return reusing
    rows = [_padded(tokens, longest) for tokens in sequences]
    return Arrangement(list(range(count)), rows, [0] * count, [0] * count, 0)


def _over(rows: Sequence[Row], sequences: Sequence[Sequence[int]]) -> Arrangement:
    # The last token is always computed, for its logits.
    shared = [[_shared(row, tokens[:-1]) for row in rows] for tokens in sequences]
    # A cache is copied unless each row stays where it is, so a tie goes to a row not yet taken.
    sources: dict[int, int] = {}
    for index in sorted(range(len(sequences)), key=lambda each: -max(shared[each])[0]):
        ranks = [(n, row not in sources.values()) for row, (n, _) in enumerate(shared[index])]
        sources[index] = ranks.index(max(ranks))
    order = sorted(sources, key=sources.__getitem__)
    counts, ends = zip(*(shared[index][sources[index]] for index in order), strict=True)
    tails = [sequences[index][count:] for index, count in zip(order, counts, strict=True)]
    kept, added = max(ends), max(map(len, tails))
    new_rows = [
        rows[sources[index]][:end] + _padded(tail, kept - end + added)
        for index, end, tail in zip(order, ends, tails, strict=True)
    ]
    return Arrangement(order, new_rows, [sources[index] for index in order], list(counts), kept)


def _shared(row: Row, tokens: Sequence[int]) -> tuple[int, int]:
    """How many of `tokens` the row begins with, and the column after the last of those."""
    count = end = 0
    for column, token in enumerate(row):
        if token is not None:
            if count == len(tokens) or token != tokens[count]:
                break
            count, end = count + 1, column + 1
    return count, end


def _padded(tokens: Sequence[int], width: int) -> Row:
    return [*[None] * (width - len(tokens)), *tokens]


def _has_gap(row: Row) -> bool:
    return None in row[row.count(None) :]
