"""Reduces an untrusted JSON Schema to the types in `definitions`.

Keywords are read from a fixed list, so no extension keyword has an effect. What cannot be read becomes `Any`, which
includes every reference to another document.
"""

from collections import deque
from typing import Any

from depute.codegen.definitions import (
    ANY,
    FILE,
    NO_DEFAULT,
    NULL,
    Definition,
    Property,
    build_union,
    iter_branches,
)
from depute.openapi.description import NUMBER_TEXT_SCHEMA
from depute.protocol.base import Json
from depute.protocol.files import FILE_FORMAT
from depute.protocol.schemas import resolve_pointer

_FORMATS = {
    **{name: name for name in ("date", "date-time", "time", "duration", "uuid", "decimal")},
    **{f"iso-{name}": name for name in ("date-time", "time", "duration")},
    **{f"uuid{version}": "uuid" for version in range(1, 9)},
}
_FILE_KEYS = {"name", "mediaType", "content", "url"}
_TYPE_KEYWORDS = {"type", "$ref", "enum", "const", "anyOf", "oneOf", "allOf", "properties", "items", "required"}
_CONSTRAINT_KEYWORDS = (
    *("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "minItems", "maxItems", "uniqueItems"),
)
_STRING: Json = {"type": "string"}
_NUMBER: Json = {"type": "number"}
_DECIMAL: Json = {"type": "string", "format": "decimal"}


def _get_keyword[T](node: Any, name: str, kind: type[T]) -> T:
    return value if isinstance(node, dict) and isinstance(value := node.get(name), kind) else kind()


def _list_alternatives(node: Json) -> list[Any]:
    return _get_keyword(node, "anyOf", list) or _get_keyword(node, "oneOf", list)


def _constrains_type(node: Any) -> bool:
    return isinstance(node, dict) and not _TYPE_KEYWORDS.isdisjoint(node)


def _is_literal(value: Any) -> bool:
    """`Literal` takes no float or container, and mypy rejects a longer integer in it."""
    return value is None or isinstance(value, str) or (isinstance(value, int) and abs(value) < 2**63)


class SchemaReader:
    """Reads the schema `document`, which describes arguments if `is_input`, and otherwise a result."""

    def __init__(self, document: Json, *, is_input: bool) -> None:
        self._document, self._is_input = document, is_input
        self._types: dict[int, tuple[Json, Json]] = {}
        """By the id of a node: the node, which keeps that id in use, and its type."""
        self._aliases: dict[int, Definition] = {}
        self._pending: deque[tuple[Definition, Json]] = deque()

    def read_type(self, node: Any, title: str) -> Json:
        """Return the type of `node`. `title` names a model that has no title of its own."""
        if not isinstance(node, dict):
            return ANY
        if id(node) not in self._types:
            self._types[id(node)] = node, ANY  # what a cycle without a definition gets
            result = self._convert_node(node, title)
            if self._is_input and all(branch in result.get("anyOf", ()) for branch in (_NUMBER, _STRING)):
                result = build_union([result, _DECIMAL])  # pydantic's schema of a Decimal, which a float would round
            self._types[id(node)] = node, build_union([result, NULL]) if node.get("nullable") is True else result
        return self._types[id(node)][1]

    def read_arguments(self, title: str) -> tuple[list[Property], Json | None] | None:
        """Return the keyword arguments and the type of any further ones, or None if the document is not one object."""
        node = self._merge_all_of(self._document)
        has_properties = bool(_get_keyword(node, "properties", dict))
        alternatives = [self._merge_all_of(branch) for branch in _list_alternatives(node)]
        if not has_properties and any(branch.get("properties") for branch in alternatives):
            return None
        if "object" not in (_get_keyword(node, "type", list) or [node.get("type", "object")]):
            return None
        # JSON Schema allows unknown properties by default, but `**kwargs` would hide every misspelled argument.
        extra = node.get("additionalProperties", "properties" not in node) if "patternProperties" not in node else True
        return self._read_properties(node, title), None if extra is False else self.read_type(extra, f"{title} value")

    def complete_definitions(self) -> list[Definition]:
        """Read the definitions that the types so far refer to, and return them with the innermost first."""
        definitions = []
        while self._pending:
            definition, node = self._pending.popleft()
            definitions.append(definition)
            if definition.alias is None:
                definition.properties = self._read_properties(node, definition.title)
            else:
                definition.alias = self.read_type(node, f"{definition.title} value")
        for definition in self._aliases.values():
            if any(branch.get("$ref") is definition for branch in iter_branches(definition.alias or ANY)):
                definition.alias = ANY  # as in `type A = A | int`
        return definitions[::-1]

    def _convert_node(self, node: Json, title: str) -> Json:
        members = [member for member in _get_keyword(node, "allOf", list) if _constrains_type(member)]
        if "properties" not in node and len(members) + ("$ref" in node) == 1:
            return self.read_type(members[0], title) if members else self._read_reference(node)
        node = self._merge_all_of(node)
        properties = _get_keyword(node, "properties", dict)
        if node.get("format") == FILE_FORMAT and properties.keys() <= _FILE_KEYS:
            return {"$ref": FILE}
        values = [node["const"]] if "const" in node else _get_keyword(node, "enum", list)
        if values and all(map(_is_literal, values)):
            literals = [value for value in values if value is not None]
            return build_union([{"enum": literals}] * bool(literals) + [NULL] * (None in values))
        if not properties and (union := self._read_union(_list_alternatives(node), title)):
            return union
        implied_name = "object" if properties else "array" if node.keys() & {"items", "prefixItems"} else None
        names = _get_keyword(node, "type", list) or [node.get("type", implied_name)]
        return build_union(self._read_named_type(name, node, title) for name in names)

    def _read_union(self, alternatives: list[Any], title: str) -> Json:
        branches = [self.read_type(alternative, title) for alternative in alternatives]
        # One Decimal is a string followed by a number, in an input schema and in every schema of a REST service.
        has_decimal_pairs = self._is_input or NUMBER_TEXT_SCHEMA in alternatives
        return build_union(
            branch
            for previous, branch in zip([None, *branches], branches, strict=False)
            if not (has_decimal_pairs and previous == _DECIMAL and branch == _NUMBER)
        )

    def _read_named_type(self, name: Any, node: Json, title: str) -> Json:
        if name == "string":
            format_name = _FORMATS.get(_get_keyword(node, "format", str))
            return _STRING | {"format": format_name} if format_name else _STRING
        if name == "array":
            items = _get_keyword(node, "prefixItems", list) or _get_keyword(node, "items", list)
            if items and node.get("minItems") == node.get("maxItems") == len(items):
                item_types = [self.read_type(item, f"{title} item") for item in items]
                return {"type": "array", "prefixItems": item_types}
            return {"type": "array", "items": ANY if items else self.read_type(node.get("items"), f"{title} item")}
        if name == "object" and _get_keyword(node, "properties", dict):
            return {"$ref": self._add_definition(node, title)}
        if name == "object":
            extra = None if "patternProperties" in node else node.get("additionalProperties")
            value_type, key_type = self.read_type(extra, f"{title} value"), self._read_key_type(node, title)
            return {"type": "object", "propertyNames": key_type, "additionalProperties": value_type}
        return {"type": name} if name in ("integer", "number", "boolean", "null") else ANY

    def _read_key_type(self, node: Json, title: str) -> Json:
        names = self._merge_all_of(node.get("propertyNames"))
        if (values := _get_keyword(names, "enum", list)) and all(isinstance(value, str) for value in values):
            return self.read_type(node["propertyNames"], f"{title} key")
        return self._read_named_type("string", names, title)

    def _resolve_reference(self, node: Json) -> Any:
        reference = _get_keyword(node, "$ref", str)
        return resolve_pointer(reference[1:], self._document) if reference[:2] in ("#", "#/") else None

    def _read_reference(self, node: Json) -> Json:
        if not _constrains_type(target := self._resolve_reference(node)):
            return ANY
        title = node["$ref"].rpartition("/")[2]
        if _get_keyword(target, "properties", dict) or len(_get_keyword(target, "allOf", list)) > 1:
            return self.read_type(target, title)
        if id(target) not in self._aliases:
            self._aliases[id(target)] = self._add_definition(target, title, alias=ANY)
        return {"$ref": self._aliases[id(target)]}

    def _add_definition(self, node: Json, title: str, alias: Json | None = None) -> Definition:
        """The definition is read later, so that neither a cycle nor a long chain of references recurses."""
        description = _get_keyword(node, "description", str)
        definition = Definition(_get_keyword(node, "title", str) or title, description, alias=alias)
        self._pending.append((definition, node))
        return definition

    def _merge_all_of(self, node: Any) -> Json:
        """Return `node` with the keywords of its `$ref` and `allOf`. For each keyword the nearest value wins."""
        if not (isinstance(node, dict) and node.keys() & {"$ref", "allOf"}):
            return node if isinstance(node, dict) else {}
        members, visited_ids = [node], {id(node)}
        for member in members:  # members are appended during the iteration
            for parent in (self._resolve_reference(member), *reversed(_get_keyword(member, "allOf", list))):
                if isinstance(parent, dict) and id(parent) not in visited_ids:
                    visited_ids.add(id(parent))
                    members.append(parent)
        merged: Json = {}
        properties: Json = {}
        for member in reversed(members):
            merged |= member
            for key, schema in _get_keyword(member, "properties", dict).items():
                if key not in properties or _constrains_type(schema):
                    properties[key] = schema
        merged["required"] = [key for member in members for key in _get_keyword(member, "required", list)]
        return merged | {"title": node.get("title")} | ({"properties": properties} if properties else {})

    def _read_properties(self, node: Json, title: str) -> list[Property]:
        """A property that only some alternatives of `node` have is optional."""
        variants: dict[str, list[Any]] = {}
        for alternative in _list_alternatives(node):
            for key, schema in _get_keyword(self._merge_all_of(alternative), "properties", dict).items():
                variants.setdefault(key, []).append(schema)
        schemas = dict(_get_keyword(node, "properties", dict))
        for key, options in variants.items():
            schemas.setdefault(key, options[0] if len(options) == 1 else {"anyOf": options})
        required_keys = dict.fromkeys(key for key in _get_keyword(node, "required", list) if isinstance(key, str))
        schemas |= {key: {} for key in required_keys if key not in schemas}
        return [
            Property(
                key,
                self.read_type(schema, f"{title} {key}"),
                is_required=key in required_keys,
                description=_get_keyword(schema, "description", str),
                default=schema.get("default", NO_DEFAULT) if isinstance(schema, dict) else NO_DEFAULT,
                constraints=_read_constraints(schema),
            )
            for key, schema in schemas.items()
            if schema is not False
        ]


def _read_constraints(schema: Any) -> Json:
    nodes = [node for node in (schema, *_get_keyword(schema, "anyOf", list)) if isinstance(node, dict)]
    return {name: node[name] for node in nodes for name in _CONSTRAINT_KEYWORDS if name in node}
