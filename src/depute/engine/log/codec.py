"""The stored form of headers and events. Stored keys appear only here, and a released key never changes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config

from depute.engine.log.events import (
    ActionRequested,
    ApprovalDecided,
    ArgumentsInferred,
    ArgumentsResolved,
    Compensation,
    JournalEntry,
    Lifecycle,
    MessageReceived,
    RetryStarted,
    SignalReceived,
    SignalRejected,
    StatusChanged,
    TaskEvent,
    TaskHeader,
    TaskOutcome,
    TaskRestored,
)
from depute.protocol.approvals import AnswerRecord
from depute.protocol.delegation import BudgetGrant, StatusMetadata
from depute.protocol.errors import InternalError
from depute.protocol.models import Chunk, Message, TaskStatus
from depute.storage.checksums import append_checksum, has_wrong_checksum

_STORED_KEYS = {
    "header": "call",
    "metadata": "standing",
    "assertion": "statement",
    "needs_text_result": "wants_text",
    "is_inferred": "guessed",
    "message_index": "place",
    "working_seconds": "worked",
    "taint_labels": "marks",
}
"""By attribute name. Any other attribute is stored under its own name."""
_CONFIG = ConfigDict(alias_generator=lambda name: _STORED_KEYS.get(name, name), extra="forbid")

_LIFECYCLE_EVENTS = {
    "start": Lifecycle.ATTEMPT_STARTED,
    "rest": Lifecycle.ATTEMPTS_RESET,
    "cancel": Lifecycle.CANCEL_REQUESTED,
    "reply": Lifecycle.REPLIED,
}
_STORED_LIFECYCLE = {event: {"mark": name} for name, event in _LIFECYCLE_EVENTS.items()}


@with_config(_CONFIG)
@dataclass(slots=True)
class TaskHead:
    """The header and the newest status, stored beside the log so that listing a task does not read its log."""

    header: TaskHeader
    status: TaskStatus
    metadata: StatusMetadata | None = None


@with_config(_CONFIG)
class _StoredEvent(TypedDict, total=False):
    """One key is set, except that `standing` and `closed` accompany `status`, and `answer` `message`."""

    status: TaskStatus
    standing: StatusMetadata
    closed: list[str]
    message: Message
    answer: AnswerRecord
    decision: ApprovalDecided
    chunk: Chunk
    note: JournalEntry
    reading: ArgumentsResolved
    guess: ArgumentsInferred
    loan: BudgetGrant
    signal: SignalReceived
    signal_rejected: SignalRejected
    compensation: Compensation
    outcome: TaskOutcome
    retry: RetryStarted
    restored: TaskRestored
    action: ActionRequested
    mark: Literal["start", "rest", "cancel", "reply"]


_HEAD = TypeAdapter(TaskHead)
_EVENTS = TypeAdapter(list[_StoredEvent])


def _encode_status(event: StatusChanged) -> _StoredEvent:
    stored: _StoredEvent = {"status": event.status}
    if event.metadata:
        stored["standing"] = event.metadata
    if event.closed_wait_ids is not None:
        stored["closed"] = event.closed_wait_ids
    return stored


def _encode_message(event: MessageReceived) -> _StoredEvent:
    return {"message": event.message, "answer": event.answer} if event.answer else {"message": event.message}


_ENCODERS: dict[type, Callable[[Any], Any]] = {
    StatusChanged: _encode_status,
    MessageReceived: _encode_message,
    ApprovalDecided: lambda event: {"decision": event},
    Chunk: lambda event: {"chunk": event},
    JournalEntry: lambda event: {"note": event},
    ArgumentsResolved: lambda event: {"reading": event},
    ArgumentsInferred: lambda event: {"guess": event},
    BudgetGrant: lambda event: {"loan": event},
    SignalReceived: lambda event: {"signal": event},
    SignalRejected: lambda event: {"signal_rejected": event},
    Compensation: lambda event: {"compensation": event},
    TaskOutcome: lambda event: {"outcome": event},
    RetryStarted: lambda event: {"retry": event},
    TaskRestored: lambda event: {"restored": event},
    ActionRequested: lambda event: {"action": event},
    Lifecycle: lambda event: _STORED_LIFECYCLE.get(event, {}),
}


def encode_head(head: TaskHead) -> bytes:
    """Serialize `head` to its stored JSON form."""
    return append_checksum(_HEAD.serializer.to_json(head, exclude_defaults=True, by_alias=True))


def encode_events(events: Iterable[TaskEvent]) -> bytes:
    """Encode one batch. Raises ValueError for a value that JSON cannot hold, such as a lone surrogate."""
    return append_checksum(_serialize_events(events))


def encode_final_events(events: Sequence[TaskEvent], artifact_json: bytes) -> bytes:
    """As `encode_events`, if the last event but one is a whole artifact that was serialized to `artifact_json`."""
    earlier = _serialize_events(events[:-2])[:-1] + b"," if len(events) > 2 else b"["
    chunk_start, chunk_end = b'{"chunk":{"artifact":', b',"last":true}},'
    return append_checksum(
        b"".join((earlier, chunk_start, artifact_json, chunk_end, _serialize_events(events[-1:])[1:]))
    )


def _serialize_events(events: Iterable[TaskEvent]) -> bytes:
    stored = [_ENCODERS[type(event)](event) for event in events]
    return _EVENTS.serializer.to_json(stored, exclude_defaults=True, by_alias=True)


def decode_head(data: bytes) -> TaskHead:
    """Raises InternalError if `data` has a wrong checksum, an unknown key or an invalid value."""
    return _parse_stored_json(_HEAD, data)


def decode_events(data: bytes) -> list[TaskEvent]:
    """Raises InternalError if `data` has a wrong checksum, an unknown event, an unknown key or an invalid value."""
    return [_decode_event(stored) for stored in _parse_stored_json(_EVENTS, data)]


def _decode_event(stored: _StoredEvent) -> TaskEvent:
    if "status" in stored:
        return StatusChanged(stored["status"], stored.get("standing"), stored.get("closed"))
    if "message" in stored:
        return MessageReceived(stored["message"], stored.get("answer"))
    if "mark" in stored:
        return _LIFECYCLE_EVENTS[stored["mark"]]
    event: Any = next(iter(stored.values()), Lifecycle.DISCARDED)
    return event  # type: ignore[no-any-return]


def _parse_stored_json[T](adapter: TypeAdapter[T], data: bytes) -> T:
    if has_wrong_checksum(data):
        raise InternalError(
            "A stored task does not match its checksum, so the agent's database (tasks.db, or its PostgreSQL schema) "
            "is damaged. Restore it from a backup."
        )
    try:
        return adapter.validate_json(data)
    except ValidationError as error:
        detail = error.errors()[0]
        raise InternalError(
            f"A stored task cannot be decoded at {'.'.join(map(str, detail['loc']))}: {detail['msg']}. "
            "If a later release of Depute wrote it, upgrade."
        ) from None
