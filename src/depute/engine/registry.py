"""An agent's tasks by id: those in this process's memory and, behind them, those in the store."""

import asyncio
import math
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from depute.auth.approvers import holds_approver_scopes
from depute.auth.caller import Caller
from depute.byte_budget import Reservation, get_current_reads
from depute.engine.execution.eviction import classify_open_task, decode_wait_label, encode_wait_label, needs_reload
from depute.engine.execution.reload_alarm import ReloadAlarm
from depute.engine.execution.task_execution import TaskExecution
from depute.engine.log.reader import wait_for_new_events
from depute.engine.log.reducer import reduce_events
from depute.engine.log.task_log import TaskLog
from depute.engine.log.writer import Suspension
from depute.engine.recovery import resume_task
from depute.engine.replay.branches import GroupState
from depute.engine.resources import AgentResources
from depute.protocol.errors import Forbidden, TaskNotFound, Unavailable
from depute.protocol.models import TaskState
from depute.retry import call_with_retry
from depute.storage.notifications import NotificationHub
from depute.telemetry.metrics import OpenTaskLabels


@dataclass(slots=True)
class TaskReference:
    """A request's view of one task. `TaskRegistry.wait_for_change` keeps it current."""

    log: TaskLog
    execution: TaskExecution | None = None
    is_evicted: bool = False
    """The task is open and belongs to this process, but is only in the store."""


class TaskRegistry:
    """Looks up an agent's tasks, and counts the open ones."""

    def __init__(self, resources: AgentResources) -> None:
        self.executions: dict[str, TaskExecution] = {}
        self.followed_parent_ids: set[str] = set()
        """The evicted tasks that wait for children and have a subscriber, so that their children are polled often."""
        self.reload_alarm = ReloadAlarm(resources.clock)
        self._followers = NotificationHub()
        """The requests that wait for an evicted task to be reloaded."""
        self._resources = resources
        self.resident_counts: Counter[str] = Counter()
        """The tasks in memory, by owner."""
        self.reservations: dict[str, Reservation] = {}
        """The memory that the tasks with a large request hold, by task id."""
        self.evicted_counts: Counter[str] = Counter()
        """By owner. An evicted task takes no memory of its own."""
        self.evicted_count = 0
        self._evicted_label_counts: Counter[str] = Counter()
        self._pending_loads: dict[str, asyncio.Future[Any]] = {}
        self._isolation_lock = asyncio.Lock()
        self._closed_reason: str | None = None
        self._epoch = 0
        """Counts the times that this process lost all its tasks."""

    @property
    def open_count(self) -> int:
        """The number of open tasks that this process owns, including evicted ones."""
        return len(self.executions) + self.evicted_count

    def classify_open_tasks(self) -> Counter[OpenTaskLabels]:
        """Count the open tasks, including evicted ones, by their metric labels."""
        counts = Counter(classify_open_task(item.header, item.projection) for item in self.executions.values())
        for label, count in self._evicted_label_counts.items():
            counts[decode_wait_label(label)] += count
        return +counts

    def add_execution(self, log: TaskLog, stored_suspension: Suspension | None = None) -> TaskExecution:
        """Create and register the execution of `log`. `stored_suspension` is set if it was evicted."""
        header = log.header
        execution = self.executions[header.id] = TaskExecution(
            self._resources, log, self._remove_execution, stored_suspension
        )
        if stored_suspension:
            self._change_evicted_count(header.owner, stored_suspension.wait_label, -1)
        _add_count(self.resident_counts, header.owner, 1)
        self._followers.publish([header.id])
        return execution

    async def lookup(self, task_id: str, *, reload: bool = False) -> TaskReference | None:
        """Find a task, resuming it if it belongs to this process and is not suspended.

        Args:
            reload: Also resume it if it is evicted and not due.

        Raises:
            Overloaded: The current request may not load a task of this size now.
        """
        # One load of an id at a time: a slow one could otherwise miss a task that a quick one has already run.
        while pending := self._pending_loads.get(task_id):
            await asyncio.wait([pending])
        if execution := self.executions.get(task_id):
            return TaskReference(execution.writer.log, execution)
        epoch, store = self._epoch, self._resources.storage.tasks
        try:
            if reads := get_current_reads():
                self._pending_loads[task_id] = measurement = store.measure_size(task_id)
                if (byte_count := await measurement) is None:
                    return None
                if reads.is_open:
                    reads.charge_task(task_id, byte_count)
            self._pending_loads[task_id] = load = store.load(task_id)
            stored = await load
        finally:
            self._pending_loads.pop(task_id, None)
        if stored is None:
            return None
        log = TaskLog.from_stored(stored)
        if not stored.is_owned or epoch != self._epoch:
            return TaskReference(log)
        if self._closed_reason:
            return TaskReference(log, is_evicted=True)
        suspension = None
        if stored.wake_at is not None:
            projection = reduce_events(log.events)
            if not (reload or needs_reload(log.header, projection, stored.wake_at, self._resources)):
                return TaskReference(log, is_evicted=True)
            suspension = Suspension(stored.wake_at, encode_wait_label(classify_open_task(log.header, projection)))
        self.resume_execution(execution := self.add_execution(log, suspension))
        return TaskReference(log, execution)

    def resume_execution(self, execution: TaskExecution) -> None:
        """Start, end or block `execution`, as its log requires."""
        resume_task(execution, self._isolation_lock)

    async def lookup_latest_retry(self, task_id: str) -> TaskReference | None:
        """Return the task `task_id` or, if it was retried, the last task that continues it."""
        task = await self.lookup(task_id)
        while task and (metadata := task.log.get_last_status().metadata) and metadata.retried_as:
            task = await self.lookup(metadata.retried_as)
        return task

    async def find_authorized(
        self, caller: Caller, task_id: str, *, to_modify: bool = False, to_resume: bool = False
    ) -> TaskReference:
        """Find a task that `caller` may read.

        Args:
            to_modify: Raise Forbidden for the root person, and for a holder of the task's approver scopes.
            to_resume: For a signal or a retry. Raise Forbidden only for such a holder.
        """
        task = await self.lookup(task_id)
        if task is None or task.log.is_tombstone:
            raise TaskNotFound(f"There is no task {task_id}.")
        header = task.log.header
        is_owner = caller.approver or header.owner == caller.id
        is_root_person = caller.kind == "person" and caller.name == header.person
        if not (is_owner or is_root_person or holds_approver_scopes(caller, header.approver_scopes)):
            raise TaskNotFound(f"There is no task {task_id}.")
        if (to_modify or to_resume) and not (is_owner or is_root_person):
            raise Forbidden(f"The scopes of {caller.name} allow only reading, approving and denying {task_id}.")
        if to_modify and not is_owner:
            raise Forbidden(f"Task {task_id} was delegated by an agent. Act on the root task of its chain.")
        if execution := task.execution:
            header.assertion = caller.renew_assertion(header.person, header.assertion)
            await (execution.writer.wait_for_acknowledgment() if task.log.stored_count else execution.writer.flush())
        return task

    async def wait_for_change(self, task: TaskReference, states: Collection[TaskState] | None = None) -> None:
        """Wait until `task.log` may have more stored events. Raises Unavailable if the task cannot be followed.

        Args:
            states: The only states that the caller is waiting for, so that it need not be woken for others.
        """
        if task.execution and task.execution.branches.state is not GroupState.EVICTED:
            await task.execution.writer.wait_for_save(states)
        elif task.execution or task.is_evicted:
            await self._wait_for_reload(task)
        else:
            await wait_for_new_events(self._resources.storage, task.log)

    async def recount_evicted(self) -> None:
        """Replace the counts of evicted tasks by the store's, after tasks were claimed."""
        counts = Counter(await self._resources.storage.tasks.count_suspended())
        self._clear_evicted_counts()
        for execution in self.executions.values():
            if suspension := execution.writer.stored_suspension:
                counts[execution.header.owner, suspension.wait_label] -= 1
        for (owner, label), count in (+counts).items():
            self._change_evicted_count(owner, label, count)

    def detach_all(self, reason: str, *, is_final: bool = False) -> None:
        """Release every task, because the lease was lost or, with `is_final`, the agent is stopping."""
        self._epoch += 1
        self._closed_reason = reason if is_final else self._closed_reason
        for background_task in self._resources.background_tasks:
            background_task.cancel()
        for execution in list(self.executions.values()):
            execution.writer.close(Unavailable(reason))
        self._clear_evicted_counts()
        self._followers.publish(self._followers.topics)

    def check_not_closed(self) -> None:
        """Raise Unavailable if the registry is closed."""
        if self._closed_reason:
            raise Unavailable(self._closed_reason)

    async def _wait_for_reload(self, task: TaskReference) -> None:
        task_id, previous_count = task.log.header.id, task.log.stored_count
        with self._follow(task_id) as reloaded:
            while True:
                self.check_not_closed()
                reloaded.clear()
                if (current := await self.lookup(task_id)) is None:
                    raise TaskNotFound(f"There is no task {task_id}.")
                task.log, task.execution, task.is_evicted = current.log, current.execution, current.is_evicted
                if not task.is_evicted or task.log.stored_count > previous_count:
                    return
                if reduce_events(task.log.events).open_child_ids:
                    self.followed_parent_ids.add(task_id)
                await reloaded.wait()

    @contextmanager
    def _follow(self, task_id: str) -> Iterator[asyncio.Event]:
        try:
            with self._followers.subscribe(task_id) as event:
                yield event
        finally:
            if task_id not in self._followers.topics:
                self.followed_parent_ids.discard(task_id)

    def _remove_execution(self, execution: TaskExecution) -> None:
        header, suspension = execution.header, execution.writer.stored_suspension
        del self.executions[header.id]
        if reservation := self.reservations.pop(header.id, None):
            reservation.release()
        _add_count(self.resident_counts, header.owner, -1)
        if execution.is_restarting:
            self._resources.start_background_task(self._reload_task(header.id))
        if suspension and execution.branches.state is GroupState.EVICTED:
            self._change_evicted_count(header.owner, suspension.wait_label, 1)
            self.reload_alarm.schedule(suspension.wake_at)

    async def _reload_task(self, task_id: str) -> None:
        await call_with_retry(partial(self.lookup, task_id), math.inf)

    def _change_evicted_count(self, owner: str, label: str, change: int) -> None:
        _add_count(self.evicted_counts, owner, change)
        _add_count(self._evicted_label_counts, label, change)
        self.evicted_count += change

    def _clear_evicted_counts(self) -> None:
        self.evicted_counts.clear()
        self._evicted_label_counts.clear()
        self.evicted_count = 0


def _add_count[K](counts: Counter[K], key: K, change: int) -> None:
    if total := counts.get(key, 0) + change:
        counts[key] = total
    else:
        counts.pop(key, None)
