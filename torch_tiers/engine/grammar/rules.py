"""Writes a grammar in llguidance's Lark syntax. Its methods give expressions for rules."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

from llguidance.gbnf_to_lark import gbnf_to_lark

from torch_tiers._base.units import MiB, format_size
from torch_tiers.engine.grammar.matcher import Grammar
from torch_tiers.engine.grammar.schema import GrammarError, check_size, json_rule
from torch_tiers.engine.grammar.vocabulary import Vocabulary

NOTHING = '""'
BLANKS = r"/[ \n]{1,2}/?"
_ANY_TEXT = "(?s:.*)"
# Over all tools of a request. References let a small schema stand for a huge grammar.
MOST_PARTS, MOST_SCHEMA_BYTES = 20_000, 2 * MiB


class Rules:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._others: dict[str, str] = {}
        self._parts_count = self._schema_bytes = 0

    def count_part(self, schema_bytes: int) -> None:
        """Raises `GrammarError` once the grammar has grown past its limits."""
        self._parts_count += 1
        self._schema_bytes += schema_bytes
        if self._parts_count > MOST_PARTS or self._schema_bytes > MOST_SCHEMA_BYTES:
            raise GrammarError(
                f"With their references written out, the schemas have over {MOST_PARTS} parts or "
                f"{format_size(MOST_SCHEMA_BYTES)}, which is the limit. Send fewer or smaller ones."
            )

    def compile(self, start: str) -> Grammar:
        return Grammar(
            self._vocabulary, "\n".join([f"start: {start}", *self._lines]), **self._others
        )

    def named(self, body: str, options: str = "", *, is_lexeme: bool = False) -> str:
        """What is used more than once is then compiled once."""
        if (body, options) not in self._names:
            name = self._names[body, options] = f"{'L' if is_lexeme else 'r'}{len(self._lines)}"
            self.define(name + options, body)
        return self._names[body, options]

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def json(self, schema: Any) -> str:
        self.count_part(len(rule := json_rule(schema)))
        return self.named(rule)

    def gbnf(self, text: str) -> str:
        """A grammar in llama.cpp's notation."""
        check_size(text, "grammar")
        try:
            self._others[name := f"g{len(self._others)}"] = gbnf_to_lark(text)
        # The converter raises plain `Exception` for a missing rule, and others for odd input.
        except Exception as error:
            why = str(error).partition("\n")[0][:300]
            raise GrammarError(f"The grammar is not valid GBNF: {why}") from error
        return f"@{name}"

    def literal(self, text: str) -> str:
        """The names of control tokens in it stand for those."""
        controls = self._vocabulary.controls
        parts = (
            f"<[{controls[part]}]>" if part in controls else json.dumps(part, ensure_ascii=False)
            for part in self._parts(text)
        )
        return " ".join(parts) or NOTHING

    def text(self, without: Iterable[str] = (), not_starting: Iterable[str] = ()) -> str:
        """Any text, with no control token, in which none of `without` is spelled out."""
        banned = [f"{_ANY_TEXT}{_escaped(each)}{_ANY_TEXT}" for each in without if each]
        banned += [rf"\s*{_escaped(each)}{_ANY_TEXT}" for each in not_starting]
        body = " & ".join([f"/{_ANY_TEXT}/", *(f"~/{each}/" for each in banned)])
        return self.named(body, is_lexeme=True)

    def until(
        self,
        marker: str,
        without: Iterable[str] = (),
        not_starting: Iterable[str] = (),
        most_tokens: int = 0,
    ) -> str:
        """Any text, and then the marker. After `most_tokens` of text, that is forced."""
        first, *rest = self._parts(marker)
        if most_tokens or first in self._vocabulary.controls:
            limit = f"[max_tokens={most_tokens}]" if most_tokens else ""
            text = self.text([first, *without], not_starting)
            return f"{self.named(text, limit)} {self.literal(marker)}"
        text = self.text((each for each in without if each not in first), not_starting)
        head = self.named(f"{text} {self.literal(first)}", "[lazy]")
        return f"{head} {self.literal(''.join(rest))}"

    def ends_within(self, text: str) -> bool:
        tokens = map(self._vocabulary.controls.get, self._parts(text))
        return any(token in self._vocabulary.end_tokens for token in tokens)

    def any_tokens(self) -> str:
        return f"{self.other_token()}*"

    def other_token(self, marker: str = "") -> str:
        """Any that neither ends the answer nor is the control token with which `marker` begins."""
        controls = self._vocabulary.controls
        starts = [controls[part] for part in self._parts(marker)[:1] if part in controls]
        return f"<[^{','.join(map(str, sorted({*starts, *self._vocabulary.end_tokens})))}]>"

    def _parts(self, text: str) -> list[str]:
        found = sorted((name for name in self._vocabulary.controls if name in text), key=len)
        parts = re.split(f"({'|'.join(map(re.escape, found[::-1]))})", text) if found else [text]
        return [part for part in parts if part]


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


def _escaped(text: str) -> str:
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)
