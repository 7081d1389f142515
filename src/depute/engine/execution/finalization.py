"""How a task stops: its timeout, the cancellation of its operations, and what is known about its own effect."""

import asyncio
from dataclasses import replace

from depute.engine.execution.outcomes import build_error_outcome, build_unknown_outcome, has_abandoned_branch
from depute.engine.execution.state import ExecutionState
from depute.engine.log.events import TaskOutcome
from depute.engine.replay.branches import Activity, BranchGroup
from depute.protocol.models import TaskState

_TIMEOUT_GRACE_SECONDS = 0.25


def stop_after_timeout(execution: ExecutionState, limit: str) -> None:
    """Stop the task because its working time has exceeded the limit that `limit` describes."""
    cause = f"{execution.header.skill} ran past {limit}."
    policy, has_started = execution.header.policy, execution.has_function_run
    failed, unknown = TaskOutcome(TaskState.FAILED, cause), build_unknown_outcome(cause)
    execution.request_stop(unknown if has_started and not policy.is_replayable else failed)
    # A function that does not stop is abandoned, so its further effects are unknown.
    asyncio.get_running_loop().call_later(
        _TIMEOUT_GRACE_SECONDS, execution.terminate, unknown if has_started and policy.has_effect else failed
    )


def list_operation_tasks(group: BranchGroup) -> list[asyncio.Future[object] | None]:
    """An operation's branch need not end with the function, so it is canceled separately."""
    return [branch.task for branch in group.branches if branch.activity is not Activity.SKILL_CODE]


def cancel_function(function_task: asyncio.Future[None] | None, group: BranchGroup) -> None:
    """Cancel `function_task` and the operations in `group`, except for the current asyncio task."""
    for task in {function_task, *list_operation_tasks(group)} - {asyncio.current_task()}:
        if task:
            task.cancel()


def build_failure_outcome(execution: ExecutionState, error: BaseException, *, streams: bool) -> TaskOutcome:
    """Return the outcome of a task whose function raised `error`. A requested stop takes precedence."""
    if execution.stop_cause:
        return execution.stop_cause
    outcome = build_error_outcome(error, execution.header, streams=streams)
    if not execution.header.policy.is_replayable and has_abandoned_branch(execution.branches):
        return replace(outcome, own_effect="unknown")
    return outcome


def resolve_own_effect(execution: ExecutionState, outcome: TaskOutcome) -> TaskOutcome:
    """Return `outcome` with no own effect if the function never ran, and an unknown one if it was interrupted."""
    if execution.projection.quarantine:  # it may have run after the backup
        return replace(outcome, own_effect="unknown")
    if not execution.has_function_run:
        return replace(outcome, own_effect=None)
    if execution.projection.outcome is None and _has_unknown_own_effect(execution, outcome):
        return replace(outcome, own_effect="unknown")
    return outcome


def is_replay_incomplete(execution: ExecutionState) -> bool:
    """Whether the replay has entries left, or runs the skill code between its last entry and its next call."""
    if execution.projection.run_count < 2 or execution.sequencer.has_new_result:
        return False
    branches = execution.branches.branches
    is_in_skill_code = any(branch.activity is Activity.SKILL_CODE and not branch.child_count for branch in branches)
    return is_in_skill_code or execution.sequencer.is_replaying


def _has_interrupted_recovery(execution: ExecutionState) -> bool:
    """Whether the stop came before a replay had caught up with an earlier run that was working, perhaps in a step."""
    projection = execution.projection
    metadata = projection.last_status.metadata
    if execution.was_evicted or (metadata and (metadata.sleep or metadata.blocked)):
        return False
    # While one branch waits for a person, a parallel one may be in a step.
    is_parallel = any(entry.branch or entry.has_parallel_branch for entry in projection.journal.values())
    was_waiting = projection.waits and not is_parallel
    return not was_waiting and (execution.was_stopped_in_replay or execution.sequencer.is_replaying)


def _has_unknown_own_effect(execution: ExecutionState, outcome: TaskOutcome) -> bool:
    if execution.has_running_step:
        return True
    retry = execution.projection.retry
    if retry and retry.step.due_at and retry.step.due_at > execution.resources.clock.now():  # between two attempts
        return retry.has_interrupted_step
    if execution.stop_cause is None or outcome.state is TaskState.COMPLETED:
        return False
    # An idempotent skill that works through its runtime has its effects in the journal.
    is_journaled = execution.header.policy.is_replayable and execution.projection.journal
    return not is_journaled or execution.projection.has_open_step or _has_interrupted_recovery(execution)
