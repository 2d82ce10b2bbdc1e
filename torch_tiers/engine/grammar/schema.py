"""A JSON Schema as a rule of a grammar, and the limits that keep compiling it quick and small."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from torch_tiers._base.units import KiB, format_size
from torch_tiers.errors import TiersError

MOST_BYTES, MOST_DEPTH, MOST_COMBINATIONS, MOST_REMAINDERS = 64 * KiB, 64, 1024, 10_000
# Between two of JSON's tokens. Without a bound, a model that wants to stop writes blanks for ever.
WHITESPACE = r"[ \t]|\n[ \t]{0,20}"
_OPTIONS = "x-guidance"
ANNOTATIONS = {"title", "description", "default", "examples", "$defs", "definitions", "$schema"}


class GrammarError(TiersError):
    """A schema or grammar that is malformed, past a limit, or cannot be met."""


def json_rule(schema: Any) -> str:
    """An expression in llguidance's Lark syntax, for the values that the schema admits."""
    check_schema(schema)
    # A schema's own options could lift the bound on whitespace, or have keywords ignored.
    own = {} if schema is True else schema
    return f"%json {json.dumps(own | {_OPTIONS: {'whitespace_pattern': WHITESPACE}})}"


def check_schema(schema: Any) -> None:
    """Raises `GrammarError` for one that is past a limit. It needs no model."""
    if schema is not True and not isinstance(schema, dict):
        raise GrammarError('A schema is a JSON object, such as {"type": "object"}.')
    objects = list(_objects(schema))
    check_size(json.dumps(schema, ensure_ascii=False, separators=(",", ":")), "schema")
    # The lexer has a state for each remainder, and `allOf` can multiply two moduli.
    steps = (each.get("multipleOf") for each in objects)
    moduli = [_digits(step) for step in steps if isinstance(step, (int, float))]
    if math.lcm(*moduli) > MOST_REMAINDERS:
        raise GrammarError(
            f"The digits of the schema's multipleOf values have a common multiple over "
            f"{MOST_REMAINDERS}, which is the limit. Check such numbers after the answer."
        )
    if max(map(_Merges(schema).combinations, objects), default=0) > MOST_COMBINATIONS:
        raise GrammarError(
            f"The schema's allOf, or a $ref beside other keywords, combines alternatives in over "
            f"{MOST_COMBINATIONS} ways, which is the limit. Write those parts as one."
        )


def check_size(text: str, kind: str) -> None:
    if (nbytes := len(text.encode(errors="replace"))) > MOST_BYTES:
        raise GrammarError(
            f"The {kind} has {nbytes} bytes, and the limit is {format_size(MOST_BYTES)}. "
            "Shorten it."
        )


def _objects(root: Any) -> Iterator[dict[str, Any]]:
    left = [(root, 1)]
    while left:
        value, depth = left.pop()
        if depth > MOST_DEPTH:
            raise GrammarError(
                f"The schema is nested over {MOST_DEPTH} levels deep, which is the limit. "
                "Move its inner parts to $defs."
            )
        if isinstance(value, dict):
            yield value
            value = list(value.values())
        if isinstance(value, list):
            left += [(each, depth + 1) for each in value if isinstance(each, (dict, list))]


def _digits(step: float) -> int:
    """25 for 0.25."""
    if not 0 < step < math.inf:
        raise GrammarError(f"multipleOf must be a number above 0, not {step}.")
    exact = Decimal(str(+step))  # JSON's true is an int here.
    return int(exact.scaleb(max(-int(exact.as_tuple().exponent), 0)))


class _Merges:
    """llguidance multiplies out the alternatives of schemas that one value must all meet."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._ways: dict[tuple[int, bool], int] = {}

    def combinations(self, schema: dict[str, Any]) -> int:
        if len(_listed(schema, "allOf")) > 1:
            return self._count(schema, True, 0)
        has_merge = "$ref" in schema and schema.keys() - ANNOTATIONS != {"$ref"}
        return self._count(schema, False, 0) if has_merge else 1

    def _count(self, schema: Any, with_parts: bool, depth: int) -> int:
        """`with_parts` counts those of its properties and items too."""
        if not isinstance(schema, dict):
            return 1
        if depth > MOST_DEPTH:
            return MOST_COMBINATIONS + 1
        if (key := (id(schema), with_parts)) not in self._ways:
            self._ways[key] = 1  # For a schema that refers to itself.
            count = functools.partial(self._count, with_parts=with_parts, depth=depth + 1)
            ways = math.prod(map(count, [*_listed(schema, "allOf"), referred(schema, self._root)]))
            for keyword in "anyOf", "oneOf":
                ways *= sum(map(count, _listed(schema, keyword))) or 1
            if with_parts and isinstance(named := schema.get("properties", {}), dict):
                ways *= max(map(count, [schema.get("items"), *named.values()]))
            self._ways[key] = min(ways, MOST_COMBINATIONS + 1)
        return self._ways[key]


def referred(schema: dict[str, Any], root: Any) -> Any:
    """What its `$ref` points to, or None."""
    if not isinstance(pointer := schema.get("$ref"), str):
        return None
    for key in pointer.split("/")[1:]:
        root = root.get(key) if isinstance(root, dict) else None
    return root


def _listed(schema: dict[str, Any], keyword: str) -> list[Any]:
    return own if isinstance(own := schema.get(keyword), list) else []
