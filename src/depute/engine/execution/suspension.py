"""How a task waits: its wait's expiry, and the release of its permit and its memory."""

from collections.abc import Awaitable
from datetime import timedelta
from functools import partial

from depute.clock import Alarm
from depute.engine.context import WaitCondition
from depute.engine.execution.eviction import (
    compute_expiry,
    compute_suspension,
    is_evictable,
    is_only_waiting,
    is_working,
)
from depute.engine.execution.phase import Phase
from depute.engine.execution.state import ExecutionState
from depute.engine.log.events import Lifecycle, TaskOutcome
from depute.engine.operations.approval import is_own_approval
from depute.engine.replay.branches import Activity, GroupState
from depute.protocol.base import compact_models
from depute.protocol.errors import Unavailable
from depute.protocol.models import TaskState
from depute.telemetry import tracing

_MIN_EVICTED_DURATION = timedelta(seconds=1)
"""A task whose timer is due sooner stays in memory, since a loop of short sleeps would replay quadratically."""


async def suspend_task[T](execution: ExecutionState, condition: WaitCondition, until: Awaitable[T]) -> T:
    """Await `until` as waiting time, and show `condition` meanwhile. The task may be evicted here."""
    expiry_timer = _schedule_expiry(execution, condition)
    if condition.opened_at and is_own_approval(condition.waits[0], execution.header.id):
        execution.status.revoke_approval()
    execution.status.add_condition(condition)
    if execution.phase is Phase.PREPARING and execution.writer.unsaved_count:
        _review_activity(execution)  # the eviction is stored in the same commit as the wait
    else:
        execution.handle_activity_change()
    try:
        if not (condition.opened_at and tracing.is_enabled):
            return await until
        with tracing.open_span(f"wait {condition.waits[0].kind}"):
            return await until
    finally:
        if expiry_timer:
            expiry_timer.cancel()
        execution.status.remove_condition(condition)


def schedule_review(execution: ExecutionState) -> None:
    """Once the skill is idle, release what the task does not need while it waits."""
    if not (execution.is_review_scheduled or execution.is_stopping):
        execution.is_review_scheduled = True
        execution.branches.call_when_idle(partial(_review_activity, execution))


def _schedule_expiry(execution: ExecutionState, condition: WaitCondition) -> Alarm | None:
    if condition.opened_at is None or condition.due_at:
        return None
    resources, kind = execution.resources, condition.waits[0].kind
    if (expires_at := compute_expiry(condition.opened_at, resources)) > resources.clock.now():
        return resources.clock.call_at(expires_at, partial(_expire_wait, execution, kind))
    _expire_wait(execution, kind)
    return None


def _expire_wait(execution: ExecutionState, kind: str) -> None:
    verb, expiry = "approved" if kind == "approval" else "answered", execution.resources.settings.wait_expiry
    execution.request_stop(TaskOutcome(TaskState.FAILED, f"The wait expired: nobody {verb} within {expiry:g} s."))


def _review_activity(execution: ExecutionState) -> None:
    """Release what a task does not need while it waits: its permit, its crash count, and its memory."""
    execution.is_review_scheduled = False
    phase, permit, conditions = execution.phase, execution.permit, execution.status.conditions
    if execution.is_stopping:
        return
    if conditions or execution.status.sleep:
        execution.status.update_sleep(is_only_waiting=is_only_waiting(execution.branches))
    if phase is not Phase.BLOCKED and is_working(execution.branches):
        return
    if permit and phase is not Phase.QUEUED:
        if any(branch.activity is Activity.AWAITING_CHILD for branch in execution.branches.branches):
            permit.allow_preemption()
        elif phase is Phase.BLOCKED or conditions:
            permit.release()
    if _can_evict(execution):
        resources = execution.resources
        now = resources.clock.now()
        suspension = compute_suspension(execution.header, execution.projection, conditions, resources, now)
        execution.writer.suspend(suspension, partial(_evict_task, execution))
    elif execution.is_suspended:
        if execution.projection.attempts_without_progress:
            execution.append(Lifecycle.ATTEMPTS_RESET)
        execution.cancel_first_save()
        execution.writer.log.compact()
        if phase is Phase.RUNNING:
            compact_models(execution.invocation.options)


def _can_evict(execution: ExecutionState) -> bool:
    phase, conditions = execution.phase, execution.status.conditions
    if execution.pin_count or execution.has_running_step or not (conditions and execution.status.is_settled):
        return False
    is_allowed = phase is Phase.PREPARING or (
        phase is Phase.RUNNING and execution.invocation.skill.evictable and is_evictable(execution.branches)
    )
    earliest = execution.resources.clock.now() + _MIN_EVICTED_DURATION
    return is_allowed and not any(item.due_at and item.due_at < earliest for item in conditions)


def _evict_task(execution: ExecutionState) -> None:
    if _can_evict(execution):
        execution.branches.state = GroupState.EVICTED
        execution.writer.close(Unavailable("The task has just been evicted. Try again in a moment."), is_failure=False)
