"""Reloads an evicted task when its timer is due, its wait has expired, or one of its children has changed."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import islice

from depute.byte_budget import SMALL_MESSAGE_BYTES
from depute.clock import to_microseconds
from depute.concurrency import run_periodically
from depute.engine.execution.eviction import compute_next_poll, list_due_times
from depute.engine.log.reducer import TaskProjection, reduce_events
from depute.engine.registry import TaskRegistry
from depute.engine.resources import AdmissionMode, AgentResources
from depute.errors import DeputeError
from depute.protocol.delegation import Wait, get_sleep, get_waits
from depute.protocol.errors import Overloaded, Unavailable
from depute.retry import TRANSIENT_ERRORS
from depute.storage.interfaces import ScanQuery

logger = logging.getLogger("depute.tasks")

_INTERVAL_SECONDS = 1.0
_BATCH_SIZE = 200
_MAX_CONCURRENT_POLLS = 16
_POLL_TIMEOUT = 2.0
_FAILED_RELOAD_DELAY = 60_000_000  # microseconds
_OVERLOADED_RELOAD_DELAY = 1_000_000


class TaskReloader:
    """Acts on the stored `wake_at` of this process's evicted tasks."""

    def __init__(self, resources: AgentResources, registry: TaskRegistry) -> None:
        self._resources = resources
        self._store = resources.storage.tasks
        self._registry = registry
        self._poll_limiter = asyncio.Semaphore(_MAX_CONCURRENT_POLLS)
        self._queued_parent_ids: dict[str, None] = {}
        """The tasks whose children are due for a poll. That has its own loop, so a slow agent delays no timer."""
        self._parent_queued = asyncio.Event()

    async def run(self) -> None:
        """Reload tasks until canceled."""
        alarm = self._registry.reload_alarm
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(run_periodically(self._reload_due_tasks, _INTERVAL_SECONDS, 0, wakeup=alarm.fired))
                group.create_task(
                    run_periodically(self._poll_queued_tasks, _INTERVAL_SECONDS, wakeup=self._parent_queued)
                )
                group.create_task(run_periodically(self._poll_followed_tasks, _INTERVAL_SECONDS))
        finally:
            alarm.cancel()

    async def poll_children(self, task_id: str) -> None:
        """Reload an evicted task if one of its children has changed. A replay costs more than reading them."""
        if self._resources.admission_mode is not AdmissionMode.ALL:
            return
        try:
            async with self._reserve_memory(task_id):
                task = await self._registry.lookup(task_id)
                projection = reduce_events(task.log.events) if task and task.is_evicted else None
                if projection and await self._have_children_changed(task_id, projection):
                    await self._registry.lookup(task_id, reload=True)
        except Unavailable:
            pass  # the store logs its own outages, and the next poll is scheduled already
        except Exception:
            logger.exception("Task %s cannot be reloaded", task_id)

    @asynccontextmanager
    async def _reserve_memory(self, task_id: str) -> AsyncIterator[None]:
        """Charge a large task to its owner while it is loaded, and until it leaves memory if it resumes.

        Raises:
            Overloaded: The task does not fit in `max_open_task_bytes` now.
        """
        budget, registry = self._resources.open_task_budget, self._registry
        is_charged = budget is not None and task_id not in registry.executions
        byte_count = (await self._store.measure_size(task_id) or 0) if is_charged else 0
        query = ScanQuery(states=(), limit=1, task_ids=[task_id])
        if not (budget and byte_count > SMALL_MESSAGE_BYTES and (rows := await self._store.changes.scan(query))):
            yield
            return
        with budget.reserve(rows[0].owner, byte_count) as reservation:
            try:
                yield
            finally:
                if task_id in registry.executions and task_id not in registry.reservations:
                    registry.reservations[task_id] = reservation.add_holder()

    @property
    def _may_reload(self) -> bool:
        """New tasks are rejected at `max_open_tasks`, so due tasks always have as much capacity of their own."""
        resources = self._resources
        has_capacity = len(self._registry.executions) < 2 * resources.settings.max_open_tasks
        return has_capacity and resources.admission_mode is AdmissionMode.ALL

    async def _reload_due_tasks(self) -> None:
        now = to_microseconds(self._resources.clock.now())
        handled_ids: set[str] = set()  # a reloaded task is listed until its next save
        while self._may_reload:
            due_ids = await self._store.list_due(now, _BATCH_SIZE + len(handled_ids))
            if not (new_ids := [task_id for task_id in due_ids if task_id not in handled_ids][:_BATCH_SIZE]):
                break
            await asyncio.gather(*map(self._reload_due_task, new_ids))
            handled_ids = handled_ids.intersection(due_ids).union(new_ids)
        if (wake_at := await self._store.get_next_wake_at(now)) is not None:
            self._registry.reload_alarm.schedule(wake_at)

    async def _reload_due_task(self, task_id: str) -> None:
        now = self._resources.clock.now()
        try:
            async with self._reserve_memory(task_id):
                # The lookup reloads the task, unless it is due only for a poll of its children.
                task = await self._registry.lookup(task_id)
                if task and task.execution:  # or a burst would be loaded faster than the store can commit its tasks
                    await task.execution.writer.flush()
                elif task and task.is_evicted:
                    next_poll = compute_next_poll(reduce_events(task.log.events), now)
                    await self._store.reschedule(task_id, to_microseconds(next_poll))
                    self._queued_parent_ids[task_id] = None
                    self._parent_queued.set()
        except Overloaded:
            await self._store.reschedule(task_id, to_microseconds(now) + _OVERLOADED_RELOAD_DELAY)
        except Unavailable:
            pass  # the store logs its own outages, and the task stays due
        except Exception:
            logger.exception("Task %s cannot be reloaded", task_id)
            await self._store.reschedule(task_id, to_microseconds(now) + _FAILED_RELOAD_DELAY)

    async def _poll_queued_tasks(self) -> None:
        while task_ids := list(islice(self._queued_parent_ids, _BATCH_SIZE)):
            for task_id in task_ids:
                del self._queued_parent_ids[task_id]
            await asyncio.gather(*map(self.poll_children, task_ids))

    async def _poll_followed_tasks(self) -> None:
        await asyncio.gather(*map(self.poll_children, list(self._registry.followed_parent_ids)))

    async def _have_children_changed(self, task_id: str, projection: TaskProjection) -> bool:
        current_waits: dict[str, Wait] = {}
        due_times = list_due_times(projection)
        for entry in projection.journal.values():
            if entry.is_settled or not (child_id := entry.open_child_id):
                continue
            try:
                async with self._poll_limiter, asyncio.timeout(_POLL_TIMEOUT):
                    client = await self._resources.directory.find_task_owner(child_id)
                    child = await client.get_task(child_id, history_length=0)
            except (TimeoutError, *TRANSIENT_ERRORS):
                return False
            except DeputeError:
                return True
            waits, sleep = get_waits(child), get_sleep(child)
            if not (waits or sleep):
                return True
            current_waits |= {wait.id: wait for wait in waits}
            due_times += [sleep.until] if sleep and sleep.until else []
        if projection.sleep and projection.sleep.until != min(due_times, default=None):
            return True
        return current_waits != {key: wait for key, wait in projection.waits.items() if wait.task_id != task_id}
