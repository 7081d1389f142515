"""The composition root of the broker, which also runs the agents that it hosts."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from itertools import chain

from fastapi import Request

from depute.broker_api import (
    BROKER_NAME,
    ISSUER_AUDIENCE,
    AgentService,
    Caller,
    ConnectionPool,
    HttpClient,
    Issuer,
    Limits,
    Listener,
    ListenerUrls,
    MetricCounters,
    MetricsSnapshot,
    ProxyScope,
    Service,
    Storage,
    Verifier,
    create_agent_app,
    enroll_agents,
    load_issuer,
    load_notice_targets,
    open_oidc_provider,
    open_storage,
    run_periodically,
    tracing,
    write_local_access,
)
from depute.protocol.directory import Match, RankingRequest
from depute.settings import Settings
from depute_broker.directory.choices import ChoiceStore
from depute_broker.directory.registry import STORAGE_TIMEOUT_SECONDS, AgentRegistry, RegisteredAgent
from depute_broker.external.maintenance import ExternalAgentMaintenance
from depute_broker.external.networks import NetworkManager
from depute_broker.task_index.activity import ActivityTracker
from depute_broker.task_index.caller_directory import CallerDirectory
from depute_broker.task_index.feeds import AgentFeeds
from depute_broker.task_index.index import TaskIndex, open_indexer
from depute_broker.task_index.indexer import Indexer

_SYNC_INTERVAL_SECONDS = 1.0
_PROXY_MAINTENANCE_INTERVAL_SECONDS = 1.0
_INDEX_INTERVAL_SECONDS = 1.0


class _AnyAudience:
    """An agent's token for the gateway has the audience of the called agent, which verifies it on each call."""

    def __contains__(self, audience: object) -> bool:
        return True


class BrokerService(Service):
    """One running broker. The attributes that are declared here exist once `run` has been entered.

    Args:
        settings: The server settings.
        hosted_agents: The agents in this process. They register over HTTP like any others.
        listener: The broker's own listener. With it, the MCP endpoint calls the gateway without a socket.
    """

    storage: Storage
    issuer: Issuer
    verifier: Verifier
    registry: AgentRegistry
    choices: ChoiceStore
    external_agents: NetworkManager
    http: HttpClient
    indexer: Indexer
    activity: ActivityTracker

    def __init__(
        self, settings: Settings, hosted_agents: Iterable[AgentService] = (), listener: Listener | None = None
    ) -> None:
        super().__init__(BROKER_NAME, settings, MetricCounters())
        self._hosted_agents = list(hosted_agents)
        self._in_process = listener.in_process if listener else None
        self.local_url = listener.url if listener else None
        self.hosted_apps = {agent.name: create_agent_app(agent) for agent in self._hosted_agents}
        self._sync_requested = asyncio.Event()
        self._next_sync_finished = asyncio.Event()

    def authenticate(self, headers: Mapping[str, str]) -> Caller:
        return self.verifier.authenticate_request(headers)

    def authenticate_connection(self, headers: Mapping[str, str]) -> Caller:
        return self._connection_verifier.authenticate_request(headers)

    def check_health(self) -> None:
        super().check_health()
        for service in self._list_running_agents():
            service.check_health()

    async def collect_metrics(self) -> list[MetricsSnapshot]:
        agents_up = {name: agent.is_up for name, agent in self.registry.agents.items()}
        snapshots = await asyncio.gather(*(service.collect_metrics() for service in self._list_running_agents()))
        return [MetricsSnapshot(BROKER_NAME, self.meter, agents_up=agents_up), *chain.from_iterable(snapshots)]

    async def sync_now(self) -> None:
        """Synchronize with the other replicas, for up to `STORAGE_TIMEOUT_SECONDS`. Concurrent calls share a sync."""
        self._sync_requested.set()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._next_sync_finished.wait(), STORAGE_TIMEOUT_SECONDS)

    async def find_agent(self, name: str) -> RegisteredAgent:
        """Return the agent `name`, even if it has just registered at another replica. Raises `AgentNotFound`."""
        if name not in self.registry.agents:
            await self.sync_now()
        return self.registry[name]

    async def rank_skills(self, query: RankingRequest, caller: Caller, *, includes_down: bool = False) -> list[Match]:
        """Rank the skills that `caller` may use, with its recorded choices. If none matches, synchronize and retry."""
        history = await self.choices.load_history(caller, query.requester)
        rank = partial(self.registry.rank_skills, query, caller.scopes, history, includes_down=includes_down)
        revision, matches = self.registry.revision, await rank()
        if not any(match.fits for match in matches):
            await self.sync_now()
            if self.registry.revision != revision:
                return await rank()
        return matches

    def create_task_index(self, request: Request) -> TaskIndex:
        """Return the task index as the sender of `request` sees it. Raises `Unauthenticated`."""
        directory = CallerDirectory(self.registry, request.app, request.headers.get("authorization"))
        return TaskIndex(self.indexer, self.authenticate(request.headers), directory)

    # Lifecycle

    @asynccontextmanager
    async def run(self) -> AsyncIterator[None]:
        settings, loops = self.settings, self.loops
        load_notice_targets(settings.notify)  # a proxy starts only on its first call, too late to report a bad URL
        tracing.configure_tracing("depute" if self.hosted_apps else "depute-broker")
        async with AsyncExitStack() as stack:
            self.storage = await stack.enter_async_context(open_storage(settings, BROKER_NAME, "directory.db"))
            self.issuer = await load_issuer(settings, settings.data / BROKER_NAME, self.storage, loops)
            self.oidc_provider = provider = await stack.enter_async_context(open_oidc_provider(settings, loops))
            if provider and settings.public_url:  # never from the Host header, which the caller chooses
                provider.mcp_resource = f"{settings.public_url}/mcp"
            self.verifier = Verifier(self.issuer, [ISSUER_AUDIENCE], settings, provider)
            self._connection_verifier = Verifier(self.issuer, _AnyAudience(), settings, provider)
            self.registry = AgentRegistry(self.storage, settings.embeddings)
            self.choices = ChoiceStore(self.storage)
            await self.registry.sync()
            pool = ConnectionPool(Limits(), in_process=self._in_process, proxy_scope=ProxyScope.PUBLIC_HOSTS)
            self.http = HttpClient(Limits(), pool)
            stack.push_async_callback(self.http.close)
            external_http = HttpClient(Limits())  # shares no connection with the gateway, which sends internal tokens
            stack.push_async_callback(external_http.close)
            self.external_agents = NetworkManager(
                settings, self.storage, self.registry, self.issuer, external_http, set(self.hosted_apps)
            )
            stack.push_async_callback(self.external_agents.close)
            await self.external_agents.load_records()
            maintenance = ExternalAgentMaintenance(self.external_agents, self.registry, self.storage)
            await maintenance.claim_orphaned_proxies()
            if self.hosted_apps:  # one write of the keystore, instead of one per agent
                enroll_agents(settings.data, self.hosted_apps, self.issuer)
            for agent in self._hosted_agents:
                await stack.enter_async_context(agent.run())
            hosted_agents = {agent.name: agent for agent in self._hosted_agents}
            feeds = AgentFeeds(self.registry, hosted_agents, self.external_agents, self.issuer, self.http)
            self.indexer, self.activity = await stack.enter_async_context(open_indexer(settings, self.storage, feeds))
            loops.add("task index", partial(run_periodically, self.indexer.pull_in_background, _INDEX_INTERVAL_SECONDS))
            loops.add("task index cleanup", partial(run_periodically, self._clean_task_index, _INDEX_INTERVAL_SECONDS))
            loops.add(
                "directory sync",
                partial(run_periodically, self._sync_directory, _SYNC_INTERVAL_SECONDS, wakeup=self._sync_requested),
            )
            loops.add("card refresh", partial(run_periodically, maintenance.refresh_cards, settings.card_refresh, 0))
            sync_networks = self.external_agents.sync_networks
            loops.add("network sync", partial(run_periodically, sync_networks, settings.card_refresh, 0))
            loops.add(
                "proxy maintenance",
                partial(run_periodically, maintenance.maintain_proxies, _PROXY_MAINTENANCE_INTERVAL_SECONDS),
            )
            loops.add("skill indexer", self._run_indexer)
            await stack.enter_async_context(loops.run())
            yield

    async def announce(self, urls: ListenerUrls | None) -> None:
        self.external_agents.broker_url.set_result(self.settings.public_url or (urls.local_url if urls else None))
        if urls:
            write_local_access(self.issuer, urls.local_url)
        for name, agent in list(self.registry.agents.items()):
            if agent.registration.hosted and name not in self.hosted_apps:  # its source file was deleted
                await self.registry.remove_agent(name)
        for service in self._hosted_agents:
            await service.announce(None)  # its `public_url` is its path at the gateway

    async def wait_until_ready(self) -> None:
        await asyncio.gather(*(agent.wait_until_ready() for agent in self._hosted_agents))

    async def drain(self) -> None:
        await asyncio.gather(*(agent.drain() for agent in self._hosted_agents))

    async def close(self) -> None:
        await asyncio.gather(*(agent.close() for agent in self._hosted_agents))
        await self.external_agents.close()

    def _list_running_agents(self) -> list[AgentService]:
        proxies = [agent.proxy for agent in self.external_agents.agents.values() if agent.proxy]
        return [*self._hosted_agents, *proxies]

    async def _run_indexer(self) -> None:
        await self.wait_until_ready()  # loading the model would delay startup, and an earlier request loads it itself
        await self.registry.chooser.run_indexer()

    async def _clean_task_index(self) -> None:
        if await self.indexer.list_removed_agents():
            await self.sync_now()  # another replica may have indexed an agent that has just registered there
            for name in await self.indexer.list_removed_agents():
                await self.indexer.purge_agent(name)
        await self.indexer.store.erase_deleted_data()

    async def _sync_directory(self) -> None:
        finished, self._next_sync_finished = self._next_sync_finished, asyncio.Event()
        try:
            await self.registry.sync()
            await self.external_agents.records.sync()
            for name in [name for name in self.registry.agents if self.issuer.is_agent_revoked(name)]:
                if self.registry.is_member(name):
                    await self.registry.remove_agent(name)  # so that a revoked agent receives no more tasks
        finally:
            finished.set()
