"""Each provider's format for a list of tools."""

import re
from collections.abc import Sequence
from typing import Literal, get_args

from depute.errors import DeputeError, suggest_names
from depute.protocol.base import Json
from depute.protocol.effects import get_effect_policy
from depute.protocol.tools import Tool
from depute.skills.export.names import tool_names
from depute.skills.export.portable import PortableSchema, append_description, make_portable
from depute.skills.export.root import ensure_object_root, nest_schema
from depute.skills.export.strict import AnthropicStrictBudget, is_openai_strict

Format = Literal["openai", "openai-responses", "anthropic", "gemini", "mcp"]

MAX_TOOLS = {"openai": 128, "gemini": 512}
ANTHROPIC_KEY_PATTERN = re.compile(r"[A-Za-z0-9_.-]{1,64}")


def export(tools: Sequence[Tool], format: Format) -> list[Json]:
    """Return the value of `tools` for a provider's request, or for an MCP `tools/list` result.

    Args:
        tools: The tools to export. `tool_names` maps the exported names back to them.
        format: `openai`, `openai-responses`, `anthropic`, `gemini` or `mcp`.

    Raises:
        DeputeError: `format` is unknown, or there are more tools than the provider accepts.
    """
    if format not in get_args(Format):
        raise DeputeError(f"There is no tool format {format!r}. {suggest_names(str(format), get_args(Format))}")
    entries = tool_names(tools).items()
    if len(entries) > MAX_TOOLS.get(format, len(entries)):
        raise DeputeError(
            f"The {format} format takes at most {MAX_TOOLS[format]} tools in a request, and there are {len(entries)}. "
            "Export fewer, such as the best matches for the task."
        )
    match format:
        case "openai":
            return [{"type": "function", "function": _to_openai_tool(name, tool)} for name, tool in entries]
        case "openai-responses":
            return [{"type": "function", **_to_openai_tool(name, tool)} for name, tool in entries]
        case "anthropic":
            budget = AnthropicStrictBudget()
            return [_to_anthropic_tool(name, tool, budget) for name, tool in entries]
        case "gemini":
            return (
                [{"functionDeclarations": [_to_gemini_tool(name, tool) for name, tool in entries]}] if entries else []
            )
        case "mcp":
            return [_to_mcp_tool(name, tool) for name, tool in entries]


def _build_common_fields(name: str, tool: Tool) -> Json:
    return {"name": name, "description": tool.description.strip() or tool.title or tool.name}


def _to_openai_tool(name: str, tool: Tool) -> Json:
    source = ensure_object_root(make_portable(tool.input_schema, for_grammar=True))
    return {**_build_common_fields(name, tool), "parameters": source.schema, "strict": is_openai_strict(source)}


def _to_anthropic_tool(name: str, tool: Tool, budget: AnthropicStrictBudget) -> Json:
    source = ensure_object_root(make_portable(tool.input_schema, for_grammar=True))  # llama.cpp serves this API too
    schema = source.schema
    # Anthropic rejects a property name such as `filter[id]`. A pattern that matches only that name is equivalent.
    if invalid_keys := [key for key in schema["properties"] if not ANTHROPIC_KEY_PATTERN.fullmatch(key)]:
        schema = append_description(schema, f"Also takes: {', '.join(invalid_keys)}.")
        for key in invalid_keys:
            pattern = "^" + re.sub(r"[\\^$.*+?()\[\]{}|]", r"\\\g<0>", key) + "$"
            schema.setdefault("patternProperties", {})[pattern] = schema["properties"].pop(key)
    strict = {"strict": True} if budget.try_reserve(PortableSchema(schema, source.is_exact)) else {}
    return {**_build_common_fields(name, tool), "input_schema": schema, **strict}


def _to_gemini_tool(name: str, tool: Tool) -> Json:
    schema = ensure_object_root(make_portable(tool.input_schema, allow_refs=False)).schema
    return {**_build_common_fields(name, tool), "parametersJsonSchema": schema}


def _to_mcp_tool(name: str, tool: Tool) -> Json:
    is_read_only = not get_effect_policy(tool.effect).has_effect
    declaration = {
        **_build_common_fields(name, tool),
        "title": tool.title or tool.name,
        "inputSchema": ensure_object_root(make_portable(tool.input_schema)).schema,
        # An idempotent skill may be re-run under its key. MCP's hint promises more: that a second call does nothing.
        "annotations": {
            "readOnlyHint": is_read_only,
            "destructiveHint": not is_read_only,
            "idempotentHint": is_read_only,
        },
    }
    if tool.output_schema is not None:
        declaration["outputSchema"] = build_result_schema(tool.output_schema, streams=tool.streams)
    return declaration


def build_result_schema(output_schema: Json, *, streams: bool) -> Json:
    """Return the schema of a whole result. With `streams`, `output_schema` describes one chunk."""
    if streams and output_schema.get("type") == "string":
        return {"type": "string"}  # a chunk's length or pattern does not apply to the concatenation
    schema = make_portable(output_schema).schema
    return nest_schema(schema, {"type": "array"}, "items") if streams else schema
