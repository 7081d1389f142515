"""Sends a delegation and follows the child to its end, showing the child's waits on the parent."""

import asyncio
import math
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from depute.engine.context import ExecutionContext, WaitCondition
from depute.engine.journal import Operation
from depute.engine.log.events import MessageReceived
from depute.errors import Unreachable
from depute.protocol.base import compact_models
from depute.protocol.delegation import (
    DELEGATION_URI,
    PERSON_HEADER,
    Blocked,
    CallOptions,
    Sleep,
    Wait,
    get_due_time,
    get_task_info,
    get_waits,
)
from depute.protocol.effects import get_effect_policy
from depute.protocol.errors import TaskNotFound, Unauthenticated, Unavailable
from depute.protocol.models import TERMINAL_STATES, Message, Task
from depute.protocol.tools import Tool
from depute.remote.agent_client import AgentClient
from depute.remote.watchers.base import SendStatus, TaskWatcher
from depute.remote.watchers.factory import create_task_watcher
from depute.retry import TRANSIENT_ERRORS

MIN_POLL_SECONDS, MAX_POLL_SECONDS = 1.0, 60.0
_SUBSCRIPTION_SECONDS = 60.0
"""How long a connection is kept to a child that waits for a person. After that the child is polled."""
_MAX_UNREQUESTED_SUBSCRIPTIONS = 256
"""A connection takes far more memory than a waiting task, so above this only a parent that is read gets one."""


class ChildSuspension(NamedTuple):
    """Why a child does not work, which its parent shows too."""

    waits: list[Wait]
    blocked: Blocked | None
    sleep: Sleep | None


NOT_SUSPENDED = ChildSuspension([], None, None)


class ChildMonitor:
    """Monitors the child task of one delegation."""

    __slots__ = (
        "_child_id",
        "_context",
        "_has_effect",
        "_is_resumed",
        "_operation",
        "_retry_timeout",
        "_stale_task",
        "_watcher",
    )

    def __init__(
        self,
        operation: Operation,
        client: AgentClient,
        tool: Tool,
        child_id: str,
        retry_timeout: float,
        *,
        is_resumed: bool,
    ) -> None:
        self._operation, self._context = operation, operation.context
        self._retry_timeout = retry_timeout
        self._child_id = child_id
        self._has_effect = get_effect_policy(tool.effect).has_effect
        self._is_resumed = is_resumed
        self._stale_task: Task | None = None
        send_status = SendStatus.UNKNOWN if is_resumed else SendStatus.NOT_SENT
        self._watcher = create_task_watcher(client, math.inf if self._has_effect else retry_timeout, send_status)

    @property
    def may_exist(self) -> bool:
        """Whether the child's agent may have accepted the call."""
        return self._watcher.send_status is not SendStatus.NOT_SENT

    async def send_call(self, message: Message) -> None:
        """Return once the child's agent has accepted `message`, or has found the child of an earlier run."""
        was_waiting = self._is_resumed and bool(self._context.projection.waits or self._context.projection.sleep)
        block = not self._is_resumed  # the child may have left its wait, which the parent must stop showing immediately
        while True:
            try:
                return await self._send_or_attach(message, block=block)
            except TRANSIENT_ERRORS:
                # A child that may be at work is not given up. The deadline ends this loop.
                if not (self.may_exist and (self._has_effect or was_waiting)):
                    raise
                block = False

    async def _send_or_attach(self, message: Message, *, block: bool) -> None:
        headers = _get_assertion_headers(self._context)
        try:
            await self._watcher.send(message, block=block, retry_timeout=self._retry_timeout, headers=headers)
        except Unauthenticated as rejection:
            if not self.may_exist:
                raise
            try:
                await self._watcher.attach(self._child_id)
            except TaskNotFound:
                raise rejection from None

    async def wait_until_ended(self) -> Task:
        """Wait for the child's terminal state. The parent is suspended while the child waits, sleeps or is blocked."""
        watcher = self._watcher
        self._context.release_inherited_waits(self._operation.key)
        while watcher.task.status.state not in TERMINAL_STATES:
            waits, blocked, sleep = suspension = get_suspension(watcher.task)
            if suspension != NOT_SUSPENDED:
                self._context.add_taint_labels(get_task_info(watcher.task).taint_labels)
                compact_models(waits)
                due_at = get_due_time(sleep, waits)
                handle_answer = partial(forward_answer, self._context, watcher)
                condition = WaitCondition(waits, handle_answer, blocked=blocked, due_at=due_at, is_child=True)
                await self._operation.suspend(condition, self._wait_for_change(suspension))
                self._context.handle_activity_change()
            else:
                await watcher.wait_until(lambda task: self._has_changed(task, NOT_SUSPENDED))
        return watcher.task

    async def _wait_for_change(self, suspension: ChildSuspension) -> None:
        context, interval = self._context, MIN_POLL_SECONDS
        should_subscribe = context.resources.subscription_count < _MAX_UNREQUESTED_SUBSCRIPTIONS
        while not self._has_changed(self._watcher.task, suspension):
            if should_subscribe:
                await self._subscribe_until_changed(suspension)
                should_subscribe = False
                continue
            if self._watcher.client.is_depute_agent:  # an external agent's next snapshot is compared with this one
                self._discard_snapshot()
            interval = min(interval * 2, MAX_POLL_SECONDS)
            if not (should_subscribe := await self._wait_for_next_poll(suspension, interval)):
                with suppress(*TRANSIENT_ERRORS):
                    await self._watcher.refresh()

    def _discard_snapshot(self) -> None:
        """Free all but the child's ids and state. The next poll or subscription begins with a new snapshot."""
        task = self._stale_task = self._watcher.task
        task.history = task.metadata = task.status.message = None
        compact_models(task)

    def _has_changed(self, task: Task, suspension: ChildSuspension) -> bool:
        if task is self._stale_task:
            return False
        return task.status.state in TERMINAL_STATES or get_suspension(task) != suspension

    async def _wait_for_next_poll(self, suspension: ChildSuspension, interval: float) -> bool:
        """Return True if the child is due or the task is being read, or False after `interval` seconds."""
        context, due_at = self._context, get_due_time(suspension.sleep, suspension.waits)
        alarm = context.resources.clock.call_at(due_at, context.request_poll) if due_at else None
        try:
            return await context.wait_for_poll_request(interval)
        finally:
            if alarm:
                alarm.cancel()

    async def _subscribe_until_changed(self, suspension: ChildSuspension) -> None:
        resources = self._context.resources
        resources.subscription_count += 1
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_SUBSCRIPTION_SECONDS):
                    while not self._has_changed(self._watcher.task, suspension):
                        with suppress(*TRANSIENT_ERRORS):
                            await self._watcher.wait_until(lambda task: self._has_changed(task, suspension))
        finally:
            resources.subscription_count -= 1


def _get_assertion_headers(context: ExecutionContext) -> dict[str, str]:
    """For sends only. An existing child has stored its person, and outlives the signing key."""
    header, identity = context.header, context.resources.identity
    is_tick = header.is_scheduled_tick
    assertion = identity.get_schedule_assertion(header.owner) if identity and is_tick else header.assertion
    return {PERSON_HEADER: assertion} if assertion else {}


async def forward_answer(
    context: ExecutionContext, watcher: TaskWatcher, question: Wait, event: MessageReceived
) -> None:
    """Send the answer in `event` to the child that `watcher` follows, and log it."""
    child = watcher.task
    options = CallOptions(question_id=question.id, taint_labels=context.taint_labels)
    if event.answer and watcher.client.is_depute_agent:
        options.answered_by = event.answer.by
    metadata = {DELEGATION_URI: options.to_dict()}
    message = event.message.model_copy(
        update={"task_id": child.id, "context_id": child.context_id, "metadata": metadata}
    )
    sender = create_task_watcher(watcher.client, retry_timeout=0)
    try:
        try:  # with the assertion, which the answer may have renewed, so that the child renews its own
            await sender.send(message, block=False, headers=_get_assertion_headers(context))
        except Unauthenticated:
            await sender.send(message, block=False)
    except Unreachable as error:
        raise Unavailable(f"{sender.client.name}, which asked the question, is not responding. Retry later.") from error
    context.append(event)


def get_suspension(task: Task) -> ChildSuspension:
    """Return what `task` waits for, which is `NOT_SUSPENDED` while it works."""
    info = get_task_info(task)
    return ChildSuspension(get_waits(task), info.blocked, info.sleep)
