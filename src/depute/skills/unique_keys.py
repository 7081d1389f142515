"""Makes validation reject a JSON object in which two keys convert to one dict key, such as "1" and "01"."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic_core import PydanticCustomError, core_schema

from depute.protocol.base import Json

NON_SCHEMA_KEYS = ("default", "metadata", "serialization", "config", "function", "expected")
"""The keys of a core schema node that hold no validation schema."""
_STRING_OPTIONS = ("str_strip_whitespace", "str_to_lower", "str_to_upper")


@dataclass(eq=False, slots=True)
class _DistinctKey:
    """Equal only to itself, so that pydantic keeps every entry."""

    value: Any


def may_convert_keys(node: Json) -> bool:
    """Whether the core schema `node` has keys that are not plain strings, or a config that rewrites strings."""
    if any(node.get("config", {}).get(option) for option in _STRING_OPTIONS):
        return True
    return node.get("keys_schema") not in (None, {"type": "str"}, {"type": "any"})


def require_unique_keys(node: Any) -> Any:
    """Return a copy of the core schema `node` in which every mapping has a check for colliding keys."""
    if type(node) in (list, tuple):
        return type(node)(map(require_unique_keys, node))
    if not isinstance(node, dict):
        return node
    is_schema = isinstance(node.get("type"), str)  # and not a model's fields, which may have any name
    node = {
        name: child if is_schema and name in NON_SCHEMA_KEYS else require_unique_keys(child)
        for name, child in node.items()
    }
    if not (is_schema and "keys_schema" in node):
        return node
    inner: Any = {name: value for name, value in node.items() if name != "ref"}
    inner["keys_schema"] = core_schema.no_info_after_validator_function(_DistinctKey, node["keys_schema"])
    return core_schema.no_info_after_validator_function(_unwrap_keys, inner, ref=node.get("ref"))


def _unwrap_keys(mapping: Mapping[_DistinctKey, Any]) -> Any:
    entries: dict[Any, Any] = {}
    for key, value in mapping.items():
        if key.value in entries:
            message = "Two keys are both read as {key}, so one value would be lost. Send each key once"
            raise PydanticCustomError("duplicate_key", message, {"key": str(key.value)[:100]})
        entries[key.value] = value
    mapping_type: Any = type(mapping)
    return mapping_type(entries)
