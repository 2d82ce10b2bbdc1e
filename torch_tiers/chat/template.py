"""A conversation as a prompt, through the model's chat template."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

from jinja2 import TemplateError

from torch_tiers._base.efforts import EFFORTS
from torch_tiers.chat import markers
from torch_tiers.chat.calls import Tools
from torch_tiers.chat.control_tokens import ControlTokens, with_strings
from torch_tiers.chat.derivation import Derived, derive
from torch_tiers.chat.forms import Form, ThoughtForm
from torch_tiers.chat.history import Message, arranged, with_all_fields, with_tools
from torch_tiers.chat.parsers import FormParser, Parser, PlainParser, Start, TemplateParser
from torch_tiers.chat.pictures import Pictures
from torch_tiers.chat.prompt import Prompt, check_fit, hidden_tokens
from torch_tiers.chat.refusals import ChatError, TemplateRefusal
from torch_tiers.chat.tokenizing import check_text

# It has no width. A processor tokenizes by itself, so this is what parts a control token there.
_WORD_JOINER = "\u2060"


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    """As OpenAI has them, with a call's arguments as a dict.

    A `content` is a string, or a list of strings and of the bytes of pictures.
    """
    tools: Tools = ()
    documents: Sequence[Mapping[str, str]] = ()
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool = False

    @property
    def thinks(self) -> bool | None:
        """None leaves it to the template."""
        if self.enable_thinking is not None or self.reasoning_effort is None:
            return self.enable_thinking
        return self.reasoning_effort != "none"

    @property
    def pictures(self) -> list[bytes]:
        lists = (x["content"] for x in self.messages if isinstance(x.get("content"), list))
        return [part for parts in lists for part in parts if isinstance(part, bytes)]


class ChatTemplate:
    """`end_tokens` are the model's. `processor` is given for a model that takes pictures.

    template = ChatTemplate(tokenizer)
    template.prompt(Chat([{"role": "user", "content": "Hi"}]), context=2048).tokens
    """

    def __init__(
        self, tokenizer: Any, end_tokens: Collection[int] = (), processor: Any = None
    ) -> None:
        self.tokenizer = tokenizer
        self._pictures = None if processor is None else Pictures(processor)
        added = tokenizer.added_tokens_decoder
        self._special = {token.content: key for key, token in added.items() if token.special}
        known = (x for x in {*end_tokens, tokenizer.eos_token_id} - {None} if x < len(tokenizer))
        ends = (tokenizer.decode([token], clean_up_tokenization_spaces=False) for token in known)
        self._ends = [end for end in ends if end.strip()]
        self._derived = functools.cache(self._derive)
        self._control = functools.cache(self._control_tokens)

    @property
    def exists(self) -> bool:
        return bool(self.tokenizer.chat_template or (self._pictures and self._pictures.template))

    @property
    def takes_pictures(self) -> bool:
        return self._pictures is not None

    @property
    def form(self) -> Form:
        return self._derived(self._source(True, False), None).form if self.exists else Form()

    def prompt(self, chat: Chat, context: int | None = None) -> Prompt:
        """Raises `ChatError` for what the model cannot be shown, or could not answer as asked."""
        pictures = chat.pictures
        source = self._source(bool(chat.tools), bool(pictures))
        effort = chat.reasoning_effort if chat.thinks else None
        if effort not in (None, *EFFORTS):
            raise ChatError(f"The effort is one of {', '.join(EFFORTS)}.", "reasoning_effort")
        derived = self._derived(source, effort)
        self._check(chat, source, derived)
        form, control = derived.form, self._control(source, effort)
        # The plain text is counted first, so that a huge one is not rendered twice.
        render = functools.partial(self._text, chat, source, derived)
        check_text(self.tokenizer, plain := render(str), context)
        inputs = chat.messages, chat.tools, chat.documents
        text, cuts = control.rendered(lambda f: plain if f is str else render(f), inputs)
        start = _start_of(chat, text, form.thought)
        if chat.thinks is False and form.thought and not chat.continue_final_message:
            on = dataclasses.replace(chat, enable_thinking=True, reasoning_effort=None)
            if start == "thought" or self._text(on, source, derived, str) == plain:
                # The template has no switch, so the thought is over before it has begun.
                text += form.thought.open * (start != "thought") + form.thought.close
                start = "answer"
        prefill = None
        if pictures and self._pictures is not None:
            text = _WORD_JOINER.join(text[a:b] for a, b in pairwise([0, *cuts, len(text)]))
            tokens, prefill = self._pictures.prompt(text, pictures)
        else:
            tokens = control.encode(text, cuts)
        check_fit(len(tokens), context)

        form = form if chat.tools else dataclasses.replace(form, calls=None)
        parser, words = self._parser(form, derived, chat.tools, tokens, start)
        may_think = form.thought and start == "answer" and not _ends_with(text, form.thought.close)
        return Prompt(
            tokens,
            self.tokenizer,
            hidden_tokens(self.tokenizer, words),
            form,
            "open" if start == "thought" else "optional" if may_think else None,
            chat.continue_final_message,
            frozenset(self._special[token] for token in form.ends),
            parser,
            control.pieces,
            prefill,
        )

    def _source(self, has_tools: bool, has_pictures: bool) -> str:
        if has_pictures and self._pictures is None:
            raise ChatError("This model takes no pictures. Leave them out.")
        own = self._pictures and self._pictures.template
        if own and (has_pictures or not self.tokenizer.chat_template):
            return own
        if not self.tokenizer.chat_template:
            raise ChatError("This model has no chat template. Give it a text to go on from.")
        try:
            return self.tokenizer.get_chat_template(tools=[] if has_tools else None)
        except ValueError as error:
            raise ChatError("This model has several chat templates, and no default.") from error

    def _derive(self, source: str, effort: str | None) -> Derived:
        options: dict[str, Any] = {} if effort is None else {"reasoning_effort": effort}
        render = functools.partial(self._render, source, **options)
        return derive(render, source, self._special, self._ends)

    def _control_tokens(self, source: str, effort: str | None) -> ControlTokens:
        own = self._derived(source, effort).form.markers()
        return ControlTokens(self.tokenizer, "\0".join([source, *own]))

    @property
    def _response_template(self) -> dict[str, Any] | None:
        return getattr(self.tokenizer, "response_template", None)

    def _check(self, chat: Chat, source: str, derived: Derived) -> None:
        form, own_fields = derived.form, (self._response_template or {}).get("fields", {})
        if not chat.messages:
            raise ChatError("There are no messages.")
        if chat.tools and form.calls is None and "tool_calls" not in own_fields:
            raise ChatError(
                "This model's chat template has no known form of tool calls. Drop tools.", "tools"
            )
        if form.calls is not None and form.calls.envelope is None:
            for name in (tool["function"]["name"] for tool in chat.tools):
                if not re.fullmatch(markers.ANY_NAME, name):
                    message = f"The tool {name!r} needs a name of letters, digits, _, - and dots."
                    raise ChatError(message, "tools")
        if chat.documents and "documents" not in source:
            message = "This model's chat template shows no documents. Put them in a message."
            raise ChatError(message, "documents")
        can_think = form.thought or "reasoning_effort" in source or own_fields
        if chat.reasoning_effort not in (None, "none") and not can_think:
            message = "This model does not think, so its reasoning effort can only be none."
            raise ChatError(message, "reasoning_effort")
        last = chat.messages[-1]
        if chat.continue_final_message and (last["role"] != "assistant" or last.get("tool_calls")):
            message = "Only an assistant's message without calls can be continued."
            raise ChatError(message, "continue_final_message")

    def _text(self, chat: Chat, source: str, derived: Derived, mask: Callable[[str], str]) -> str:
        """`mask` is applied to all text but the template's and the form's."""
        form, habits = derived.form, derived.habits
        has_parts = self._pictures is not None and source == self._pictures.template
        messages = [_masked(message, mask, form.thought) for message in chat.messages]
        tools, documents = with_strings([chat.tools, chat.documents], mask)
        if tools and form.calls is not None and not habits.shows_tools:
            messages = with_tools(messages, tools, form.calls)
        options: dict[str, Any] = {"tools": tools or None, "documents": documents or None}
        if (thinks := chat.thinks) is not None:
            options |= {"enable_thinking": thinks, "thinking": thinks}
        if thinks and chat.reasoning_effort is not None:
            options["reasoning_effort"] = chat.reasoning_effort
        options["continue_final_message"] = chat.continue_final_message
        options["add_generation_prompt"] = not chat.continue_final_message

        def render(messages: list[Message], **more: Any) -> str:
            messages = arranged(messages, habits, form.calls)
            messages = [_with_parts(x, has_parts) for x in messages]
            return self._render(source, messages, **options | more)

        try:
            return render(messages)
        except TemplateRefusal:
            if not (tools or any(message.get("reasoning_content") for message in messages)):
                raise
        completed = [*map(with_all_fields, tools)] or None
        try:
            return render(messages, tools=completed)
        except TemplateRefusal:
            # gpt-oss's refuses calls that come with both a thought and text.
            return render([x | {"reasoning_content": None} for x in messages], tools=completed)

    def _render(self, source: str, messages: list[Message], **options: Any) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, chat_template=source, tokenize=False, **options
            )
        # A template is foreign code, and fails in these ways on what it does not expect.
        except (TemplateError, TypeError, ValueError, LookupError, RecursionError) as error:
            reason = str(error).partition("\n")[0][:300]
            raise TemplateRefusal(
                f"The model's chat template does not take these messages ({reason})."
            ) from error

    def _parser(
        self, form: Form, derived: Derived, tools: Tools, tokens: list[int], start: Start
    ) -> tuple[Callable[[], Parser], list[str]]:
        """What makes the answer's parser, and the markers that it looks for."""
        if (own := self._response_template) is not None and not (
            derived.is_proved and form.thought
        ):
            spelled = json.dumps(own, ensure_ascii=False).replace("\\", "")
            return functools.partial(TemplateParser, self.tokenizer, tokens, tools), [spelled]
        if not any(words := form.markers()):
            return PlainParser, []
        special = [token for token in self._special if token in "\0".join(words)]
        return functools.partial(FormParser, form, tools, special, start), words


def _masked(message: Message, mask: Callable[[str], str], thought: ThoughtForm | None) -> Message:
    """Neighbouring texts become one. An answer may keep a thought in its text."""
    content = message.get("content")
    if isinstance(content, list):
        runs = ((kind, list(run)) for kind, run in groupby(content, type))
        parts = [x for kind, run in runs for x in (["\n".join(run)] if kind is str else run)]
        content = parts if bytes in map(type, parts) else "".join(parts)
    masked = with_strings(message | {"content": content or ""}, mask)
    if thought and message["role"] == "assistant" and isinstance(masked["content"], str):
        tags = [marker.strip() for marker in (thought.open, thought.close)]
        # A marker of several tokens may hold the start of a turn.
        for tag in tags if all(len(markers.atoms(tag)) == 1 for tag in tags) else ():
            masked["content"] = masked["content"].replace(mask(tag), tag)
    return masked


def _with_parts(message: Message, is_always: bool) -> Message:
    """A processor's template takes a list of typed parts."""
    content = message["content"]
    if isinstance(content, str) and not is_always:
        return message
    parts = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
        for part in ([content] if isinstance(content, str) else content)
    ]
    return message | {"content": parts}


def _start_of(chat: Chat, text: str, thought: ThoughtForm | None) -> Start:
    if not chat.continue_final_message:
        return "thought" if thought and _ends_with(text, thought.open) else "answer"
    written = _masked(chat.messages[-1], str, None)["content"]
    if thought is None or not isinstance(written, str):
        return "text"
    is_open = written.lstrip().startswith(thought.open.strip())
    return "thought" if is_open and thought.close.strip() not in written else "text"


def _ends_with(text: str, marker: str) -> bool:
    return text.rstrip().endswith(marker.strip())
