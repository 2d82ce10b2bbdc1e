"""What an answer must be, as a grammar in the model's own form. Its thinking stays free."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch_tiers.chat import markers
from torch_tiers.chat.call_rules import CallRules, Function
from torch_tiers.chat.calls import is_unmarked
from torch_tiers.chat.forms import Form
from torch_tiers.chat.prompt import Prompt
from torch_tiers.engine.grammar.matcher import Grammar
from torch_tiers.engine.grammar.rules import BLANKS, Rules, either
from torch_tiers.engine.grammar.schema import GrammarError, check_schema
from torch_tiers.engine.grammar.vocabulary import Vocabulary


@dataclass(frozen=True)
class Constraint:
    schema: Any = None
    gbnf: str | None = None
    """The answer's text meets the schema, or else this grammar."""
    functions: Sequence[Function] = ()
    """Those that it may call in place of a text."""
    must_call: bool = False
    is_parallel: bool = True
    thought_tokens: int = 0
    """Unless 0, a thought is closed after so many."""

    @property
    def binds_answer(self) -> bool:
        is_strict = any(each.is_strict for each in self.functions)
        return self.schema is not None or self.gbnf is not None or self.must_call or is_strict

    def check(self) -> None:
        """Raises `GrammarError` for a schema that is past a limit. It needs no model."""
        strict = (each.parameters for each in self.functions if each.is_strict)
        for schema in (*strict, *([] if self.schema is None else [self.schema])):
            check_schema(schema)


def grammar_for(vocabulary: Vocabulary, prompt: Prompt, constraint: Constraint) -> Grammar | None:
    """None if the answer is free."""
    if not constraint.binds_answer and not (constraint.thought_tokens and prompt.thinking):
        return None
    try:
        return _compile(vocabulary, prompt, constraint, is_exact=True)
    except GrammarError:
        if all(each.is_strict for each in constraint.functions):
            raise
    # Only a strict function's schema was promised, so another's must not fail the request.
    return _compile(vocabulary, prompt, constraint, is_exact=False)


def _compile(
    vocabulary: Vocabulary, prompt: Prompt, constraint: Constraint, is_exact: bool
) -> Grammar:
    rules = Rules(vocabulary)
    answer = rules.any_tokens()
    if constraint.binds_answer:
        answer = rules.named(either(_answers(rules, prompt.form, constraint, is_exact)))
    if ends := sorted(prompt.end_tokens):
        answer += f" <[{','.join(map(str, ends))}]>?"
    if prompt.thinking is None or (marks := prompt.form.thought) is None:
        return rules.compile(answer)
    thought = f"{rules.until(marks.close.strip(), most_tokens=constraint.thought_tokens)} {BLANKS}"
    if prompt.thinking == "open":
        return rules.compile(f"{thought} {answer}")
    opening = marks.open.strip()
    plain = answer if constraint.binds_answer else f"{rules.other_token(opening)} {answer}"
    return rules.compile(either([f"{rules.literal(opening)} {thought} {answer}", plain]))


def _answers(rules: Rules, form: Form, constraint: Constraint, is_exact: bool) -> list[str]:
    start = rules.literal(form.text_start)
    if not constraint.functions:
        return [f"{start} {_text(rules, constraint)}"]
    if form.calls is None:
        raise GrammarError(
            "This model's calls can be read, but its chat template does not show how to write one. "
            "Leave the choice of tools to the model, and make none strict."
        )
    calls = CallRules(rules, form.calls, constraint.functions, constraint.is_parallel, is_exact)
    # A template may show calls in a turn of their own, but the answer would end before that.
    heads = [form.calls.head, *(x for x in form.calls.other_heads if not rules.ends_within(x))]
    at_once = [calls.whole(head) for head in heads]
    if constraint.must_call:
        return at_once
    if constraint.schema is not None or constraint.gbnf is not None:
        return [f"{start} {_text(rules, constraint)}", *at_once]
    # No free text may spell what the parser would take for the start of a call.
    triggers = {head: _trigger(head) for head in heads if not is_unmarked(head)}
    unmarked = [_trigger(head) or "{" for head in heads if is_unmarked(head)]
    banned = sorted(set(triggers.values()))
    after_text = [
        f"{rules.until(trigger, banned, unmarked)} {calls.whole(head, after=trigger)}"
        for head, trigger in triggers.items()
        if not form.text_start
    ]
    return [f"{start} {rules.text(banned, unmarked)}", *at_once, *after_text]


def _text(rules: Rules, constraint: Constraint) -> str:
    return rules.json(constraint.schema) if constraint.gbnf is None else rules.gbnf(constraint.gbnf)


def _trigger(head: str) -> str:
    """The start of a head by which a call is known: its first tag, or else all that is fixed."""
    atoms = markers.atoms(head.strip())
    fixed = list(itertools.takewhile(lambda atom: atom not in markers.SLOTS, atoms))
    is_tag = bool(fixed) and len(fixed[0]) > 1 and fixed[0][0] in "<["
    return fixed[0] if is_tag else "".join(fixed).strip()
