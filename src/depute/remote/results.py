"""Converts a task to its typed result, or raises the error for its state."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from depute.protocol.base import Model
from depute.protocol.delegation import get_edited_arguments, get_task_info
from depute.protocol.errors import InvalidAgentResponse, get_violations
from depute.protocol.files import File
from depute.protocol.models import Task, TaskState, is_data_as_text
from depute.protocol.tools import Tool, is_plain_text
from depute.remote.approved_result import WithApproval
from depute.remote.errors import NeedsPerson, OutcomeUnknown, ResultDeleted, TaskCanceled, TaskFailed, TaskRejected
from depute.remote.result_parts import (
    combine_values,
    get_artifact_parts,
    get_data_value,
    get_part_value,
    get_parts_value,
    get_result_parts,
    parse_json_text,
    remove_repeated_text,
)

_ERRORS_BY_STATE = {TaskState.FAILED: TaskFailed, TaskState.REJECTED: TaskRejected, TaskState.CANCELED: TaskCanceled}

get_type_adapter = lru_cache(maxsize=1024)(TypeAdapter[Any])
"""Returns the cached pydantic adapter for a type."""

_UNTYPED = "untyped"
_CHUNK_SHAPES = ("chunks", "text in chunks")


@dataclass(frozen=True, slots=True)
class ResultWithText:
    """A structured result and the text that accompanied it. A model receives both."""

    result: Any
    text: str


def get_result_shape(tool: Tool | None) -> str | None:
    """Return what the parts of a result of `tool` leave ambiguous: one chunk or file looks like a list of one.

    Journals store the returned strings. None means any other declared type.
    """
    if not (tool and tool.output_schema is not None):
        return _UNTYPED
    schema = tool.output_schema
    if tool.streams:
        return "text in chunks" if is_plain_text(schema) else "chunks"
    json_types = {str(option.get("type")) for option in schema.get("anyOf", [schema]) if isinstance(option, dict)} - {
        "null"
    }
    return "list" if json_types == {"array"} else "object" if json_types == {"object"} else None


def get_task_result(task: Task, shape: str | None = None, returns: Any = None) -> Any:
    """Return the result of a completed task.

    Args:
        task: The task as last received.
        shape: The value of `get_result_shape` for its skill.
        returns: The type to validate the result as. `ResultWithText` wraps a result that has accompanying text.

    Raises:
        TaskError: The task has not completed, or its result was deleted.
        InvalidAgentResponse: The result is not a valid `returns`.
    """
    if task.status.state is not TaskState.COMPLETED:
        if task.status.state is TaskState.FAILED and get_task_info(task).outcome_unknown:
            raise OutcomeUnknown(task)
        raise _ERRORS_BY_STATE.get(task.status.state, NeedsPerson)(task)
    if not task.artifacts and task.metadata and get_task_info(task).deleted:
        raise ResultDeleted(task)
    if returns is None or returns is ResultWithText:
        value = _get_value(task, shape)
        return ResultWithText(value, text) if returns and (text := get_accompanying_text(task, value)) else value
    if (get_origin(returns) or returns) is WithApproval:
        value_type = next(iter(get_args(returns)), None)
        return WithApproval(get_task_result(task, shape, value_type), get_task_info(task).approval)
    errors = []
    for value in _generate_candidates(task, shape, returns):
        try:
            if isinstance(value, File) or (isinstance(value, list) and any(isinstance(item, Model) for item in value)):
                return get_type_adapter(returns).validate_python(value)
            return get_type_adapter(returns).validate_json(to_json(value), by_name=True)
        except ValidationError as error:
            errors.append(error)
    violations = get_violations(errors[0])
    details = "; ".join(f"{field or 'the result'}: {text}" for field, text in violations.items())
    raise InvalidAgentResponse(
        f"Task {task.id} completed, but its result is not a valid {errors[0].title}: {details}", violations
    )


def get_accompanying_text(task: Task, value: Any) -> str:
    """Return the text of a completed task that its result `value` leaves out, such as a warning beside typed data."""
    groups = get_result_parts(task)
    lines = [task.status.text] if get_artifact_parts(task) else []
    for parts in groups:
        if any(part.has_data for part in parts):
            lines += [part.text for part in remove_repeated_text(parts) if part.text]
        elif len(groups) > 1 and not isinstance(value, str) and isinstance(text := get_parts_value(parts), str):
            lines.append(text)
    if (arguments := get_edited_arguments(task)) is not None:
        lines.append(f"An approver edited the call. It ran with these arguments: {to_json(arguments).decode()}")
    return "\n".join(line for line in lines if line and not _contains_text(value, line))


def _contains_text(value: Any, text: str) -> bool:
    items = value if isinstance(value, list) else ()
    return is_data_as_text(text, value) or any(_contains_text(item, text) for item in items)


def _get_value(task: Task, shape: str | None) -> Any:
    if shape in _CHUNK_SHAPES:
        chunks = [get_part_value(part) for parts in get_artifact_parts(task) for part in parts]
        return "".join(map(str, chunks)) if shape == "text in chunks" else chunks
    groups = get_result_parts(task)
    if shape in ("object", "list") and len(groups) > 1:
        groups = [parts for parts in groups if any(part.text is None for part in parts)] or groups
    value = combine_values([get_parts_value(parts) if shape == _UNTYPED else get_data_value(parts) for parts in groups])
    if shape == "list" and isinstance(value, File):
        return [value]
    return parse_json_text(value) if shape in ("object", "list") else value


def _generate_candidates(task: Task, shape: str | None, returns: Any) -> Iterator[Any]:
    """Yield the interpretations of a result that may match `returns`, data before its accompanying text."""
    is_untyped = shape == _UNTYPED and returns not in (Any, object)
    yield _get_value(task, None if is_untyped else shape)
    if is_untyped:
        yield _get_value(task, "object")
        yield _get_value(task, _UNTYPED)
        if task.status.message and any(part.has_data for part in task.status.message.parts):
            yield get_data_value(task.status.message.parts)
        texts = [get_parts_value([part for part in parts if part.text is not None]) for parts in get_result_parts(task)]
        if returns is str and any(texts):
            yield "\n".join(filter(None, texts))
    if len(data_parts := [part for parts in get_result_parts(task) for part in parts if part.has_data]) == 1:
        yield data_parts[0].data  # without the files beside it
