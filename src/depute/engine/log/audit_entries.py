"""Derives audit entries from a task's events, so that both are stored by the same statement."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from pydantic_core import from_json, to_json

from depute.engine.log.events import (
    ActionRequested,
    ApprovalDecided,
    ArgumentsResolved,
    JournalEntry,
    Lifecycle,
    MessageReceived,
    RetryStarted,
    SignalReceived,
    StatusChanged,
    TaskEvent,
    TaskHeader,
    TaskRestored,
)
from depute.protocol.approvals import AnswerRecord
from depute.protocol.delegation import DELEGATION_URI, StatusMetadata
from depute.protocol.models import TERMINAL_STATES, Message, TaskState

MAX_VERBATIM_BYTES = 30_000
"""Larger content has its long strings replaced by their hashes. A spreadsheet's cell holds 32,767 characters."""
MAX_STRING_LENGTH = 2000
MAX_CONTENT_BYTES = 1024 * 1024
_ACTION_EVENTS = frozenset({ActionRequested, ApprovalDecided, SignalReceived, TaskRestored, MessageReceived})
_NO_METADATA = StatusMetadata()


@dataclass(slots=True)
class AuditEntry:
    """An action that is not chained yet. The field names are stored keys."""

    time: datetime
    action: str
    actor: str
    outcome: str = ""
    details: dict[str, Any] = field(default_factory=dict)
    task_id: str = ""
    skill: str = ""
    requester: str = ""
    arguments: Any = None
    is_tainted: bool = False
    """The task has received sensitive data, which an answer or a signal may quote."""
    content_time: datetime | None = None
    """The time from which the content's retention counts, if it is not `time`."""

    def encode(self) -> bytes:
        """Return the entry as one line of JSON."""
        if len(line := to_json(self)) > MAX_VERBATIM_BYTES:
            self.arguments = _abbreviate_content(self.arguments)
            self.details = _abbreviate_content(self.details)
            line = to_json(self)
        return line + b"\n"


def encode_audit_entries(header: TaskHeader, events: Sequence[TaskEvent], start: int) -> bytes | None:
    """Return a line for each audited action among the `events` from the index `start`, or None if there is none.

    The number of an event's entries depends on no later event. The store relies on that when a save is repeated.
    """
    lines = []
    for index in range(start or 1, len(events)):  # the first event is the request
        event = events[index]
        if type(event) is StatusChanged:
            if not (event.status.state in TERMINAL_STATES and header.policy.has_effect):
                continue
        elif type(event) not in _ACTION_EVENTS or _is_inherited_signal(header, events, index):
            continue
        for entry in _iter_entries(header, events, index):
            entry.task_id, entry.skill = entry.task_id or header.id, header.skill or ""
            entry.requester = _format_person(header.person) if header.person else header.owner
            entry.arguments = entry.arguments or _find_arguments(events, index)
            entry.is_tainted = _has_sensitive_data(events, index)
            entry.details = {name: value for name, value in entry.details.items() if value is not None}
            lines.append(entry.encode())
    return b"".join(lines) or None


def _iter_entries(header: TaskHeader, events: Sequence[TaskEvent], index: int) -> Iterator[AuditEntry]:
    match event := events[index]:
        case ActionRequested():
            # An ended task expires by the time of its last status, which a later clear does not change.
            status = previous.status if (previous := _find_previous_status(events, index)) else None
            ended_at = status.timestamp if status and status.state in TERMINAL_STATES else None
            yield AuditEntry(event.at, event.action, event.by, task_id=event.task_id or "", content_time=ended_at)
        case TaskRestored():
            yield AuditEntry(event.at, "quarantine", event.by)
        case SignalReceived():
            yield AuditEntry(event.at, "signal", event.sender, details={"name": event.name, "value": event.value})
        case ApprovalDecided():
            actor, arguments = _format_person(event.by), event.edited_arguments
            if event.edits:
                edits = [edit.model_dump(mode="json") for edit in event.edits]
                yield AuditEntry(event.at, "edit", actor, details={"edits": edits}, arguments=arguments)
            action = "approve" if event.is_granted else "deny"
            yield AuditEntry(event.at, action, actor, details={"comment": event.comment}, arguments=arguments)
        case MessageReceived(answer=AnswerRecord() as answer):
            question = _find_question(events, index, answer.question_id)
            details = {"question": question, "value": _get_message_content(event.message), "via": answer.via}
            yield AuditEntry(answer.at, "answer", answer.by, details=details)
        case StatusChanged():
            previous, metadata = _find_previous_status(events, index), event.metadata or _NO_METADATA
            is_amendment = previous is not None and previous.status.state in TERMINAL_STATES
            if not is_amendment and _has_run(events, index, metadata):
                outcome = "unknown" if metadata.outcome_unknown else event.status.state.label
                effects = [report.to_dict() for report in metadata.effects or () if report.task_id != header.id]
                details = {"parent": header.chain[-1].task_id if header.chain else None, "effects": effects or None}
                yield AuditEntry(event.status.timestamp or header.created, "effect", header.owner, outcome, details)


def _find_question(events: Sequence[TaskEvent], index: int, question_id: str) -> str | None:
    for other in reversed(range(index)):
        metadata = event.metadata if type(event := events[other]) is StatusChanged else None
        for wait in (metadata or _NO_METADATA).waits or ():
            if wait.id == question_id:
                return wait.text
    return None


def _has_run(events: Sequence[TaskEvent], index: int, metadata: StatusMetadata) -> bool:
    return bool(metadata.outcome_unknown) or any(events[other] is Lifecycle.ATTEMPT_STARTED for other in range(index))


def _format_person(name: str) -> str:
    return name if name.startswith("schedule:") else f"person:{name}"


def _find_previous_status(events: Sequence[TaskEvent], index: int) -> StatusChanged | None:
    return next((event for other in reversed(range(index)) if type(event := events[other]) is StatusChanged), None)


def _is_inherited_signal(header: TaskHeader, events: Sequence[TaskEvent], index: int) -> bool:
    """A retry's log begins with copies of the signals that were recorded for the failed task."""
    if not (header.retry_of and type(event := events[index]) is SignalReceived and event.at <= header.created):
        return False
    return not any(type(events[other]) is RetryStarted for other in range(index))


def _has_sensitive_data(events: Sequence[TaskEvent], index: int) -> bool:
    """Whether the task had the label `sensitive` at the event `index`. A status repeats the labels that precede it."""
    for other in reversed(range(index + 1)):
        match event := events[other]:
            case JournalEntry():
                labels = event.taint_labels
            case MessageReceived():
                labels = ((event.message.metadata or {}).get(DELEGATION_URI) or {}).get("marks")
            case StatusChanged():
                labels = (event.metadata or _NO_METADATA).taint_labels
            case _:
                continue
        if "sensitive" in (labels or ()):
            return True
        if type(event) is StatusChanged and event.status.state is not TaskState.SUBMITTED:
            break
    return False


def _find_arguments(events: Sequence[TaskEvent], index: int) -> Any:
    """Return the arguments that the task had at the event `index`."""
    for other in reversed(range(index)):
        if type(event := events[other]) is ArgumentsResolved:
            return event.data
    return _get_message_content(request.message) if type(request := events[0]) is MessageReceived else None


def _get_message_content(message: Message) -> Any:
    if len(message.parts) == 1 and ((part := message.parts[0]).has_data or part.text is not None):
        return part.data if part.has_data else part.text
    return {"parts": [part.to_dict() for part in message.parts]}


def _abbreviate_content(value: Any) -> Any:
    if len(encoded := to_json(value)) <= MAX_VERBATIM_BYTES:
        return value
    abbreviated = _replace_long_strings(from_json(encoded))
    return abbreviated if len(to_json(abbreviated)) <= MAX_CONTENT_BYTES else _describe_omission(encoded)


def _replace_long_strings(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_long_strings(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_long_strings(item) for item in value]
    return _describe_omission(value.encode()) if isinstance(value, str) and len(value) > MAX_STRING_LENGTH else value


def _describe_omission(data: bytes) -> dict[str, Any]:
    return {"omitted_bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
