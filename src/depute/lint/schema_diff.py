"""Finds the incompatibilities between two versions of a JSON Schema.

The schemas are compatible if the reader's accepts every value that the writer's allows. For arguments, the old schema
is the writer's and the new one is the reader's. For results, the roles are reversed.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from textwrap import shorten
from typing import Any

from depute.lint.schema_variants import Constraints, SchemaDocument, SchemaTooComplex, SchemaVariant
from depute.protocol.base import Json
from depute.protocol.schemas import transform_schema

_ANNOTATION_KEYWORDS = ("title", "description", "examples", "default", "deprecated")
_INCOMPARABLE_KEYWORDS = {
    "string": ("pattern",),
    "array": ("contains", "minContains", "maxContains", "unevaluatedItems"),
    "object": ("dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}
_CONDITIONAL_KEYWORDS = ("not", "if", "then", "else")
"""For these and `_INCOMPARABLE_KEYWORDS`, a change is detectable, but whether it is stricter is not."""
_SIZE_PHRASES = {"string": "of length ", "array": "of length ", "object": "of size "}
_PROPERTY_NAME_SCHEMA: Json = {"type": "string"}
_TYPE_PROMOTION = ("integer", "number")
"""A writer type, and a different reader type that accepts all of its values."""
_MAX_NESTED_CHANGES = 100
"""Prevents exponential growth: a definition that is referenced twice per level doubles its changes per level."""


@dataclass(frozen=True, slots=True)
class SchemaChange:
    """An incompatibility at `path` in the arguments or the result. `code` is its lint code."""

    code: str
    description: str
    path: str = ""
    is_result: bool = False

    @property
    def message(self) -> str:
        """The change as a complete sentence."""
        if self.is_result:
            return f"The result{self.path and f' at `{self.path}`'} {self.description}."
        return f"The argument `{self.path}` {self.description}." if self.path else f"The input {self.description}."


def compare_schemas(old: Json, new: Json, *, is_result: bool) -> list[SchemaChange]:
    """Return the changes from `old` to `new` that break callers. Both schemas must be in portable form."""
    writer, reader = (new, old) if is_result else (old, new)
    try:
        changes = _SchemaComparator(SchemaDocument(writer), SchemaDocument(reader), is_result).compare_constraints(
            (writer,), (reader,)
        )
    except SchemaTooComplex, RecursionError:
        changes = [SchemaChange("rule-changed", "has changed, and is too complex to compare")]
    return [replace(change, path=change.path.removeprefix("."), is_result=is_result) for change in changes]


class _SchemaComparator:
    def __init__(self, writer: SchemaDocument, reader: SchemaDocument, is_result: bool) -> None:
        self._writer, self._reader, self._is_result = writer, reader, is_result
        self._cache: dict[tuple[tuple[int, ...], ...], list[SchemaChange]] = {}

    def compare_constraints(self, written: Constraints, accepted: Constraints) -> list[SchemaChange]:
        key = tuple(map(id, written)), tuple(map(id, accepted))
        if accepted and key not in self._cache:
            self._cache[key] = []  # terminates the recursion when a schema references itself
            self._cache[key] = list(dict.fromkeys(self._compare_unions(written, accepted)))
        return self._cache.get(key, [])

    def _compare_unions(self, written: Constraints, accepted: Constraints) -> Iterator[SchemaChange]:
        reader_variants = self._reader.expand_variants(accepted)
        rejected_types, values = [], []
        for variant in self._writer.expand_variants(written):
            self._writer.consume_steps(len(reader_variants))
            compatible_variants = [
                other
                for other in reader_variants
                if other.type == variant.type or (variant.type, other.type) == _TYPE_PROMOTION
            ]
            if (candidates := variant.enumerate_candidates()) is not None:
                valid_values, _ = self._writer.partition_values(
                    ({"type": variant.type}, *variant.constraints), candidates
                )
                values += self._reader.partition_values(accepted, valid_values)[1]
            elif compatible_variants:
                yield from min((list(self._compare_variants(variant, other)) for other in compatible_variants), key=len)
            else:
                rejected_types.append(
                    "a fraction"
                    if variant.type == "number" and _has_integer_variant(reader_variants)
                    else _add_article(variant.type)
                )
        if not reader_variants and (rejected_types or values):
            yield self._create_breaking_change(
                "is no longer allowed", "is new, where the old schema allowed nothing more"
            )
        elif rejected := _join_alternatives([*rejected_types, *map(_format_value, values)]):
            yield self._create_breaking_change(f"can no longer be {rejected}", f"can now be {rejected}")

    def _compare_variants(self, written: SchemaVariant, accepted: SchemaVariant) -> Iterator[SchemaChange]:
        if accepted.get_values("enum") or accepted.get_values("const"):
            values = _join_alternatives([_format_value(value) for value in accepted.enumerate_candidates() or ()])
            yield self._create_constraint_change(f"one of {values}")
            return
        for side, sign, phrases in (("min", 1, ("at least", "above")), ("max", -1, ("at most", "below"))):
            if (bound := accepted.get_bound(side)) > written.get_bound(side):
                yield self._create_constraint_change(
                    f"{_SIZE_PHRASES.get(accepted.type, '')}{phrases[bound[1]]} {sign * bound[0]}"
                )
        for keyword in (*_INCOMPARABLE_KEYWORDS.get(accepted.type, ()), *_CONDITIONAL_KEYWORDS):
            writer_rules = [_strip_annotations({keyword: value}) for value in written.get_values(keyword)]
            if all(_strip_annotations({keyword: value}) in writer_rules for value in accepted.get_values(keyword)):
                continue
            if writer_rules:
                yield SchemaChange("rule-changed", f"has a different `{keyword}`")
            else:
                yield self._create_breaking_change(f"has a new `{keyword}`", f"no longer has `{keyword}`")
        match accepted.type:
            case "object":
                yield from self._compare_objects(written, accepted)
            case "array":
                yield from self._compare_arrays(written, accepted)
            case "string":
                formats = (name for name in accepted.get_values("format") if name not in written.get_values("format"))
                yield from (self._create_constraint_change(f"in the format `{name}`") for name in formats)
            case _:
                multiples = [
                    Fraction(str(value))
                    for value in written.get_values("multipleOf") + [1] * (written.type == "integer")
                ]
                for divisor in accepted.get_values("multipleOf"):
                    if all(multiple % Fraction(str(divisor)) for multiple in multiples):
                        yield self._create_constraint_change(f"a multiple of {divisor}")

    def _compare_objects(self, written: SchemaVariant, accepted: SchemaVariant) -> Iterator[SchemaChange]:
        writer_names, reader_names = written.get_names("properties"), accepted.get_names("properties")
        old, new = (reader_names, writer_names) if self._is_result else (writer_names, reader_names)
        writer_required, reader_required = written.get_names("required"), accepted.get_names("required")
        # A model that became an open map still accepts its old fields.
        is_map = not (self._is_result or new) and False not in accepted.get_values("additionalProperties")
        for name in writer_names | reader_names | reader_required:
            if name in old and name not in new and not is_map:
                yield SchemaChange("field-removed", "was removed", f".{name}")
                continue
            field = written.get_property_constraints(name)
            if name in reader_required and name not in writer_required:
                if not self._is_result:
                    yield SchemaChange("field-required", "is now required", f".{name}")
                elif not any("default" in schema for schema in field):  # pydantic always serializes a default
                    yield SchemaChange("result-widened", "can now be missing", f".{name}")
            if name in writer_names or field:  # an undeclared field is assumed never to be sent
                yield from _prefix_paths(
                    f".{name}", self.compare_constraints(field, accepted.get_property_constraints(name))
                )
        for pattern in (None, *(written.get_names("patternProperties") | accepted.get_names("patternProperties"))):
            yield from _prefix_paths(
                ".*",
                self.compare_constraints(
                    written.get_additional_constraints(pattern), accepted.get_additional_constraints(pattern)
                ),
            )
        if name_constraints := accepted.get_values("propertyNames"):
            yield from _prefix_paths(
                ".(key)",
                self.compare_constraints(
                    (_PROPERTY_NAME_SCHEMA, *written.get_values("propertyNames")), tuple(name_constraints)
                ),
            )

    def _compare_arrays(self, written: SchemaVariant, accepted: SchemaVariant) -> Iterator[SchemaChange]:
        if any(accepted.get_values("uniqueItems")) and not any(written.get_values("uniqueItems")):
            yield self._create_constraint_change("free of duplicates")
        prefix_length = max(map(len, written.get_values("prefixItems") + accepted.get_values("prefixItems")), default=0)
        for index in range(int(min(prefix_length + 1, -written.get_bound("max")[0]))):
            yield from _prefix_paths(
                f"[{index}]" if index < prefix_length else "[]",
                self.compare_constraints(written.get_item_constraints(index), accepted.get_item_constraints(index)),
            )

    def _create_breaking_change(self, input_description: str, result_description: str) -> SchemaChange:
        return (
            SchemaChange("result-widened", result_description)
            if self._is_result
            else SchemaChange("input-narrowed", input_description)
        )

    def _create_constraint_change(self, constraint: str) -> SchemaChange:
        return self._create_breaking_change(f"must now be {constraint}", f"is no longer guaranteed to be {constraint}")


def _prefix_paths(prefix: str, changes: list[SchemaChange]) -> Iterator[SchemaChange]:
    return (replace(change, path=prefix + change.path) for change in changes[:_MAX_NESTED_CHANGES])


def _has_integer_variant(variants: list[SchemaVariant]) -> bool:
    return any(variant.type == "integer" for variant in variants)


def _strip_annotations(rule: Json) -> Any:
    return transform_schema(
        rule, lambda node: {key: value for key, value in node.items() if key not in _ANNOTATION_KEYWORDS}
    )


def _add_article(type: str) -> str:
    return f"an {type}" if type[0] in "aio" else f"a {type}"


def _format_value(value: Any) -> str:
    return shorten(json.dumps(value, ensure_ascii=False), 60, placeholder="...")


def _join_alternatives(texts: list[str]) -> str:
    texts = list(dict.fromkeys(texts))
    if len(texts) > 6:
        texts = [*texts[:5], f"{len(texts) - 5} more"]
    return " or ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))
