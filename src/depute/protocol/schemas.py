"""Traverses a JSON Schema, and measures its size with references inlined."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from depute.protocol.base import Json

REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")

_DATA_KEYWORDS = ("const", "default", "enum", "examples", "dependentRequired")
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")
_MAX_MEASURED_DEPTH = 200


def transform_schema(schema: Any, transform: Callable[[Json], Json]) -> Any:
    """Return a copy of `schema` with `transform` applied to every subschema, innermost first."""
    if isinstance(schema, list):
        return [transform_schema(item, transform) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result: Json = {}
    for key, value in schema.items():
        if key in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            result[key] = {name: transform_schema(subschema, transform) for name, subschema in value.items()}
        else:
            result[key] = value if key in _DATA_KEYWORDS else transform_schema(value, transform)
    return transform(result)


def resolve_pointer(pointer: str, document: Any) -> Any:
    """Return the value in `document` at a JSON Pointer in URL fragment form, or None if there is none."""
    for segment in unquote(pointer).split("/")[1:]:
        if isinstance(document, list):
            document = (
                document[int(segment)]
                if segment.isdecimal() and len(segment) < 9 and int(segment) < len(document)
                else None
            )
        else:
            document = (
                document.get(segment.replace("~1", "/").replace("~0", "~")) if isinstance(document, dict) else None
            )
    return document


@dataclass(slots=True)
class SchemaSize:
    """The size of a schema with its references inlined."""

    inlined_value_count: int = 0
    """The number of JSON values, with each reference expanded once."""
    is_unbounded: bool = False
    """The schema is recursive or has an unresolved reference, so `inlined_value_count` is not an upper bound."""


def measure_schema(schema: Json) -> SchemaSize:
    """Count the JSON values of `schema` as if its local references were inlined."""
    size = SchemaSize()
    sizes: dict[int, int] = {}

    def count_values(value: Any, depth: int) -> int:
        if not isinstance(value, dict | list):
            return 1
        if sizes.get(id(value)) == 0 or depth > _MAX_MEASURED_DEPTH:
            size.is_unbounded = True
            return 1
        if id(value) not in sizes:
            sizes[id(value)] = 0
            children = [*value.values(), *resolve_references(value)] if isinstance(value, dict) else value
            sizes[id(value)] = 1 + sum(count_values(child, depth + 1) for child in children)
        return sizes[id(value)]

    def resolve_references(node: Json) -> list[Any]:
        references = [node[key] for key in REFERENCE_KEYWORDS if isinstance(node.get(key), str)]
        targets = [
            resolve_pointer(reference[1:], schema) if reference[:2] in ("#", "#/") else None for reference in references
        ]
        size.is_unbounded |= None in targets or (node is not schema and ("$id" in node or "$schema" in node))
        return targets

    size.inlined_value_count = count_values(schema, 0)
    return size
