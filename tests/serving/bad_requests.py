"""Chat requests that are refused, each with its status and some words of its error."""

import functools

CHAT = [{"role": "user", "content": "Où est la gare?"}]
ASK = {"model": "tiny", "messages": CHAT, "max_tokens": 12}


def meeting(schema):
    return ASK | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def saying(content):
    return ASK | {"messages": [{"role": "user", "content": content}]}


def having_called(arguments):
    call = {"id": "a", "function": {"name": "f", "arguments": arguments}}
    return ASK | {"messages": [*CHAT, {"role": "assistant", "tool_calls": [call]}]}


BAD = [
    (b"{", 400, "Invalid JSON"),
    (b"\xff\xfe", 400, "Invalid JSON"),
    (b"[" * 5000, 400, "Invalid JSON"),
    ([], 400, "The body"),
    (ASK | {"messages": []}, 400, "messages"),
    (ASK | {"messages": [{"role": "king"}]}, 400, "messages.0.role"),
    (ASK | {"model": "../other"}, 404, "only the model 'tiny'"),
    (ASK | {"max_tokens": 0}, 400, "max_tokens"),
    (ASK | {"temperature": float("nan")}, 400, "temperature"),
    (ASK | {"top_p": "high"}, 400, "top_p"),
    (ASK | {"seed": 2**64}, 400, "seed"),
    (ASK | {"stop": [""]}, 400, "stop.0"),
    (ASK | {"chat_template_kwargs": {"chat_template": "Hi"}}, 400, "not permitted"),
    (ASK | {"n": 129}, 400, "n: Input should be less"),
    (ASK | {"best_of": 2}, 400, "best_of can only be 1"),
    (ASK | {"min_tokens": 5}, 400, "min_tokens can only be 0"),
    (ASK | {"guided_regex": "a+"}, 400, "guided_regex is not served"),
    (ASK | {"logit_bias": {"99999": 1}}, 400, "logit_bias"),
    (ASK | {"logit_bias": dict.fromkeys(map(str, range(2049)), 1), "n": 128}, 400, "262144 biases"),
    (ASK | {"reasoning_effort": "high"}, 400, "does not think"),
    (ASK | {"continue_final_message": True}, 400, "can be continued"),
    (ASK | {"add_generation_prompt": False}, 400, "opposite"),
    (ASK | {"tool_choice": "required"}, 400, "tool_choice"),
    (ASK | {"response_format": {"type": "yaml"}}, 400, "response_format"),
    (meeting(None), 400, "needs a schema"),
    (having_called('{"a":' * 600 + "1" + "}" * 600), 400, "recursion limit"),
    (ASK | {"grammar": "root ::= missing"}, 400, "GBNF"),
    (ASK | {"grammar": "root ::= " + "(" * 5000}, 400, "GBNF"),
    (meeting({}) | {"grammar": 'root ::= "a"'}, 400, "only one of"),
    (meeting({"$ref": "#"}), 400, "no text meets it"),
    (meeting({"$ref": "other.json"}), 400, "cannot be used"),
    (meeting({"type": "array", "uniqueItems": True}), 400, "uniqueItems"),
    (meeting(functools.reduce(lambda own, _: {"items": own}, range(70), {})), 400, "64 levels"),
    (meeting({"description": "a" * 66_000}), 400, "limit is 64"),
    (saying("\ud800"), 400, "Invalid JSON"),
    (saying([{"type": "image_url", "image_url": {"url": "cat.png"}}]), 400, "fetches nothing"),
    (saying("a" * 256), 400, "context holds 256"),
    (saying("a" * 100_000), 413, "limit of 72"),
]
