"""Reaches the change feed of any agent: a hosted agent or a proxy in this process, or a member over HTTP."""

import asyncio
from collections.abc import Mapping

from depute.broker_api import AgentService, HttpClient, Issuer, LoadBalancingTransport, get_agent_audience
from depute.errors import Unreachable
from depute.protocol.errors import parse_response
from depute.protocol.task_search import TASK_CHANGES_PATH, TASK_INDEX_SCOPE, TaskChanges, TaskChangesRequest
from depute_broker.directory.registry import AgentRegistry
from depute_broker.external.manager import ExternalAgentManager

_TIMEOUT_SECONDS = 5.0
_TOKEN_LIFETIME_SECONDS = 600.0
_TOKEN_SUBJECT = "depute:task-index"


class AgentFeeds:
    """The change feeds of the agents in `registry`."""

    def __init__(
        self,
        registry: AgentRegistry,
        hosted_agents: Mapping[str, AgentService],
        external_agents: ExternalAgentManager,
        issuer: Issuer,
        http: HttpClient,
    ) -> None:
        self.registry = registry
        self._hosted_agents, self._external_agents = hosted_agents, external_agents
        self._issuer, self._http = issuer, http

    def list_names(self) -> list[str]:
        """Return the agents that can have tasks."""
        return [name for name, agent in self.registry.agents.items() if not agent.never_called]

    def get_local_service(self, name: str) -> AgentService | None:
        """Return the agent or proxy `name`, if it is running in this process."""
        if self._is_external(name):
            return self._external_agents.agents[name].proxy
        return self._hosted_agents.get(name)

    def is_stopped_proxy(self, name: str) -> bool:
        """Return whether reading the feed of `name` would start its proxy."""
        return self._is_external(name) and self.get_local_service(name) is None

    async def read_changes(self, name: str, request: TaskChangesRequest) -> TaskChanges:
        """Return a batch of the feed of agent `name`. Raises NotFound if it has no feed, or another DeputeError."""
        if service := self.get_local_service(name):
            return await service.engine.catalog.read_changes(request)
        if self._is_external(name):
            async with self._external_agents.agents[name].acquire_proxy() as app:
                proxy: AgentService = app.state.service
                return await proxy.engine.catalog.read_changes(request)
        addresses = self.registry[name].addresses
        http = HttpClient(self._http.limits, LoadBalancingTransport(self._http.transport, addresses))
        # The token is not an approver's, because a stopped agent's address may belong to another process by now.
        token = self._issuer.issue_token(
            _TOKEN_SUBJECT,
            scopes=[TASK_INDEX_SCOPE],
            lifetime=_TOKEN_LIFETIME_SECONDS,
            audience=get_agent_audience(name),
        )
        headers = {"authorization": f"Bearer {token}", "content-type": "application/json"}
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                body = await http.request_json("POST", addresses[0] + TASK_CHANGES_PATH, headers, request.to_json())
        except TimeoutError:
            raise Unreachable(f"It did not respond within {_TIMEOUT_SECONDS:g} s.") from None
        except Unreachable:  # its message has the address, which only agents may see
            raise Unreachable("It is not running.") from None
        return parse_response(TaskChanges, body)

    def _is_external(self, name: str) -> bool:
        return name in self._external_agents.agents and not self.registry.is_member(name)
