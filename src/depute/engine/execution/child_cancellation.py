"""Cancels the open children of a task that ends, and waits for their compensations."""

import asyncio
import logging
from dataclasses import replace
from functools import partial

from depute.engine.cancellations import cancel_child, enqueue_cancellation, get_child_key, list_child_effects
from depute.engine.context import WaitCondition
from depute.engine.execution.outcomes import build_unknown_outcome
from depute.engine.execution.state import ExecutionState
from depute.engine.log.events import COMPENSATION_SCOPE, JournalEntry, TaskOutcome
from depute.engine.operations.child_monitor import NOT_SUSPENDED, ChildSuspension, forward_answer, get_suspension
from depute.errors import DeputeError
from depute.protocol.delegation import get_due_time, get_task_info
from depute.protocol.effects import get_effect_policy
from depute.protocol.models import TERMINAL_STATES, Task, TaskState
from depute.remote.watchers.factory import create_task_watcher

logger = logging.getLogger("depute.tasks")

_CHILD_CANCEL_TIMEOUT = 5.0


async def cancel_open_children(
    execution: ExecutionState, outcome: TaskOutcome, *, of_compensations: bool = False
) -> TaskOutcome:
    """Cancel the open children of the skill's function, or else those `of_compensations`, and journal their effects.

    CANCELED tells the caller that all work has stopped, so for that state a child with an effect is awaited. A child
    that runs compensations is awaited for any state, because they precede those of its parent.
    """

    def list_entries() -> list[JournalEntry]:
        entries = execution.projection.journal.values()
        return [entry for entry in entries if entry.key.startswith(COMPENSATION_SCOPE) == of_compensations]

    must_confirm = outcome.state is TaskState.CANCELED and execution.projection.is_cancel_requested
    children = {child_id: entry for entry in list_entries() if (child_id := entry.open_child_id)}
    canceler = _ChildCanceler(execution, len(children), must_confirm=must_confirm)
    await asyncio.gather(*(canceler.end_child(child_id, entry) for child_id, entry in children.items()))
    if must_confirm and any(entry.effects and entry.open_child_id for entry in list_entries()):
        return build_unknown_outcome("The task was canceled, but a child did not confirm that it had stopped.")
    return outcome


class _ChildCanceler:
    """Ends `child_count` children in parallel. The task shows the waits and the timers of their compensations."""

    def __init__(self, execution: ExecutionState, child_count: int, *, must_confirm: bool) -> None:
        self._execution, self._must_confirm = execution, must_confirm
        self._working_count = child_count
        """The children that are neither suspended nor ended."""

    async def end_child(self, child_id: str, entry: JournalEntry) -> None:
        """Cancel the child of `entry`, and journal how it ended."""
        execution, resources = self._execution, self._execution.resources
        key, child = get_child_key(execution.header.id, entry.key), None
        is_awaited = self._must_confirm and get_effect_policy(entry.step.effect).has_effect
        try:
            async with asyncio.timeout(resources.settings.wait_expiry if is_awaited else _CHILD_CANCEL_TIMEOUT):
                stopped = await cancel_child(resources, child_id, key, waits_for_compensations=False)
            child = stopped if _has_ended(stopped) else await self._wait_for_compensations(stopped)
        except TimeoutError:
            await enqueue_cancellation(resources, child_id, key)
        except DeputeError as error:
            logger.warning("Task %s could not cancel its child %s: %s", execution.header.id, child_id, error)
        execution.append(_close_entry(execution, entry, child))
        self._count_working(-1)

    async def _wait_for_compensations(self, child: Task) -> Task:
        execution, settings = self._execution, self._execution.resources.settings
        if not execution.status.is_compensating:
            execution.status.publish_compensating("The task has stopped, and waits for its children's compensations.")
        client = await execution.resources.directory.find_task_owner(child.id)
        watcher = create_task_watcher(client, settings.wait_expiry if self._must_confirm else settings.patience)
        watcher.apply_snapshot(child)
        while not _has_ended(watcher.task):
            suspension = get_suspension(watcher.task)
            has_changed = partial(_has_changed, suspension)
            if suspension == NOT_SUSPENDED:
                await watcher.wait_until(has_changed)
                continue
            due_at = get_due_time(suspension.sleep, suspension.waits)
            handle_answer = partial(forward_answer, execution, watcher)
            condition = WaitCondition(suspension.waits, handle_answer, due_at=due_at, is_child=True)
            execution.status.add_condition(condition)
            self._count_working(-1)
            try:
                await watcher.wait_until(has_changed)
            finally:
                execution.status.remove_condition(condition)
                self._count_working(1)
        return watcher.task

    def _count_working(self, change: int) -> None:
        self._working_count += change
        if self._execution.status.is_compensating:
            self._execution.status.update_sleep(is_only_waiting=not self._working_count)


def _has_ended(task: Task) -> bool:
    return task.status.state in TERMINAL_STATES


def _has_changed(suspension: ChildSuspension, task: Task) -> bool:
    return _has_ended(task) or get_suspension(task) != suspension


def _close_entry(execution: ExecutionState, entry: JournalEntry, child: Task | None) -> JournalEntry:
    step = entry.step
    if child:
        step = step.model_copy(update={"ended": execution.resources.clock.now(), "state": child.status.state})
    effects, compensations = list_child_effects(step, child), get_task_info(child).compensations if child else None
    return replace(entry, step=step, effects=effects or None, compensations=compensations, undelivered=True)
