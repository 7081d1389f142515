"""How a task ends: the outcome for each cause, and the final status that follows from it and from the journal."""

import logging
from dataclasses import replace

from depute.engine.execution.compensation_reports import apply_compensation_failures, list_compensation_reports
from depute.engine.log.events import TaskHeader, TaskOutcome
from depute.engine.log.reducer import TaskProjection
from depute.engine.operations.awaiting import NotAwaited
from depute.engine.replay.branches import Activity, BranchGroup
from depute.errors import DeputeError, SkillError
from depute.protocol.delegation import EffectReport, StatusMetadata
from depute.protocol.models import Message, TaskState, generate_id
from depute.remote.errors import OutcomeUnknown, TaskRejected
from depute.skills.result import InvalidResult

logger = logging.getLogger("depute.tasks")

COMPLETED = TaskOutcome(TaskState.COMPLETED)
CANCELED = TaskOutcome(TaskState.CANCELED, "The task was canceled.")


def to_outcome(result: TaskOutcome | Message | None) -> TaskOutcome:
    """Return the outcome that the `result` of `SkillExecutor.execute` stands for."""
    if result is None:
        return COMPLETED
    return result if isinstance(result, TaskOutcome) else TaskOutcome(TaskState.COMPLETED, reply=result)


def build_unknown_outcome(cause: str) -> TaskOutcome:
    """Return the outcome of a task whose effect may have happened. `cause` is a complete sentence."""
    text = f"Outcome unknown: {cause} It may or may not have had its effect, and it will not be run again."
    return TaskOutcome(TaskState.FAILED, text, is_unknown=True, own_effect="unknown")


def build_error_outcome(error: BaseException, header: TaskHeader, *, streams: bool) -> TaskOutcome:
    """Only Depute's own errors are written for callers. Any other may hold a secret, so it goes only to the log."""
    while isinstance(error, BaseExceptionGroup):  # from a TaskGroup
        error = (error.subgroup(OutcomeUnknown) or error).exceptions[0]
    if isinstance(error, OutcomeUnknown):
        if error.is_self_reported:
            return build_unknown_outcome(f"{str(error).rstrip('.')}.")
        return TaskOutcome(TaskState.FAILED, str(error), is_unknown=True)
    if isinstance(error, SkillError):
        return TaskOutcome(TaskState[error.state.upper()], str(error))
    has_run = TaskOutcome(TaskState.FAILED, own_effect="unknown" if streams else "completed")
    if isinstance(error, NotAwaited):
        return replace(has_run, text=str(error))
    if isinstance(error, DeputeError):
        return TaskOutcome(TaskState.REJECTED if isinstance(error, TaskRejected) else TaskState.FAILED, str(error))
    reference = generate_id()[:8]
    logger.error("%s failed in task %s (reference %s)", header.skill, header.id, reference, exc_info=error)
    hint = f"Its log has more under the reference {reference}."
    if isinstance(error, InvalidResult):
        return replace(has_run, text=f"{header.skill} ran, but its result is not what it declares: {error}. {hint}")
    return TaskOutcome(TaskState.FAILED, f"{header.skill} failed with an internal error. {hint}")


def has_abandoned_branch(group: BranchGroup) -> bool:
    """Whether a failed `asyncio.gather` has left a sibling running skill code, whose effect no journal entry covers."""
    return any(
        branch.may_be_gathered and branch.activity is Activity.SKILL_CODE and not branch.child_count
        for branch in group.branches
    )


def build_final_status(
    header: TaskHeader, projection: TaskProjection, outcome: TaskOutcome, spent_count: int
) -> tuple[TaskOutcome, StatusMetadata | None]:
    """Combine `outcome` with the limits and effects in the journal, and return it with the task's final metadata."""
    if not (projection.journal or projection.compensations or outcome.own_effect or outcome.is_unknown):
        return outcome, None
    limit = None if outcome.state is TaskState.CANCELED else projection.limit_reached
    if limit:
        has_completed = outcome.state is TaskState.COMPLETED and not header.policy.is_replayable
        own_effect = outcome.own_effect or ("completed" if has_completed else None)
        outcome = replace(outcome, state=TaskState.FAILED, text=limit, reply=None, own_effect=own_effect)
    reports = [report for entry in projection.journal.values() for report in entry.effects or ()]
    own_effect = outcome.own_effect if header.policy.has_effect else None
    if own_effect:
        reports.append(EffectReport(task_id=header.id, skill=header.skill or "", outcome=own_effect))
    if own_effect == "unknown" or has_unknown_effect(projection, outcome):
        outcome = _mark_unknown(outcome)
    compensations = list_compensation_reports(header, projection, outcome)
    outcome = apply_compensation_failures(header, outcome, compensations)
    return outcome, StatusMetadata(
        compensations=compensations or None,
        effects=list({(report.task_id, report.outcome): report for report in reports}.values()) or None,
        outcome_unknown=outcome.is_unknown or None,
        spent_count=spent_count or None,
        limit_reached=limit,
    )


def has_unknown_effect(projection: TaskProjection, outcome: TaskOutcome) -> bool:
    """An ended child lists its own unknown outcome, so it counts only if the caller might retry this task."""
    return any(
        report.outcome == "unknown"
        for entry in projection.journal.values()
        if not (entry.resolved or entry.superseded) and not (outcome.state is TaskState.COMPLETED and entry.step.state)
        for report in entry.effects or ()
    )


def _mark_unknown(outcome: TaskOutcome) -> TaskOutcome:
    """A canceled or completed task keeps its state. Any other fails, with a reason that warns against a retry."""
    if outcome.is_unknown or outcome.state in (TaskState.CANCELED, TaskState.COMPLETED):
        return replace(outcome, is_unknown=True)
    reason = (outcome.text or "The task failed").rstrip(".")
    return TaskOutcome(TaskState.FAILED, f"{reason}. Outcome unknown: an effect may or may not have happened.", True)
