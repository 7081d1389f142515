"""Checks that each skill has valid schemas with described parameters."""

from collections.abc import Iterator
from textwrap import shorten

from jsonschema_rs import ValidationError

from depute.lint.findings import Finding, create_finding
from depute.protocol.base import Json
from depute.protocol.card import AgentCard
from depute.protocol.delegation import DELEGATION_URI
from depute.protocol.tools import Tool
from depute.skills.export import get_parameters_schema
from depute.skills.schema import SchemaChecker

_DRAFT_2020_12 = "https://json-schema.org/draft/2020-12/schema"


def check_schemas(card: AgentCard, tools: list[Tool]) -> Iterator[Finding]:
    """Yield the `no-schema`, `invalid-schema` and `undescribed-parameter` findings for the `tools` of `card`."""
    # On a Depute agent, a skill without a schema is a message handler, which needs none.
    untyped_tools = (
        [] if card.get_extension_params(DELEGATION_URI) else [tool for tool in tools if tool.input_mode is None]
    )
    if len(untyped_tools) == len(tools):
        yield create_finding("no-schema", card.name, "No skill has a schema, so callers can only send text.")
    else:
        yield from (
            create_finding("no-schema", tool, "The skill has no schema, so callers can only send text.")
            for tool in untyped_tools
        )
    for tool in tools:
        if schema_error := _describe_schema_error(tool.output_schema or {}):
            yield create_finding("invalid-schema", tool, f"The output schema is invalid{schema_error}.")
        if schema_error := _describe_schema_error(tool.input_schema):
            yield create_finding("invalid-schema", tool, f"The input schema is invalid{schema_error}.")
        else:
            yield from _check_parameters(tool)


def _describe_schema_error(schema: Json) -> str | None:
    try:
        SchemaChecker({**schema, "$schema": _DRAFT_2020_12})  # providers assume this draft and ignore `$schema`
    except ValidationError as error:
        pointer = "".join(f"/{segment}" for segment in error.instance_path)
        return f"{pointer and f' at {pointer}'}: {shorten(error.message, 200, placeholder='...')}"
    except ValueError as error:
        return f": {shorten(str(error), 200, placeholder='...')}"
    return None


def _check_parameters(tool: Tool) -> Iterator[Finding]:
    parameters = get_parameters_schema(tool)
    for name, schema in parameters["properties"].items():
        if not _is_described(schema):
            yield create_finding("undescribed-parameter", tool, f"The parameter `{name}` has no description.", name)
    if parameters.get("additionalProperties") is False and "patternProperties" not in parameters:
        for name in parameters.get("required", ()):
            if name not in parameters["properties"]:
                yield create_finding(
                    "invalid-schema", tool, f"`{name}` is required but not allowed, so no input is valid.", name
                )


def _is_described(schema: Json) -> bool:
    subschemas = [subschema for key in ("anyOf", "oneOf", "allOf") for subschema in schema.get(key, ())]
    return bool(schema.get("description", "").strip()) or "const" in schema or any(map(_is_described, subschemas))
