"""Reports where exporting a skill loses information because of a model provider's limits."""

import re
from collections.abc import Iterator

from depute.lint.findings import Finding, create_finding
from depute.protocol.base import Json
from depute.protocol.schemas import transform_schema
from depute.protocol.tools import Tool
from depute.skills.export import tool_names
from depute.skills.export.formats import ANTHROPIC_KEY_PATTERN, MAX_TOOLS
from depute.skills.export.patterns import is_openai_pattern
from depute.skills.export.portable import make_portable
from depute.skills.export.root import ensure_object_root
from depute.skills.export.strict import find_exceeded_openai_limit


def check_tool_count(tools: list[Tool]) -> Iterator[Finding]:
    """Yield `too-many-tools` for each export format whose limit `tools` exceeds."""
    for format, max_count in MAX_TOOLS.items():
        if len(tools) > max_count:
            yield create_finding(
                "too-many-tools", None, f"There are {len(tools)} skills, and the {format} format allows {max_count}."
            )


def check_export(tool: Tool) -> Iterator[Finding]:
    """Yield a finding for each part of the name or input schema of `tool` that an export must alter."""
    [exported_name], unshortened_name = tool_names([tool]), f"{tool.agent}__{tool.skill}"
    if exported_name != unshortened_name and re.fullmatch(r"[\w-]{65,}", unshortened_name, re.ASCII):
        yield create_finding(
            "long-name", tool, f"The tool name exceeds 64 characters, and is exported as `{exported_name}`."
        )
    source = make_portable(tool.input_schema)
    object_schema = ensure_object_root(source).schema
    if any(object_schema.get(key) != value for key, value in source.schema.items()):
        message = "Providers require an object at the schema's root, so the export loosens or wraps the input schema."
        yield create_finding("root-not-object", tool, message)
    for name in object_schema["properties"]:
        if not ANTHROPIC_KEY_PATTERN.fullmatch(name):
            yield create_finding("argument-name", tool, f"Anthropic rejects the argument name `{name}`.", name)
    if "$defs" in object_schema:
        message = "The input schema is recursive or too deep to inline, so part of it is unconstrained for Gemini."
        yield create_finding("recursive-schema", tool, message)
    if _has_unportable_pattern(object_schema):
        yield create_finding(
            "unportable-pattern", tool, "OpenAI does not support one `pattern`, so it is exported as description text."
        )
    if limit := find_exceeded_openai_limit(object_schema):
        yield create_finding(
            "large-schema", tool, f"The input schema exceeds the limit of {limit} in OpenAI's strict mode."
        )


def _has_unportable_pattern(schema: Json) -> bool:
    patterns: list[str] = []

    def collect_pattern(node: Json) -> Json:
        # The card reader has already moved such a pattern into the description.
        patterns.append(node.get("pattern") or node.get("description", "").partition("Must match ")[2])
        return node

    transform_schema(schema, collect_pattern)
    return not all(map(is_openai_pattern, patterns))
