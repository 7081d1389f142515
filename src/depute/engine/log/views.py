"""The A2A tasks and stream events that callers see, derived from the stored part of a log."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Annotated

from pydantic import Field

from depute.engine.log.events import (
    ArgumentsInferred,
    JournalEntry,
    Lifecycle,
    MessageReceived,
    RetryStarted,
    SignalReceived,
    StatusChanged,
    TaskHeader,
)
from depute.engine.log.reducer import apply_wait_changes, reduce_events
from depute.engine.log.task_log import TaskLog
from depute.protocol.base import Json, compute_digest
from depute.protocol.delegation import DELEGATION_URI, StatusMetadata, Step, Wait
from depute.protocol.models import (
    INTERRUPTED_STATES,
    TERMINAL_STATES,
    Artifact,
    Chunk,
    Event,
    Message,
    Part,
    Role,
    Task,
    TaskArtifactUpdateEvent,
    TaskState,
    TaskStatusUpdateEvent,
    add_chunk,
)

_MAX_LISTED_MAP_ITEMS = 50
_RESULT_FIELDS = {"task": {"artifacts"}}


def build_task(
    log: TaskLog, history_length: int | None = None, *, include_artifacts: bool = True, end: int | None = None
) -> Task:
    """Build a snapshot of the task.

    Args:
        history_length: How many of the last messages to include. None includes all.
        end: Include only the events before this index. The default is every stored event.
    """
    history: list[Message] = []
    answers: list[Json] = []
    artifacts: dict[str, Artifact] = {}
    steps: dict[str, Step] = {}
    waits: dict[str, Wait] = {}
    last_status, update_count, has_signals = None, 0, False
    events = log.events[: log.stored_count if end is None else end]
    for event in events:
        if type(event) is StatusChanged:
            last_status, update_count = event, update_count + 1
            apply_wait_changes(waits, event)
            if event.status.message and event.status.state in INTERRUPTED_STATES:
                history.append(event.status.message)
        elif type(event) is Chunk:
            update_count += 1
            if include_artifacts and event.last and not event.append:  # complete, so it needs no copy
                artifacts[event.artifact.artifact_id] = event.artifact
            elif include_artifacts:
                add_chunk(artifacts, event.artifact, event.append)
        elif type(event) is MessageReceived:
            history.append(event.message)
            if event.answer:
                answers.append(event.answer.to_dict())
        elif type(event) is JournalEntry and not event.timers:
            steps[event.key] = event.step
        elif type(event) is SignalReceived:
            has_signals = True
        elif type(event) is ArgumentsInferred:
            steps[f"inference-{event.message_index}"] = event.step
        elif type(event) is RetryStarted:
            steps = _add_retry_step(steps, event)
    last_status = expand_status(log.header, last_status or log.get_last_status(), waits)
    info = _describe_header(log.header)
    info["updates"] = update_count
    if last_status.metadata:
        info |= last_status.metadata.to_dict()
    if has_signals and (inbox := reduce_events(events).signals):
        steps |= inbox.describe_untaken_signals()
    if last_status.status.state not in TERMINAL_STATES and any(event is Lifecycle.CANCEL_REQUESTED for event in events):
        info["canceling"] = True
    if answers:
        info["answers"] = answers
    if steps:
        info["steps"] = [step.to_dict() for step in _limit_map_items(steps.values())]
    return Task(
        id=log.header.id,
        context_id=log.header.context_id,
        status=last_status.status,
        artifacts=list(artifacts.values()) or None,
        history=None if history_length == 0 else history[-(history_length or 0) :] or None,
        metadata={DELEGATION_URI: info},
    )


class _ResultResponse(Event):
    """A task whose only artifact is already serialized."""

    result_json: Annotated[bytes, Field(exclude=True)]

    def to_json(self) -> bytes:
        envelope = self.__pydantic_serializer__.to_json(self, exclude_defaults=True, exclude=_RESULT_FIELDS)
        return b"".join((envelope.removesuffix(b"}}"), b',"artifacts":[', self.result_json, b"]}}"))


def build_send_response(log: TaskLog, history_length: int) -> Event:
    """Return the snapshot that answers a send. It does not serialize the result a second time."""
    task = build_task(log, history_length)
    if log.result_json and log.stored_state is TaskState.COMPLETED and len(task.artifacts or ()) == 1:
        return _ResultResponse(task=task, result_json=log.result_json)
    return Event(task=task)


def _limit_map_items(steps: Iterable[Step]) -> Iterator[Step]:
    """Of the ended items of a skill's maps, keep the first that completed and the first that did not."""
    counts: defaultdict[tuple[str, bool], int] = defaultdict(int)
    for step in steps:
        if step.operation == "map" and step.kind == "delegate" and step.ended:
            counts[group := (step.name, step.state is TaskState.COMPLETED)] += 1
            if counts[group] > _MAX_LISTED_MAP_ITEMS:
                continue
        yield step


def _add_retry_step(steps: dict[str, Step], retry: RetryStarted) -> dict[str, Step]:
    """A step that runs again has the same key, so its failed attempt gets another one."""
    failed_keys, renamed, suffix = set(retry.failed_keys), {}, f" before retry {len(steps)}"
    for key, step in steps.items():
        if key in failed_keys and step.kind != "delegate":
            renamed[key + suffix] = step.model_copy(update={"error": step.error or "no result"})
        else:
            renamed[key] = step
    return renamed | {suffix: retry.step}


def expand_status(header: TaskHeader, event: StatusChanged, waits: dict[str, Wait]) -> StatusChanged:
    """Return `event` with all open `waits`, if it holds only the changes to them."""
    if event.closed_wait_ids is None:
        return event
    message = Message(
        message_id=event.status.message.message_id
        if event.status.message
        else compute_digest([header.id, event.status]),
        role=Role.AGENT,
        parts=[Part(text="\n".join(wait.text for wait in waits.values()))],
        task_id=header.id,
        context_id=header.context_id,
    )
    metadata = (event.metadata or StatusMetadata()).model_copy(update={"waits": list(waits.values())})
    return StatusChanged(event.status.model_copy(update={"message": message}), metadata)


def build_reply(log: TaskLog) -> Message | None:
    """Return the result of a task that produced only a message, which is then sent in place of the task."""
    if log.stored_state is not TaskState.COMPLETED or len(log.events) < 2 or log.events[-2] is not Lifecycle.REPLIED:
        return None
    projection = reduce_events(log.events)
    if (reply := projection.last_status.status.message) is None or projection.has_chunks:
        return None
    if "skillId" in (projection.messages[0].metadata or ()):
        return reply
    # A chat client would send the task's id with its next turn, and find that the task has ended.
    return reply.model_copy(update={"task_id": None})


def iter_updates(log: TaskLog, start: int, end: int) -> Iterator[Event]:
    """Yield the status and artifact updates among the events from index `start` up to `end`."""
    task_id, context_id = log.header.id, log.header.context_id
    waits: dict[str, Wait] | None = None
    for index, event in enumerate(log.events[start:end], start):
        if type(event) is StatusChanged:
            if waits is None and event.closed_wait_ids is not None:
                waits = reduce_events(log.events[:index]).waits
            if waits is not None:
                apply_wait_changes(waits, event)
                event = expand_status(log.header, event, waits)
            metadata = {DELEGATION_URI: event.metadata.to_dict()} if event.metadata else None
            yield Event(
                status_update=TaskStatusUpdateEvent(
                    task_id=task_id, context_id=context_id, status=event.status, metadata=metadata
                )
            )
        elif type(event) is Chunk:
            yield Event(
                artifact_update=TaskArtifactUpdateEvent(
                    task_id=task_id,
                    context_id=context_id,
                    artifact=event.artifact,
                    append=event.append or None,
                    last_chunk=event.last or None,
                )
            )


def find_index_after_updates(log: TaskLog, update_count: int) -> int:
    """Return the index in the log that follows its first `update_count` status and artifact updates."""
    for index, event in enumerate(log.events[: log.stored_count]):
        if update_count <= 0:
            return index
        update_count -= isinstance(event, StatusChanged | Chunk)
    return log.stored_count


def _describe_header(header: TaskHeader) -> Json:
    info: Json = {"caller": header.owner, "created": header.created}
    if header.skill:
        info["skill"] = header.skill
    if header.effect:
        info["effect"] = header.effect
    if header.person:
        info["person"] = header.person
    if header.retry_of:
        info["retryOf"] = header.retry_of
    if header.chain:
        info["parent"] = header.chain[-1].task_id
    if header.approver_scopes:
        info["approverScopes"] = header.approver_scopes
    return info
