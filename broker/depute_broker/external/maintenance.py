"""Periodic work for external agents: health checks, card refresh, and starting and stopping proxies."""

import asyncio
import logging
import time
from contextlib import suppress

from depute.broker_api import Storage
from depute.protocol.errors import Unavailable, UnsupportedOperation
from depute_broker.directory.registry import AgentRegistry
from depute_broker.external.agent import PROXY_JOB_KIND, ExternalAgent
from depute_broker.external.manager import ExternalAgentManager

logger = logging.getLogger("depute_broker.external")

_MAX_CONCURRENT_CHECKS = 32
_CHECK_TIMEOUT_SECONDS = 10.0
_MAX_IDLE_PROXIES = 32
_IDLE_TIMEOUT_SECONDS = 300.0


class ExternalAgentMaintenance:
    """Each public method makes one pass over the agents of `manager`."""

    def __init__(self, manager: ExternalAgentManager, registry: AgentRegistry, storage: Storage) -> None:
        self._manager, self._registry, self._storage = manager, registry, storage
        self._check_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_CHECKS)
        self._claimed_job_keys: set[str] = set()
        """The jobs that were claimed from a stopped broker, and whose proxies have not been started yet."""

    async def refresh_cards(self) -> None:
        """Check each agent's health, and store changes to its status and card."""
        checks = map(self._refresh_card, self._manager.agents.values())
        for error in filter(None, await asyncio.gather(*checks, return_exceptions=True)):
            # Only the type is logged, because the message may contain credentials.
            logger.error("The health check of an external agent raised %s", type(error).__name__)

    async def maintain_proxies(self) -> None:
        """Stop removed and idle proxies, resolve name conflicts, and start orphaned proxies."""
        await self._manager.close_removed_agents()
        for name in [name for name in self._manager.agents if self._registry.is_member(name)]:
            with suppress(UnsupportedOperation):
                await self._manager.release_agent_name(name)  # two replicas assigned the name concurrently
        await self.claim_orphaned_proxies()
        await self._stop_idle_proxies()

    async def claim_orphaned_proxies(self) -> None:
        """Start the proxies that a stopped broker was running, so that their open tasks resume."""
        self._claimed_job_keys.update(job.key for job in await self._storage.jobs.claim_orphaned(PROXY_JOB_KIND))
        for key in list(self._claimed_job_keys):
            agent = self._manager.agents.get(key.partition("/")[0])
            if agent:
                await agent.start_proxy()
            if not agent or key != agent.job_key:
                await self._storage.jobs.delete(PROXY_JOB_KIND, key)
            self._claimed_job_keys.remove(key)

    async def _refresh_card(self, agent: ExternalAgent) -> None:
        async with self._check_semaphore:
            record = agent.record
            try:
                fields = await asyncio.wait_for(agent.check_health(), _CHECK_TIMEOUT_SECONDS)
            except TimeoutError:
                fields = {"is_up": False}
        if changes := {name: value for name, value in fields.items() if value != getattr(record, name)}:
            if "document" in changes:
                changed_agent = self._manager.create_agent(record.model_copy(update=changes))
                changes["proxy_card"] = await changed_agent.load_proxy_card()
            with suppress(Unavailable):  # the next check detects the same changes
                await self._manager.records.update_fields(record, changes)

    async def _stop_idle_proxies(self) -> None:
        idle_agents = [agent for agent in self._manager.agents.values() if agent.proxy and not agent.open_task_count]
        for index, agent in enumerate(sorted(idle_agents, key=lambda agent: -agent.last_used_at)):
            if index >= _MAX_IDLE_PROXIES or time.monotonic() - agent.last_used_at > _IDLE_TIMEOUT_SECONDS:
                await agent.stop_proxy_if_idle()
