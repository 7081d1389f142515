"""Resolves agent and skill names: for the single agent at a URL, or for all the agents of a broker."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from urllib.parse import quote, urlencode

from depute.errors import DeputeError, UnknownSkill, suggest_names
from depute.protocol.card import CARD_PATH
from depute.protocol.choices import CHOICES_PATH, DeletedChoices, RecordChoiceRequest, RecordedChoice, RecordedChoices
from depute.protocol.delegation import get_agent_name
from depute.protocol.directory import Directory, DirectoryEntry, Match, RankingRequest, RankingResponse
from depute.protocol.errors import AgentNotFound, TaskNotFound, parse_response
from depute.protocol.tools import Tool
from depute.ranking.async_chooser import AsyncChooser
from depute.ranking.history import ChoiceHistory, build_recorded_choice
from depute.remote.agent_client import AgentClient, AgentEndpoint, CredentialsProvider
from depute.transport.connections import Headers
from depute.transport.http import HttpClient, NotFound


class AgentDirectory(ABC):
    """A cache of agent clients by name. A lookup that misses refreshes it, and may raise what `refresh` raises.

    Args:
        http: The HTTP client that the agents share.
        credentials: Returns the credentials provider for an agent's listing.
        embeddings: The embedding model for local ranking: `hub`, `off` or a directory.
    """

    def __init__(
        self,
        http: HttpClient,
        credentials: Callable[[DirectoryEntry], CredentialsProvider],
        embeddings: str | None = None,
    ) -> None:
        self.http = http
        self.clients: dict[str, AgentClient] = {}
        """The clients of the agents loaded so far, by name."""
        self._credentials = credentials
        self._chooser = AsyncChooser(self._get_agent_tools, embeddings)
        self._history = ChoiceHistory()
        self._refresh_lock = asyncio.Lock()

    @abstractmethod
    async def refresh(self, name: str | None = None) -> None:
        """Reload the agent `name`, or all agents.

        Raises:
            DeputeError: The directory's source is unreachable or returned an error.
        """

    async def rank_skills(self, need: RankingRequest) -> list[Match]:
        """Return the available skills that match `need`, best first."""
        return await self._chooser.rank(need, self._is_available, self._history)

    async def record_choice(self, request: RecordChoiceRequest) -> RecordedChoice:
        """Record a choice in memory. Raises `UnknownSkill`."""
        _, tool = await self.find_skill(request.skill)
        choice = build_recorded_choice(request.model_copy(update={"skill": tool.name}))
        self._history = self._history.add_choice(choice)
        return choice

    async def list_choices(self) -> list[RecordedChoice]:
        """Return the recorded choices, oldest first."""
        return list(self._history.choices)

    async def delete_choices(self, choice_id: str | None, caller: str | None) -> int:
        """Implement `Network.delete_choices`."""
        if caller is not None:
            raise DeputeError(f"caller={caller!r} requires a broker. Without one, no other caller's choices exist.")
        previous, self._history = self._history, self._history.remove_choices(choice_id)
        return len(previous.choices) - len(self._history.choices)

    def list_tools(self) -> list[Tool]:
        """Return the skills of the cached agents, without a refresh."""
        return [tool for client in self.clients.values() for tool in client.endpoint.tools.values()]

    async def find_skill(self, name: str) -> tuple[AgentClient, Tool]:
        """Return the client and the tool for `name`, which has the form `agent.skill`, or raise `UnknownSkill`."""
        if cached := self._get_cached_skill(name):
            return cached
        async with self._refresh_lock:  # concurrent calls share one refresh
            for agent_name in (name.partition(".")[0], None):
                if not (cached := self._get_cached_skill(name)):
                    await self.refresh(agent_name)
        if cached := cached or self._get_cached_skill(name):
            return cached
        raise UnknownSkill(
            f"There is no skill {name}. {suggest_names(name, [tool.name for tool in self.list_tools()])}"
        )

    async def find_agent(self, name: str) -> AgentClient:
        """Return the client for the agent `name`, or raise `UnknownSkill`."""
        for agent_name in (name, None):
            if name not in self.clients:
                await self.refresh(agent_name)
        if name not in self.clients:
            raise UnknownSkill(f"There is no agent {name}. {suggest_names(name, self.clients)}")
        return self.clients[name]

    async def find_task_owner(self, task_id: str) -> AgentClient:
        """Return the client for the agent that runs `task_id`, or raise `TaskNotFound`."""
        try:
            return await self.find_agent(get_agent_name(task_id))
        except UnknownSkill:
            raise TaskNotFound(f"There is no task {task_id}. An id begins with the name of its agent.") from None

    def add_agent(self, listing: DirectoryEntry) -> None:
        """Cache `listing`, or update the agent's endpoint if it is already cached."""
        self._chooser.invalidate_agent(listing.name)
        if listing.name in self.clients:
            self.clients[listing.name].endpoint.update(listing, self._create_http_client(listing))
        else:
            endpoint = AgentEndpoint(self._create_http_client(listing), listing)
            self.clients[listing.name] = AgentClient(endpoint, self._credentials(listing))

    def remove_agent(self, name: str) -> None:
        """Remove the agent `name` from the cache, if present."""
        self.clients.pop(name, None)
        self._chooser.invalidate_agent(name)

    def replace_agents(self, listings: list[DirectoryEntry]) -> None:
        """Make `listings` the complete content of the cache."""
        for name in self.clients.keys() - {listing.name for listing in listings}:
            self.remove_agent(name)
        for listing in listings:
            self.add_agent(listing)

    def _create_http_client(self, listing: DirectoryEntry) -> HttpClient:
        return self.http

    def _get_agent_tools(self, name: str) -> Iterable[Tool]:
        return self.clients[name].endpoint.tools.values() if name in self.clients else ()

    def _is_available(self, tool: Tool) -> bool:
        client = self.clients.get(tool.agent)
        return client is not None and client.endpoint.listing.up

    def _get_cached_skill(self, name: str) -> tuple[AgentClient, Tool] | None:
        agent, _, skill = name.partition(".")
        if (client := self.clients.get(agent)) and (tool := client.endpoint.tools.get(skill)):
            return client, tool
        return None


class SingleAgentDirectory(AgentDirectory):
    """The directory of a client that is connected directly to the agent in `listing`."""

    def __init__(self, http: HttpClient, credentials: CredentialsProvider, listing: DirectoryEntry) -> None:
        super().__init__(http, lambda _: credentials)
        self.add_agent(listing)
        self._client = self.clients[listing.name]

    async def refresh(self, name: str | None = None) -> None:
        """Do nothing: the card is read once, on connecting."""

    async def find_task_owner(self, task_id: str) -> AgentClient:
        """Return the only agent's client, for any `task_id`."""
        return self._client

    def _get_cached_skill(self, name: str) -> tuple[AgentClient, Tool] | None:
        # An external agent's name may contain dots and spaces. With a single agent, the prefix is optional.
        tools = self._client.endpoint.tools
        tool = tools.get(name) or tools.get(name.removeprefix(f"{self._client.name}."))
        return (self._client, tool) if tool else None


class BrokerDirectory(AgentDirectory):
    """The directory of the broker at `url`.

    Args:
        http: The HTTP client for the broker and the agents.
        url: The broker's base URL.
        broker_credentials: The credentials provider for requests to the broker.
        agent_credentials: Returns the credentials provider for an agent's listing.
        embeddings: The embedding model for local ranking.
    """

    def __init__(
        self,
        http: HttpClient,
        url: str,
        broker_credentials: CredentialsProvider,
        agent_credentials: Callable[[DirectoryEntry], CredentialsProvider],
        embeddings: str | None = None,
    ) -> None:
        super().__init__(http, agent_credentials, embeddings)
        self.url = url
        self._broker_credentials = broker_credentials

    async def refresh(self, name: str | None = None) -> None:
        """Reload the agent `name`, or all agents, from the broker. An unknown `name` is ignored."""
        if name is None:
            self.replace_agents((await self.fetch_directory()).agents)
        elif name:
            with suppress(AgentNotFound):
                self.add_agent(
                    parse_response(DirectoryEntry, await self.request_json("GET", f"/directory/{quote(name, safe='')}"))
                )

    async def fetch_directory(self) -> Directory:
        """Return the broker's complete directory."""
        return parse_response(Directory, await self.request_json("GET", "/directory"))

    async def rank_skills(self, need: RankingRequest) -> list[Match]:
        """Return the broker's ranking for `need`, best first."""
        return parse_response(RankingResponse, await self.request_json("POST", "/choose", need.to_json())).matches

    async def record_choice(self, request: RecordChoiceRequest) -> RecordedChoice:
        """Record a choice at the broker. Raises `UnknownSkill`."""
        await self.find_skill(request.skill)
        return parse_response(RecordedChoice, await self.request_json("POST", CHOICES_PATH, request.to_json()))

    async def list_choices(self) -> list[RecordedChoice]:
        """Return the caller's choices at the broker, oldest first."""
        return parse_response(RecordedChoices, await self.request_json("GET", CHOICES_PATH)).choices

    async def delete_choices(self, choice_id: str | None, caller: str | None) -> int:
        """Delete choices at the broker, and return their number."""
        query = urlencode({key: value for key, value in (("id", choice_id), ("caller", caller)) if value is not None})
        return parse_response(DeletedChoices, await self.request_json("DELETE", f"{CHOICES_PATH}?{query}")).count

    async def request_json(self, method: str, path: str, body: bytes | None = None) -> object:
        """Send a request to `path` on the broker. The result and exceptions are those of `HttpClient.request_json`."""
        headers: Headers = {**await self._broker_credentials(self.url), "content-type": "application/json"}
        try:
            return await self.http.request_json(method, self.url + path, headers, body)
        except NotFound:
            raise NotFound(f"{self.url} is neither a broker nor an agent with a card at {CARD_PATH}.") from None
