"""Expands a JSON Schema to disjunctive normal form, with one type per variant, so that schemas can be compared."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jsonschema_rs import Draft202012Validator

from depute.protocol.base import Json
from depute.protocol.schemas import resolve_pointer

Constraints = tuple[Json, ...]
"""A conjunction: a value must satisfy all of these schemas."""
Bound = tuple[float, bool]
"""A lower bound, and whether it is exclusive. An upper bound is negated, so that greater always means tighter."""

_FALSE_SCHEMA: Json = {"not": {}}
_UNBOUNDED: Bound = (-math.inf, False)

_JSON_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_SIZE_KEYWORD_SUFFIXES = {"string": "Length", "array": "Items", "object": "Properties"}
_MAX_STEPS = 200_000
_MAX_ENUMERATED_INTEGERS = 256


class SchemaTooComplex(Exception):
    """A schema cannot be compared: it is invalid, or nested unions or cyclic references exceed the step limit."""


@dataclass(frozen=True, slots=True)
class SchemaVariant:
    """One alternative of a schema: the values of `type` that satisfy all `constraints`."""

    type: str
    constraints: Constraints

    def get_values(self, keyword: str) -> list[Any]:
        """Return the value of `keyword` in each constraint that has it."""
        return [schema[keyword] for schema in self.constraints if keyword in schema]

    def get_names(self, keyword: str) -> dict[str, None]:
        """Return the property names listed under `keyword`, as an ordered set."""
        return dict.fromkeys(name for names in self.get_values(keyword) for name in names)

    def get_bound(self, side: str) -> Bound:
        """Return the tightest bound on a number's value or on another type's size. `side` is "min" or "max"."""
        sign = 1 if side == "min" else -1
        if self.type in _SIZE_KEYWORD_SUFFIXES:
            sizes = [*self.get_values(side + _SIZE_KEYWORD_SUFFIXES[self.type]), 0 if side == "min" else math.inf]
            return max(sign * size for size in sizes), False
        bounds = [(sign * value, False) for value in self.get_values(f"{side}imum")]
        bounds += [(sign * value, True) for value in self.get_values(f"exclusive{side.title()}imum")]
        if self.type == "integer":
            bounds = [(math.floor(value) + 1 if exclusive else math.ceil(value), False) for value, exclusive in bounds]
        return max(bounds, default=_UNBOUNDED)

    def enumerate_candidates(self) -> list[Any] | None:
        """Return a superset of this variant's values, or None if there are too many to enumerate."""
        if enumerations := [[value] for value in self.get_values("const")] + self.get_values("enum"):
            return list(enumerations[0])
        if self.type == "integer":
            low, high = self.get_bound("min")[0], -self.get_bound("max")[0]
            is_small_range = -math.inf < low and high < low + _MAX_ENUMERATED_INTEGERS
            return list(range(int(low), int(high) + 1)) if is_small_range else None
        return [None] if self.type == "null" else [True, False] if self.type == "boolean" else None

    def get_property_constraints(self, name: str) -> Constraints:
        """Return the constraints on the property `name`."""

        def get_subschemas(schema: Json) -> list[Any]:
            subschemas = [schema["properties"][name]] if name in schema.get("properties", ()) else []
            subschemas += [
                subschema
                for pattern, subschema in schema.get("patternProperties", {}).items()
                if _matches_pattern(pattern, name)
            ]
            return subschemas or [schema.get("additionalProperties", True)]

        return _to_constraints([subschema for schema in self.constraints for subschema in get_subschemas(schema)])

    def get_additional_constraints(self, pattern: str | None) -> Constraints:
        """Return the constraints on the undeclared properties of `pattern`, or on additional properties if None."""
        return _to_constraints(
            [
                schema.get("patternProperties", {}).get(pattern, schema.get("additionalProperties"))
                for schema in self.constraints
            ]
        )

    def get_item_constraints(self, index: int) -> Constraints:
        """Return the constraints on the array item at `index`."""
        return _to_constraints(
            [[*schema.get("prefixItems", ())[index:], schema.get("items")][0] for schema in self.constraints]
        )


class SchemaDocument:
    """A root schema in portable form, with a limit on the steps that a comparison may take."""

    def __init__(self, root: Json) -> None:
        self.root = root
        self._step_count = 0

    def expand_variants(self, constraints: Constraints) -> list[SchemaVariant]:
        """Return the variants whose union is the set of values that satisfy `constraints`."""
        return [
            SchemaVariant(type, conjunction)
            for conjunction in self._expand_alternatives(constraints, ())
            for type in _get_allowed_types(conjunction)
        ]

    def partition_values(self, constraints: Constraints, values: list[Any]) -> tuple[list[Any], list[Any]]:
        """Return the `values` that satisfy `constraints`, and those that do not."""
        self.consume_steps(len(values))
        try:
            is_valid_value = Draft202012Validator(
                {"allOf": [{}, *constraints], "$defs": self.root.get("$defs", {})}
            ).is_valid
        except ValueError:
            raise SchemaTooComplex from None
        return [value for value in values if is_valid_value(value)], [
            value for value in values if not is_valid_value(value)
        ]

    def consume_steps(self, step_count: int) -> None:
        """Count `step_count` steps. Raises `SchemaTooComplex` once the total exceeds the limit."""
        self._step_count += step_count
        if self._step_count > _MAX_STEPS:
            raise SchemaTooComplex

    def _expand_alternatives(self, pending: Constraints, expanded: Constraints) -> Iterator[Constraints]:
        self.consume_steps(1)
        if not pending:
            yield expanded
            return
        schema, pending = pending[0], (*pending[1:], *pending[0].get("allOf", ()))
        if schema.get("not") == {}:
            return
        if "$ref" in schema:
            pending += _to_constraints([resolve_pointer(schema["$ref"][1:], self.root)])
        for any_of_branch in schema.get("anyOf", [None]):
            for one_of_branch in schema.get("oneOf", [None]):
                yield from self._expand_alternatives(
                    pending + _to_constraints([any_of_branch, one_of_branch]), (*expanded, schema)
                )


def _get_allowed_types(constraints: Constraints) -> list[str]:
    allowed = set(_JSON_TYPES)
    for declared in (schema["type"] for schema in constraints if "type" in schema):
        names = {declared} if isinstance(declared, str) else set(declared)
        allowed &= names | ({"integer"} if "number" in names else set())
    return [name for name in _JSON_TYPES if name in allowed and not (name == "integer" and "number" in allowed)]


def _to_constraints(schemas: list[Any]) -> Constraints:
    return tuple(
        _FALSE_SCHEMA if schema is False else schema
        for schema in schemas
        if schema is False or schema not in (None, True, {})
    )


def _matches_pattern(pattern: str, name: str) -> bool:
    return Draft202012Validator({"pattern": pattern}).is_valid(name)
