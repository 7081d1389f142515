"""Parses a peer's response leniently: deviations from the protocol are normalized where the meaning is unambiguous."""

from datetime import UTC, datetime
from typing import Any

from pydantic import ValidationError

from depute.protocol.base import Model, compute_digest
from depute.protocol.compat.v03 import convert_fields, enum_from_legacy, for_each_item, part_from_legacy
from depute.protocol.errors import parse_response
from depute.protocol.models import Event, Role
from depute.protocol.requests import ListTasksResponse


def parse_lenient_response[M: Model](model: type[M], response: Any) -> M:
    """Parse an event, a task or a page of tasks. Raises InvalidAgentResponse if it cannot be normalized."""
    try:
        return model.model_validate(response)
    except ValidationError:
        normalize = (
            _normalize_event
            if model is Event
            else _normalize_task_page
            if model is ListTasksResponse
            else _normalize_task
        )
        return parse_response(model, normalize(response))


def _apply_defaults(value: Any, **defaults: Any) -> Any:
    return defaults | value if isinstance(value, dict) else value


def _normalize_event(event: Any) -> Any:
    def normalize_update(value: Any) -> Any:
        return _apply_defaults(_normalize_task(value), contextId="")

    return convert_fields(
        event,
        task=_normalize_task,
        message=_normalize_message,
        statusUpdate=normalize_update,
        artifactUpdate=normalize_update,
    )


def _normalize_task_page(page: Any) -> Any:
    return _apply_defaults(
        convert_fields(page, tasks=for_each_item(_normalize_task)), tasks=[], nextPageToken="", pageSize=0, totalSize=0
    )


def _normalize_task(task: Any) -> Any:
    def normalize_history(messages: Any) -> Any:
        return list(filter(None, map(_normalize_message, messages))) if isinstance(messages, list) else None

    return convert_fields(
        task,
        status=_normalize_status,
        artifact=_normalize_artifact,
        artifacts=for_each_item(_normalize_artifact),
        history=normalize_history,
    )


def _normalize_status(status: Any) -> Any:
    return convert_fields(status, state=enum_from_legacy, message=_normalize_message, timestamp=_parse_timestamp)


def _parse_timestamp(text: Any) -> datetime | None:
    """Parse an ISO 8601 timestamp. One without an offset is in UTC, as A2A specifies."""
    try:
        timestamp = datetime.fromisoformat(text)
    except TypeError, ValueError:
        return None
    return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)


def _normalize_message(message: Any) -> Any:
    """Fill in a message's missing role and id. Returns None if it has no content."""
    message = _apply_defaults(
        convert_fields(message, role=enum_from_legacy, parts=_normalize_parts), role=Role.AGENT, parts=[]
    )
    if not isinstance(message, dict):
        return message
    return (
        message | {"messageId": message.get("messageId") or compute_digest(message)} if message["parts"] != [] else None
    )


def _normalize_artifact(artifact: Any) -> Any:
    # The id is derived from the content, so that it is stable across reads of the task.
    return _apply_defaults(
        convert_fields(artifact, parts=_normalize_parts), artifactId=compute_digest(artifact), parts=[]
    )


def _normalize_parts(parts: Any) -> Any:
    def is_empty(part: Any) -> bool:
        return isinstance(part, dict) and part.keys() <= {"kind", "metadata", "mediaType", "filename"}

    if not isinstance(parts, list):
        return parts
    return [part_from_legacy(part) if _is_legacy_file_part(part) else part for part in parts if not is_empty(part)]


def _is_legacy_file_part(part: Any) -> bool:
    return isinstance(part, dict) and "file" in part
