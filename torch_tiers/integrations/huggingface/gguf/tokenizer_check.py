"""Proves that the tokenizer which is read from a file's keys gives the ids of the model's own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch_tiers.checkpoints.gguf.metadata import Metadata
from torch_tiers.integrations.huggingface.gguf.vocabulary import SPACE, read_tokenizer

PROBE = (
    "I'LL see 1234567 camelCase\t  x,y+=(a/b)/\n\n  Don't re\u0301sume\u0301 \u4e2d\u6587 42\r\n  "
)
"""Each known way of splitting cuts this text differently."""

_TEXTS = "", "Hello", " Hello", "\nHello ", "  a  b\n\n\nc", "\ufb01 \u00c9\u00a0\U0001f999", PROBE
_SAMPLED_TOKENS = 512


def first_difference(tokenizer: Any, metadata: Metadata, vocab_size: int) -> str | None:
    """A text that the two read differently, if one is found. `vocab_size` is the model's."""
    back = read_tokenizer(metadata)
    for text in _texts(tokenizer, back, vocab_size):
        own, found = (each(text, verbose=False)["input_ids"] for each in (tokenizer, back))
        if own != found:
            same = next((i for i, x in enumerate(own) if [x] != found[i : i + 1]), len(own))
            return text if len(text) < 40 else tokenizer.decode(own[max(same - 2, 0) : same + 3])
    return None


def _texts(tokenizer: Any, back: Any, vocab_size: int) -> Iterator[str]:
    yield from _TEXTS
    own, added = tokenizer.backend_tokenizer, tokenizer.added_tokens_decoder
    for index, token in added.items():
        # A run of spaces that the vocabulary also has is reached by merges, and not by its name.
        is_merged = SPACE in token.content and own.model.token_to_id(token.content) is not None
        if index < vocab_size and not is_merged:
            yield f"{token.content}a {token.content} b{token.content}\n{token.content}c"
    templates = tokenizer.chat_template or {}
    yield from templates.values() if isinstance(templates, dict) else [templates]
    # Where only one of the two takes whole words, they differ on a word that no merges make.
    is_alike = own.model.ignore_merges == back.backend_tokenizer.model.ignore_merges
    size = min(vocab_size, own.get_vocab_size())
    step = max(size // _SAMPLED_TOKENS, 1) if is_alike else 1
    for start in range(0, size, step * _SAMPLED_TOKENS):
        ids = range(start, min(start + step * _SAMPLED_TOKENS, size), step)
        words = [own.decode([index]) for index in ids if index not in added]
        yield from ("\n".join(words), "".join(words)) if is_alike else ["\n".join(words)]
