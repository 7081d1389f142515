"""The task watcher for external A2A agents."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import NamedTuple

from depute.errors import Unreachable
from depute.protocol.errors import (
    EndlessReply,
    MethodNotFound,
    ProtocolError,
    TaskNotFound,
    Unavailable,
    UnsupportedOperation,
)
from depute.protocol.models import (
    SETTLED_STATES,
    TERMINAL_STATES,
    Event,
    Message,
    Task,
    TaskArtifactUpdateEvent,
    TaskState,
    TaskStatus,
    TaskStatusUpdateEvent,
)
from depute.protocol.requests import SendMessageRequest
from depute.remote.agent_client import AgentClient
from depute.remote.result_parts import get_artifact_parts, get_parts_value
from depute.remote.watchers.answer_filter import AnswerFilter
from depute.remote.watchers.base import (
    RETURN_IMMEDIATELY,
    SendStatus,
    TaskPredicate,
    TaskUpdate,
    TaskWatcher,
    create_completed_task,
)
from depute.remote.watchers.snapshot_differ import ArtifactDelta
from depute.retry import TRANSIENT_ERRORS, Backoff, call_with_retry
from depute.transport.http import NotFound

_MIN_STALE_STATUS_SECONDS = 2.0
_STATES_WITH_RESPONSE = (TaskState.COMPLETED, TaskState.INPUT_REQUIRED)


class _AnsweredQuestion(NamedTuple):
    """A status that the agent may keep reporting after its answer was sent."""

    status: TaskStatus
    ignored_until: float
    """In seconds of `time.monotonic`."""


class ExternalTaskWatcher(TaskWatcher):
    """Watches a task of an external agent. A message that may have been delivered is never sent again."""

    def __init__(
        self, client: AgentClient, retry_timeout: float, send_status: SendStatus = SendStatus.NOT_SENT
    ) -> None:
        super().__init__(client, retry_timeout, send_status)
        self._can_stream = self._can_subscribe
        self._send_stream: AsyncGenerator[Event] | None = None
        """The unread rest of the last send's stream. Some agents run a task only while it is open."""
        self._answered_question: _AnsweredQuestion | None = None
        self._answer_filter = AnswerFilter()
        self._is_status_inferred = False
        """The last status event had no message, so the stored task takes precedence over an inferred one."""

    def apply_snapshot(self, task: Task) -> None:
        """See `TaskWatcher.apply_snapshot`. `task` is reduced in place to the answer of the current turn."""
        artifacts = self._answer_filter.filter_snapshot(task, self._artifacts)
        self._mark_artifacts_changed(artifacts, task)
        for artifact in artifacts.values():
            self._limiter.count_artifact(artifact)
        artifacts = self._artifacts | artifacts  # some agents do not store what they stream
        task.artifacts = list(artifacts.values()) or None
        previous_status = self._task.status if self._has_task else None
        if previous_status and previous_status.state in TERMINAL_STATES:  # the agent's store may lag behind its stream
            task.status = previous_status
        else:
            task.status = self._answer_filter.filter_status(task.status, task, previous_status)
            if self._is_answered_question(task.status):
                task.status = TaskStatus(state=TaskState.WORKING)
        self._set_task(task, artifacts)

    async def stream_updates(self, predicate: TaskPredicate) -> AsyncGenerator[TaskUpdate]:
        """See `TaskWatcher.stream_updates`. Missed updates are derived from snapshots."""
        async with aclosing(self.stream_changes(predicate)) as changes:
            async for change in changes:
                if isinstance(change, ArtifactDelta):
                    yield TaskUpdate(chunk=get_parts_value(change.artifact.parts), replaces=change.replaces)
                else:
                    yield TaskUpdate.from_status(change)

    async def close(self) -> None:
        """See `TaskWatcher.close`."""
        if stream := self._send_stream:
            self._send_stream = None
            await stream.aclose()

    async def _send(self, client: AgentClient, message: Message, backoff: Backoff, *, block: bool) -> None:
        await self.close()
        self._answer_filter.start_turn(message)
        if self._has_task:
            self._answered_question = _AnsweredQuestion(self._task.status, math.inf)
        try:
            event = await self._deliver_message(client, message, backoff)
        except BaseException:
            self._answered_question = None
            raise
        if self._answered_question:
            ignored_until = time.monotonic() + max(self._retry_timeout, _MIN_STALE_STATUS_SECONDS)
            self._answered_question = _AnsweredQuestion(self._task.status, ignored_until)
            self._task.status = TaskStatus(state=TaskState.WORKING)
            if event.message:  # the final response, not a progress message
                event = Event(task=create_completed_task(event.message, self._task))
        self._apply_response(event)
        if self._send_stream and self._task.status.state in SETTLED_STATES:
            await self.close()
            if not event.message:
                await self._reconcile_result(has_all_events=True)

    async def _deliver_message(self, client: AgentClient, message: Message, backoff: Backoff) -> Event:
        while True:
            try:
                if self._can_stream and (event := await self._open_send_stream(client, message)):
                    return event
                return await client.send_message(SendMessageRequest(message=message, configuration=RETURN_IMMEDIATELY))
            except Unavailable:  # a proxy may return this for a request that it has forwarded
                self._mark_maybe_sent()
                raise
            except Unreachable as error:
                if error.sent:
                    self._mark_maybe_sent()
                    raise Unreachable(
                        f"{error} {client.name} may have accepted the call, so it was not sent again."
                    ) from error
                await self._wait_before_resend(backoff, error)

    async def _open_send_stream(self, client: AgentClient, message: Message) -> Event | None:
        """Return the first event, which identifies the task, or None if the agent rejects streaming."""
        self._send_stream = stream = client.send_streaming_message(SendMessageRequest(message=message))
        echo = None
        try:
            while event := await anext(stream, None):
                if not (event.message and self._answer_filter.is_echo(event.message)):
                    return event
                echo = event
        except UnsupportedOperation, MethodNotFound:  # although its card declares streaming
            self._send_stream, self._can_stream = None, False
            return None
        if echo:  # nothing followed, so it was the response
            return echo
        raise Unreachable(f"{client.name} closed its stream without an event.")

    async def _stream_events(self, is_done: Callable[[], bool]) -> AsyncGenerator[Event]:
        backoff = Backoff(self._retry_timeout)
        while not is_done():
            stream, self._send_stream = self._send_stream, None
            is_send_stream, stream_error = stream is not None, None
            if stream is not None:
                stream = self._stream_until_task_settles(stream)
            elif self._can_subscribe and not self._answered_question:
                stream = self._client.subscribe_to_task(self._task.id)
            try:
                if stream is not None:
                    async with aclosing(stream):
                        async for event in stream:
                            self._apply_event(event)
                            if not event.task:
                                backoff.reset()
                                if self._task.status.state in SETTLED_STATES:
                                    await self._reconcile_result(has_all_events=is_send_stream)
                            yield event
                            if is_done():
                                return
            except TRANSIENT_ERRORS:
                pass  # `refresh` retries, and raises if the agent stays unreachable
            except EndlessReply:
                raise
            except (ProtocolError, NotFound) as error:
                if is_send_stream:
                    stream_error = error
                else:  # the task has ended, or the agent has no subscriptions
                    self._can_subscribe = False
            await self.refresh()
            if stream_error and self._task.status.state not in SETTLED_STATES:  # the only report of the task's failure
                raise stream_error
            yield Event(task=self._task)
            if not is_done():
                await backoff.wait()

    async def _stream_until_task_settles(self, stream: AsyncGenerator[Event]) -> AsyncGenerator[Event]:
        """Yield the events of `stream`. After each idle timeout, poll the task, and stop if it has settled."""
        idle_timeout = self._client.endpoint.http.limits.idle
        async with aclosing(stream):
            while True:
                next_event = asyncio.ensure_future(anext(stream, None))
                try:
                    while not (await asyncio.wait([next_event], timeout=idle_timeout))[0]:
                        if await self._poll_is_settled() and not next_event.done():
                            return
                finally:
                    if next_event.cancel():
                        await asyncio.wait([next_event])
                if (event := next_event.result()) is None:
                    return
                yield event

    async def _poll_is_settled(self) -> bool:
        with suppress(ProtocolError, Unreachable, NotFound):  # the stream may still deliver the result
            status = (await self._client.get_task(self._task.id, history_length=0)).status
            return status.state in SETTLED_STATES and not self._is_answered_question(status)
        return False

    async def _reconcile_result(self, *, has_all_events: bool) -> None:
        """Read a completed task again: a stream may omit the result, and a subscription may have missed events."""
        if self._task.status.state is TaskState.COMPLETED and not (has_all_events and self._artifacts):
            status, self._task.status = self._task.status, TaskStatus(state=TaskState.WORKING)
            with suppress(TaskNotFound, UnsupportedOperation, MethodNotFound):  # then the stream is the only source
                stored_task = await self._fetch_task()
                if stored_task.status.state is TaskState.COMPLETED:
                    self.apply_snapshot(stored_task)
                    if self._is_status_inferred or not status.message:
                        status.message = self._task.status.message
            self._task.status = status

    async def _fetch_task(self) -> Task:
        task = await super()._fetch_task()
        has_response = task.history or task.status.message or get_artifact_parts(task)
        if has_response or task.status.state not in _STATES_WITH_RESPONSE:
            return task
        # The response can only be in the history.
        return await call_with_retry(lambda: self._client.get_task(self._task.id), self._retry_timeout)

    def _is_answered_question(self, status: TaskStatus) -> bool:
        if self._answered_question:
            question, ignored_until = self._answered_question
            is_same = (status.state, status.timestamp) == (question.state, question.timestamp)
            if not (is_same and status.message in (None, question.message) and time.monotonic() < ignored_until):
                self._answered_question = None
        return self._answered_question is not None

    def _apply_message(self, message: Message) -> None:
        self._answer_filter.record_message(message)
        if self._task.status.state not in SETTLED_STATES and not self._answer_filter.is_echo(message):
            self._task.status = TaskStatus(state=TaskState.WORKING, message=message)

    def _apply_chunk(self, chunk: TaskArtifactUpdateEvent) -> None:
        if filtered_chunk := self._answer_filter.filter_chunk(chunk, self._artifacts):
            super()._apply_chunk(filtered_chunk)

    def _apply_status(self, update: TaskStatusUpdateEvent) -> None:
        self._is_status_inferred = update.status.message is None
        status = self._answer_filter.filter_status(update.status, self._task, self._task.status)
        super()._apply_status(update)
        self._task.status, self._answered_question = status, None
