"""Repairs or removes the invalid tools in a `tools/list` result, which the SDK would reject as a whole."""

from collections.abc import Callable
from typing import Any

from mcp.shared.inbound import find_invalid_x_mcp_header
from mcp.types.methods import validate_server_result
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError
from pydantic_core import to_json

from depute.errors import DeputeError
from depute.protocol.base import Json
from depute.protocol.card_reader import MAX_CARD_NESTING, MAX_CARD_VALUES
from depute.protocol.json_limits import check_json_limits

_MAX_TOOL_NESTING = MAX_CARD_NESTING - 8
"""A card nests a tool's schemas several levels deep."""
_MAX_REASON_LENGTH = 200


def repair_tool_page(page: Json, version: str) -> tuple[Json, list[str]]:
    """Return `page` with only tools that are valid in protocol `version`, and a warning for each change."""

    def find_error(tools: list[Any]) -> str | None:
        try:
            validate_server_result("tools/list", version, page | {"tools": tools})
            check_json_limits(to_json(tools), MAX_CARD_VALUES, _MAX_TOOL_NESTING)
        except ValidationError as error:
            details = error.errors()[0]
            return f"{'.'.join(map(str, details['loc'][2:]))}: {details['msg']}"[:_MAX_REASON_LENGTH]
        except (DeputeError, ValueError) as error:
            return str(error)[:_MAX_REASON_LENGTH].rstrip(".")
        if version not in MODERN_PROTOCOL_VERSIONS:
            return None
        return next(filter(None, (find_invalid_x_mcp_header(tool["inputSchema"]) for tool in tools)), None)

    tools = page.get("tools")
    if not isinstance(tools, list) or find_error([]):
        return page, []  # the SDK reports a page that is invalid apart from its tools
    if all(map(_has_name, tools)) and not find_error(tools):
        return page, []
    repaired_tools, warnings = [], []
    for index, tool in enumerate(tools):
        if not _has_name(tool):
            warnings.append(f"The tool at index {index} was skipped, because it has no name.")
            continue
        repaired_tool, changes = _repair_tool(tool, lambda candidate: find_error([candidate]))
        repaired_tools += [repaired_tool] if repaired_tool else []
        warnings += [f"Tool {tool['name'][:100]!r} {change}." for change in changes]
    return page | {"tools": repaired_tools}, warnings


def _has_name(tool: Any) -> bool:
    return isinstance(tool, dict) and isinstance(tool.get("name"), str) and bool(tool["name"].strip())


def _repair_tool(tool: Json, find_error: Callable[[Json], str | None]) -> tuple[Json | None, list[str]]:
    """Return the valid part of `tool`, or None if its arguments are not described, and what was changed."""
    if not find_error(tool):
        return tool, []
    changes, schema = [], {} if tool.get("inputSchema") is None else tool["inputSchema"]
    if isinstance(schema, dict) and "type" not in schema:
        schema = {"type": "object", **schema}
        changes.append('has no inputSchema with a root type, so "type": "object" was added')
    repaired_tool = {"name": tool["name"], "inputSchema": schema}
    if reason := find_error(repaired_tool):
        return None, [f"was skipped, because it is invalid ({reason})"]
    for field in sorted(tool.keys() - repaired_tool.keys()):
        if reason := find_error(repaired_tool | {field: tool[field]}):
            changes.append(f"has an invalid field {field[:100]!r}, which is ignored ({reason})")
        else:
            repaired_tool[field] = tool[field]
    return repaired_tool, changes
