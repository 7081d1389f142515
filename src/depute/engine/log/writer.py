"""Stores the events of a running task, and notifies those who wait for them to be durable."""

import asyncio
import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

from depute.engine.log.codec import encode_events
from depute.engine.log.events import JournalEntry, Lifecycle, StatusChanged, TaskEvent
from depute.engine.log.notices import enqueue_notices
from depute.engine.log.reducer import apply_event, reduce_events
from depute.engine.log.task_log import TaskLog
from depute.engine.log.views import expand_status
from depute.protocol.delegation import BudgetGrant, StatusMetadata, TaintLabel
from depute.protocol.errors import Unavailable
from depute.protocol.models import TERMINAL_STATES, TaskState
from depute.storage.interfaces import ConditionalWrite, JobQueue, TaskOwnershipConflict, TaskRecord, TaskStore

logger = logging.getLogger("depute.tasks")

MAX_UNSAVED_EVENTS = 256
"""Above this count, code that streams chunks waits for the store."""
_RETRY_SECONDS = 0.5
_ACKNOWLEDGMENT_TIMEOUT = 2.0
_REPLAY_EVENTS = frozenset({JournalEntry, BudgetGrant})
"""No caller waits for these, and a task that was never stored is never replayed, so they start no first save."""


class WriterListener(Protocol):
    """The callbacks through which a `LogWriter` notifies its task."""

    def handle_unstorable_event(self) -> None:
        """An event was discarded because it has no JSON form. The listener must append a terminal status."""

    def handle_log_closed(self) -> None:
        """The terminal status is durable, or the writer was closed."""


class Suspension(NamedTuple):
    """The `wake_at` and `wait_label` of the `TaskRecord` of an evicted task."""

    wake_at: int
    wait_label: str


class _PendingWrite(NamedTuple):
    event_index: int
    write: ConditionalWrite
    result: asyncio.Future[bool]


class LogWriter:
    """At most one save of a task is in flight. The events that are appended meanwhile form the next one."""

    __slots__ = (
        "_listener",
        "_loop",
        "_notice_jobs",
        "_on_suspended",
        "_pending_write",
        "_store",
        "_submitted_count",
        "_suspension",
        "_waiters",
        "closed_reason",
        "is_saving",
        "is_sealed",
        "log",
        "projection",
        "stored_suspension",
    )

    def __init__(
        self,
        log: TaskLog,
        store: TaskStore,
        listener: WriterListener,
        stored_suspension: Suspension | None,
        notice_jobs: JobQueue | None,
    ) -> None:
        self.log = log
        self.projection = reduce_events(log.events)
        """The state after all events, stored or not."""
        self.is_sealed = False
        """Further events are ignored, because the terminal status was appended or the writer was closed."""
        self.closed_reason: Unavailable | None = None
        """Why this process stores no more events, although the task has not ended."""
        self.stored_suspension = stored_suspension
        self._store = store
        self._notice_jobs = notice_jobs
        """None unless the agent sends notices."""
        self._listener: WriterListener | None = listener
        self._loop = asyncio.get_running_loop()
        self.is_saving = False
        """A save is scheduled or in flight, so every appended event will be stored."""
        self._submitted_count = log.stored_count
        self._waiters: dict[asyncio.Future[Unavailable | None], Collection[TaskState] | None] = {}
        self._pending_write: _PendingWrite | None = None
        self._suspension: Suspension | None = None
        self._on_suspended: Callable[[], None] | None = None

    @property
    def unsaved_count(self) -> int:
        """The number of appended events that are not durable yet."""
        return len(self.log.events) - self.log.stored_count

    def append(self, event: TaskEvent, *, save: bool = True) -> None:
        """Add an event. With `save=False` it is stored only together with a later one."""
        if self.is_sealed:
            return
        self.log.events.append(event)
        apply_event(self.projection, event)
        self._suspension = None
        if type(event) is StatusChanged and event.status.state in TERMINAL_STATES:
            self.is_sealed = True
            self.log.header.assertion = None  # only a delegation needs it
        if save and (self.log.stored_count or type(event) not in _REPLAY_EVENTS):
            self.schedule_save()

    def append_with_write(self, event: TaskEvent, write: ConditionalWrite) -> asyncio.Future[bool]:
        """Commit `event` and `write` together, or neither. Call it only after `wait_for_pending_write`.

        Returns:
            A future for whether the condition of `write` held.
        """
        result: asyncio.Future[bool] = self._loop.create_future()
        if self.is_sealed:
            result.cancel()
            return result
        self._pending_write, self._suspension = _PendingWrite(len(self.log.events), write, result), None
        self.log.events.append(event)
        self.schedule_save()
        return result

    async def wait_for_pending_write(self) -> None:
        """Wait until the task is stored and no `append_with_write` is in flight."""
        while self._pending_write or not self.log.stored_count:
            await self.persist()

    def suspend(self, suspension: Suspension, on_suspended: Callable[[], None]) -> None:
        """Store a wake-up time, and then call `on_suspended` unless another event was appended meanwhile."""
        if not self.unsaved_count and self.stored_suspension == suspension:
            return on_suspended()
        self.append(Lifecycle.ATTEMPTS_RESET)
        self._suspension, self._on_suspended = suspension, on_suspended
        return None

    def is_unsubmitted(self, event: TaskEvent) -> bool:
        """Whether `event` is the last one and no save includes it yet, so that it may still be changed."""
        return self.log.events[-1] is event and len(self.log.events) > self._submitted_count

    def schedule_save(self) -> None:
        """Start a save in the next event loop iteration, unless one is scheduled or in flight."""
        if not self.is_saving:
            self.is_saving = True
            self._loop.call_soon(self._save_events)

    async def flush(self) -> None:
        """Wait until the events so far are durable. Raises Unavailable if a save fails."""
        target_count = len(self.log.events)
        while self.log.stored_count < target_count:
            self.schedule_save()
            await self.wait_for_save()

    async def persist(self) -> None:
        """As `flush`, but it waits out a failing store. Raises CancelledError if the writer is closed."""
        log, target_count = self.log, len(self.log.events)
        if self.closed_reason:
            raise asyncio.CancelledError
        while log.stored_count < target_count:
            if self.closed_reason:
                raise asyncio.CancelledError
            self.schedule_save()
            self._waiters[waiter := self._loop.create_future()] = None
            await waiter

    async def wait_for_acknowledgment(self) -> None:
        """Wait briefly for the save in flight, which another replica may already have shown to a reader."""
        if self._submitted_count > self.log.stored_count:
            with suppress(TimeoutError, Unavailable):
                async with asyncio.timeout(_ACKNOWLEDGMENT_TIMEOUT):
                    await self.wait_for_save()

    async def wait_for_save(self, states: Collection[TaskState] | None = None) -> None:
        """Wait for the next save. Raises Unavailable if one fails, or if the writer is closed.

        Args:
            states: Skip the saves that leave the task in another state, unless it sleeps.
        """
        if not (failure := self.closed_reason):
            waiter: asyncio.Future[Unavailable | None] = self._loop.create_future()
            self._waiters[waiter] = states
            try:
                failure = await waiter
            except asyncio.CancelledError:
                self._waiters.pop(waiter, None)
                raise
        if failure:
            raise type(failure)(str(failure))

    def close(self, reason: Unavailable, *, is_failure: bool = True) -> None:
        """Store nothing more. If `is_failure`, the current waiters get `reason` too."""
        if not self.closed_reason:
            self.is_sealed, self.closed_reason = True, reason
            self._notify_closed()
            self._notify_waiters(reason if is_failure else None)

    def _save_events(self) -> None:
        log = self.log
        if self.closed_reason or log.stored_count == len(log.events):
            self.is_saving = False
            return
        last_status = expand_status(log.header, self.projection.last_status, self.projection.waits)
        if (labels := self.projection.taint_labels) and "sensitive" in labels:
            last_status = _replace_taint_labels(last_status, labels)
        try:
            record = log.build_record(last_status, *(self._suspension or ()))
        except ValueError as error:
            logger.error("Task %s has a value that cannot be stored", self.log.header.id, exc_info=error)
            self._discard_unstorable_events()
            self._save_events()
            return
        self._submitted_count = len(self.log.events)
        state = last_status.status.state
        if self._notice_jobs and (enqueued := enqueue_notices(self._notice_jobs, self.log, self.projection)):
            enqueued.add_done_callback(partial(self._handle_notices_enqueued, record, state, self._pending_write))
        else:
            self._submit_record(record, state, self._pending_write)

    def _handle_notices_enqueued(
        self, record: TaskRecord, state: TaskState, pending: _PendingWrite | None, enqueued: asyncio.Future[Any]
    ) -> None:
        if enqueued.cancelled() or enqueued.exception():  # as a failed save, whose retry enqueues them again
            self._handle_saved(record, state, None, enqueued)
        else:
            self._submit_record(record, state, pending)

    def _submit_record(self, record: TaskRecord, state: TaskState, pending: _PendingWrite | None) -> None:
        if self.closed_reason:
            return
        save: asyncio.Future[Any]
        if pending:
            save = asyncio.Task(self._store.save_with_write(record, pending.write), loop=self._loop)
        else:
            save = self._store.save(record)
        save.add_done_callback(partial(self._handle_saved, record, state, pending))

    def _handle_saved(
        self, record: TaskRecord, state: TaskState, pending: _PendingWrite | None, save: asyncio.Future[Any]
    ) -> None:
        if save.cancelled():  # the event loop is shutting down
            return
        if error := save.exception():
            failure = error if isinstance(error, Unavailable) else Unavailable(f"The task store failed: {error!r}")
            # No caller knows of a task that was never stored, so it can be dropped.
            if self.log.stored_count == 0 or isinstance(failure, TaskOwnershipConflict):
                self.close(failure)
                return
            # The failed save may have been committed. The store recognizes a write only in the identical record.
            retry = partial(self._submit_record, record, state, pending) if pending else self._save_events
            self._loop.call_later(_RETRY_SECONDS, retry)
            self._notify_waiters(failure)
            return
        if pending and not self._resolve_write(pending, save.result()):
            self._submitted_count = self.log.stored_count
            self._save_events()
            return
        self.log.stored_count, self.log.stored_state = self._submitted_count, state
        self.stored_suspension = None if record.wake_at is None else Suspension(record.wake_at, record.wait_label or "")
        if state in TERMINAL_STATES:
            self._notify_closed()
        self._notify_waiters(None)
        if self._suspension and self._on_suspended and not self.unsaved_count:
            self._on_suspended()
        self._save_events()

    def _resolve_write(self, pending: _PendingWrite, is_applied: bool) -> bool:
        self._pending_write = None
        if is_applied:
            apply_event(self.projection, self.log.events[pending.event_index])
        else:
            self.log.events[pending.event_index] = Lifecycle.DISCARDED
        if not pending.result.done():
            pending.result.set_result(is_applied)
        return is_applied

    def _discard_unstorable_events(self) -> None:
        events = self.log.events
        if self._pending_write:
            self._resolve_write(self._pending_write, is_applied=False)
        for index, event in enumerate(events[self.log.stored_count :], self.log.stored_count):
            if not _is_storable(event) or (type(event) is StatusChanged and event.status.state in TERMINAL_STATES):
                events[index] = Lifecycle.DISCARDED
        self.is_sealed = False
        if self._listener:
            self._listener.handle_unstorable_event()

    def _notify_closed(self) -> None:
        # This breaks the reference cycle, so that the task's memory is freed without the garbage collector.
        listener, self._listener, self._on_suspended = self._listener, None, None
        if listener:
            listener.handle_log_closed()

    def _notify_waiters(self, failure: Unavailable | None) -> None:
        waiters, self._waiters = self._waiters, {}
        for waiter, states in waiters.items():
            is_skipped = states and self.log.stored_state not in states and not self.projection.sleep
            if is_skipped and not (failure or self.closed_reason):
                self._waiters[waiter] = states
            elif not waiter.done():
                waiter.set_result(failure)


def _replace_taint_labels(event: StatusChanged, labels: list[TaintLabel]) -> StatusChanged:
    """The task index reads only the stored head, and must not wait for the next status to drop the arguments."""
    metadata = event.metadata or StatusMetadata()
    if metadata.taint_labels == labels:
        return event
    return StatusChanged(event.status, metadata.model_copy(update={"taint_labels": labels}))


def _is_storable(event: TaskEvent) -> bool:
    try:
        encode_events([event])
    except ValueError:
        return False
    return True
