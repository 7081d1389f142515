"""Compares calls by the values that the callee receives, and not by their JSON text."""

from contextlib import suppress
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from typing import Any

from depute.protocol.base import Json, compute_digest
from depute.protocol.schemas import resolve_pointer
from depute.protocol.tools import Tool

_EXACT_CONTEXT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)
_JSON_TYPES: dict[type, str] = {dict: "object", list: "array", str: "string"}
_NO_DEFAULT = object()


def compute_canonical_digest(tool: Tool, arguments: Any) -> str:
    """Return a digest that is equal for calls of `tool` that differ only in number notation and explicit defaults."""
    return compute_digest([tool.name, _Canonicalizer(tool.input_schema).convert_value(arguments, tool.input_schema)])


class _Canonicalizer:
    def __init__(self, document: Json) -> None:
        self._document = document
        self._defaults: dict[int, Any] = {}
        """The canonical default of each property, by the id of its schema."""

    def convert_value(self, value: Any, schema: Any) -> Any:
        if type(value) in (int, float):
            return _convert_number(Decimal(repr(value)))
        node = self._select_alternative(value, schema)
        if isinstance(value, str) and node.get("format") == "decimal":
            with suppress(ArithmeticError):
                return _convert_number(Decimal(value))
        if isinstance(value, list):
            prefix = _get_keyword(node, "prefixItems", list)
            schemas = [*prefix, *[node.get("items")] * len(value)]
            return ["array", *map(self.convert_value, value, schemas, strict=False)]
        if isinstance(value, dict):
            properties, other = _get_keyword(node, "properties", dict), node.get("additionalProperties")
            fields = {name: self.convert_value(item, properties.get(name, other)) for name, item in value.items()}
            return {name: item for name, item in fields.items() if item != self._get_default(properties.get(name))}
        return value

    def _get_default(self, schema: Any) -> Any:
        if not (isinstance(schema, dict) and "default" in schema):
            return _NO_DEFAULT
        if id(schema) not in self._defaults:
            self._defaults[id(schema)] = _NO_DEFAULT  # a recursive type's default may contain its own property
            self._defaults[id(schema)] = self.convert_value(schema["default"], schema)
        return self._defaults[id(schema)]

    def _select_alternative(self, value: Any, schema: Any) -> Json:
        """Return the only schema behind references and unions that can describe `value`, or else an empty one."""
        pending, visited_ids, matches = [schema], set(), []
        while pending:
            if not isinstance(node := pending.pop(), dict) or id(node) in visited_ids:
                continue
            visited_ids.add(id(node))
            if isinstance(reference := node.get("$ref"), str):
                pending.append(resolve_pointer(reference, self._document) if reference.startswith("#") else {})
            elif alternatives := _get_keyword(node, "anyOf", list) or _get_keyword(node, "oneOf", list):
                pending += alternatives
            elif _may_describe(node, value):
                matches.append(node)
        return matches[0] if len(matches) == 1 else {}


def _may_describe(node: Json, value: Any) -> bool:
    if isinstance(declared := node.get("type"), str) and declared != _JSON_TYPES.get(type(value)):
        return False
    if not isinstance(value, dict):
        return True
    properties = _get_keyword(node, "properties", dict)
    if node.get("additionalProperties") is False and not value.keys() <= properties.keys():
        return False
    return all(str(name) in value for name in _get_keyword(node, "required", list)) and all(
        field.get("const", value[name]) == value[name]
        for name, field in properties.items()
        if name in value and isinstance(field, dict)
    )


def _get_keyword[T](node: Json, name: str, kind: type[T]) -> T:
    return value if isinstance(value := node.get(name), kind) else kind()


def _convert_number(number: Decimal) -> list[str]:
    return ["number", str(number.normalize(_EXACT_CONTEXT) or 0)]
