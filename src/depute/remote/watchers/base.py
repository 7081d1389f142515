"""The `TaskWatcher` interface, and the task state that its implementations share."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from depute.protocol.delegation import DELEGATION_URI, StatusMetadata
from depute.protocol.errors import InternalError, InvalidAgentResponse, TaskNotFound
from depute.protocol.models import (
    TERMINAL_STATES,
    Artifact,
    Event,
    Message,
    Task,
    TaskArtifactUpdateEvent,
    TaskState,
    TaskStatus,
    TaskStatusUpdateEvent,
    add_chunk,
)
from depute.protocol.requests import SendMessageConfiguration
from depute.remote.agent_client import AgentClient
from depute.remote.result_parts import combine_values
from depute.remote.watchers.response_limiter import ResponseLimiter
from depute.remote.watchers.snapshot_differ import ArtifactDelta, SnapshotDiffer
from depute.retry import Backoff, call_with_retry
from depute.transport.connections import Headers

TaskPredicate = Callable[[Task], bool]

RETURN_IMMEDIATELY = SendMessageConfiguration(return_immediately=True)


class SendStatus(Enum):
    """Whether the agent has the call that creates a task."""

    NOT_SENT = auto()
    """The call certainly created no task: it was not delivered, or it was rejected."""
    UNKNOWN = auto()
    """The call may have been delivered, but no response confirms it."""
    ACCEPTED = auto()
    """The agent has returned the task."""


@dataclass(frozen=True, slots=True)
class TaskUpdate:
    """A status change with its `text` or, if `state` is None, a `chunk` of the result."""

    state: TaskState | None = None
    text: str = ""
    chunk: Any = None
    replaces: bool = False
    """The chunk replaces all earlier chunks, because the agent has restarted its result."""
    data: Any = None
    """The JSON value in a status, such as progress from `runtime.write`. `text` contains it too, serialized."""

    @classmethod
    def from_status(cls, status: TaskStatus) -> TaskUpdate:
        """Return the update that reports `status`."""
        data_values = [part.data for part in status.message.parts if part.has_data] if status.message else []
        return cls(status.state, status.text, data=combine_values(data_values))


class TaskWatcher(ABC):
    """Sends messages to one task and tracks its state across lost connections. Create one with
    `create_task_watcher`.

    Methods that contact the agent raise `Unreachable` or `Unavailable` once the retry timeout expires, and any
    other `ProtocolError` immediately.

    Args:
        client: The client for the task's agent.
        retry_timeout: For how many seconds to retry transient errors.
        send_status: `UNKNOWN` if an earlier process may have sent the call.
    """

    _task: Task

    def __init__(
        self, client: AgentClient, retry_timeout: float, send_status: SendStatus = SendStatus.NOT_SENT
    ) -> None:
        self._client = client
        self._retry_timeout = retry_timeout
        self._send_status = send_status
        self._retries_sends = True
        self._has_task = False
        self._artifacts: dict[str, Artifact] = {}
        self._differ = SnapshotDiffer()
        self._limiter = ResponseLimiter(client.name, client.endpoint.http.limits)
        self._can_subscribe = bool(client.card.capabilities.streaming)

    @property
    def client(self) -> AgentClient:
        """The client for the task's agent."""
        return self._client

    @property
    def retry_timeout(self) -> float:
        """For how many seconds transient errors are retried."""
        return self._retry_timeout

    @property
    def task(self) -> Task:
        """The task as last received. It exists once `send_status` is `ACCEPTED`."""
        return self._task

    @property
    def send_status(self) -> SendStatus:
        """What all the sends so far have established. Read it after `send` raises."""
        return self._send_status

    async def send(
        self, message: Message, *, block: bool, retry_timeout: float | None = None, headers: Headers | None = None
    ) -> None:
        """Send `message`, and return once the agent has returned the task. If it raises, `send_status` says whether
        the task may exist.

        Args:
            message: The call, or an answer to the task.
            block: Wait for the result in the same request, where that is safe. This saves a round trip.
            retry_timeout: Overrides the watcher's retry timeout for the delivery, in seconds.
            headers: Additional headers, for this message only.
        """
        client = self._client.with_headers(headers) if headers else self._client
        backoff = Backoff(self._retry_timeout if retry_timeout is None else retry_timeout)
        try:
            await self._send(client, message, backoff, block=block)
        except InternalError, InvalidAgentResponse:  # neither says whether the call was accepted
            self._mark_maybe_sent()
            raise

    def disable_send_retries(self) -> None:
        """Make the send in progress, and any later one, fail at its next transient error."""
        self._retries_sends = False

    @abstractmethod
    def apply_snapshot(self, task: Task) -> None:
        """Replace the tracked task with `task`, which was read from the agent or from a journal."""

    async def attach(self, task_id: str) -> None:
        """Read the task `task_id` once, to resolve an `UNKNOWN` send without repeating it.

        Raises:
            TaskNotFound: The agent does not have the task, so `send_status` becomes `NOT_SENT`.
        """
        try:
            self.apply_snapshot(await self._client.get_task(task_id, history_length=0))
        except TaskNotFound:
            if not self._has_task:
                self._send_status = SendStatus.NOT_SENT
            raise

    async def refresh(self) -> None:
        """Read the task from the agent."""
        await self.close()  # an open stream would repeat the chunks in the snapshot
        self.apply_snapshot(await self._fetch_task())

    async def wait_until(self, predicate: TaskPredicate) -> None:
        """Return once `predicate` is true for the task."""
        async for _ in self._stream_events(lambda: predicate(self._task)):
            pass

    def skip_artifacts(self, artifacts: Iterable[Artifact]) -> None:
        """Make `stream_changes` omit `artifacts`, which the caller already has."""
        self._differ.skip_artifacts(artifacts)

    async def stream_changes(self, predicate: TaskPredicate) -> AsyncGenerator[ArtifactDelta | TaskStatus]:
        """Yield how the task differs from what was last yielded, until `predicate` is true for it."""
        for change in self._differ.iter_changes(self._artifacts, self._task.status):
            yield change
        async with aclosing(self._stream_events(lambda: predicate(self._task))) as events:
            async for _ in events:
                for change in self._differ.iter_changes(self._artifacts, self._task.status):
                    yield change

    @abstractmethod
    def stream_updates(self, predicate: TaskPredicate) -> AsyncGenerator[TaskUpdate]:
        """Yield each update exactly once, across calls, until `predicate` is true for the task."""

    @abstractmethod
    async def close(self) -> None:
        """Close any connection that a send left open. The task can still be watched."""

    @abstractmethod
    async def _send(self, client: AgentClient, message: Message, backoff: Backoff, *, block: bool) -> None:
        """Deliver `message` and apply the response."""

    @abstractmethod
    def _stream_events(self, is_done: Callable[[], bool]) -> AsyncGenerator[Event]:
        """Apply and yield the task's events until `is_done()`, reconnecting or polling as needed."""

    @abstractmethod
    def _apply_message(self, message: Message) -> None:
        """Apply a message that arrived after the task."""

    async def _fetch_task(self) -> Task:
        return await call_with_retry(lambda: self._client.get_task(self._task.id, 0), self._retry_timeout)

    def _mark_maybe_sent(self) -> None:
        if self._send_status is SendStatus.NOT_SENT:
            self._send_status = SendStatus.UNKNOWN

    async def _wait_before_resend(self, backoff: Backoff, error: Exception) -> None:
        if not self._retries_sends:
            raise error
        await backoff.wait(error)

    def _set_task(self, task: Task, artifacts: dict[str, Artifact]) -> None:
        self._task, self._artifacts = task, artifacts
        self._has_task, self._send_status = True, SendStatus.ACCEPTED

    def _mark_artifacts_changed(self, artifact_ids: Iterable[str], task: Task) -> None:
        for artifact_id in artifact_ids:
            self._differ.mark_changed(artifact_id, is_append=False, last=task.status.state in TERMINAL_STATES)

    def _apply_response(self, event: Event) -> None:
        self._apply_event(event)
        if not self._has_task:
            raise InvalidAgentResponse(f"{self._client.name} responded with neither a task nor a message.")

    def _apply_event(self, event: Event) -> None:
        self._limiter.count_update()
        if event.task:
            self.apply_snapshot(event.task)
        elif event.message:
            if self._has_task:
                self._apply_message(event.message)
            else:
                self.apply_snapshot(create_completed_task(event.message))
        elif update := event.status_update or event.artifact_update:
            if not self._has_task:  # some agents start their stream without a snapshot
                status = TaskStatus(state=TaskState.WORKING)
                self.apply_snapshot(Task(id=update.task_id, context_id=update.context_id, status=status))
            if chunk := event.artifact_update:
                self._limiter.count_artifact(chunk.artifact, append=bool(chunk.append))
                self._apply_chunk(chunk)
            elif event.status_update and self._task.status.state not in TERMINAL_STATES:
                self._apply_status(event.status_update)

    def _apply_chunk(self, chunk: TaskArtifactUpdateEvent) -> None:
        add_chunk(self._artifacts, chunk.artifact, chunk.append)
        self._task.artifacts = list(self._artifacts.values())
        self._differ.mark_changed(chunk.artifact.artifact_id, is_append=bool(chunk.append), last=bool(chunk.last_chunk))

    def _apply_status(self, update: TaskStatusUpdateEvent) -> None:
        self._task.status = update.status
        if isinstance(info := (self._task.metadata or {}).get(DELEGATION_URI), dict):
            for name, field in StatusMetadata.model_fields.items():
                info.pop(field.alias or name, None)
            info |= (update.metadata or {}).get(DELEGATION_URI) or {}


def create_completed_task(message: Message, task: Task | None = None) -> Task:
    """Return a completed task whose artifact is the response `message`. It keeps the ids of `task`, if given."""
    return Task(
        id=task.id if task else message.task_id or message.message_id,
        context_id=task.context_id if task else message.context_id,
        status=TaskStatus(state=TaskState.COMPLETED),
        artifacts=[Artifact(artifact_id=message.message_id, parts=message.parts)],
    )
