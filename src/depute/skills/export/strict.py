"""Checks whether a schema qualifies, unmodified, for a provider's strict mode.

A schema is never modified to qualify, since that would change which arguments can be sent.
"""

import re
from collections import Counter
from collections.abc import Iterator

from depute.protocol.base import Json
from depute.skills.export.patterns import LOOKAROUND
from depute.skills.export.portable import PortableSchema

_KEYWORDS = frozenset(
    {"type", "title", "description", "enum", "const", "anyOf", "pattern", "format"}
    | {"properties", "required", "additionalProperties", "items", "minItems"}
)
_FORMATS = frozenset({"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"})

_OPENAI_KEYWORDS = _KEYWORDS.union(
    {"$ref", "$defs", "maxItems", "multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
)
_ANTHROPIC_KEYWORDS = _KEYWORDS | {"default"}
_COMPLEX_PATTERN = re.compile(r"\\[bBpP]|\{\d*,?\d{3}")


def is_openai_strict(source: PortableSchema) -> bool:
    """Whether `source` qualifies for OpenAI's strict mode."""

    def is_supported(node: Json) -> bool:
        is_all_required = set(node.get("required", ())) == set(node.get("properties", ()))
        return is_all_required and _is_strict_node(node, _OPENAI_KEYWORDS, _FORMATS)

    return (
        source.is_exact
        and all(is_supported(node) for node, _ in _iterate_nodes(source.schema))
        and not find_exceeded_openai_limit(source.schema)
    )


def find_exceeded_openai_limit(schema: Json) -> str | None:
    """Describe the size limit of OpenAI's strict mode that `schema` exceeds, or return None."""
    property_count = enum_value_count = character_count = 0
    for node, depth in _iterate_nodes(schema):
        names, enum = node.get("properties", {}), node.get("enum", ())
        if depth > 10:
            return "10 levels"
        if len(enum) > 250 and sum(len(str(value)) for value in enum) > 15_000:
            return "15,000 characters in one enum"
        property_count += len(names)
        enum_value_count += len(enum)
        character_count += sum(
            len(str(value)) for value in (*names, *enum, *node.get("$defs", ()), node.get("const", ""))
        )
    sizes = (
        (property_count, 5_000, "properties"),
        (enum_value_count, 1_000, "enum values"),
        (character_count, 120_000, "characters"),
    )
    return next((f"{limit:,} {unit}" for size, limit, unit in sizes if size > limit), None)


class AnthropicStrictBudget:
    """Tracks Anthropic's limits, which apply to all strict tools of a request together. Earlier tools have priority."""

    def __init__(self) -> None:
        self._remaining = Counter(tools=20, optional=24, unions=16)

    def try_reserve(self, source: PortableSchema) -> bool:
        """Return whether `source` qualifies for strict mode, and if so deduct its cost from the budget."""
        cost = Counter(tools=1)
        for node, _ in _iterate_nodes(source.schema):
            if not _is_strict_node(node, _ANTHROPIC_KEYWORDS, _FORMATS | {"uri"}):
                return False
            if node.get("minItems", 0) > 1 or _COMPLEX_PATTERN.search(node.get("pattern", "")):
                return False
            cost["optional"] += len(node.get("properties", {}).keys() - node.get("required", ()))
            cost["unions"] += "anyOf" in node or isinstance(node["type"], list)
        if not (source.is_exact and cost <= self._remaining):
            return False
        self._remaining -= cost
        return True


def _is_strict_node(node: Json, keywords: frozenset[str], formats: frozenset[str]) -> bool:
    """Whether one schema node satisfies the rules that OpenAI and Anthropic share."""
    if not node.keys() <= keywords:
        return False
    if "$ref" in node:
        return len(node) == 1
    if "anyOf" in node:
        return node.keys() <= {"anyOf", "title", "description", "default"}
    if "type" not in node:
        return False
    types = node["type"] if isinstance(node["type"], list) else [node["type"]]
    if "object" in types and (node.get("additionalProperties") is not False or "properties" not in node):
        return False
    return (
        ("array" not in types or isinstance(node.get("items"), dict))
        and set(node.get("required", ())) <= node.get("properties", {}).keys()
        and ("format" not in node or node["format"] in formats)
        and not LOOKAROUND.search(node.get("pattern", ""))
        and node.get("enum") != []
        and not any(isinstance(value, dict | list) for value in (*node.get("enum", ()), node.get("const")))
    )


def _iterate_nodes(node: Json, depth: int = 1) -> Iterator[tuple[Json, int]]:
    yield node, depth
    for child in (*node.get("anyOf", ()), *node.get("$defs", {}).values()):
        yield from _iterate_nodes(child, depth)
    for child in (*node.get("properties", {}).values(), node.get("items")):
        if isinstance(child, dict):
            yield from _iterate_nodes(child, depth + 1)
