"""The tools that an MCP client is offered: the network's skills and the server's built-in tools."""

from typing import Annotated, Any

from mcp import types
from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_json

from depute.protocol.base import Json
from depute.protocol.files import FILE_FORMAT
from depute.protocol.tools import Tool
from depute.skills.export import export, tool_names
from depute.skills.export.root import nest_schema
from depute.skills.schema import SchemaChecker

MAX_LISTED_SKILLS = 60
"""A longer list would use too much of a model's context, and exceed the limit of many clients."""
_WRAPPER_PROPERTY = "result"


class BuiltinTool(BaseModel):
    """The arguments of a built-in tool. A subclass's docstring is the description that the model receives."""

    model_config = ConfigDict(extra="forbid")


class SearchTool(BuiltinTool):
    """Find the skills that fit a need, with the schema of their arguments. Then use one with depute_call."""

    need: Annotated[str, Field(description="What is to be done, in a few words.")]
    limit: Annotated[int, Field(ge=1, le=20, description="How many skills to list.")] = 5


class CallTool(BuiltinTool):
    """Call a skill that depute_search has found."""

    skill: Annotated[str, Field(description="Its name, as `agent.skill`.")]
    arguments: Annotated[Json, Field(description="As its schema says.")] = {}


class TaskTool(BuiltinTool):
    """The arguments of a built-in tool that acts on an existing task."""

    task_id: Annotated[str, Field(min_length=1, description="As an earlier result gave it.")]


class ResultTool(TaskTool):
    """Collect the outcome of a call that was sleeping or waiting for a person. It starts nothing."""

    wait_seconds: Annotated[float, Field(ge=0, le=600, description="How long to wait for it.")] = 30


class AnswerTool(TaskTool):
    """Pass on the user's answer to a task's question, and get the outcome. It cannot approve anything."""

    question_id: Annotated[str, Field(description="As an earlier result gave it.")]
    answer: Annotated[Any, Field(description="The answer, as text or as JSON that fits the question's schema.")]


class CancelTool(TaskTool):
    """Stop a task that is waiting or running. It undoes nothing."""


_DISCOVERY_TOOLS: dict[str, type[BuiltinTool]] = {"depute_search": SearchTool, "depute_call": CallTool}
_TASK_TOOLS: dict[str, type[BuiltinTool]] = {
    "depute_result": ResultTool,
    "depute_answer": AnswerTool,
    "depute_cancel": CancelTool,
}
BUILTIN_TOOLS = _DISCOVERY_TOOLS | _TASK_TOOLS


def list_tools(skills: list[Tool], *, is_modern: bool) -> list[types.Tool]:
    """List the skills and task tools. Above `MAX_LISTED_SKILLS`, search and call tools replace the skills."""
    if len(skills) > MAX_LISTED_SKILLS:
        return [_declare_builtin_tool(*entry) for entry in BUILTIN_TOOLS.items()]
    declared = [
        types.Tool.model_validate(declare_tool(skill, is_modern=is_modern)) for skill in tool_names(skills).values()
    ]
    return [*declared, *(_declare_builtin_tool(*entry) for entry in _TASK_TOOLS.items())]


def declare_tool(tool: Tool, *, is_modern: bool) -> Json:
    """Return the MCP declaration of `tool`. `is_modern` is True from protocol version 2026-07-28."""
    [declared] = export([tool], "mcp")
    if returns_files(tool):  # files are sent as content blocks, and must not be sent twice
        del declared["outputSchema"]
    elif _needs_wrapping(declared, is_modern):
        outer = {"type": "object", "required": [_WRAPPER_PROPERTY]}
        declared["outputSchema"] = nest_schema(declared["outputSchema"], outer, "properties", _WRAPPER_PROPERTY)
    return declared


def build_structured_fields(tool: Tool, result: Any, *, is_modern: bool) -> Json:
    """Return the `CallToolResult` fields that the tool's `outputSchema` requires for `result`."""
    if tool.output_schema is None or returns_files(tool):
        return {}
    is_wrapped = _needs_wrapping(export([tool], "mcp")[0], is_modern)
    if not (is_wrapped or is_modern or isinstance(result, dict)):
        return {}  # an external result that violates its schema, which this protocol version cannot carry
    return {"structured_content": {_WRAPPER_PROPERTY: result} if is_wrapped else result}


def returns_files(tool: Tool) -> bool:
    """Whether the output schema of `tool` contains a file."""
    return to_json(FILE_FORMAT) in to_json(tool.output_schema)


def _needs_wrapping(declared: Json, is_modern: bool) -> bool:
    """Before 2026-07-28, a structured result had to be an object. Since then, the package drops one that is null."""
    schema = declared.get("outputSchema", {"type": "object"})
    return schema.get("type") != "object" and (not is_modern or SchemaChecker(schema).accepts(None))


def _declare_builtin_tool(name: str, arguments: type[BuiltinTool]) -> types.Tool:
    schema, is_read_only = arguments.model_json_schema(), arguments in (SearchTool, ResultTool)
    hints = types.ToolAnnotations(
        read_only_hint=is_read_only, destructive_hint=not is_read_only, idempotent_hint=is_read_only
    )
    return types.Tool(name=name, description=schema.pop("description"), input_schema=schema, annotations=hints)
