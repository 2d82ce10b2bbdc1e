"""Answers under 20 schemas at temperature 1.5: are they valid, and how fast beside free ones?

    python benchmarks/schemas.py [--model NAME] [--answers 200] [--json]

pydantic judges each answer that ends. Each has a free answer of the same length after it, from
the same server. That runs without drafts, so the rates show the grammar's cost and not its guesses.
"""

import argparse
import datetime
import sys
import time
import uuid
from typing import Annotated, Literal

import pydantic
from harness import Row, show
from pydantic import Field
from serving import server, user

import torch_tiers as tt


class Strict(pydantic.BaseModel, extra="forbid", strict=True):
    pass


class Cat(Strict):
    kind: Literal["cat"]
    lives: Annotated[int, Field(ge=1, le=9)]


class Dog(Strict):
    kind: Literal["dog"]
    is_good: bool


class Tree(Strict):
    value: bool
    children: Annotated[list["Tree"], Field(max_length=2)]


Word = Annotated[str, Field(max_length=12)]
FIELDS = [
    {"name": str},
    {"name": Word, "age": int},
    {"is_true": bool, "confidence": Annotated[float, Field(ge=0, le=1)]},
    {"sentiment": Literal["positive", "negative", "neutral"]},
    {"tags": Annotated[list[Word], Field(min_length=1, max_length=3)]},
    {"nickname": Word | None},
    {"maybe": (int, 0), "perhaps": (bool, False)},
    {"code": Annotated[str, Field(pattern=r"^[A-Z]{3}-[0-9]{4}$")]},
    {"day": datetime.date},
    {"id": uuid.UUID},
    {"dozens": Annotated[int, Field(multiple_of=12, ge=0, le=1200)]},
    {"offset": Annotated[int, Field(gt=-40, lt=-3)]},
    {"point": tuple[int, int]},
    {"pet": Annotated[Cat | Dog, Field(discriminator="kind")]},
    {"pets": Annotated[list[Cat | Dog], Field(max_length=2)]},
    {"tree": Tree},
    {"scores": dict[str, bool]},
    {"either": int | Word},
    {"città": Literal["Zürich", "東京", 'a "quoted" one']},
    {"summary": Annotated[str, Field(min_length=20, max_length=60)], "version": Literal[2]},
]
KINDS = [pydantic.create_model("Answer", __base__=Strict, **fields) for fields in FIELDS]


def timed(client, kind, seed, **options):
    """The choice, its tokens, and the seconds, which include compiling a schema."""
    messages = [user(f"Make up a short example as JSON, with {' and '.join(kind.model_fields)}.")]
    ask = {"model": "model", "messages": messages, "temperature": 1.5, "seed": seed}
    client.chat.completions.create(**ask, max_tokens=1)  # The prompt is then in the cache.
    start = time.perf_counter()
    answer = client.chat.completions.create(**ask, **options)
    return answer.choices[0], answer.usage.completion_tokens, time.perf_counter() - start


def is_valid(kind, text):
    try:
        kind.model_validate_json(text)
    except pydantic.ValidationError as error:
        print(f"{text!r}: {error}", file=sys.stderr)
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--answers", type=int, default=200)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()

    endless = {tt.load_tokenizer(arguments.model).eos_token_id: -100}
    verdicts, rates = [], {"bound": [0, 0.0], "free": [0, 0.0]}
    flags = ["--format", "q4", "--context", "256", "--no-speculate", "--reasoning-effort", "none"]
    with server(arguments.model, *flags) as (client, _):
        for seed in range(arguments.answers):
            kind = KINDS[seed % len(KINDS)]
            wanted = {"type": "json_schema", "json_schema": {"schema": kind.model_json_schema()}}
            choice, *bound = timed(client, kind, seed, response_format=wanted, max_tokens=96)
            _, *free = timed(client, kind, seed, logit_bias=endless, max_tokens=bound[0])
            for sums, (tokens, seconds) in zip(rates.values(), (bound, free), strict=True):
                sums[:] = sums[0] + tokens, sums[1] + seconds
            if choice.finish_reason == "stop":
                verdicts.append(is_valid(kind, choice.message.content))
    bound, free = (tokens / seconds for tokens, seconds in rates.values())
    rows = [
        Row("Valid answers", sum(verdicts), "those that ended", len(verdicts), least=1),
        Row("Under a schema, tokens/s", bound, "free", free, least=0.9),
    ]
    show(rows, arguments.json)


if __name__ == "__main__":
    main()
