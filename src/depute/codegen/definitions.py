"""The types of one generated module, as `SchemaReader` reduces them.

A type is a JSON Schema with only these keywords: `type` (a single one), `format`, `enum`, `anyOf`, `items`,
`prefixItems`, `propertyNames`, `additionalProperties` and `$ref`, whose value is a `Definition`.
"""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from pydantic import ValidationError

from depute.protocol.base import Json, hash_text
from depute.remote.results import get_type_adapter

ANY: Json = {}
NULL: Json = {"type": "null"}
NO_DEFAULT: Any = object()

_TYPES_BY_FORMAT = {
    "date": date,
    "date-time": datetime,
    "time": time,
    "duration": timedelta,
    "uuid": UUID,
    "decimal": Decimal,
}
_SCALAR_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
}


@dataclass(slots=True)
class Property:
    """A field of a model, or an argument of a skill. `key` is its name in JSON."""

    key: str
    type: Json
    is_required: bool
    description: str = ""
    default: Any = NO_DEFAULT
    constraints: Json = field(default_factory=dict)
    """The keywords that the agent enforces and the client only documents."""


@dataclass(eq=False, slots=True)
class Definition:
    """A model or, if it has an `alias`, a type alias. `title` is the text from which its name is derived."""

    title: str
    description: str = ""
    properties: list[Property] = field(default_factory=list)
    alias: Json | None = None


FILE = Definition("File")
"""Stands for `depute.File`."""


def build_union(types: Iterable[Json]) -> Json:
    """Return the flattened union of `types`, without duplicates."""
    branches: list[Json] = []
    for branch in (branch for member in types for branch in member.get("anyOf", [member])):
        if branch not in branches or "enum" in branch:  # the values 1 and True compare equal
            branches.append(branch)
    if ANY in branches or not branches:
        return ANY
    return branches[0] if len(branches) == 1 else {"anyOf": branches}


def iter_branches(schema: Json) -> Iterator[Json]:
    """Yield `schema` and everything that it stands for through unions and aliases, following each alias once."""
    pending, visited = [schema], set()
    while pending:
        yield (branch := pending.pop())
        pending += branch.get("anyOf", ())
        if (definition := branch.get("$ref")) and definition.alias is not None and definition not in visited:
            visited.add(definition)
            pending.append(definition.alias)


def accepts_value(schema: Json, value: Any) -> bool:
    """Return whether the Python type of `schema` accepts the JSON data `value`. Many published defaults do not fit."""
    return any(_branch_accepts_value(branch, value) for branch in iter_branches(schema) if "anyOf" not in branch)


def has_valid_default(member: Property) -> bool:
    """Return whether `member` has a default that its type accepts."""
    return member.default is not NO_DEFAULT and accepts_value(member.type, member.default)


def _branch_accepts_value(schema: Json, value: Any) -> bool:
    if isinstance(value, float) and not math.isfinite(value):
        return False
    match schema:
        case {"$ref": Definition(properties=properties)}:
            # A nested default must be spelled out, or a recursive model could validate its own default forever.
            return bool(properties and isinstance(value, dict)) and all(
                accepts_value(member.type, value[member.key])
                if member.key in value
                else not member.is_required and member.default is NO_DEFAULT
                for member in properties
            )
        case {"enum": members}:
            return any(type(member) is type(value) and member == value for member in members)
        case {"format": name}:
            try:
                get_type_adapter(_TYPES_BY_FORMAT[name]).validate_python(value)
            except ValidationError:
                return False
            return True
        case {"prefixItems": items}:
            is_complete = isinstance(value, list) and len(value) == len(items)
            return is_complete and all(map(accepts_value, items, value, strict=True))
        case {"items": item_type}:
            return isinstance(value, list) and all(accepts_value(item_type, item) for item in value)
        case {"propertyNames": key_type, "additionalProperties": item_type}:
            return isinstance(value, dict) and all(
                accepts_value(key_type, key) and accepts_value(item_type, item) for key, item in value.items()
            )
        case {"type": name}:
            return type(value) in _SCALAR_TYPES[name]
    return True


def find_duplicates(definitions: Iterable[Definition]) -> dict[Definition, Definition]:
    """Map each definition to the first one with the same title and structure, at every depth.

    Every schema of a card has its own copy of a model. With one class for all, a result can be used as an argument.
    """
    outlines = {definition: _outline_definition(definition) for definition in (FILE, *definitions)}
    originals: dict[object, Definition] = {}
    return {
        definition: originals.setdefault(_build_graph_key(definition, outlines), definition) for definition in outlines
    }


def _outline_definition(definition: Definition) -> tuple[str, list[Definition]]:
    """Return a digest of `definition` without its descriptions and references, and the references in order."""
    references: list[Definition] = []
    members = [
        (member.key, member.type, member.is_required, [] if member.default is NO_DEFAULT else [member.default])
        for member in definition.properties
    ]
    return hash_text(json.dumps([definition.title, definition.alias, members], default=references.append)), references


def _build_graph_key(root: Definition, outlines: dict[Definition, tuple[str, list[Definition]]]) -> object:
    reached, indexes, key = [root], {root: 0}, list[str | int]()
    for definition in reached:  # definitions are appended during the iteration
        digest, references = outlines[definition]
        key.append(digest)
        for reference in references:
            if reference not in indexes:
                indexes[reference] = len(reached)
                reached.append(reference)
            key.append(indexes[reference])
    return tuple(key)
