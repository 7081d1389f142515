"""`@agent.skill(retry=)`: the next attempt is a replay, in a new execution, without the entries that failed."""

import logging

from depute.engine.context import WaitCondition
from depute.engine.execution.finalization import build_failure_outcome
from depute.engine.execution.outcomes import has_unknown_effect
from depute.engine.execution.state import ExecutionState
from depute.engine.log.events import RetryStarted
from depute.engine.operations.attempts import compute_retry_time
from depute.engine.replay.failures import list_failed_keys
from depute.protocol.delegation import Step

logger = logging.getLogger("depute.tasks")


def plan_skill_retry(execution: ExecutionState, error: BaseException) -> RetryStarted | None:
    """Return the event that schedules the next attempt after the function raised `error`, or None to end the task."""
    skill, projection = execution.resources.get_skill(execution.header.skill), execution.projection
    if not (skill and skill.retry and execution.has_function_run) or execution.is_stopping:
        return None
    previous = projection.retry
    number = (previous.step.attempt or 0) + 1 if previous else 1
    if (retry_at := compute_retry_time(execution, skill.retry, error, number)) is None:
        return None
    outcome = build_failure_outcome(execution, error, streams=skill.streams)
    if outcome.own_effect or has_unknown_effect(projection, outcome) or projection.limit_reached:
        return None
    logger.info("Attempt %d of task %s failed, and is retried: %s", number, execution.header.id, outcome.text)
    started = (previous.step.due_at or previous.step.started) if previous else execution.header.created
    step = Step(kind="step", name=skill.full_name, started=started, ended=execution.resources.clock.now())
    step.attempt, step.error, step.said, step.due_at = number, type(error).__name__, outcome.text, retry_at
    failed_keys = list_failed_keys(projection.journal.values(), has_ended=False)
    return RetryStarted(
        step, failed_keys, round(execution.working_seconds, 3), has_interrupted_step=execution.has_running_step
    )


async def wait_for_retry_time(execution: ExecutionState, retry: RetryStarted) -> None:
    """Suspend the task until the attempt that `retry` has scheduled is due."""
    clock, due_at = execution.resources.clock, retry.step.due_at
    if due_at and due_at > clock.now():
        execution.status.discard_inherited_waits()
        await execution.suspend(WaitCondition([], due_at=due_at), clock.sleep_until(due_at))
