"""Builds the summary of a task from its request, and removes from it what must stay with the agent."""

import re
from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json

from depute.protocol.base import Json
from depute.protocol.blobs import BlobReference
from depute.protocol.delegation import DELEGATION_URI
from depute.protocol.models import INTERRUPTED_STATES, Message, Part, Role, Task
from depute.protocol.task_search import TaskSummary

MAX_TEXT_LENGTH = 20_000
"""How many characters of a task's arguments can be searched."""
_MAX_PREVIEW_LENGTH = 200
_MAX_PREVIEW_VALUE_LENGTH = 60
_MAX_STATUS_LENGTH = 1000
_PART_KEYS = frozenset({"raw", "filename", "mediaType", "media_type", "metadata"})
_FILE_KEYS = frozenset({"name", "mediaType", "media_type", "content", "url"})
_BASE64_PATTERN = re.compile(r"[A-Za-z0-9+/_-]*={0,2}")
_MAX_WORD_LENGTH = 64
_PUBLIC_KEYS = (
    *("skill", "effect", "caller", "person", "created", "parent", "updates"),
    *("marks", "effects", "outcomeUnknown", "clearedBy", "retriedAs", "approverScopes", "sleep"),
)
"""The metadata that is published of a sensitive task. Any other key may quote its arguments."""
_SENSITIVE_REASON = "The task is sensitive. Open it to see why it is blocked."


def summarize_task(task: Task, request: Message | None, *, is_sensitive: bool = False) -> TaskSummary:
    """Return the summary of `task`, whose first message is `request`.

    Args:
        is_sensitive: The task's skill is sensitive. The task is also sensitive if it or `request` has that label.
    """
    info, options = _get_extension_data(task.metadata), _get_extension_data(request.metadata if request else None)
    is_sensitive = is_sensitive or any("sensitive" in (data.get("marks") or ()) for data in (info, options))
    values = [_get_part_value(part) for part in request.parts] if request else []
    edited = _find_edited_arguments(task.id, info)
    shown, searched = ([edited], [edited, *values]) if edited else (values, values)
    return TaskSummary(
        task=task,
        key=options.get("key"),
        preview=None if is_sensitive else _build_preview(shown) or None,
        text=_join_text(searched) or None,
        is_sensitive=is_sensitive,
        own_wait_count=sum(wait.get("taskId") == task.id for wait in info.get("waits") or ()),
    )


def redact_summary(summary: TaskSummary) -> TaskSummary:
    """Return `summary` as the broker may store it.

    Waits are always removed: an approval is read from the agent that acts, and may be that of a sensitive descendant.
    """
    task, message = summary.task, summary.task.status.message
    info = _get_extension_data(task.metadata)
    if summary.is_sensitive:
        public_info = {key: info[key] for key in _PUBLIC_KEYS if key in info}
        if blocked := info.get("blocked"):
            public_info["blocked"] = {"taskId": blocked["taskId"], "reason": _SENSITIVE_REASON}
            if blocked.get("restored"):
                public_info["blocked"]["restored"] = True
        message = None
    elif task.status.state in INTERRUPTED_STATES:
        public_info, message = {key: value for key, value in info.items() if key != "waits"}, None
    elif message and len(message.to_json()) > 2 * _MAX_STATUS_LENGTH:
        parts = [Part(text=_truncate_text(task.status.text, _MAX_STATUS_LENGTH))]
        public_info, message = info, Message(message_id=message.message_id, role=Role.AGENT, parts=parts)
    else:
        return summary
    status = task.status.model_copy(update={"message": message})
    task = Task(id=task.id, context_id=task.context_id, status=status, metadata={DELEGATION_URI: public_info})
    fields = {name: getattr(summary, name) for name in TaskSummary.model_fields}  # without the cached properties
    return TaskSummary(
        **fields | {"task": task, "is_redacted": True, "text": None if summary.is_sensitive else summary.text}
    )


def _get_extension_data(metadata: Json | None) -> Json:
    data = (metadata or {}).get(DELEGATION_URI)
    return data if isinstance(data, dict) else {}


def _find_edited_arguments(task_id: str, info: Json) -> Any:
    """Return the arguments after an approver's edit, also while they wait for further approvals."""
    for wait in info.get("waits") or ():
        decisions = (wait.get("policy") or {}).get("decisions") or ()
        if wait.get("taskId") == task_id and any(decision.get("edits") for decision in decisions):
            return wait.get("arguments")
    return (info.get("approval") or {}).get("editedArguments")


def _get_part_value(part: Part) -> Any:
    return part.data if part.has_data else part.text or part.filename or ""


def _is_file(value: Any) -> bool:
    """Whether `value` is a serialized `Part` or `File` whose content is base64 or in the blob store."""
    if not isinstance(value, dict):
        return False
    if isinstance(value.get("raw"), str):
        return value.keys() <= _PART_KEYS
    if not value.keys() <= _FILE_KEYS:
        return False
    if not isinstance(content := value.get("content"), str):
        return BlobReference.from_url(value.get("url")) is not None
    # A document of the user's may also have only a `name` and a `content`.
    is_plausible = "mediaType" in value or "media_type" in value or len(content) > _MAX_WORD_LENGTH
    return is_plausible and _BASE64_PATTERN.fullmatch(content, 0, MAX_TEXT_LENGTH) is not None


def _iter_scalars(value: Any) -> Iterator[str]:
    if _is_file(value):
        yield from _iter_scalars(value.get("filename") or value.get("name"))
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_scalars(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _join_text(values: Any, max_length: int = MAX_TEXT_LENGTH, separator: str = "\n") -> str:
    """Join the strings and numbers in `values`. Each is cut, so that one long value does not displace the others."""
    pieces, length = [], 0
    for scalar in _iter_scalars(values):
        pieces.append(scalar[: max_length // 2])
        if (length := length + len(pieces[-1]) + 1) > max_length:
            break
    return separator.join(pieces)[:max_length]


def _build_preview(values: list[Any]) -> str:
    pieces = []
    for value in values[:_MAX_PREVIEW_LENGTH]:
        if isinstance(value, dict) and not _is_file(value):
            pieces += [f"{name}: {_format_value(item)}" for name, item in list(value.items())[:_MAX_PREVIEW_LENGTH]]
        else:
            pieces.append(_join_text(value, 2 * _MAX_PREVIEW_LENGTH + 2, ", "))
    return _truncate_text(" ".join(", ".join(filter(None, pieces)).split()), _MAX_PREVIEW_LENGTH)


def _format_value(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return to_json(value).decode()
    text = _truncate_text(_join_text(value, 2 * _MAX_PREVIEW_VALUE_LENGTH + 2, ", "), _MAX_PREVIEW_VALUE_LENGTH)
    return f"({text})" if isinstance(value, dict | list) else text


def _truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"
