"""What a task that has ended reports about its compensations."""

from dataclasses import replace

from depute.engine.log.events import COMPENSATION_SCOPE, JournalEntry, TaskHeader, TaskOutcome
from depute.engine.log.reducer import TaskProjection
from depute.protocol.delegation import CompensationReport
from depute.protocol.models import TaskState

_UNDELIVERED_REASON = "It completed as the task stopped, before the skill could add a compensation for it."
_UNRUN_REASON = "The task ended before it could run."


def list_compensation_reports(
    header: TaskHeader, projection: TaskProjection, outcome: TaskOutcome
) -> list[CompensationReport]:
    """List the compensations of the task's descendants, and then its own in the order in which they ran."""
    entries = projection.journal.values()
    reports = [report for entry in entries for report in entry.compensations or ()]
    if outcome.state is TaskState.COMPLETED or not projection.compensations:
        return reports
    reports += [
        CompensationReport(task_id=header.id, name=entry.step.name, outcome="missing", reason=_UNDELIVERED_REASON)
        for entry in entries
        if _is_uncompensated(header, entry)
    ]
    return reports + [
        CompensationReport(
            task_id=header.id,
            name=item.name,
            outcome=item.outcome or "not_run",
            reason=item.reason if item.outcome else _UNRUN_REASON,
        )
        for item in reversed(projection.compensations.values())
    ]


def apply_compensation_failures(
    header: TaskHeader, outcome: TaskOutcome, reports: list[CompensationReport]
) -> TaskOutcome:
    """Return `outcome` as an unknown one, which a person must clear, if a compensation of the task did not complete."""
    failures = [report for report in reports if report.task_id == header.id and report.outcome != "completed"]
    if not failures:
        return outcome
    others = f", and {len(failures) - 1} more did not complete" if failures[1:] else ""
    text = f"{(outcome.text or 'The task failed').rstrip('.')}. {failures[0].summary}{others}, so an effect may remain."
    state = TaskState.CANCELED if outcome.state is TaskState.CANCELED else TaskState.FAILED
    return replace(outcome, state=state, text=text, is_unknown=True)


def _is_uncompensated(header: TaskHeader, entry: JournalEntry) -> bool:
    if not entry.undelivered or entry.resolved or entry.key.startswith(COMPENSATION_SCOPE):
        return False
    own_effect = entry.step.task_id or header.id, "completed"
    return any((report.task_id, report.outcome) == own_effect for report in entry.effects or ())
