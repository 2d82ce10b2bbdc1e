"""Answers that are written out by a test, and read as a model's would be."""

import json
from types import SimpleNamespace

from servers import byte_tokenizer

from torch_tiers.chat.events import Call, Text, Thought
from torch_tiers.chat.reply import Reply
from torch_tiers.chat.template import Chat, ChatTemplate

QUESTION = {"role": "user", "content": "Is it raining?"}
_TYPES = {"city": "string", "code": "string", "days": "integer", "exact": "boolean"}
PROPERTIES = {key: {"type": kind, "description": "A value."} for key, kind in _TYPES.items()} | {
    "hours": {"type": "array", "description": "When.", "items": {"type": "number"}},
    "units": {"type": "object", "description": "By quantity.", "properties": {}},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Looks it up.",
            "parameters": {"type": "object", "properties": PROPERTIES, "required": []},
        },
    }
    for name in ("get_weather", "get-time")
]


def chatml(answer, before="{{ tools | tojson if tools }}", opening=""):
    """A template in which `answer` renders the assistant's message `m`."""
    return (
        before + "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\n' }}"
        "{% if m.role == 'assistant' %}" + answer + "{% else %}{{ m.content }}{% endif %}"
        "<|im_end|>{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}" + opening + "{% endif %}"
    )


def template_of(source, special=()):
    return ChatTemplate(byte_tokenizer(source, special))


def prompt_of(template, *messages, **options):
    return template.prompt(Chat([QUESTION, *messages], **{"tools": TOOLS} | options))


def text_of(prompt):
    return prompt.tokenizer.decode(prompt.tokens)


def assistant(calls=(), text="", thought=None):
    made = [
        {"id": f"call0000{at}", "type": "function", "function": {"name": name, "arguments": given}}
        for at, (name, given) in enumerate(calls)
    ]
    more = {"tool_calls": made, "reasoning_content": thought}
    return {"role": "assistant", "content": text} | {k: v for k, v in more.items() if v}


def events_of(prompt, written, ends=(), **options):
    """A token at a time, and then the tokenizer's end token."""
    tokenizer, events = prompt.tokenizer, []
    model = SimpleNamespace(generation_config=SimpleNamespace(stop_strings=None))
    engine = SimpleNamespace(end_tokens=frozenset([tokenizer.eos_token_id, *ends]), model=model)
    reply = Reply(engine, prompt, 10**6, events.append, **options)
    tokens = [*tokenizer.encode(written, add_special_tokens=False), tokenizer.eos_token_id]
    assert any(map(reply.add, tokens))
    reply.end(None)
    assert events[-1].error is None
    return events


def joined(parts):
    """The thought, the text and the calls."""
    thought, text = ("".join(x.text for x in parts if type(x) is kind) for kind in (Thought, Text))
    return thought, text, [(x.name, json.loads(x.arguments)) for x in parts if type(x) is Call]


def read(prompt, written, ends=()):
    return joined(events_of(prompt, written, ends))
