"""Tool calls as rules of a grammar, for each way in which models write arguments."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from torch_tiers.chat.forms import CallForm, Tags
from torch_tiers.engine.grammar.rules import NOTHING, Rules, either
from torch_tiers.engine.grammar.schema import ANNOTATIONS, GrammarError, check_schema, referred

_ANY_OBJECT = {"type": "object"}
_OF_OBJECTS = {"type", "properties", "required", "additionalProperties"}
_SCALARS = "integer", "number", "boolean", "null"
_MOST_LEVELS = 16


@dataclass(frozen=True)
class Function:
    name: str
    parameters: dict[str, Any]
    is_strict: bool = False

    @classmethod
    def of(cls, described: dict[str, Any]) -> Function:
        """From the `function` of one of OpenAI's tools. Without parameters it takes none."""
        none = {"properties": {}, "additionalProperties": False}
        parameters = _ANY_OBJECT | (described.get("parameters") or none)
        return cls(described["name"], parameters, bool(described.get("strict")))


class CallRules:
    def __init__(
        self,
        rules: Rules,
        calls: CallForm,
        functions: Sequence[Function],
        is_parallel: bool,
        is_exact: bool,
    ) -> None:
        """Without `is_exact`, only the strict functions are held to all of their schemas."""
        self._rules, self._calls = rules, calls
        self._is_parallel = is_parallel and calls.is_parallel
        self._arguments = {
            each.name: _Arguments(rules, calls, each, is_exact or each.is_strict).rule()
            for each in functions
        }

    def whole(self, head: str, after: str = "") -> str:
        """One call or more, from this head. `after` is its start, if that is written already."""
        calls = dataclasses.replace(self._calls, head=head)
        literal, pairs = self._rules.literal, self._arguments.items()
        first = either(
            f"{literal(_without(after, calls.first(name)))} {own}" for name, own in pairs
        )
        return f"{first} {self._rest}"

    @functools.cached_property
    def _rest(self) -> str:
        calls, literal, pairs = self._calls, self._rules.literal, self._arguments.items()
        later = either(f"{literal(calls.next(name, 1))} {own}" for name, own in pairs)
        return self._rules.named(f"{later}* " * self._is_parallel + literal(calls.last.rstrip()))


class _Arguments:
    """llguidance writes JSON. Of other syntaxes, it gets the parts that are JSON."""

    def __init__(self, rules: Rules, calls: CallForm, function: Function, is_exact: bool) -> None:
        self._rules, self._calls, self._is_exact = rules, calls, is_exact
        self._name, self._root = function.name, function.parameters
        self._shared = {k: v for k, v in self._root.items() if k in ("$defs", "definitions")}
        self._bare_rules: dict[tuple[int, int], str] = {}

    def rule(self) -> str:
        if (syntax := self._calls.syntax) == "json":
            return self._rules.json(self._root if self._is_exact else _ANY_OBJECT)
        check_schema(self._root)
        if syntax == "bare":
            return self._bare(self._root, 0)
        tags = self._calls.tags
        members = [
            (self._tagged(tags, key, own) if tags else self._keyword(key, own), is_required)
            for key, own, is_required in self._properties(self._resolved(self._root))
        ]
        return self._series(members, tags.separator if tags else ", ")

    def _keyword(self, key: str, schema: Any) -> str:
        return f"{self._rules.literal(f'{key}=')} {self._json(schema)}"

    def _tagged(self, tags: Tags, key: str, schema: Any) -> str:
        rules, choices = self._rules, []
        for own in self._branches(schema):
            before, after = tags.around(key, own["type"])
            if own["type"] == "string":
                choices.append(f"{rules.literal(before)} {self._raw_string(own, after)}")
            else:
                choices.append(f"{rules.literal(before)} {self._json(own)} {rules.literal(after)}")
        return either(choices)

    def _bare(self, schema: Any, level: int) -> str:
        """JSON with no quotes around keys, and the form's own around strings."""
        if (key := (id(schema), level)) not in self._bare_rules:
            # A schema may refer to itself, so the deepest level has nothing with parts.
            branches = [
                own
                for own in self._branches(schema)
                if level < _MOST_LEVELS or own["type"] not in ("object", "array")
            ]
            choices = [self._bare_value(own, level + 1) for own in branches]
            self._bare_rules[key] = self._rules.named(either(choices or ['"{}"']))
        return self._bare_rules[key]

    def _bare_value(self, schema: dict[str, Any], level: int) -> str:
        literal, quote = self._rules.literal, self._calls.quote
        if schema["type"] == "string":
            return f"{literal(quote)} {self._raw_string(schema, quote)}"
        if schema["type"] == "array":
            self._refuse_others(schema, {"type", "items"})
            item = self._bare(schema.get("items", True), level)
            return f'"[" ({item} ("," {item})*)? "]"'
        if schema["type"] == "object":
            members = [
                (f"{literal(f'{key}:')} {self._bare(own, level)}", is_required)
                for key, own, is_required in self._properties(schema)
            ]
            return f'"{{" {self._series(members, ",")} "}}"'
        return self._json(schema)

    def _raw_string(self, schema: dict[str, Any], closer: str) -> str:
        self._refuse_others(schema, {"type", "enum"})
        if "enum" in schema:
            return either(self._rules.literal(each + closer) for each in schema["enum"])
        return self._rules.until(closer.lstrip() or closer)

    def _json(self, schema: Any) -> str:
        own = schema if isinstance(schema, dict) else {}
        if not self._is_exact:
            return self._rules.json({"type": own["type"]} if "type" in own else {})
        if '"$ref"' in json.dumps(own):
            own = own | self._shared
        if '"$ref": "#"' in json.dumps(own):
            self._refuse("a $ref to the whole")
        return self._rules.json(own)

    def _series(self, members: list[tuple[str, bool]], separator: str) -> str:
        """In their order, with the separator between any two that are there."""
        rules = self._rules
        from_start = after_another = NOTHING
        for member, is_required in reversed(members):
            here = f"{rules.named(member)} {after_another}"
            later = f"{rules.literal(separator)} {here}"
            from_start = rules.named(here if is_required else either([here, from_start]))
            after_another = rules.named(later if is_required else either([later, after_another]))
        return from_start

    def _properties(self, schema: dict[str, Any]) -> list[tuple[str, Any, bool]]:
        self._refuse_others(schema, _OF_OBJECTS)
        named, required = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(named, dict) and _are_strings(required)):
            self._refuse("properties or required in a wrong shape")
        keys = dict.fromkeys([*named, *required])
        return [(key, named.get(key, True), key in required) for key in keys]

    def _branches(self, schema: Any, level: int = 0) -> list[dict[str, Any]]:
        """Schemas of one type each, which admit only what this one does."""
        schema = self._resolved(schema)
        if isinstance(choices := schema.get("anyOf"), list) and choices and level < 2:
            self._refuse_others(schema, {"anyOf"})
            return [own for each in choices for own in self._branches(each, level + 1)]
        if "const" in schema:
            schema = {k: v for k, v in schema.items() if k != "const"} | {"enum": [schema["const"]]}
        kinds = schema.get("type", ["string", *_SCALARS[1:]])
        kinds = [kinds] if isinstance(kinds, str) else kinds
        if not _are_strings(kinds) or not isinstance(values := schema.get("enum", []), list):
            self._refuse("a type or an enum in a wrong shape")
        self._rules.count_part(len(kinds) * len(json.dumps(schema)))
        found = [schema | {"type": kind} for kind in kinds]
        for own in found if "enum" in schema else ():
            own["enum"] = [x for x in values if isinstance(x, str) == (own["type"] == "string")]
        return [own for own in found if own.get("enum", True)] or self._refuse("no value to write")

    def _resolved(self, schema: Any) -> dict[str, Any]:
        for _ in range(_MOST_LEVELS):
            if schema is True:
                return {}
            if not isinstance(schema, dict):
                break
            if "$ref" not in schema:
                return schema
            self._refuse_others(schema, {"$ref"})
            schema = referred(schema, self._root)
        return self._refuse("a part that is no schema")

    def _refuse_others(self, schema: dict[str, Any], known: set[str]) -> None:
        if self._is_exact and (others := schema.keys() - known - ANNOTATIONS):
            self._refuse(min(others)[:100])

    def _refuse(self, what: str) -> NoReturn:
        raise GrammarError(
            f"The parameters of {self._name} have {what}, which cannot be kept in this model's "
            "form of calls. Take that out, or do not make the tool strict."
        )


def _without(start: str, text: str) -> str:
    return text.lstrip().removeprefix(start) if start else text


def _are_strings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)
