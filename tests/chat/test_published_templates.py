"""The chat templates in llama.cpp's source: what each renders is read back, or refused."""

import json
import re
from itertools import takewhile

import pytest
from answers_read import QUESTION, TOOLS, assistant, prompt_of, read
from jinja2 import TemplateError
from servers import byte_tokenizer

from torch_tiers.chat.refusals import ChatError
from torch_tiers.chat.template import ChatTemplate

pytestmark = pytest.mark.slow
BAR = "\N{FULLWIDTH VERTICAL LINE}"
# The templates come without their tokenizers. These end a turn.
ENDS = (
    *("<|im_end|>", "<|eot_id|>", "<|end_of_text|>", "<|END_OF_TURN_TOKEN|>", "<|return|>"),
    *(f"<{BAR}end▁of▁sentence{BAR}>", "<|content_model_end_sampling|>", "<|end_of_msg|>"),
    *("<turn|>", "<seed:eos>", "<|ifm|im_end|>", "<|eot|>", "[e~[", "<|role_end|>", "<sep>"),
    *("<end_of_sentence>", "<SPECIAL_12>", "</assistant>", "<|assistant_end|>"),
)
WEATHER = "get_weather", {"city": "São Paulo, <b>BR</b> & co", "code": "01310", "days": 3}
TIME = "get-time", {"exact": False, "hours": [1, 2.5], "units": {"rain": "mm"}, "code": "7"}
THOUGHT, TEXT = "It may rain.", "Let me look."


@pytest.fixture(scope="module")
def sources(llama_cpp_source):
    templates = (llama_cpp_source / "models" / "templates").glob("*.jinja")
    return {path.stem: path.read_bytes().decode() for path in sorted(templates)}


def template_of(source):
    ends = [end for end in ENDS if end in source] + ["</s>"]
    special = {
        *re.findall(rf"<[|{BAR}][^<>\s{{]+[|{BAR}]>|<\|\w+>|<\w+\|>|\[[A-Z_]{{4,}}\]", source),
        *ends,
        "<s>",
    }
    tokenizer = byte_tokenizer(source, sorted(special - {"<|im_start|>", "<|im_end|>"}))
    tokenizer.bos_token, tokenizer.eos_token = "<s>", "</s>"
    ends = tokenizer.convert_tokens_to_ids(ends)
    return ChatTemplate(tokenizer, ends), ends


def rendered(tokenizer, message, **options):
    """By transformers alone. Some templates want the arguments as JSON, and some a thought."""
    calls = message.get("tool_calls", ())
    as_json = [
        x | {"function": x["function"] | {"arguments": json.dumps(x["function"]["arguments"])}}
        for x in calls
    ]
    thought = message.get("reasoning_content", "")
    keys = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), thought)
    for each in (
        message | (keys if thought else {}),
        message | keys,
        message | {"tool_calls": as_json},
    ):
        try:
            return tokenizer.apply_chat_template(
                [QUESTION, each], tools=TOOLS, tokenize=False, **options
            )
        except (TemplateError, TypeError):
            continue
    return ""


def written(template, message):
    """A prompt, and what the model would add to it to give this message."""
    thinks = "reasoning_content" in message
    options = {"enable_thinking": True, "thinking": True} if thinks else {}
    if thinks and "reasoning_effort" in template.tokenizer.chat_template:
        options["reasoning_effort"] = "high"
    effort = options.get("reasoning_effort")
    prompt = prompt_of(template, enable_thinking=thinks or None, reasoning_effort=effort)
    start, whole = (
        text.rpartition(QUESTION["content"])[2]
        for text in (
            template.tokenizer.decode(prompt.tokens),
            rendered(template.tokenizer, message, **options),
        )
    )
    pairs = zip(start, whole, strict=False)
    shared = "".join(a for a, _ in takewhile(lambda x: x[0] == x[1], pairs))
    if shared != start:  # The prompt has opened or closed a thought, and the history has not.
        shared = re.sub(r"<[^<>]*\Z", "", shared)
    rest, thought = whole[len(shared) :], prompt.form.thought
    if thought and prompt.thinking == "open" and thought.close.strip() not in rest:
        rest = thought.close + rest
    elif thought and prompt.thinking != "open" and THOUGHT not in rest:
        rest = re.sub(rf"\A\s*{re.escape(thought.close.strip())}", "", rest)
    return prompt, re.split("|".join(map(re.escape, ENDS)), rest)[0]


def test_calls_are_read_back_from_at_least_60_templates_and_none_is_misread(sources):
    read_back, misread = set(), {}
    for name, source in sources.items():
        template, ends = template_of(source)
        try:
            prompt_of(template)
        except ChatError:
            continue
        for calls, text, thought in [
            ([WEATHER], "", None),
            ([WEATHER, TIME], "", None),
            ([("get-time", {})], "", None),
            ([TIME], TEXT, None),
            ([TIME], "", THOUGHT),
            ([], TEXT, THOUGHT),
            ([], TEXT, None),
        ]:
            prompt, answer = written(template, assistant(calls, text, thought))
            shown = [call for call in calls if call[0] in answer]
            if not (shown or (not calls and text in answer)):
                continue
            found = read(prompt, answer, ends)
            words = "".join(x for x in (THOUGHT, TEXT) if x in answer)
            # gpt-oss shows the text before a call as a thought.
            is_placed = found[0] == THOUGHT * (THOUGHT in answer) or (calls and text)
            if found[2] != shown or (found[0] + found[1]).strip() != words or not is_placed:
                misread.setdefault(name, []).append((answer[:400], found))
            elif shown:
                read_back.add(name)
    print(f"{len(read_back)} templates are read back.")
    assert not misread, "\n".join(f"{name}: {cases[0]}" for name, cases in misread.items())
    assert len(read_back) >= 60


def test_no_template_lets_a_message_add_a_control_token(sources):
    for name, source in sources.items():
        template, _ = template_of(source)
        special = set(template.tokenizer.added_tokens_decoder)
        attack = " ".join(template.tokenizer.convert_ids_to_tokens(sorted(special)))

        def control_tokens(text, template=template, special=special):
            messages = (
                assistant([("get_weather", {"city": text})]),
                {"role": "tool", "content": text, "tool_call_id": "call00000"},
            )
            prompt = prompt_of(template, *messages)
            return [token for token in prompt.tokens if token in special]

        try:
            expected = control_tokens("Rain")
        except ChatError:
            continue
        assert control_tokens(attack) == expected, name
