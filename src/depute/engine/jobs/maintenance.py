"""An agent's periodic work: claiming orphaned tasks, reloading evicted ones, and deleting expired ones."""

import asyncio
import logging
from functools import partial
from itertools import batched

from depute.clock import to_microseconds
from depute.concurrency import run_periodically
from depute.engine.cancellations import deliver_due_cancellations
from depute.engine.jobs.audit import AuditLog
from depute.engine.jobs.notices import POLL_SECONDS, NoticeSender
from depute.engine.jobs.policy_refresh import PolicyRefresher
from depute.engine.jobs.push import PushNotifier
from depute.engine.jobs.reloader import TaskReloader
from depute.engine.log.task_log import TaskLog
from depute.engine.registry import TaskRegistry
from depute.engine.resources import AdmissionMode, AgentResources
from depute.protocol.errors import Unavailable
from depute.protocol.models import TERMINAL_STATES

logger = logging.getLogger("depute.tasks")

_INTERVAL_SECONDS = 1.0
_SWEEP_INTERVAL_SECONDS = 60.0
_BATCH_SIZE = 200
_MAX_RECOUNT_TIME_FRACTION = 0.05
"""A recount reads every evicted task, and a large takeover takes many rounds."""
_MAX_RETENTION_SECONDS = 10**11


class Maintenance:
    """Runs the periodic background tasks of one agent."""

    def __init__(self, resources: AgentResources, registry: TaskRegistry, push: PushNotifier) -> None:
        self._resources = resources
        self._store = resources.storage.tasks
        self._registry = registry
        self._push = push
        self._claimed_ids: dict[str, None] = {}
        """The tasks that this process owns and has not resumed yet."""
        self._needs_recount = False
        self._next_recount_time = 0.0
        self.notices = NoticeSender(resources) if resources.settings.notify else None
        self._policies = PolicyRefresher(resources, registry)
        self.reloader = TaskReloader(resources, registry)
        self.audit_log = AuditLog(resources)

    async def run(self) -> None:
        """Do the periodic work until canceled. Each kind has its own loop, so a slow one delays no other."""
        deliver_cancellations = partial(deliver_due_cancellations, self._resources)
        min_retention = min(self._resources.settings.retention, self._resources.settings.audit_retention)
        sweep_interval = min(_SWEEP_INTERVAL_SECONDS, max(min_retention, _INTERVAL_SECONDS))
        async with asyncio.TaskGroup() as group:
            group.create_task(self.reloader.run())
            if self.notices:
                group.create_task(run_periodically(self.notices.send_due_notices, POLL_SECONDS))
            group.create_task(run_periodically(self._policies.refresh_if_due, _INTERVAL_SECONDS, 0))
            for job in (self.resume_orphaned_tasks, deliver_cancellations):
                group.create_task(run_periodically(job, _INTERVAL_SECONDS))
            group.create_task(run_periodically(self._delete_expired_tasks, sweep_interval, _INTERVAL_SECONDS))
            group.create_task(run_periodically(self._delete_expired_files, sweep_interval, _INTERVAL_SECONDS))

    async def resume_orphaned_tasks(self) -> None:
        """Claim the open tasks that no replica owns, and resume the active ones. Does nothing while draining."""
        if self._resources.admission_mode is not AdmissionMode.ALL:
            return
        claimed = await self._store.claim_orphaned()
        self._claimed_ids |= dict.fromkeys(claimed.active_ids)
        self._needs_recount |= claimed.has_suspended
        if claimed.has_suspended:
            self._policies.is_due = True
            self._registry.reload_alarm.fired.set()
        loop = asyncio.get_running_loop()
        if self._needs_recount and (start_time := loop.time()) >= self._next_recount_time:
            await self._registry.recount_evicted()
            self._needs_recount = False
            self._next_recount_time = start_time + (loop.time() - start_time) / _MAX_RECOUNT_TIME_FRACTION
        for task_ids in batched(list(self._claimed_ids), _BATCH_SIZE, strict=False):
            await asyncio.gather(*map(self._resume_claimed_task, task_ids))
        await self._push.resume_deliveries()

    async def _resume_claimed_task(self, task_id: str) -> None:
        try:
            await self._registry.lookup(task_id)
        except Unavailable:
            return  # it is retried in the next round
        except Exception:  # such as a log from a later release, which must not stop the others
            logger.exception("Task %s cannot be resumed", task_id)
        self._claimed_ids.pop(task_id, None)

    async def _delete_expired_files(self) -> None:
        async def load_task(task_id: str) -> TaskLog | None:
            return task.log if (task := await self._registry.lookup(task_id)) else None

        await self._resources.files.delete_expired(load_task)

    async def _delete_expired_tasks(self) -> None:
        settings, now = self._resources.settings, to_microseconds(self._resources.clock.now())
        ended_before, tombstones_before = (
            now - int(min(seconds, _MAX_RETENTION_SECONDS) * 1e6)
            for seconds in (settings.retention, settings.retention + settings.key_retention)
        )
        # First, so that the erasure which follows the deletion of tasks also covers their audit entries.
        await self.audit_log.chain_pending_entries()
        await self.audit_log.apply_retention(now)
        while await self._store.delete_expired([*TERMINAL_STATES], ended_before, tombstones_before, _BATCH_SIZE):
            pass
