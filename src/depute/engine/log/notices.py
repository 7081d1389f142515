"""Which notices a task's state calls for, and the jobs that deliver them.

A job is stored before the commit that it announces, so no crash separates the two. The job names the length of the log
after that commit, by which its delivery tells a commit that is still to come from a notice that is obsolete.
"""

import asyncio
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from depute.engine.log.events import StatusChanged, TaskHeader
from depute.engine.log.reducer import TaskProjection
from depute.engine.log.task_log import TaskLog
from depute.protocol.base import compute_digest
from depute.protocol.delegation import CompensationReport, EffectReport, StatusMetadata, Wait
from depute.protocol.notices import NoticeType
from depute.storage.interfaces import Job, JobQueue

NOTICE_JOB_KIND = "notice"


class NoticeCause(NamedTuple):
    """An event of the task itself that needs a person. `id` is equal whenever it is derived again."""

    id: str
    type: NoticeType
    wait: Wait | None = None


class NoticeJob(NamedTuple):
    """The fields of a notice's `Job`."""

    task_id: str
    notice_id: str
    event_count: int
    attempt_count: int = 0

    @classmethod
    def from_job(cls, job: Job) -> Self:
        """Decode a job that `to_job` returned."""
        task_id, notice_id, event_count = job.key.split()
        return cls(task_id, notice_id, int(event_count), int(job.payload))

    def to_job(self, due_at: int = 0) -> Job:
        """Encode the job, to be due at `due_at` microseconds."""
        key = f"{self.task_id} {self.notice_id} {self.event_count}"
        return Job(NOTICE_JOB_KIND, key, b"%d" % self.attempt_count, due_at)


def enqueue_notices(jobs: JobQueue, log: TaskLog, projection: TaskProjection) -> asyncio.Future[Any] | None:
    """Begin to store a job for each notice that the unsaved events call for. Returns None if there is none."""
    causes = list_notice_causes(log.header, projection)
    if not (causes and any(type(event) is StatusChanged for event in log.events[log.stored_count :])):
        return None
    return asyncio.gather(
        *(jobs.enqueue(NoticeJob(log.header.id, item.id, len(log.events)).to_job()) for item in causes)
    )


def list_notice_causes(header: TaskHeader, projection: TaskProjection) -> list[NoticeCause]:
    """Return what the task needs a person for now. What it only shows for a descendant is left to that one."""
    if (metadata := projection.last_status.metadata) is None:
        return []

    def build_cause(notice_type: NoticeType, identity: object = None, wait: Wait | None = None) -> NoticeCause:
        return NoticeCause(compute_digest([header.id, notice_type, identity]), notice_type, wait)

    causes = []
    for wait in projection.waits.values():
        if wait.kind == "approval" and wait.task_id == header.id:
            # A partial approval is no new event. An edit or another policy is, since people must decide again.
            rules = wait.policy and [wait.policy.scopes, wait.policy.min_approvers, wait.policy.allow_requester]
            edit_count = sum(bool(decision.edits) for decision in projection.decisions)
            reviews = [projection.review.at] if projection.review else []  # so is the request after a restore
            causes.append(
                build_cause("approval.requested", [wait.digest or wait.id, rules, edit_count, *reviews], wait)
            )
    if (blocked := metadata.blocked) and blocked.task_id == header.id:
        restores = [projection.quarantine.at] if projection.quarantine else []
        causes.append(build_cause("task.blocked", [blocked.entry, len(projection.journal), *restores]))
    if metadata.outcome_unknown and not metadata.cleared_by:
        if _has_failed_compensation(item for item in metadata.compensations or () if item.task_id == header.id):
            causes.append(build_cause("compensation.failed"))
        elif _is_origin_of_unknown_outcome(header, projection, metadata):
            causes.append(build_cause("outcome.unknown"))
    return causes


def _has_failed_compensation(reports: Iterable[CompensationReport] | None) -> bool:
    return any(report.outcome != "completed" for report in reports or ())


def _has_unknown_effect(reports: Iterable[EffectReport] | None) -> bool:
    return any(report.outcome == "unknown" for report in reports or ())


def _is_origin_of_unknown_outcome(header: TaskHeader, projection: TaskProjection, metadata: StatusMetadata) -> bool:
    """False if the task only repeats what a child has reported. A child whose end was never read may not exist."""
    entries = [entry for entry in projection.journal.values() if not entry.resolved]
    has_reporting_child = any(
        entry.step.state and (_has_unknown_effect(entry.effects) or _has_failed_compensation(entry.compensations))
        for entry in entries
    )
    return (
        not has_reporting_child
        or _has_unknown_effect(report for report in metadata.effects or () if report.task_id == header.id)
        or any(not entry.step.state and _has_unknown_effect(entry.effects) for entry in entries)
    )
