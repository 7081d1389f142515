"""The task watcher for agents that support the delegation extension."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from depute.errors import Unreachable
from depute.protocol.delegation import DELEGATION_URI, get_task_info
from depute.protocol.errors import AgentNotFound, EndlessReply, ProtocolError, Unauthenticated, Unavailable
from depute.protocol.models import SETTLED_STATES, Event, Message, Role, Task, TaskState, TaskStatus
from depute.protocol.requests import SendMessageRequest
from depute.remote.agent_client import AgentClient
from depute.remote.result_parts import get_parts_value
from depute.remote.watchers.base import RETURN_IMMEDIATELY, SendStatus, TaskPredicate, TaskUpdate, TaskWatcher
from depute.retry import TRANSIENT_ERRORS, Backoff
from depute.transport.http import NotFound


def _get_update_count(task: Task) -> int:
    """Most tasks are first seen completed, and then the rest of their metadata is validated only if it is read."""
    info = (task.metadata or {}).get(DELEGATION_URI)
    count = info.get("updates") if isinstance(info, dict) else None
    if type(count) is int and task.status.state is TaskState.COMPLETED:
        return count
    return get_task_info(task).updates or 0


class DeputeTaskWatcher(TaskWatcher):
    """Watches a task of a Depute agent, which deduplicates messages and replays missed updates."""

    def __init__(
        self, client: AgentClient, retry_timeout: float, send_status: SendStatus = SendStatus.NOT_SENT
    ) -> None:
        super().__init__(client, retry_timeout, send_status)
        self._applied_count = 0
        """The number of updates that `task` includes, as the agent counts them."""
        self._yielded_count = 0
        """The number of updates that `stream_updates` has consumed."""
        self._yielded_artifact_ids: set[str] = set()

    def apply_snapshot(self, task: Task) -> None:
        """See `TaskWatcher.apply_snapshot`."""
        artifacts = {artifact.artifact_id: artifact for artifact in task.artifacts or ()}
        self._mark_artifacts_changed(artifacts, task)
        self._set_task(task, artifacts)
        self._applied_count = _get_update_count(task)

    async def stream_updates(self, predicate: TaskPredicate) -> AsyncGenerator[TaskUpdate]:
        """See `TaskWatcher.stream_updates`. The agent replays the updates that were not yielded yet."""

        def is_done() -> bool:
            return self._yielded_count >= self._applied_count and predicate(self._task)

        async with aclosing(self._stream_events(is_done, replay=True)) as events:
            async for event in events:
                if event.status_update:
                    yield TaskUpdate.from_status(event.status_update.status)
                elif chunk := event.artifact_update:
                    replaces = not chunk.append and chunk.artifact.artifact_id in self._yielded_artifact_ids
                    self._yielded_artifact_ids.add(chunk.artifact.artifact_id)
                    if (value := get_parts_value(chunk.artifact.parts)) != "" or not chunk.append:
                        yield TaskUpdate(chunk=value, replaces=replaces)

    async def close(self) -> None:
        """Do nothing: a send to a Depute agent leaves no connection open."""

    async def _send(self, client: AgentClient, message: Message, backoff: Backoff, *, block: bool) -> None:
        while True:
            try:
                request = SendMessageRequest(message=message, configuration=None if block else RETURN_IMMEDIATELY)
                event = await client.send_message(request)
            except TRANSIENT_ERRORS as error:
                # With a direct address, Unavailable comes from the agent, perhaps for a commit that it cannot confirm.
                is_from_agent = type(error) is Unavailable and client.endpoint.listing.address
                if is_from_agent or (isinstance(error, Unreachable) and error.sent):
                    self._mark_maybe_sent()
                block = False
                await self._wait_before_resend(backoff, error)
            else:
                return self._apply_response(event)

    async def _stream_events(self, is_done: Callable[[], bool], *, replay: bool = False) -> AsyncGenerator[Event]:
        backoff = Backoff(self._retry_timeout)
        while not is_done():
            try:
                if self._can_subscribe:
                    stream = self._client.subscribe_to_task(self._task.id, self._yielded_count if replay else None)
                    async with aclosing(stream):
                        async for event in stream:
                            self._receive_event(event, backoff, replay=replay)
                            yield event
                            if is_done():
                                return
            except TRANSIENT_ERRORS as error:
                await backoff.wait(error)
                continue
            except (ProtocolError, NotFound) as error:
                if replay or isinstance(error, EndlessReply):
                    raise
                # After any other error, the task has ended or the agent has no subscriptions.
                self._can_subscribe = isinstance(error, Unauthenticated | AgentNotFound)
            await self.refresh()
            yield Event(task=self._task)
            if not is_done():
                await backoff.wait()

    def _receive_event(self, event: Event, backoff: Backoff, *, replay: bool) -> None:
        if event.task:
            self._apply_event(event)
            backoff.reset_timeout()
            return
        if replay:
            self._yielded_count += 1
        if not replay or self._yielded_count > self._applied_count:  # otherwise the snapshot includes it
            self._apply_event(event)
            if not event.message:
                self._applied_count += 1
        backoff.reset()

    def _apply_message(self, message: Message) -> None:
        if self._task.status.state not in SETTLED_STATES and message.role is not Role.USER:
            self._task.status = TaskStatus(state=TaskState.WORKING, message=message)
