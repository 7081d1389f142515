"""When a suspended task may leave memory, and when it must be reloaded."""

import json
from collections.abc import Collection
from datetime import datetime, timedelta

from depute.clock import to_microseconds
from depute.engine.context import WaitCondition
from depute.engine.log.events import TaskHeader
from depute.engine.log.reducer import TaskProjection
from depute.engine.log.writer import Suspension
from depute.engine.operations.child_monitor import MAX_POLL_SECONDS, MIN_POLL_SECONDS
from depute.engine.replay.branches import Activity, Branch, BranchGroup
from depute.engine.resources import AgentResources
from depute.protocol.delegation import Wait, get_due_time
from depute.protocol.models import TaskState
from depute.telemetry.metrics import OpenTaskLabels

_MAX_WAIT_SECONDS = 10**10
"""A longer `wait_expiry` would overflow a datetime."""
_DUE_POLL_SECONDS = 0.1
"""How long after its due time a child is first polled."""


def is_working(group: BranchGroup) -> bool:
    """Whether a branch is inside a step or another operation that does not merely wait for a person or a child."""
    return any(
        branch.activity is Activity.ENGINE or (branch.activity is Activity.STEP and not branch.child_count)
        for branch in group.branches
    )


def is_only_waiting(group: BranchGroup) -> bool:
    """Whether no branch is in an operation, awaits a working child, or runs the code of a step."""
    return not any(
        branch.activity in (Activity.ENGINE, Activity.AWAITING_CHILD)
        or (branch.activity is not Activity.SUSPENDED and not branch.child_count and _is_in_step(branch))
        for branch in group.branches
    )


def _is_in_step(branch: Branch | None) -> bool:
    while branch and branch.activity is not Activity.STEP:
        branch = branch.parent
    return branch is not None


def is_evictable(group: BranchGroup) -> bool:
    """Whether every branch is suspended, or only awaits other branches. An eviction would lose a running timeout."""
    return not group.timer_count and all(
        branch.activity is Activity.SUSPENDED or (branch.activity is Activity.SKILL_CODE and branch.child_count)
        for branch in group.branches
    )


def list_own_waits(task_id: str, projection: TaskProjection) -> list[Wait]:
    """Return the open waits of the task itself, without those that it shows for its children."""
    return [wait for wait in projection.waits.values() if wait.task_id == task_id]


def _compute_waited_seconds(projection: TaskProjection, now: datetime) -> float:
    return (now - (projection.last_status.status.timestamp or now)).total_seconds()


def list_due_times(projection: TaskProjection) -> list[datetime]:
    """Return the due times of the task's own open timers and timeouts."""
    return [entry.step.due_at for entry in projection.journal.values() if entry.step.due_at and not entry.is_settled]


def compute_expiry(opened_at: datetime, resources: AgentResources) -> datetime:
    """Return when a wait for a person that began at `opened_at` expires."""
    return opened_at + timedelta(seconds=min(resources.settings.wait_expiry, _MAX_WAIT_SECONDS))


def compute_next_poll(projection: TaskProjection, now: datetime) -> datetime:
    """The children of an evicted task are polled less often as their wait grows, and again when a timer is due."""
    seconds = min(max(_compute_waited_seconds(projection, now), MIN_POLL_SECONDS), MAX_POLL_SECONDS)
    if due_at := get_due_time(projection.sleep, projection.waits.values()):
        seconds = min(seconds, abs((due_at - now).total_seconds()) + _DUE_POLL_SECONDS)
    return min([now + timedelta(seconds=seconds), *list_due_times(projection)])


def needs_reload(header: TaskHeader, projection: TaskProjection, wake_at: int, resources: AgentResources) -> bool:
    """Whether an evicted task must continue now. False if it is due only for a poll of its children."""
    now, own_waits = resources.clock.now(), list_own_waits(header.id, projection)
    can_expire = any(wait.due_at is None for wait in own_waits)
    if wake_at > to_microseconds(now):  # `wait_expiry` may be shorter than when `wake_at` was stored
        return can_expire and _compute_waited_seconds(projection, now) > resources.settings.wait_expiry
    has_children = any(entry.open_child_id and not entry.is_settled for entry in projection.journal.values())
    return can_expire or not has_children or any(due_at <= now for due_at in list_due_times(projection))


def compute_suspension(
    header: TaskHeader,
    projection: TaskProjection,
    conditions: Collection[WaitCondition],
    resources: AgentResources,
    now: datetime,
) -> Suspension:
    """Return the suspension to store. Its `wake_at` is the earliest due time, wait expiry or child poll."""
    times = [
        item.due_at or (item.opened_at and compute_expiry(item.opened_at, resources))
        for item in conditions
        if not item.is_child
    ]
    if any(item.is_child for item in conditions):
        times.append(compute_next_poll(projection, now))
    wake_at = min(filter(None, times), default=now + timedelta(seconds=_MAX_WAIT_SECONDS))
    return Suspension(to_microseconds(wake_at), encode_wait_label(classify_open_task(header, projection)))


def classify_open_task(header: TaskHeader, projection: TaskProjection) -> OpenTaskLabels:
    """Return the group in which the metrics count a task."""
    status, metadata = projection.last_status.status, projection.last_status.metadata
    own_wait_kinds = tuple(wait.kind for wait in list_own_waits(header.id, projection))
    is_blocked = bool(metadata and metadata.blocked and metadata.blocked.task_id == header.id)
    return OpenTaskLabels(header.skill, status.state, own_wait_kinds, is_blocked)


def encode_wait_label(task: OpenTaskLabels) -> str:
    """Serialize the metric labels of an evicted task, so that it can be counted without being loaded."""
    return json.dumps([task.skill, task.state, task.waits, *([True] if task.is_blocked else ())])


def decode_wait_label(label: str) -> OpenTaskLabels:
    """Parse a `label` that `encode_wait_label` returned."""
    skill, state, wait_kinds, *blocked_flag = json.loads(label)
    return OpenTaskLabels(skill, TaskState(state), tuple(wait_kinds), bool(blocked_flag))
