"""A task's header and events in memory, and their conversion from and to the store's records."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

from depute.clock import to_microseconds
from depute.engine.log.audit_entries import encode_audit_entries
from depute.engine.log.codec import TaskHead, decode_events, decode_head, encode_events, encode_final_events
from depute.engine.log.events import StatusChanged, TaskEvent, TaskHeader
from depute.engine.log.listed_waits import encode_listed_head
from depute.protocol.base import compact_models
from depute.protocol.delegation import StatusMetadata
from depute.protocol.models import INTERRUPTED_STATES, Chunk, Message, Part, Role, TaskState
from depute.storage.interfaces import StoredTask, TaskRecord

UNKNOWN_STATES = {
    TaskState.FAILED: "OUTCOME_UNKNOWN",
    TaskState.CANCELED: "OUTCOME_UNKNOWN_CANCELED",
    TaskState.COMPLETED: "OUTCOME_UNKNOWN_COMPLETED",
}
"""The stored state of a task with an uncleared unknown outcome, by which it is found and kept past its retention."""
STORED_STATES = [*(state.value for state in TaskState if state is not TaskState.UNSPECIFIED), *UNKNOWN_STATES.values()]


@dataclass(slots=True)
class TaskLog:
    """A task's header and its events, of which the first `stored_count` are durable."""

    header: TaskHeader
    events: list[TaskEvent] = field(default_factory=list)
    stored_count: int = 0
    """How many events are durable. Callers never see the others."""
    stored_state: TaskState = TaskState.SUBMITTED
    is_tombstone: bool = False
    result_json: bytes | None = None
    """The serialized artifact of a result that was stored with the terminal status. The response reuses it."""
    _compacted_count: int = 0
    _cached_columns: tuple[object, tuple[str, int, bytes], bool] | None = None
    """The inputs and the values of the last record's columns that most saves of a running task repeat."""

    @classmethod
    def from_head(cls, data: bytes) -> Self:
        """Build a log that holds only the newest status, at a cost that does not depend on the task's size."""
        head = decode_head(data)
        return cls(head.header, [StatusChanged(head.status, head.metadata)], 1, head.status.state)

    @classmethod
    def from_stored(cls, stored: StoredTask) -> Self:
        """Decode a stored task. A tombstone gets a status message that says that the task was deleted."""
        head = decode_head(stored.head)
        status = head.status
        if stored.batches:
            events = [event for batch in stored.batches for event in decode_events(batch)]
            return cls(head.header, events, len(events), status.state)
        text = f"The task was {status.state.label}, and has since been deleted. It was not run again."
        status.message = Message(message_id=head.header.id, role=Role.AGENT, parts=[Part(text=text)])
        metadata = (head.metadata or StatusMetadata()).model_copy(update={"deleted": True})
        return cls(head.header, [StatusChanged(status, metadata)], 1, status.state, is_tombstone=True)

    def extend(self, start: int, tail: StoredTask) -> None:
        """Add the events that another replica has stored, the first of which has the index `start`."""
        events = [event for batch in tail.batches for event in decode_events(batch)]
        if start + len(events) > self.stored_count:
            head = decode_head(tail.head)
            self.events[start:] = events
            self.header, self.stored_count, self.stored_state = head.header, len(self.events), head.status.state

    def compact(self) -> None:
        """Reduce the memory of the events since the last call, for a task that will wait for long."""
        for event in self.events[self._compacted_count :]:
            compact_models(event)
        self._compacted_count = len(self.events)

    @property
    def is_sleeping(self) -> bool:
        """Whether the newest stored status says that the task sleeps."""
        return bool((metadata := self._get_stored_metadata()) and metadata.sleep)

    @property
    def is_compensating(self) -> bool:
        """Whether the newest stored status says that the task, or a descendant, runs compensations."""
        return bool((metadata := self._get_stored_metadata()) and metadata.compensating)

    def is_suspended_until(self, time: datetime) -> bool:
        """Whether the newest stored status says that the task waits for a person, or sleeps beyond `time`."""
        if (metadata := self._get_stored_metadata()) and metadata.sleep:
            return metadata.sleep.until is None or metadata.sleep.until > time
        return self.stored_state in INTERRUPTED_STATES

    def _get_stored_metadata(self) -> StatusMetadata | None:
        for index in reversed(range(self.stored_count)):
            if type(event := self.events[index]) is StatusChanged:
                return event.metadata
        return None

    @property
    def is_quarantined(self) -> bool:
        """Whether the newest stored status says that this task was restored, and has not been reviewed."""
        blocked = (metadata := self._get_stored_metadata()) and metadata.blocked
        return bool(blocked and blocked.is_restored and blocked.task_id == self.header.id)

    def get_last_status(self) -> StatusChanged:
        """Return the newest status event, stored or not."""
        return next(event for event in reversed(self.events) if isinstance(event, StatusChanged))

    def build_record(
        self, last_status: StatusChanged, wake_at: int | None = None, wait_label: str | None = None
    ) -> TaskRecord:
        """Encode the unsaved events. `last_status` must list all open waits."""
        header, start = self.header, self.stored_count
        inputs = (
            last_status,
            header.assertion,
            header.skill,
            header.effect,
            header.approval_covers_defaults,
            header.approver_scopes,
        )
        if (cached := self._cached_columns) is None or cached[0] != inputs:
            cached = inputs, _encode_status_columns(header, last_status), header.policy.has_effect
            # A waiting task should not keep a copy in memory.
            self._cached_columns = cached if last_status.status.state is TaskState.WORKING else None
        _, (state, updated, head), has_effect = cached
        return TaskRecord(
            header.id,
            header.owner,
            header.context_id,
            state,
            updated,
            head,
            start,
            self._encode_unsaved_events(last_status),
            has_effect,
            wake_at,
            wait_label,
            " ".join(header.approver_scopes) if header.approver_scopes else None,
            # No person can act on a task before its first save, except by the retry that creates it.
            encode_audit_entries(header, self.events, start) if has_effect or start or header.retry_of else None,
        )

    def _encode_unsaved_events(self, last_status: StatusChanged) -> bytes:
        events, self.result_json = self.events[self.stored_count :], None
        if last_status.status.state is TaskState.COMPLETED and len(events) > 1:
            chunk = events[-2]
            if type(chunk) is Chunk and chunk.last and not chunk.append:
                self.result_json = chunk.artifact.to_json()
                return encode_final_events(events, self.result_json)
        return encode_events(events)


def _encode_status_columns(header: TaskHeader, last_status: StatusChanged) -> tuple[str, int, bytes]:
    """Return the `state`, `updated` and `head` of a `TaskRecord`."""
    status, metadata = last_status.status, last_status.metadata
    is_unknown = metadata and metadata.outcome_unknown and not metadata.cleared_by
    state = UNKNOWN_STATES.get(status.state, UNKNOWN_STATES[TaskState.FAILED]) if is_unknown else str(status.state)
    head = encode_listed_head(TaskHead(header, status, metadata))
    return state, to_microseconds(status.timestamp or header.created), head
