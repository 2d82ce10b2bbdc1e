"""A JSON Schema as a rule of a grammar, and the limits that keep compiling it quick and small."""

from __future__ import annotations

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
    moduli = [_digits(step) for step in steps if type(step) in (int, float)]
    if math.lcm(*moduli) > MOST_REMAINDERS:
        raise GrammarError(
            f"The digits of the schema's multipleOf values have a common multiple over "
            f"{MOST_REMAINDERS}, which is the limit. Check such numbers after the answer."
        )
    for members in (each["allOf"] for each in objects if isinstance(each.get("allOf"), list)):
        counts = (_alternatives(member, schema) for member in members)
        if len(members) > 1 and math.prod(counts) > MOST_COMBINATIONS:
            raise GrammarError(
                f"An allOf of the schema combines its alternatives in over {MOST_COMBINATIONS} "
                "ways, which is the limit. Merge its members into one."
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
    exact = Decimal(str(step))
    return int(exact.scaleb(max(-int(exact.as_tuple().exponent), 0)))


def _alternatives(member: Any, root: Any) -> int:
    """The most that one `anyOf` or `oneOf` has, in a member or in what that refers to."""
    most, left, seen = 1, [member], set()
    while left:
        for each in _objects(left.pop()):
            choices = (each.get(keyword) for keyword in ("anyOf", "oneOf"))
            most = max([most, *(len(own) for own in choices if isinstance(own, list))])
            if isinstance(pointer := each.get("$ref"), str) and pointer not in seen:
                seen.add(pointer)
                left.append(_referred(pointer, root))
    return most


def _referred(pointer: str, root: Any) -> Any:
    for key in pointer.split("/")[1:]:
        root = root.get(key) if isinstance(root, dict) else None
    return root
