"""Delivers the queued notices to every `--notify` URL, until each has accepted them or they are obsolete."""

import asyncio
import logging
from collections import defaultdict
from datetime import timedelta
from urllib.parse import quote

from pydantic_core import to_json

from depute.clock import to_microseconds
from depute.engine.log.notices import NOTICE_JOB_KIND, NoticeCause, NoticeJob, list_notice_causes
from depute.engine.log.reducer import TaskProjection, reduce_events
from depute.engine.log.task_log import TaskLog
from depute.engine.resources import AgentResources
from depute.errors import DeputeError
from depute.protocol.errors import InternalError
from depute.protocol.notices import Notice, NoticeData, NoticeTarget
from depute.retry import RetryPolicy
from depute.transport.notice_targets import load_notice_targets

logger = logging.getLogger("depute.notices")

POLL_SECONDS = 0.5
_RETRY_POLICY = RetryPolicy(max_attempts=None, initial_interval=1.0, max_interval=600.0)
_MAX_UNCOMMITTED_ATTEMPTS = 20
"""After about an hour, the commit that a job announces is no longer expected. A later one would store a new job."""
_BATCH_SIZE = 16
_SENT_NAMESPACE = "sent-notices"
_MAX_PREVIEW_LENGTH = 300
_MAX_TIME = 2**63 - 1


class NoticeSender:
    """Works off this process's notice jobs. Raises SetupError if a URL in `settings.notify` is invalid."""

    def __init__(self, resources: AgentResources) -> None:
        self._resources, self._jobs = resources, resources.storage.jobs
        self._targets = load_notice_targets(resources.settings.notify)

    async def has_jobs(self) -> bool:
        """Whether this process still has a notice to deliver."""
        return bool(await self._jobs.list_due(NOTICE_JOB_KIND, _MAX_TIME, 1))

    async def send_due_notices(self) -> None:
        """Claim orphaned notice jobs, and run those that are due."""
        await self._jobs.claim_orphaned(NOTICE_JOB_KIND)
        now = to_microseconds(self._resources.clock.now())
        while due_jobs := await self._jobs.list_due(NOTICE_JOB_KIND, now, _BATCH_SIZE):
            jobs_by_notice: dict[str, list[NoticeJob]] = defaultdict(list)
            for job in map(NoticeJob.from_job, due_jobs):
                jobs_by_notice[job.notice_id].append(job)
            # No send may outlive its round, or the next round could repeat it.
            for result in await asyncio.gather(*map(self._run_jobs, jobs_by_notice.values()), return_exceptions=True):
                if isinstance(result, BaseException):
                    raise result

    async def _run_jobs(self, jobs: list[NoticeJob]) -> None:
        for job in jobs:
            if await self._attempt_delivery(job):
                await self._jobs.delete(NOTICE_JOB_KIND, job.to_job().key)
                continue
            job = job._replace(attempt_count=job.attempt_count + 1)
            delay = timedelta(seconds=_RETRY_POLICY.compute_delay(job.attempt_count))
            await self._jobs.enqueue(job.to_job(to_microseconds(self._resources.clock.now() + delay)))

    async def _attempt_delivery(self, job: NoticeJob) -> bool:
        """Return whether `job` is finished."""
        stored = await self._resources.storage.tasks.load(job.task_id)
        try:
            log = TaskLog.from_stored(stored) if stored else None
        except InternalError as error:
            logger.error("The notice for task %s is dropped: %s", job.task_id, error)
            return True
        if log and not log.is_tombstone:
            projection = reduce_events(log.events)
            for cause in list_notice_causes(log.header, projection):
                if cause.id == job.notice_id:
                    notice = await self._build_notice(log, projection, cause)
                    return all(await asyncio.gather(*(self._send_once(target, notice) for target in self._targets)))
        is_committed = log is not None and (log.is_tombstone or log.stored_count >= job.event_count)
        return is_committed or job.attempt_count >= _MAX_UNCOMMITTED_ATTEMPTS

    async def _send_once(self, target: NoticeTarget, notice: Notice) -> bool:
        values, task_id = self._resources.storage.values, notice.data.task_id
        key = f"{notice.id} {target.name}"
        if await values.get(_SENT_NAMESPACE, key) is not None:
            return True
        try:
            await target.send(notice)
        except Exception as error:  # another exception's text could quote the URL
            reason = error if isinstance(error, DeputeError) else type(error).__name__
            logger.warning("The notice for task %s to %s failed, and will be retried: %s", task_id, target.name, reason)
            return False
        await values.put(_SENT_NAMESPACE, key, b"1", task_id)
        return True

    async def _build_notice(self, log: TaskLog, projection: TaskProjection, cause: NoticeCause) -> Notice:
        header, wait, resources = log.header, cause.wait, self._resources
        data = NoticeData(task_id=header.id, skill=header.skill or resources.name, requester=header.person)
        if console_url := await resources.get_console_url():
            data.url = f"{console_url.rstrip('/')}/#/tasks/{quote(header.id)}"
        if wait and wait.policy:
            data.scopes, data.policy = wait.policy.scopes, wait.policy.describe()
        skill = resources.get_skill(header.skill)
        is_sensitive = skill is None or "sensitive" in (*skill.taint_labels, *(projection.taint_labels or ()))
        if wait and wait.arguments and not is_sensitive:
            text = to_json(wait.arguments).decode()
            data.arguments_preview = text if len(text) <= _MAX_PREVIEW_LENGTH else f"{text[:_MAX_PREVIEW_LENGTH]}…"
        timestamp = projection.last_status.status.timestamp or header.created
        return Notice(id=cause.id, type=cause.type, timestamp=timestamp, data=data)
