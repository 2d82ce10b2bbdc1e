"""Reads back what a published chat template renders. It needs a tokenizer, which is made up."""

import json
import random
import re

from servers import byte_tokenizer

from torch_tiers.chat.events import Call, Text, Thought
from torch_tiers.chat.template import Chat, ChatTemplate

QUESTION = {"role": "user", "content": "Is it raining?"}
PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "code": {"type": "string", "description": "Its postal code."},
    "days": {"type": "integer", "description": "How long."},
    "exact": {"type": "boolean", "description": "Whether to round."},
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
ENDS = (
    "<|im_end|> <|eot_id|> <|end_of_text|> <｜end▁of▁sentence｜> <|END_OF_TURN_TOKEN|> <|return|> "
    "<|content_model_end_sampling|> <|end_of_msg|> <turn|> <seed:eos> <|ifm|im_end|> <|eot|> [e~[ "
    "<|role_end|> <end_of_sentence> <SPECIAL_12> </assistant> <sep> <|assistant_end|>"
).split()


def template_of(source):
    special = sorted(set(re.findall(r"<[|｜][^<>\s]+[|｜]>|\[[A-Z_]{4,}\]", source)))
    ends = [end for end in ENDS if end in source] + ["</s>"]
    tokenizer = byte_tokenizer(source, [x for x in {*special, *ends, "<s>"} if x not in BUILT_IN])
    tokenizer.bos_token, tokenizer.eos_token = (
        "<s>",
        ends[0] if "eos_token" not in source else "</s>",
    )
    return ChatTemplate(tokenizer, tokenizer.convert_tokens_to_ids(ends)), ends


BUILT_IN = "<pad>", "<|im_start|>", "<|im_end|>"


def parsed(prompt, written, seed=0):
    """The thought, the text and the calls, which arrive in pieces of any size."""
    parser, parts, sizes = prompt.parser(), [], random.Random(seed)
    while written:
        size = sizes.choice([1, 1, 2, 3, 7, 40])
        parts += parser.feed(written[:size])
        written = written[size:]
    parts += parser.feed("", is_over=True)
    thought, text = ("".join(x.text for x in parts if type(x) is kind) for kind in (Thought, Text))
    return thought, text, [(x.name, json.loads(x.arguments)) for x in parts if type(x) is Call]


def answer(calls=(), text="", thought=None):
    made = [
        {"id": f"call0000{at}", "type": "function", "function": {"name": name, "arguments": given}}
        for at, (name, given) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": text, "tool_calls": made or None}
    return message | {"reasoning_content": thought}


def prompt_of(template, *messages, **options):
    return template.prompt(Chat([QUESTION, *messages], **{"tools": TOOLS} | options))
