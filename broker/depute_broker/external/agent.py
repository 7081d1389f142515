"""The base class of external agents: the lifecycle of the proxy, which runs only while it is needed."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from fastapi import FastAPI

from depute.broker_api import (
    AgentService,
    CredentialsTransport,
    HttpClient,
    IdentityMode,
    Issuer,
    Job,
    Skill,
    Storage,
    create_agent_app,
)
from depute.errors import DeputeError
from depute.protocol.base import Json
from depute.protocol.card import AgentCard
from depute.protocol.errors import Unavailable, UnsupportedOperation
from depute.protocol.models import generate_id
from depute.settings import Settings
from depute_broker.external.proxy_card import ProxyDefinition
from depute_broker.external.records import ExternalAgentRecord, ExternalAgentStore

logger = logging.getLogger("depute_broker.external")

PROXY_JOB_KIND = "relay"
"""A running proxy has a job of this kind. If its broker crashes, the replica that claims the job starts the proxy."""

_MAX_LISTED_TASKS = 10


@dataclass(frozen=True)
class ProxyResources:
    """What the proxies of one broker share."""

    records: ExternalAgentStore
    storage: Storage
    http: HttpClient
    issuer: Issuer
    settings: Settings
    broker_url: asyncio.Future[str | None]
    """The broker's public URL, for the links in notices."""


class ExternalAgent(ABC):
    """One registered external agent. A subclass implements its protocol."""

    def __init__(self, record: ExternalAgentRecord, resources: ProxyResources) -> None:
        self.record = record
        self.last_used_at = 0.0
        self.job_key = f"{record.name}/{generate_id()}"
        self._resources = resources
        self._credentials = CredentialsTransport(resources.http, record.options, record.origin)
        self._skills: dict[str, Skill] = {}
        self._app: FastAPI | None = None
        self._proxy_stack = AsyncExitStack()
        self._lifecycle_lock = asyncio.Lock()
        self._active_request_count = 0
        self._last_error = ""
        self._is_closed = False

    @abstractmethod
    def _define_proxy(self) -> ProxyDefinition:
        """Return the proxy's skills and card for the current record."""

    @abstractmethod
    async def check_health(self) -> Json:
        """Contact the agent, and return the current values of its record's fields. An unusable card is left out."""

    @property
    def proxy(self) -> AgentService | None:
        """The proxy, if it is running at this replica."""
        return self._app.state.service if self._app else None

    @property
    def open_task_count(self) -> int:
        """The number of open tasks that this replica owns."""
        return self.proxy.engine.open_task_count if self.proxy else 0

    def build_proxy_card(self) -> AgentCard:
        """Return the proxy's card for the current record, and update the skills of a running proxy to match."""
        return self._install_definition(self._define_proxy())

    async def load_proxy_card(self) -> AgentCard:
        """As `build_proxy_card`. A subclass whose definition is slow builds it off the event loop."""
        return self.build_proxy_card()

    def _install_definition(self, definition: ProxyDefinition) -> AgentCard:
        self._skills.clear()
        self._skills.update(definition.skills)
        return definition.card

    def apply_record(self, record: ExternalAgentRecord) -> None:
        """Switch to the newly stored `record`. It also applies to calls that are in flight."""
        previous, self.record = self.record, record
        if (previous.options, previous.origin) != (record.options, record.origin):
            self._credentials.set_credentials(record.options, record.origin)
        if self._skills and (previous.options, previous.document) != (record.options, record.document):
            self.build_proxy_card()

    @asynccontextmanager
    async def acquire_proxy(self) -> AsyncIterator[FastAPI]:
        """Yield the proxy's application, and keep it from being stopped as idle for the duration of the block."""
        self._active_request_count += 1
        try:
            yield await self.start_proxy()
        finally:
            self._active_request_count -= 1
            self.last_used_at = time.monotonic()

    @asynccontextmanager
    async def require_idle(self, error_message: str) -> AsyncIterator[None]:
        """Guard a removal or a rename, which would strand open tasks. New tasks are rejected unless the block raises.

        Raises:
            UnsupportedOperation: The agent has open tasks. The message begins with `error_message`.
        """
        async with self._lifecycle_lock:  # blocks a concurrent first call
            if not self.record.was_called:
                yield
                return
        async with self.acquire_proxy() as app:
            task_ids = await self._list_open_task_ids()
            if not task_ids and self.open_task_count:  # a task was admitted during the query
                task_ids = await self._list_open_task_ids()
            if task_ids:
                raise UnsupportedOperation(f"{error_message} Wait for them, or cancel them: {', '.join(task_ids)}")
            proxy: AgentService = app.state.service
            proxy.engine.set_accepting_tasks(False)
            try:
                yield
            except BaseException:
                proxy.engine.set_accepting_tasks(True)
                raise

    async def start_proxy(self) -> FastAPI:
        """Start the proxy unless it is running, and return its application. Raises `Unavailable` after `close`."""
        resources = self._resources
        async with self._lifecycle_lock:
            if self._is_closed:
                raise Unavailable(f"Agent {self.record.name} is stopping.")
            if self._app is None:
                if not self.record.was_called:
                    await resources.records.update_record(self.record.name, self._mark_as_called)
                await resources.storage.jobs.enqueue(Job(PROXY_JOB_KIND, self.job_key, b""))
                card = await self.load_proxy_card()
                proxy = AgentService(
                    card,
                    self._skills,
                    resources.settings,
                    IdentityMode.PROXY,
                    broker_issuer=resources.issuer,
                    broker_url=resources.broker_url,
                )
                await self._proxy_stack.enter_async_context(proxy.run())
                self._app, self.last_used_at = create_agent_app(proxy), time.monotonic()
            return self._app

    async def stop_proxy_if_idle(self) -> None:
        """Stop the proxy, unless it has an active request, or any replica has an open task."""
        async with self._lifecycle_lock:
            if await self._list_open_task_ids():  # it must be running to take over from a replica that crashes
                self.last_used_at = time.monotonic()
            elif self.proxy and await self.proxy.engine.has_pending_notices():
                return
            elif self._app and not (self._active_request_count or self.open_task_count):
                self._app = None
                await self._proxy_stack.aclose()
                await self._resources.storage.jobs.delete(PROXY_JOB_KIND, self.job_key)

    async def close(self) -> None:
        """Stop the proxy permanently. It is not drained, because its open tasks resume at the next start."""
        self._is_closed = True
        async with self._lifecycle_lock:
            await self._proxy_stack.aclose()
            self._app = None

    async def _list_open_task_ids(self) -> list[str]:
        """Return some open tasks of any replica, if the proxy is running."""
        return await self.proxy.engine.list_open_task_ids(_MAX_LISTED_TASKS) if self.proxy else []

    def _mark_as_called(self, stored: ExternalAgentRecord | None) -> ExternalAgentRecord:
        if stored is None:
            raise Unavailable(f"Agent {self.record.name} has just been removed.")
        return stored.model_copy(update={"was_called": True})

    def _log_check_failure(self, error: DeputeError) -> None:
        """Log the redacted `error`, unless it repeats the previous one."""
        if (message := self._credentials.redact(str(error))) != self._last_error:
            logger.warning("The card of %s was not refreshed: %s", self.record.name, message)
        self._last_error = message
