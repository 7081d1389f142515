"""Checks data against the providers' own SDK types. No key may be unknown to them."""

from collections.abc import Iterable, Mapping
from functools import cache

import anthropic.types
import google.genai.types
import mcp.types
import openai.types.chat
import openai.types.responses
from pydantic import BaseModel, TypeAdapter

TOOL_TYPES = {
    "openai": openai.types.chat.ChatCompletionFunctionToolParam,
    "openai-responses": openai.types.responses.FunctionToolParam,
    "anthropic": anthropic.types.ToolParam,
    "gemini": google.genai.types.Tool,
    "mcp": mcp.types.Tool,
}
RESULT_TYPES = {
    "openai": openai.types.chat.ChatCompletionToolMessageParam,
    "openai-responses": openai.types.responses.response_input_param.FunctionCallOutput,
    "anthropic": anthropic.types.ToolResultBlockParam,
    "gemini": google.genai.types.Part,
    "mcp": mcp.types.CallToolResult,
}
_get_adapter = cache(TypeAdapter)


def assert_matches_sdk_type(sdk_type, data):
    validated = _get_adapter(sdk_type).validate_python(data)
    if isinstance(validated, BaseModel):
        validated = validated.model_dump(mode="json", by_alias=True, exclude_unset=True)
    assert _materialize_iterables(validated) == data


def _materialize_iterables(value):
    """Convert iterables to lists recursively, since Pydantic validates an `Iterable` lazily."""
    if isinstance(value, Mapping):
        return {key: _materialize_iterables(item) for key, item in value.items()}
    return (
        list(map(_materialize_iterables, value))
        if isinstance(value, Iterable) and not isinstance(value, str)
        else value
    )
