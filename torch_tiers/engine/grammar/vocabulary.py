"""A tokenizer as llguidance needs it: the bytes of each token."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection
from typing import Any

import llguidance
from transformers.convert_slow_tokenizer import bytes_to_unicode

from torch_tiers.engine.grammar.schema import GrammarError

# llguidance's mark of a token that no text matches. It is no byte of UTF-8.
_CONTROL = b"\xff"


class Vocabulary:
    """It encodes with the tokenizer itself. llguidance's own copy would take 100 MiB more."""

    def __init__(self, tokenizer: Any, end_tokens: Collection[int]) -> None:
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None or (spell := _spelling(backend)) is None or not end_tokens:
            raise GrammarError(
                "Constrained output needs an end token, and a tokenizer that is byte-level BPE or "
                "SentencePiece. This model has not both. Ask for the form in the prompt."
            )
        self._backend: Any = backend
        self.end_tokens = sorted(end_tokens)
        self._spell, self._added = spell, backend.get_added_tokens_decoder()
        self.controls = {
            each.content: token
            for token, each in self._added.items()
            if each.special or token in end_tokens or re.fullmatch(r"<.+>|\[.+\]", each.content)
        }
        """By its text, each token that marks something. A grammar gives it only by name."""
        self._marked = {*self.controls.values(), *end_tokens}
        count = max(len(tokenizer), max(self._marked) + 1)
        spelled = [self._for_parser(token) for token in range(count)]
        self._singles = {own[0]: token for token, own in enumerate(spelled) if len(own) == 1}
        source = _Source(spelled, self.end_tokens[0], self._encode)
        self.parser_tokenizer = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(source), eos_token=self.end_tokens
        )
        spelled.clear()  # The library has copied them, and keeps `source` alive.

    def bytes_of(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token].content.encode()
        return self._spell(self._backend.id_to_token(token) or "")

    def _for_parser(self, token: int) -> bytes:
        own = self.bytes_of(token)
        return _CONTROL + own if token in self._marked else own

    def _encode(self, text: bytes) -> list[int]:
        """Tokens of exactly these bytes, as the model has seen them in the middle of a text."""
        # SentencePiece puts a space before a text, which a line break takes upon itself.
        for lead in "", "\n":
            whole = lead + text.decode(errors="replace")
            tokens, found = self._backend.encode(whole, add_special_tokens=False).ids, b""
            start = len(tokens)
            while start and len(found) < len(text):
                start -= 1
                found = self._for_parser(tokens[start]) + found
            if found == text:
                return tokens[start:]
        return [self._singles[byte] for byte in text if byte in self._singles]


class _Source:
    """What `llguidance.TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], end: int, encode: Callable[[bytes], list[int]]) -> None:
        self.tokens, self.eos_token_id, self._encode = tokens, end, encode

    def __call__(self, text: bytes) -> list[int]:
        return self._encode(text)


def _spelling(backend: Any) -> Callable[[str], bytes] | None:
    """From a token's name to its bytes, if the decoder is of a known kind."""
    described = json.loads(backend.decoder.__getstate__()) if backend.decoder else {}
    kinds = {step.get("type") for step in described.get("decoders", [described])}
    if "ByteLevel" in kinds:
        table = {ord(letter): byte for byte, letter in bytes_to_unicode().items()}
        return lambda name: name.translate(table).encode("latin-1", errors="replace")
    return _spell_piece if kinds & {"ByteFallback", "Metaspace"} else None


def _spell_piece(name: str) -> bytes:
    if re.fullmatch(r"<0x[0-9A-F]{2}>", name):
        return bytes.fromhex(name[3:5])
    return name.replace("\u2581", " ").encode()
