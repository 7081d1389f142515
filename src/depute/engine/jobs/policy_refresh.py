"""Applies the deployed approval policies to the tasks that were evicted under earlier ones."""

import asyncio
import logging

from depute.clock import to_microseconds
from depute.engine.log.task_log import TaskLog
from depute.engine.operations.approval import is_own_approval
from depute.engine.registry import TaskRegistry
from depute.engine.resources import AdmissionMode, AgentResources
from depute.protocol.errors import InternalError, Unavailable
from depute.protocol.models import TaskState
from depute.storage.interfaces import TaskQuery

logger = logging.getLogger("depute.tasks")

_BATCH_SIZE = 100


class PolicyRefresher:
    """A decision always reloads its task. This reload is for the lists and notices, which follow the stored wait."""

    def __init__(self, resources: AgentResources, registry: TaskRegistry) -> None:
        self._resources, self._registry = resources, registry
        self.is_due = False
        """Set when this process has claimed evicted tasks."""

    async def refresh_if_due(self) -> None:
        """Reload this process's pending approvals that have or had a policy. An unchanged one costs no write."""
        if not self.is_due:
            return
        self.is_due, before = False, None
        try:
            if not await self._may_have_policies():
                return
            while self._resources.admission_mode is AdmissionMode.ALL:
                query = TaskQuery(states=[TaskState.AUTH_REQUIRED], limit=_BATCH_SIZE, before=before)
                heads, _ = await self._resources.storage.tasks.list_page(query)
                logs = [log for head in heads if (log := _decode_head(head))]
                await asyncio.gather(*(self._reload_task(log.header.id) for log in logs if self._has_policy(log)))
                if len(heads) < _BATCH_SIZE or not logs:
                    return
                header, status = logs[-1].header, logs[-1].get_last_status().status
                before = to_microseconds(status.timestamp or header.created), header.id
        except Unavailable:
            self.is_due = True
            raise

    async def _may_have_policies(self) -> bool:
        has_policy = any(skill.approval.has_policy for skill in self._resources.skills.values())
        return has_policy or bool(await self._resources.storage.tasks.list_approver_scopes())

    def _has_policy(self, log: TaskLog) -> bool:
        skill, metadata = self._resources.get_skill(log.header.skill), log.get_last_status().metadata
        return any(
            is_own_approval(wait, log.header.id) and (wait.policy or (skill and skill.approval.has_policy))
            for wait in (metadata.waits if metadata else None) or ()
        )

    async def _reload_task(self, task_id: str) -> None:
        try:
            await self._registry.lookup(task_id, reload=True)
        except InternalError:
            logger.exception("Task %s cannot be reloaded", task_id)


def _decode_head(head: bytes) -> TaskLog | None:
    try:
        return TaskLog.from_head(head)
    except InternalError:  # it is reported when the task is read, and must not stop the others
        return None
