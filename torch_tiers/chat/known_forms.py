"""Forms that a chat template mentions without showing them, or that its model departs from."""

from __future__ import annotations

from dataclasses import replace

import regex

from torch_tiers.chat.forms import CallForm, Envelope, Form, Tags, ThoughtForm
from torch_tiers.chat.markers import ID, INDEX, NAME

THOUGHTS = (
    ThoughtForm("<think>", "</think>"),
    ThoughtForm("[THINK]", "[/THINK]"),
    ThoughtForm("<|channel>thought\n", "<channel|>"),
    ThoughtForm("<|START_THINKING|>", "<|END_THINKING|>"),
    ThoughtForm("<|inner_prefix|>", "<|inner_suffix|>"),
)
_USUAL = Envelope("name", "arguments", f'{{"name": "{NAME}", "arguments": ')
_KIMI = f"<|tool_call_begin|>functions.{NAME}:{INDEX}<|tool_call_argument_begin|>"


def _each(head: str, tail: str, separator: str = "", **more: object) -> CallForm:
    return CallForm(head, tail + separator + head, tail, **more)  # type: ignore[arg-type]


# By the words that a template holds. The first that matches counts.
_CALLS = {
    # Qwen3.5, Qwen3-Coder
    ("<tool_call>", "<function="): _each(
        f"<tool_call>\n<function={NAME}>",
        "\n</function>\n</tool_call>",
        "\n",
        syntax="tags",
        tags=Tags("\n<parameter=", ">\n", "\n</parameter>"),
    ),
    # GLM
    ("<tool_call>", "<arg_key>"): _each(
        f"<tool_call>{NAME}",
        "</tool_call>",
        syntax="tags",
        tags=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    ),
    # Hermes, SmolLM3
    ("<tool_call>",): _each("<tool_call>\n", "\n</tool_call>", "\n", envelope=_USUAL),
    # Granite 3. The smaller ones spell another marker than the one that they are told.
    ("<|tool_call|>",): CallForm(
        "<|tool_call|>[", ", ", "]", envelope=_USUAL, other_heads=("<tool_call>[",)
    ),
    # Mistral, since and before its tokenizer 11
    ("[TOOL_CALLS]", "[ARGS]"): _each(
        f"[TOOL_CALLS]{NAME}[ARGS]", "", other_heads=(f"[TOOL_CALLS]{NAME}[CALL_ID]{ID}[ARGS]",)
    ),
    ("[TOOL_CALLS]",): CallForm("[TOOL_CALLS][", ", ", "]", envelope=_USUAL),
    # Llama 3.1 to 3.3
    ("<|start_header_id|>", '"parameters"'): CallForm(
        "", None, "", envelope=Envelope("name", "parameters", f'{{"name": "{NAME}", "parameters": ')
    ),
    # Kimi K2
    ("<|tool_calls_section_begin|>", "<|tool_call_argument_begin|>"): CallForm(
        f"<|tool_calls_section_begin|>{_KIMI}",
        f"<|tool_call_end|>{_KIMI}",
        "<|tool_call_end|><|tool_calls_section_end|>",
    ),
    # LFM2
    ("<|tool_list_start|>",): CallForm(
        f"<|tool_call_start|>[{NAME}(", f"), {NAME}(", ")]<|tool_call_end|>", "python"
    ),
}
# gpt-oss names the tool on either side of the channel, which its template shows only one of.
_HARMONY_HEADS = tuple(
    f"{start}{kind}<|message|>"
    for channel in ("<|channel|>commentary", "<|channel|>analysis")
    for start in (f"{channel} to=functions.{NAME}", f" to=functions.{NAME}{channel}")
    for kind in (" <|constrain|>json", " json", " code", "")
)


def mentioned_calls(template: str) -> CallForm | None:
    found = (form for words, form in _CALLS.items() if all(word in template for word in words))
    return next(found, None) if "tools" in template else None


def with_departures(form: Form, template: str) -> Form:
    """Adds what models are known to write, and their templates do not."""
    heads: tuple[str, ...] = ()
    if "<|channel|>analysis" in template and "<|message|>" in template:
        heads = _HARMONY_HEADS
        form = replace(form, frames=(*form.frames, "<|channel|>commentary<|message|>"))
    if (calls := form.calls) is None:
        return form
    # Mistral's models leave the id out, or write one.
    heads += (regex.sub(rf"\[CALL_ID\]{ID}", "", calls.head),)
    if calls.head == f"[TOOL_CALLS]{NAME}[ARGS]":
        heads += _CALLS["[TOOL_CALLS]", "[ARGS]"].other_heads
    others = dict.fromkeys(x for x in (*calls.other_heads, *heads) if x != calls.head)
    return replace(form, calls=replace(calls, other_heads=tuple(others)))
