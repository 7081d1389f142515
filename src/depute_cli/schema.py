"""Inspects and formats JSON Schemas, with references and unions resolved."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from depute.protocol.base import Json
from depute.protocol.files import FILE_FORMAT
from depute_cli.terminal import collapse_whitespace, format_json

MAX_DISPLAY_DEPTH = 4
"""How many nesting levels of a schema are displayed."""


class SchemaView:
    """The flattened branches of one value's schema. It guides parsing and display only; the agent validates.

    Args:
        schema: The value's schema. Anything but an object gives a view without branches.
        root: The document in which `$ref` is resolved. Default: `schema`.
    """

    def __init__(self, schema: Any, root: Any = None) -> None:
        self._root = schema if root is None else root
        self.branches = list(self._iter_branches(schema, set()))

    @cached_property
    def types(self) -> set[str]:
        """The JSON types of all branches."""
        return {type_name for branch in self.branches for type_name in get_types(branch)}

    @property
    def is_file(self) -> bool:
        """Whether a branch describes a `File`."""
        return any(branch.get("format") == FILE_FORMAT for branch in self.branches)

    @property
    def is_decimal(self) -> bool:
        """Whether both a string and a number are accepted, as for a `Decimal`."""
        return {"string", "number"} <= self.types

    @property
    def field_names(self) -> list[str]:
        """The property names of all branches, without duplicates."""
        return list(dict.fromkeys(name for fields in self.get_keyword_values("properties", dict) for name in fields))

    @property
    def required_names(self) -> list[str]:
        """The property names that any branch requires."""
        return [name for names in self.get_keyword_values("required", list) for name in names]

    def get_field(self, name: str) -> SchemaView:
        """Return the schema of the property `name`, or else of additional properties."""
        schemas = [fields[name] for fields in self.get_keyword_values("properties", dict) if name in fields]
        return SchemaView({"anyOf": schemas or self.get_keyword_values("additionalProperties", dict)}, self._root)

    def get_item(self, index: int | None = None) -> SchemaView:
        """Return the schema of the tuple item at `index`, or else of any array item."""
        prefixes = self.get_keyword_values("prefixItems", list)
        schemas = [prefix[index] for prefix in prefixes if index is not None and index < len(prefix)]
        return SchemaView({"anyOf": schemas or self.get_keyword_values("items", dict)}, self._root)

    def get_keyword_values(self, keyword: str, value_type: type = object) -> list[Any]:
        """Return each branch's value for `keyword` that is a `value_type`, outermost first."""
        values = (branch[keyword] for branch in self.branches if keyword in branch)
        return [value for value in values if isinstance(value, value_type)]

    def _iter_branches(self, schema: Any, visited_ids: set[int]) -> Iterator[Json]:
        if not isinstance(schema, dict) or id(schema) in visited_ids:
            return
        visited_ids.add(id(schema))
        yield schema
        if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
            target = self._root
            for segment in reference.split("/")[1:]:
                target = target.get(segment.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
            yield from self._iter_branches(target, visited_ids)
        for keyword in ("anyOf", "oneOf", "allOf"):
            for branch in schema[keyword] if isinstance(schema.get(keyword), list) else ():
                yield from self._iter_branches(branch, visited_ids)


def get_types(branch: Json) -> list[str]:
    """Return the `type` keyword of `branch` as a list."""
    types = branch.get("type", [])
    return [str(type_name) for type_name in types] if isinstance(types, list) else [str(types)]


def get_enum_values(branch: Json) -> list[Any]:
    """Return the values that `const` or `enum` allows in `branch`, or an empty list if it has neither."""
    if "const" in branch:
        return [branch["const"]]
    return branch["enum"] if isinstance(branch.get("enum"), list) else []


def format_type(schema: SchemaView, depth: int = 0) -> str:
    """Return a short description of the type, such as `list of date or null`."""
    if schema.is_file or schema.is_decimal:
        return ("file" if schema.is_file else "decimal") + (" or null" if "null" in schema.types else "")
    alternatives: list[str] = []
    for branch in schema.branches:
        if choices := get_enum_values(branch):
            alternatives += [format_json(choice, indent=None) for choice in choices]
            continue
        for type_name in get_types(branch):
            if type_name != "array":
                label = branch.get("format", type_name) if type_name == "string" else type_name
                alternatives.append(collapse_whitespace(str(label)))
            elif depth < MAX_DISPLAY_DEPTH:
                alternatives.append(f"list of {format_type(schema.get_item(0), depth + 1)}")
            else:
                alternatives.append("list")
    return " or ".join(dict.fromkeys(alternatives)) or "any"


def format_usage(skill: str, schema: SchemaView) -> str:
    """Return the usage line of `skill`, such as `shop.total price=<decimal> [count=<integer>]`."""
    return collapse_whitespace(" ".join([skill, *_format_pairs(schema)]))


def format_answer_syntax(schema: SchemaView) -> str:
    """Return how to type an answer: its type or, for an object, its `key=<type>` pairs."""
    if schema.is_file or not schema.field_names:
        return format_type(schema)
    return collapse_whitespace(" ".join(_format_pairs(schema)))


def _format_pairs(schema: SchemaView) -> list[str]:
    pairs = {name: f"{name}=<{format_type(schema.get_field(name))}>" for name in schema.field_names}
    return [pair if name in schema.required_names else f"[{pair}]" for name, pair in pairs.items()]
