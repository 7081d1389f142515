"""Resumes a stored task: after a crash, a takeover or an eviction."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial

from depute.engine.execution.outcomes import CANCELED, build_unknown_outcome
from depute.engine.execution.proxy import ProxySkill
from depute.engine.execution.stored_invocation import restore_invocation
from depute.engine.execution.task_execution import TaskExecution
from depute.engine.invocation import SkillInvocation
from depute.engine.log.events import MAX_ATTEMPTS, Lifecycle, TaskOutcome
from depute.engine.resolution.dialog import resolve_invocation
from depute.errors import DeputeError
from depute.protocol.models import TaskState
from depute.skills.skill import Skill

_MIN_ISOLATED_ATTEMPT = 2
_ISOLATION_SECONDS = 2.0


def resume_task(execution: TaskExecution, isolation_lock: asyncio.Lock) -> None:
    """Start, end or block `execution`, as its log requires.

    Args:
        isolation_lock: Held by the crash-loop candidate that is starting.
    """
    header, projection = execution.header, execution.projection
    skill = execution.resources.get_skill(header.skill)
    if projection.quarantine:
        return execution.block(projection.quarantine.reason)
    if outcome := _find_outcome_without_replay(execution, skill):
        return execution.terminate(outcome)
    if header.skill is None:
        return execution.start(resolve_invocation)
    if skill is None:
        return execution.block(
            f"The agent was restarted without the skill {header.skill}. Restore it, or cancel the task."
        )
    try:
        invocation = _restore_invocation(execution, skill)
    except DeputeError as error:
        return execution.block(f"The skill has changed since the task was sent. {error}")
    header.effect = skill.effect
    if projection.attempts_without_progress < _MIN_ISOLATED_ATTEMPT:
        return execution.start(invocation)
    return execution.start(partial(_start_in_isolation, invocation, isolation_lock))


def _find_outcome_without_replay(execution: TaskExecution, skill: Skill | None) -> TaskOutcome | None:
    header, projection = execution.header, execution.projection
    if projection.outcome:
        return projection.outcome
    if not projection.messages:  # a cancellation that arrived before its call
        return CANCELED
    if projection.has_started and isinstance(skill, ProxySkill) and skill.is_resumable:
        pass  # its executor reads the outcome from the external agent, and forwards a cancellation
    elif projection.has_started and not (header.policy.is_replayable and (skill is None or skill.policy.is_replayable)):
        return build_unknown_outcome(f"The agent stopped while {header.skill} was running.")
    elif projection.is_cancel_requested:  # without a replay it is not known whether a step was running
        return replace(CANCELED, own_effect="unknown")
    if (attempt_count := projection.attempts_without_progress) >= MAX_ATTEMPTS:
        text = f"The agent died {attempt_count} times in a row while it ran this task."
        return TaskOutcome(TaskState.FAILED, text, own_effect="unknown")
    return None


def _restore_invocation(execution: TaskExecution, skill: Skill) -> SkillInvocation:
    """Rebuild the stored arguments, and store them again if the skill's set of defaulted fields has changed."""
    invocation, has_changed = restore_invocation(execution.projection, skill)
    if has_changed:
        execution.append(invocation.to_event(execution.resources.clock.now()))
    return invocation


async def _start_in_isolation(
    invocation: SkillInvocation, lock: asyncio.Lock, execution: TaskExecution
) -> SkillInvocation:
    """Tasks that were open at several crashes start one at a time, so that only the cause keeps counting attempts."""
    has_lock = asyncio.Event()
    execution.resources.start_background_task(_hold_isolation_lock(execution, lock, has_lock))
    with execution.status.pause_timer():
        await has_lock.wait()
    return invocation


async def _hold_isolation_lock(execution: TaskExecution, lock: asyncio.Lock, has_lock: asyncio.Event) -> None:
    """On its last attempt a task holds the lock until it makes progress, so that no other task can make it fail."""
    projection = execution.projection
    is_last_attempt = projection.attempts_without_progress == MAX_ATTEMPTS - 1

    async def wait_for_progress(timeout: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while projection.attempts_without_progress and not execution.writer.is_sealed:
                    with suppress(DeputeError):
                        await execution.writer.wait_for_save()

    async with lock:
        has_lock.set()
        await wait_for_progress(_ISOLATION_SECONDS)
        if projection.open_child_ids and not execution.has_running_step:  # the child may be the next candidate
            execution.append(Lifecycle.ATTEMPTS_RESET)
        elif is_last_attempt:
            await wait_for_progress(None)
