"""What a pass over some tokens costs, and so how many tokens of a prompt go at once."""

from __future__ import annotations

from dataclasses import dataclass

from torch_tiers._base.units import round_up
from torch_tiers.kernels.kv_layout import TILE_TOKENS

# Both count the whole batch. Below the first the products slow down; past the second none gains.
_LEAST_TOKENS = 128
_MOST_TOKENS = 2048
# A mask has a flag for each pair of tokens, and is made from two or three like it.
_MASK_BYTES_PER_PAIR = 3


def chunk_range(batch: int) -> range:
    """The lengths that a chunk may have."""
    least, most = (round_up(-(-n // batch), TILE_TOKENS) for n in (_LEAST_TOKENS, _MOST_TOKENS))
    return range(least, most + 1, TILE_TOKENS)


def scored_tokens(batch: int) -> int:
    """For how many tokens of each sample a budget holds the logits and their loss."""
    return max(_LEAST_TOKENS // batch, 1)


@dataclass(frozen=True)
class ChunkCosts:
    """A language model's activations at the end of its context, measured at two sizes of chunk."""

    batch: int
    context: int
    small: tuple[int, int]
    """The tokens of the whole batch, and their bytes."""
    large: tuple[int, int]
    least_bytes: int = 0
    """What choosing the next token takes."""

    @property
    def scored_rows(self) -> int:
        """The tokens of the whole batch whose logits are planned for."""
        return self.batch * min(scored_tokens(self.batch), self.context)

    def activation_bytes(self, batch: int, tokens: int, length: int) -> int:
        """For `tokens` in each sample, which make the cache `length` long."""
        (few, few_bytes), (many, many_bytes), count = self.small, self.large, batch * tokens
        if count > many:
            nbytes = many_bytes * count // many
        elif many > few:
            nbytes = few_bytes + (many_bytes - few_bytes) * (count - few) // (many - few)
        else:
            nbytes = few_bytes
        mask_bytes = count * max(length - self.context, 0) * _MASK_BYTES_PER_PAIR
        return max(nbytes + mask_bytes, self.least_bytes)

    def chunk_tokens(self, batch: int, tokens: int, length: int, room_bytes: int) -> int:
        """The length of about equal chunks that fit in `room_bytes`, or else the least length."""
        sizes = chunk_range(batch)
        if tokens <= sizes[0]:
            return tokens
        fitting = (
            n for n in reversed(sizes) if self.activation_bytes(batch, n, length) <= room_bytes
        )
        count = -(-tokens // next(fitting, sizes[0]))
        return min(round_up(-(-tokens // count), TILE_TOKENS), tokens)
