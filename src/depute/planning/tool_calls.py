"""Parses tool calls and formats their results, in each provider's format."""

from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import BaseModel

from depute.errors import DeputeError
from depute.planning.results import escape_references, extract_attachments
from depute.planning.text import to_text
from depute.protocol.base import Json, compute_digest, to_data
from depute.protocol.files import File
from depute.remote.results import ResultWithText


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's tool call, independent of the provider."""

    name: str
    """The exported tool name, such as `agent__skill`."""
    arguments: Any
    """An object, or its JSON text."""
    id: str | None = None
    turn: str | None = None
    """Identifies the model response that holds the call, which tells apart calls with a reused `id`."""
    source: Any = field(default=None, compare=False, repr=False)
    """The provider's object. Without `turn`, executing the same object again is a retry."""


@dataclass(frozen=True, slots=True)
class Observation:
    """The outcome of a tool call, to be returned to the model."""

    value: Any
    """The skill's result, or an error message if `is_error` is true."""
    is_error: bool = False
    has_output_schema: bool = False


ResultFormatter = Callable[[ToolCall, Observation], Json]


def parse_tool_call(raw_call: Any) -> tuple[ToolCall, ResultFormatter]:
    """Return the call and the result formatter for its provider.

    Args:
        raw_call: A dict, or an SDK object. All supported SDKs use pydantic models.

    Raises:
        DeputeError: `raw_call` is in none of the supported formats.
    """
    call, format_result = _match_tool_call(raw_call)
    return replace(call, source=raw_call), format_result


def _match_tool_call(raw_call: Any) -> tuple[ToolCall, ResultFormatter]:
    match raw_call.model_dump() if isinstance(raw_call, BaseModel) else raw_call:
        case {"function": {"name": str(name)} as function, "id": str(id)}:
            return ToolCall(name, function.get("arguments"), id), _format_openai_chat_result
        case {"type": "function_call", "name": str(name), "call_id": str(id)} as call:
            return ToolCall(name, call.get("arguments"), id), _format_openai_responses_result
        case {"type": "tool_use", "name": str(name), "id": str(id)} as call:
            return ToolCall(name, call.get("input"), id), _format_anthropic_result
        case (
            {"functionCall": {"name": str(name)} as call}
            | {"function_call": {"name": str(name)} as call}
            | ({"name": str(name), "args": _} | {"name": str(name), "id": _} as call)
        ) if not call.keys() & {"type", "arguments", "input"}:
            return ToolCall(name, call.get("args"), call.get("id")), _format_gemini_result
        # The id of a JSON-RPC request is unique only on its connection, so it cannot identify a task.
        case {"method": "tools/call", "params": {"name": str(name)} as call} | ({"name": str(name)} as call) if (
            not call.keys() & {"type", "id", "input"}
        ):
            return ToolCall(name, call.get("arguments")), _format_mcp_result
    raise DeputeError(
        f"This {type(raw_call).__name__} is not a tool call. Pass one item of `tool_calls` or one `function_call` "
        "(OpenAI), a `tool_use` block (Anthropic), a function call (Gemini), "
        "or a `tools/call` request or its params (MCP)."
    )


def encode_base64(file: File) -> str:
    """Return the content of `file` in base64."""
    return b64encode(file.content or b"").decode()


def is_image(file: File) -> bool:
    """Return whether `file` has an image media type."""
    return (file.media_type or "").startswith("image/")


def _render_observation(
    observation: Observation, *, attach: bool = True, has_error_field: bool = True, is_for_model: bool = True
) -> tuple[str, list[File]]:
    data, files = extract_attachments(observation.value, attach=attach)
    text = to_text(escape_references(data) if is_for_model else data) or '""'  # providers reject an empty text block
    return f"Error: {text}" if observation.is_error and not has_error_field else text, files


def _format_openai_chat_result(call: ToolCall, observation: Observation) -> Json:
    text, _ = _render_observation(observation, attach=False, has_error_field=False)  # a tool message holds only text
    return {"role": "tool", "tool_call_id": call.id, "content": text}


def _format_openai_responses_result(call: ToolCall, observation: Observation) -> Json:
    def format_attachment(file: File) -> Json:
        url = f"data:{file.media_type};base64,{encode_base64(file)}"
        if is_image(file):
            return {"type": "input_image", "image_url": url}
        return {"type": "input_file", "filename": file.name or "file.pdf", "file_data": url}

    text, files = _render_observation(observation, has_error_field=False)
    output = [{"type": "input_text", "text": text}, *map(format_attachment, files)] if files else text
    return {"type": "function_call_output", "call_id": call.id, "output": output}


def _format_anthropic_result(call: ToolCall, observation: Observation) -> Json:
    def format_attachment(file: File) -> Json:
        source = {"type": "base64", "media_type": file.media_type, "data": encode_base64(file)}
        return {"type": "image" if is_image(file) else "document", "source": source}

    text, files = _render_observation(observation)
    content = [{"type": "text", "text": text}, *map(format_attachment, files)] if files else text
    return {"type": "tool_result", "tool_use_id": call.id, "content": content, "is_error": observation.is_error}


def _format_gemini_result(call: ToolCall, observation: Observation) -> Json:
    data, files = extract_attachments(observation.value)
    response: Json = {
        "name": call.name,
        "response": {"error" if observation.is_error else "output": escape_references(data)},
    }
    if call.id:
        response["id"] = call.id
    if files:
        response["parts"] = [
            {"inlineData": {"mimeType": file.media_type, "data": encode_base64(file)}} for file in files
        ]
    return {"functionResponse": response}


def _format_mcp_result(_: ToolCall, observation: Observation) -> Json:
    def format_attachment(file: File) -> Json:
        data = encode_base64(file)
        if is_image(file):
            return {"type": "image", "mimeType": file.media_type, "data": data}
        resource = {"uri": f"urn:depute:file:{compute_digest(data)}", "mimeType": file.media_type, "blob": data}
        return {"type": "resource", "resource": resource}

    text, files = _render_observation(observation, is_for_model=False)  # MCP repeats the result as plain JSON text
    content = [{"type": "text", "text": text}, *map(format_attachment, files)]
    result = {"resultType": "complete", "content": content, "isError": observation.is_error}
    value = observation.value.result if isinstance(observation.value, ResultWithText) else observation.value
    return result | {"structuredContent": to_data(value)} if observation.has_output_schema else result
