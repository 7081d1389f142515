"""Builds the A2A messages for calls and answers."""

from collections import deque
from typing import Any

from pydantic import AliasChoices, AliasPath, RootModel
from pydantic.fields import FieldInfo
from pydantic_core import to_json

from depute.protocol.base import Json, to_data
from depute.protocol.delegation import DELEGATION_URI, CallOptions
from depute.protocol.errors import InvalidParams
from depute.protocol.files import File, get_local_content, list_large_files
from depute.protocol.models import Message, Part, Role, Task, generate_id
from depute.protocol.tools import Tool

_SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})


def to_json_data(value: Any, subject: str) -> Any:
    """Return `value` as JSON data, with the field names that its receiver validates.

    Raises:
        InvalidParams: `value` is not serializable. The message begins with `subject`.
    """
    try:
        return _apply_validation_aliases(value, to_data(value))
    except ValueError as error:
        raise InvalidParams(f"{subject} cannot be sent as JSON: {error}") from None


def _apply_validation_aliases(value: Any, data: Any) -> Any:
    """Pydantic writes a field under its serialization alias, but the receiver reads it by its validation alias."""
    if not isinstance(data, dict | list):
        return data
    if type(value) is dict and _SCALAR_TYPES.issuperset(map(type, value.values())):
        return data
    if isinstance(value, RootModel):
        return _apply_validation_aliases(value.root, data)
    if isinstance(data, dict) and (fields := getattr(type(value), "__pydantic_fields__", None)):
        renamed = {}
        for name, field in fields.items():
            if (serialized_name := field.serialization_alias or name) in data:
                renamed[_get_validation_alias(name, field)] = _apply_validation_aliases(
                    getattr(value, name), data.pop(serialized_name)
                )
        return renamed | data
    if isinstance(value, dict) and isinstance(data, dict) and len(value) == len(data):
        return dict(zip(data, map(_apply_validation_aliases, value.values(), data.values(), strict=True), strict=True))
    if isinstance(value, list | tuple | set | frozenset | deque) and isinstance(data, list) and len(value) == len(data):
        return list(map(_apply_validation_aliases, value, data, strict=True))
    return data


def _get_validation_alias(name: str, field: FieldInfo) -> str:
    """Return the name that the field has in its model's validation schema."""
    alias = field.validation_alias
    for choice in alias.choices if isinstance(alias, AliasChoices) else [alias]:
        path = choice.path if isinstance(choice, AliasPath) else [choice]
        if len(path) == 1 and isinstance(path[0], str):
            return path[0]
    return name


def build_call_message(
    tool: Tool, arguments: Any, options: CallOptions | None, conversation: str | None = None
) -> Message:
    """Return the message that calls `tool`.

    Args:
        tool: The skill to call.
        arguments: A mapping or a model. A string is sent unchanged as text.
        options: The delegation extension's options, for Depute agents only.
        conversation: The `context_id` to continue.

    Raises:
        InvalidParams: The arguments are not serializable, or the skill accepts only one string.
    """
    data = to_json_data({} if arguments is None else arguments, f"The arguments for {tool.name}")
    return build_data_message(tool, data, options, conversation)


def build_data_message(tool: Tool, data: Any, options: CallOptions | None, conversation: str | None) -> Message:
    """As `build_call_message`, for arguments that are JSON data already."""
    if isinstance(data, str):
        part = Part(text=data)
    elif tool.input_mode == "text/plain":  # it has a schema, but takes only text
        part = Part(text=to_json(data).decode())
    elif tool.input_mode:
        part = Part(data=data, media_type=tool.input_mode)
    elif isinstance(data, dict) and data.keys() == {"message"} and isinstance(data["message"], str):
        part = Part(text=data["message"])
    else:
        violations = {"message": "This skill has no schema, so it takes one string, `message`, and nothing else"}
        raise InvalidParams.from_violations(f"Bad arguments for {tool.name}", violations)
    return _build_message(part, options, {"skillId": tool.skill}, conversation)


def build_answer_message(task: Task, answer: Any, options: CallOptions | None) -> Message:
    """Return the message that sends `answer` (text, JSON data or a `File`) to `task`, with the extension's
    `options`.

    Raises:
        InvalidParams: `answer` is not serializable.
    """
    if isinstance(answer, File):
        part = answer.to_part()
    elif any(map(get_local_content, list_large_files(answer))):
        raise InvalidParams("The answer contains a file above 48 MiB. Only arguments and results can hold one.")
    else:
        part = Part(text=answer) if isinstance(answer, str) else Part(data=to_json_data(answer, "The answer"))
    message = _build_message(part, options, {}, task.context_id)
    message.task_id = task.id
    return message


def _build_message(part: Part, options: CallOptions | None, metadata: Json, context_id: str | None) -> Message:
    extensions = None
    if options and (fields := options.to_dict()):
        metadata[DELEGATION_URI], extensions = fields, [DELEGATION_URI]
    message = Message(
        message_id=generate_id(), role=Role.USER, parts=[part], metadata=metadata or None, extensions=extensions
    )
    message.context_id = context_id  # an assignment is not validated, so the agent reports an invalid id
    return message
