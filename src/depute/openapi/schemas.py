"""Converts OpenAPI's Schema Objects to JSON Schema 2020-12, for either requests or responses.

A converted schema may accept more than the original, because the service validates the request itself. Each reference
is converted once, and stays a reference.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from pydantic_core import to_json

from depute.openapi.description import NUMBER_TEXT_SCHEMA
from depute.openapi.document import UnusableOperation, get_array, get_object, get_text, resolve_reference
from depute.protocol.base import Json
from depute.protocol.card_reader import MAX_CARD_NESTING, make_unique_name
from depute.protocol.compat.card_schemas import is_linear_pattern
from depute.protocol.errors import TooLarge
from depute.protocol.files import FILE_FORMAT
from depute.protocol.json_limits import check_json_limits

DEFINITION_PREFIX = "#/$defs/"

_MAX_JSON_DEPTH = MAX_CARD_NESTING - 12
"""The rest is for the levels of the card and of the directory around a schema."""
_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")
_COUNT_KEYWORDS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_ANNOTATION_KEYWORDS = ("description", "default", "deprecated")
_BOUND_KEYWORDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
_is_linear_pattern = lru_cache(maxsize=1024)(is_linear_pattern)


@dataclass(eq=False, slots=True)
class Fragment:
    """A converted schema without its definitions."""

    schema: Json
    references: list[str] = field(default_factory=list)
    """The name of the definition for each `$ref` in `schema`."""
    error: str | None = None
    """Why a definition could not be converted. Its schema then allows any value."""


class SchemaConverter:
    """Converts the schemas of `document`. For requests it omits `readOnly` properties, and otherwise `writeOnly`."""

    def __init__(self, document: Json, *, is_request: bool) -> None:
        self._document, self._is_request = document, is_request
        self._hidden_keyword = "readOnly" if is_request else "writeOnly"
        self._ignores_reference_siblings = str(document["openapi"]).startswith("3.0")
        self._names_by_reference: dict[str, str] = {}
        self._references_by_name: dict[str, str] = {}
        self._definitions: dict[str, Fragment] = {}

    def convert_schema(self, node: Any, depth: int = 0) -> Json:
        """Return the JSON Schema for `node`. Raises UnusableOperation if it is nested too deeply."""
        if not isinstance(node, dict):
            return {"not": {}} if node is False else {}
        if depth > _MAX_JSON_DEPTH:
            raise _build_depth_error()
        if self._ignores_reference_siblings and "$ref" in node:
            node = {key: node[key] for key in ("$ref", "description", "nullable") if key in node}
        schema = _convert_assertions(node) | self._convert_subschemas(node, depth + 1)
        if isinstance(reference := node.get("$ref"), str):
            schema["$ref"] = DEFINITION_PREFIX + self._assign_name(reference)
        if node.get("nullable") is True:
            schema = _allow_null(schema)
        return _allow_number_text(schema) | _convert_annotations(node)

    def create_fragment(self, schema: Json) -> Fragment:
        """Wrap a converted `schema`. Raises UnusableOperation if no card could hold it."""
        try:
            encoded = to_json(schema)
            check_json_limits(encoded, len(encoded), _MAX_JSON_DEPTH)
        except TooLarge:
            raise _build_depth_error() from None
        except ValueError:
            raise UnusableOperation("its schema contains a value that JSON cannot represent") from None
        names = (name.decode() for name in re.findall(rb'"\$ref":"#/\$defs/([\w.-]+)"', encoded))
        return Fragment(schema, [name for name in names if name in self._references_by_name])

    def get_definition(self, name: str) -> Fragment:
        """Return the definition `name`, which is converted on first use."""
        if name not in self._definitions:
            try:
                target = resolve_reference(self._references_by_name[name], self._document)
                self._definitions[name] = self.create_fragment(self.convert_schema(target))
            except UnusableOperation as error:
                self._definitions[name] = Fragment({}, error=str(error))
        return self._definitions[name]

    def iter_definitions(self, root: Fragment) -> Iterator[tuple[str, Fragment]]:
        """Yield the definitions that `root` needs, nearest first."""
        names = list(dict.fromkeys(root.references))
        discovered_names = set(names)
        for name in names:  # grows during the iteration
            yield name, (definition := self.get_definition(name))
            names += [other for other in dict.fromkeys(definition.references) if other not in discovered_names]
            discovered_names.update(definition.references)

    def inline_reference(self, schema: Json) -> Json:
        """Replace a converted `schema` that is only a reference by its target, so that its type is visible.

        An object keeps the name of its definition as its title, which names its class in a generated client.
        """
        if "$ref" in schema and schema.keys() <= {"$ref", *_ANNOTATION_KEYWORDS}:
            definition = self.get_definition(name := schema["$ref"].removeprefix(DEFINITION_PREFIX))
            if not definition.error:
                title = {"title": name} if "properties" in definition.schema else {}
                return title | definition.schema | {key: value for key, value in schema.items() if key != "$ref"}
        return schema

    def list_branches(self, node: Any, keywords: tuple[str, ...] = ("allOf",)) -> list[Json]:
        """Return the unconverted `node`, and the schemas that it includes through references and `keywords`."""
        branches = [get_object(node)]
        visited_ids = {id(branches[0])}
        for branch in branches:  # grows during the iteration
            children = [child for keyword in keywords for child in get_array(branch.get(keyword))]
            if isinstance(branch.get("$ref"), str):
                with suppress(UnusableOperation):
                    children.append(resolve_reference(branch["$ref"], self._document))
            for child in children:
                if isinstance(child, dict) and id(child) not in visited_ids:
                    visited_ids.add(id(child))
                    branches.append(child)
        return branches

    def find_hidden_names(self, node: Json) -> set[str]:
        """Return the properties of the unconverted `node` that do not occur in this direction."""
        return {
            name
            for branch in self.list_branches(node)
            for name, child in get_object(branch.get("properties")).items()
            if any(part.get(self._hidden_keyword) is True for part in self.list_branches(child))
        }

    def _assign_name(self, reference: str) -> str:
        if reference not in self._names_by_reference:
            stem = re.sub(r"[^A-Za-z0-9_.-]+", "_", reference.rpartition("/")[2])[:100] or "schema"
            self._names_by_reference[reference] = name = make_unique_name(stem, self._references_by_name)
            self._references_by_name[name] = reference
        return self._names_by_reference[reference]

    def _convert_subschemas(self, node: Json, depth: int) -> Json:
        schema = self._convert_properties(node, depth)
        if isinstance(node.get("items"), dict):
            schema["items"] = self.convert_schema(node["items"], depth)
        if items := get_array(node.get("prefixItems")):
            schema["prefixItems"] = [self.convert_schema(item, depth) for item in items]
        if branches := get_array(node.get("allOf")):
            hidden_names = self.find_hidden_names(node)
            schema["allOf"] = [
                self.convert_schema(_remove_required(branch, hidden_names), depth) for branch in branches
            ]
        # The branches of a published `oneOf` often overlap, and rely on a discriminator that JSON Schema ignores.
        for keyword in ("anyOf", "oneOf"):
            if branches := get_array(node.get(keyword)):
                union = {"anyOf": flatten_union([self.convert_schema(branch, depth) for branch in branches])}
                schema |= {"allOf": [*schema.get("allOf", ()), union]} if "anyOf" in schema else union
        return schema

    def _convert_properties(self, node: Json, depth: int) -> Json:
        schema: Json = {}
        hidden_names = self.find_hidden_names(node) if node.keys() & {"properties", "required"} else set()
        if isinstance(properties := node.get("properties"), dict):
            schema["properties"] = {
                name: self.convert_schema(child, depth)
                for name, child in properties.items()
                if name not in hidden_names
            }
        required_names = dict.fromkeys(map(get_text, get_array(node.get("required"))))
        if required := [name for name in required_names if name not in hidden_names]:
            schema["required"] = required
        patterns, remainder = get_object(node.get("patternProperties")), node.get("additionalProperties")
        if all(map(_is_linear_pattern, patterns)):
            if patterns:
                schema["patternProperties"] = {key: self.convert_schema(item, depth) for key, item in patterns.items()}
            if isinstance(remainder, dict):
                schema["additionalProperties"] = self.convert_schema(remainder, depth)
            elif remainder is False and self._is_request:  # a service may add fields to its responses
                schema["additionalProperties"] = False
        return schema


def flatten_union(branches: list[Json]) -> list[Json]:
    """Return the alternatives of `branches`, without nested unions and duplicates."""
    alternatives: list[Json] = []
    for branch in branches:
        for alternative in branch["anyOf"] if branch.keys() == {"anyOf"} else [branch]:
            if alternative not in alternatives:
                alternatives.append(alternative)
    accepts_text = any(
        item.get("type") == "string" and item != NUMBER_TEXT_SCHEMA and not item.keys() & {"enum", "const"}
        for item in alternatives
    )
    return [item for item in alternatives if item != NUMBER_TEXT_SCHEMA] if accepts_text else alternatives


def _convert_assertions(node: Json) -> Json:
    """Copy the keywords that have a valid value. Published documents have many that do not."""
    schema: Json = {}
    declared_types = get_array(node.get("type")) or [node.get("type", "")]
    types = [name for name in _TYPES if name in declared_types or (name == "null" and None in declared_types[1:])]
    if types:
        schema["type"] = types[0] if len(types) == 1 else types
    if isinstance(node.get("format"), str) and node["format"] != FILE_FORMAT:
        schema["format"] = node["format"]
    if values := get_array(node.get("enum")):
        schema["enum"] = [_quote_scalar(value) for value in values] if types == ["string"] else values
    if "const" in node:
        schema["const"] = node["const"]
    if isinstance(node.get("pattern"), str) and _is_linear_pattern(node["pattern"]):
        schema["pattern"] = node["pattern"]
    if node.get("uniqueItems") is True:
        schema["uniqueItems"] = True
    schema |= {key: node[key] for key in _COUNT_KEYWORDS if type(node.get(key)) is int and 0 <= node[key] < 2**53}
    if _is_number(node.get("multipleOf")) and node["multipleOf"] > 0:
        schema["multipleOf"] = node["multipleOf"]
    for inclusive, exclusive in _BOUND_KEYWORDS.items():
        if _is_number(node.get(inclusive)):
            schema[exclusive if node.get(exclusive) is True else inclusive] = node[inclusive]
        if _is_number(node.get(exclusive)):
            schema[exclusive] = node[exclusive]
    return schema


def _convert_annotations(node: Json) -> Json:
    annotations: Json = {}
    description = get_text(node.get("description"))
    if isinstance(node.get("pattern"), str) and not _is_linear_pattern(node["pattern"]):
        description = f"{description} Must match {node['pattern']}".strip()
    if description:
        annotations["description"] = description
    if node.get("default") is not None:
        annotations["default"] = node["default"]
    if node.get("deprecated") is True:
        annotations["deprecated"] = True
    return annotations


def _allow_null(schema: Json) -> Json:
    if schema.keys() & {"$ref", "allOf", "anyOf", "const"}:
        return {"anyOf": flatten_union([schema, {"type": "null"}])}
    if "enum" in schema and None not in schema["enum"]:
        schema["enum"] = [*schema["enum"], None]
    if "type" in schema and "null" not in (types := _list_types(schema)):
        schema["type"] = [*types, "null"]
    return schema


def _allow_number_text(schema: Json) -> Json:
    """Give a `number` the schema of a `Decimal`, whose string form no JSON parser rounds."""
    types = _list_types(schema)
    if "number" not in types or "string" in types or schema.keys() & {"enum", "const"}:
        return schema
    other_types = [
        {"type": "null"} if name == "null" else schema | {"type": name} for name in types if name != "number"
    ]
    return {"anyOf": [NUMBER_TEXT_SCHEMA, schema | {"type": "number"}, *other_types]}


def _list_types(schema: Json) -> list[str]:
    return [schema["type"]] if isinstance(schema.get("type"), str) else schema.get("type", [])


def _remove_required(node: Any, names: set[str]) -> Any:
    if not (names and isinstance(node, dict) and "required" in node):
        return node
    return node | {"required": [name for name in get_array(node["required"]) if get_text(name) not in names]}


def _quote_scalar(value: Any) -> Any:
    """In YAML, the strings of `enum: [1, true]` are often left unquoted."""
    return to_json(value).decode() if type(value) in (int, float, bool) else value


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _build_depth_error() -> UnusableOperation:
    return UnusableOperation(f"its schema is nested beyond the limit of {_MAX_JSON_DEPTH} levels")
