"""Extracts the searchable text of a tool."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Self

from depute.protocol.base import Json
from depute.protocol.tools import MESSAGE_SCHEMA, Tool

_MAX_SCHEMA_DETAILS, _MAX_ENUM_VALUES = 200, 50
_WORD_BOUNDARY = re.compile(r"[_.-]+|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")

# From a phrase such as "Do not use" to the end of their sentence, which may be wrapped over several lines.
_NEGATIVE_GUIDANCE = re.compile(
    r"""\b(?: (?:do\s+not|don['\u2019]t|never)\s+(?:use|call)
            | not\s+(?:to\s+)?be\s+used
            | not\s+(?:meant\s+|intended\s+|suitable\s+)?for )\b
        .*? (?: (?<!e\.g)(?<!i\.e)[.!?](?=\s) | \n\s*\n | \Z )""",
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)


@dataclass(frozen=True, slots=True)
class ToolDocument:
    """A tool's text by field, so that a term in the name can have more weight than a term in a parameter."""

    name: str
    """The agent's name, followed by `skill_name`."""
    skill_name: str
    """The skill's id and title. An agent's name is often arbitrary, so only this part is embedded."""
    description: str
    """The description and tags, without sentences that say when not to use the tool."""
    examples: tuple[str, ...]
    parameters: str
    parameter_names: frozenset[str]
    schema_details: str
    """Enum values and nested parameters, which are indexed only lexically."""

    @classmethod
    def from_tool(cls, tool: Tool) -> Self:
        """Build the document for `tool`."""
        names = [_split_identifier(name).lower() for name in (tool.agent, tool.skill, tool.title)]
        properties = tool.input_schema.get("properties")
        if not isinstance(properties, dict) or tool.input_schema == MESSAGE_SCHEMA:
            properties = {}
        return cls(
            name=" ".join(dict.fromkeys(names)).strip(),
            skill_name=" ".join(dict.fromkeys(names[1:])).strip(),
            description="\n".join([_NEGATIVE_GUIDANCE.sub(" ", tool.description), *tool.tags]),
            examples=tool.examples,
            parameters="\n".join(_iter_parameter_texts(properties)),
            parameter_names=frozenset(properties),
            schema_details="\n".join(islice(_iter_schema_details(tool.input_schema), _MAX_SCHEMA_DETAILS)),
        )


def _split_identifier(name: str) -> str:
    return _WORD_BOUNDARY.sub(" ", name)


def _iter_parameter_texts(properties: Json) -> Iterator[str]:
    for name, schema in properties.items():
        yield _split_identifier(name)
        if isinstance(schema, dict) and isinstance(description := schema.get("description"), str):
            yield _NEGATIVE_GUIDANCE.sub(" ", description)


def _iter_schema_details(root: Json) -> Iterator[str]:
    """Traverse the subschemas breadth-first. Definitions are visited once, so a reference need not be followed."""
    schemas: list[object] = [root]
    for schema in schemas:
        if not isinstance(schema, dict):
            continue
        if isinstance(values := schema.get("enum"), list):
            yield from (_split_identifier(value) for value in values[:_MAX_ENUM_VALUES] if isinstance(value, str))
        if schema is not root and isinstance(properties := schema.get("properties"), dict):
            yield from _iter_parameter_texts(properties)
        for keyword in "properties", "$defs", "definitions":
            if isinstance(members := schema.get(keyword), dict):
                schemas.extend(members.values())
        for keyword in "anyOf", "oneOf", "allOf":
            if isinstance(members := schema.get(keyword), list):
                schemas.extend(members)
        schemas.append(schema.get("items"))
