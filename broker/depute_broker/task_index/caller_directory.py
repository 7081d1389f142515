"""Queries agents on behalf of a user. Each request goes through the gateway with that user's token."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

import httpx
from starlette.types import ASGIApp

from depute.broker_api import AgentClient, AgentDirectory, ConnectionPool, Headers, HttpClient, Limits, TransportWrapper
from depute.errors import DeputeError, Unreachable
from depute_broker.directory.registry import AgentRegistry

_REQUEST_TIMEOUT_SECONDS = 5.0
_MAX_CONCURRENT_REQUESTS = 16
"""Limits how long one request occupies the event loop."""


class _InProcessTransport(TransportWrapper):
    """Sends requests to the broker's ASGI application, without a socket."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__(ConnectionPool(Limits(), httpx.ASGITransport(app)))
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)

    async def open(
        self, method: str, url: str, headers: Headers, body: bytes | None = None, *, may_idle: bool = False
    ) -> httpx.Response:
        try:
            async with self._semaphore, asyncio.timeout(_REQUEST_TIMEOUT_SECONDS):
                return await super().open(method, url, headers, body)
        except TimeoutError:
            raise Unreachable(f"The agent did not respond within {_REQUEST_TIMEOUT_SECONDS:g} s.") from None


class CallerDirectory(AgentDirectory):
    """The agents behind the broker's `app`, for one request with the header value `authorization`."""

    def __init__(self, registry: AgentRegistry, app: ASGIApp, authorization: str | None) -> None:
        async def get_headers(_url: str) -> Headers:
            return {"authorization": authorization} if authorization else {}

        super().__init__(HttpClient(Limits(), _InProcessTransport(app)), lambda _: get_headers)
        self._registry = registry
        self.is_anonymous = not authorization
        self.errors_by_agent: dict[str, str] = {}
        """The error message of each agent whose query failed."""

    async def refresh(self, name: str | None = None) -> None:
        agents = self._registry.agents
        for agent_name in agents if name is None else [name]:
            if (agent := agents.get(agent_name)) and agent_name not in self.clients:
                entry = agent.build_entry(agent_name, agent.registration.card, f"http://localhost/agents/{agent_name}")
                entry.up |= entry.is_external  # the broker itself stores an external agent's tasks
                self.add_agent(entry)

    async def query_agents[T](self, names: Iterable[str], query: Callable[[AgentClient], Awaitable[T]]) -> dict[str, T]:
        """Run `query` on the agents `names` concurrently. Failures are omitted, and recorded in `errors_by_agent`."""
        results: dict[str, T] = {}

        async def query_agent(name: str) -> None:
            try:
                results[name] = await query(await self.find_agent(name))
            except DeputeError as error:
                self.errors_by_agent[name] = str(error)

        await asyncio.gather(*map(query_agent, names))
        return results
