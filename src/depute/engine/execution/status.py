"""The status of a running task: its progress, the conditions on which it is suspended, and its working time."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from depute.clock import Clock
from depute.engine.context import WaitCondition
from depute.engine.execution.a2a_proxy import SEND_JOURNAL_KEY
from depute.engine.execution.timer import ExecutionTimer
from depute.engine.log.events import StatusChanged
from depute.engine.log.writer import LogWriter
from depute.protocol.delegation import Approval, Blocked, Progress, Sleep, StatusMetadata, Wait
from depute.protocol.models import Message, Part, Role, TaskState, TaskStatus, generate_id
from depute.times import format_time

_NO_IDS = frozenset[str]()


def _resolve_waiter(waiter: asyncio.Future[bool], is_requested: bool) -> None:
    if not waiter.done():
        waiter.set_result(is_requested)


def _shows_wait(condition: WaitCondition, wait: Wait) -> bool:
    """A deploy may have changed the wait since it was shown. An approval's handler compares the digests itself."""
    return any(other.id == wait.id for other in condition.waits)


class StatusPublisher:
    """Appends a task's status events to its log."""

    __slots__ = (
        "_blocked",
        "_clock",
        "_conditions_changed",
        "_inherited_waits",
        "_is_publish_scheduled",
        "_pause_count",
        "_poll_waiters",
        "_projection",
        "_resolved_ids",
        "_unresumed_keys",
        "_writer",
        "approval",
        "conditions",
        "is_compensating",
        "progress",
        "sleep",
        "taint_labels",
        "timer",
    )

    def __init__(self, writer: LogWriter, clock: Clock) -> None:
        self._writer, self._clock = writer, clock
        self._projection = projection = writer.projection
        self.conditions: dict[WaitCondition, None] = {}
        self.timer = ExecutionTimer(projection.working_seconds)
        self.taint_labels = projection.taint_labels
        """Every status and journal entry carries them, so that no restart loses one."""
        metadata = projection.last_status.metadata
        self.approval: Approval | None = metadata.approval if metadata else None
        self.progress: Progress | None = metadata.progress if metadata else None
        self.is_compensating = False
        self._blocked: Blocked | None = None
        self._resolved_ids: frozenset[str] | set[str] = _NO_IDS
        self._conditions_changed: asyncio.Event | None = None
        self._poll_waiters: dict[asyncio.Future[bool], None] | None = None
        self._is_publish_scheduled = False
        self._pause_count = 0
        self._inherited_waits: dict[str, Wait] | None = None
        """The waits of an earlier run. They stay visible until the calls in `_unresumed_keys` have resumed."""
        self._unresumed_keys: set[str] | None = None
        self.sleep: Sleep | None = None
        if projection.waits or (metadata and metadata.sleep):
            entries = projection.journal.values()
            self._unresumed_keys = {
                entry.key for entry in entries if not entry.is_settled or entry.key == SEND_JOURNAL_KEY
            }
            self._inherited_waits = dict(projection.waits) if self._unresumed_keys else None
            self.sleep = projection.sleep if self._unresumed_keys else None
            self.timer.set_paused(True)

    @property
    def is_settled(self) -> bool:
        """Whether the last status shows exactly the registered conditions, and none of them is a blocked child."""
        return not (self._is_publish_scheduled or self._unresumed_keys or self._get_blocked()) and all(
            wait.id not in self._resolved_ids for condition in self.conditions for wait in condition.waits
        )

    def add_condition(self, condition: WaitCondition) -> None:
        """Register a `condition` on which the task is suspended, and publish its waits."""
        self.conditions[condition] = None
        for wait in condition.waits if self._inherited_waits else ():
            (self._inherited_waits or {}).pop(wait.id, None)
        if condition.opened_at:
            self._publish_waits()
        elif condition.is_child:  # the children of a fan-out share one status
            self._schedule_publish()
        self._notify_conditions_changed()

    def remove_condition(self, condition: WaitCondition) -> None:
        """Unregister `condition`, and schedule a status update."""
        del self.conditions[condition]
        self.sleep = None
        self._schedule_publish()  # deferred: a child whose waits have changed adds its next condition first

    def update_sleep(self, *, is_only_waiting: bool) -> None:
        """Publish whether the task sleeps. `is_only_waiting` is false while any of its branches works."""
        if self._unresumed_keys:  # the earlier run's status stands until the replay has reached all its waits
            return
        sleep = None
        if is_only_waiting and self.conditions and not any(item.waits or item.blocked for item in self.conditions):
            sleep = Sleep(until=min((item.due_at for item in self.conditions if item.due_at), default=None))
        if sleep != self.sleep:
            self.sleep = sleep
            self._publish_waits()

    def mark_resumed(self, journal_key: str) -> None:
        """Record that the replay has reached the open journal entry `journal_key`."""
        if self._unresumed_keys and journal_key in self._unresumed_keys:
            self._unresumed_keys.remove(journal_key)
            self._schedule_publish()

    def resolve_wait(self, wait_id: str) -> None:
        """Hide a wait that has got its response, although its condition may still be registered."""
        if not isinstance(self._resolved_ids, set):
            self._resolved_ids = set()
        self._resolved_ids.add(wait_id)
        self._publish_waits()
        self.request_poll()

    def revoke_approval(self) -> None:
        """The arguments need a new approval, and the earlier run's waits cannot be resolved before that."""
        self.approval = self._inherited_waits = self._unresumed_keys = None

    def discard_inherited_waits(self) -> None:
        """Hide the waits of the earlier run, because the replay that reaches them does not start yet."""
        self._inherited_waits = self._unresumed_keys = None

    def set_blocked(self, blocked: Blocked | None) -> None:
        """Publish `blocked`, the reason why the task cannot be resumed."""
        self._blocked = blocked
        self._publish_waits()

    async def find_condition(self, wait: Wait, timeout: float) -> WaitCondition | None:
        """Return the condition that shows `wait`, allowing a replay `timeout` seconds to register it."""

        def find_registered() -> WaitCondition | None:
            return next((item for item in self.conditions if _shows_wait(item, wait)), None)

        await self.wait_for_conditions(lambda: wait.id not in self._projection.waits or find_registered(), timeout)
        return find_registered() if wait.id in self._projection.waits else None

    async def wait_for_conditions(self, predicate: Callable[[], object], timeout: float) -> bool:
        """Wait until a change of the conditions or the status makes `predicate` true. False after `timeout` seconds."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not (self._writer.is_sealed or predicate()):
                    self._conditions_changed = self._conditions_changed or asyncio.Event()
                    await self._conditions_changed.wait()
                return True
        return False

    def request_poll(self) -> None:
        """A caller is reading the task, so the children that are only polled should be read now."""
        for waiter in self._poll_waiters or ():
            _resolve_waiter(waiter, True)

    async def wait_for_poll_request(self, timeout: float) -> bool:
        """Return True once a poll is requested, or False after `timeout` seconds."""
        # An `asyncio.Event` under `asyncio.timeout` would add 1.5 KB to every waiting parent.
        loop = asyncio.get_running_loop()
        waiters = self._poll_waiters = self._poll_waiters or {}
        waiters[waiter := loop.create_future()] = None
        timer = loop.call_later(timeout, _resolve_waiter, waiter, False)
        try:
            return await waiter  # type: ignore[no-any-return]
        finally:
            timer.cancel()
            del waiters[waiter]

    @contextmanager
    def pause_timer(self, is_paused: bool = True) -> Iterator[None]:
        """Pause the execution timer inside the `with` block, if `is_paused`."""
        self._pause_count += is_paused
        self._update_timer()
        try:
            yield
        finally:
            self._pause_count -= is_paused
            self._update_timer()

    def publish_started(self) -> None:
        """Move a submitted task to WORKING, or refresh the waits of a resumed one."""
        last_status = self._projection.last_status
        if last_status.status.state is TaskState.SUBMITTED:
            self._append_status(TaskState.WORKING, None, None)
        elif last_status.metadata:
            self._publish_waits()

    def publish_progress(self, parts: list[Part] | str) -> None:
        """Publish `parts` as a WORKING status, unless the task has open waits or is blocked."""
        if self._is_publish_scheduled:
            self._publish_waits()
        if not (self._projection.waits or self._get_blocked()):  # the status must keep saying what the task needs
            sleep = self._projection.sleep
            self._append_status(TaskState.WORKING, parts, StatusMetadata(sleep=sleep) if sleep else None)

    def publish_compensating(self, text: str) -> None:
        """Replace the waits of the stopped function with `text`. Later ones belong to its compensations."""
        self._blocked = self._inherited_waits = self._unresumed_keys = self.sleep = None
        self.is_compensating = True
        self._append_status(TaskState.WORKING, text, None)
        self._update_timer()

    def publish_terminal(
        self, state: TaskState, content: Message | str | None, metadata: StatusMetadata | None
    ) -> None:
        """Append the task's final status."""
        self.is_compensating = False
        self._append_status(state, content, metadata)
        self._notify_conditions_changed()

    def _schedule_publish(self) -> None:
        if not self._is_publish_scheduled:
            self._is_publish_scheduled = True
            asyncio.get_running_loop().call_soon(self._publish_waits)

    def _get_blocked(self) -> Blocked | None:
        return self._blocked or next((condition.blocked for condition in self.conditions if condition.blocked), None)

    def _list_visible_waits(self) -> dict[str, Wait]:
        if self._blocked:
            return {}
        waits = dict(self._inherited_waits or {}) if self._unresumed_keys else {}
        waits.update((wait.id, wait) for condition in self.conditions for wait in condition.waits)
        return {wait_id: wait for wait_id, wait in waits.items() if wait_id not in self._resolved_ids}

    def _publish_waits(self) -> None:
        self._is_publish_scheduled = False
        previous, metadata = self._projection.waits, self._projection.last_status.metadata
        waits, blocked = self._list_visible_waits(), self._get_blocked()
        sleep = None if waits or blocked else self.sleep
        is_same_block = blocked == (metadata.blocked if metadata else None)
        if self._writer.is_sealed or (waits == previous and is_same_block and sleep == self._projection.sleep):
            return
        if sleep:
            is_submitted = self._projection.last_status.status.state is TaskState.SUBMITTED
            text = f"Sleeping until {format_time(sleep.until)}." if sleep.until else ""
            self._append_status(
                TaskState.SUBMITTED if is_submitted else TaskState.WORKING, text, StatusMetadata(sleep=sleep)
            )
        elif blocked and not waits:
            self._append_status(TaskState.WORKING, blocked.reason, StatusMetadata(blocked=blocked))
        elif not waits:
            self._append_status(TaskState.WORKING, None, None)
        else:
            opened = [wait for wait in waits.values() if previous.get(wait.id) != wait]
            closed_ids = None if len(opened) == len(waits) else [key for key in previous if key not in waits]
            has_question = any(wait.kind == "question" for wait in waits.values())
            state = TaskState.INPUT_REQUIRED if has_question else TaskState.AUTH_REQUIRED
            text = "\n".join(wait.text for wait in opened)
            self._append_status(state, text, StatusMetadata(waits=opened or None, blocked=blocked), closed_ids)
        self._update_timer()
        self._notify_conditions_changed()

    def _update_timer(self) -> None:
        projection = self._projection
        self.timer.set_paused(bool(self._pause_count or projection.waits or projection.sleep or self._get_blocked()))

    def _notify_conditions_changed(self) -> None:
        if self._conditions_changed:
            self._conditions_changed.set()
            self._conditions_changed = None

    def _append_status(
        self,
        state: TaskState,
        content: Message | list[Part] | str | None,
        metadata: StatusMetadata | None,
        closed_wait_ids: list[str] | None = None,
    ) -> None:
        header, message = self._writer.log.header, None
        if self.approval or self.taint_labels:
            metadata = metadata or StatusMetadata()
            metadata.approval, metadata.taint_labels = self.approval, self.taint_labels
        if self.progress or self.is_compensating:
            metadata = metadata or StatusMetadata()
            metadata.progress, metadata.compensating = self.progress, self.is_compensating or None
        if isinstance(content, Message):
            message = content.model_copy(
                update={"role": Role.AGENT, "task_id": header.id, "context_id": header.context_id}
            )
        elif content:
            parts = [Part(text=content.encode(errors="replace").decode())] if isinstance(content, str) else content
            message = Message(
                message_id=generate_id(), role=Role.AGENT, parts=parts, task_id=header.id, context_id=header.context_id
            )
        status = TaskStatus(state=state, message=message, timestamp=self._clock.now())
        self._writer.append(StatusChanged(status, metadata, closed_wait_ids))
