"""The registered agents and their status. Reads are served from memory, so they work during a database outage."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field

from depute.broker_api import AsyncChooser, ChoiceHistory, Storage
from depute.errors import suggest_names
from depute.protocol.base import compute_digest, hash_text
from depute.protocol.card import AgentCard
from depute.protocol.directory import DirectoryEntry, Match, RankingRequest, Registration
from depute.protocol.errors import AgentNotFound, Unavailable
from depute.protocol.replicas import ReplicaIdentity
from depute.protocol.tools import Tool, extract_tools
from depute_broker.directory.liveness import LivenessTracker
from depute_broker.replicated_map import ReplicatedMap

STORAGE_TIMEOUT_SECONDS = 1.0
"""How long a request waits for the database if it can succeed without it."""


@dataclass(slots=True)
class RegisteredAgent:
    """A member of the network, or an external agent."""

    registration: Registration
    tools: list[Tool]
    card_hash: str
    is_up: bool = False
    never_called: bool = False
    addresses: list[str] = field(default_factory=list)
    """The addresses of its live replicas, or else the last registered address."""

    def build_entry(self, name: str, card: AgentCard, address: str | None = None) -> DirectoryEntry:
        """Return the agent's directory entry, with the `card` and `address` that the reader may see."""
        return DirectoryEntry(
            name=name,
            card=card,
            up=self.is_up,
            address=address,
            is_external=self.registration.is_external,
            never_called=self.never_called,
        )


class AgentRegistry:
    """The agents of a network, shared with the broker's other replicas through `storage`.

    Args:
        embeddings: The source of the embedding model for skill ranking.
    """

    def __init__(self, storage: Storage, embeddings: str) -> None:
        self.agents: dict[str, RegisteredAgent] = {}
        self._registrations = ReplicatedMap(storage, "agents", self._apply_registration)
        self._liveness = LivenessTracker(storage)
        self._revision: str | None = None
        self.chooser = AsyncChooser(self._get_tools, embeddings)

    @property
    def revision(self) -> str:
        """A hash of the directory entries. Replicas with the same entries have the same revision."""
        if self._revision is None:
            lines = (
                f"{name} {agent.card_hash} {agent.is_up} {agent.never_called} {agent.addresses}"
                for name, agent in self.agents.items()
            )
            self._revision = hash_text("\n".join(sorted(lines)))
        return self._revision

    def __getitem__(self, name: str) -> RegisteredAgent:
        if name not in self.agents:
            raise AgentNotFound(f"There is no agent {name[:100]}. {suggest_names(name[:100], self.agents)}")
        return self.agents[name]

    def is_member(self, name: str) -> bool:
        """Return whether `name` is a registered agent that is not external."""
        return name in self._registrations.entries

    async def sync(self) -> None:
        """Exchange registrations and liveness with the other replicas. Calls must not overlap."""
        self._liveness.remove_expired_replicas()
        try:
            await self._registrations.sync()
            await self._liveness.sync()
        finally:
            for name in self._registrations.entries:
                self._refresh_addresses(name)

    async def register_agent(self, name: str, registration: Registration) -> None:
        """Store a member's `registration`. Raises `Unavailable` if its card is new and cannot be stored."""
        previous = self.agents[name].registration if self.is_member(name) else None
        if previous is None or previous.model_copy(update={"address": registration.address}) != registration:
            extract_tools(registration.card)  # rejects an invalid card before it is stored
            await self._registrations.put(name, registration.to_json())
        elif previous != registration:  # heartbeats contain the address too, so a replica can register in an outage
            with suppress(Unavailable, TimeoutError):
                await asyncio.wait_for(self._registrations.put(name, registration.to_json()), STORAGE_TIMEOUT_SECONDS)

    async def remove_agent(self, name: str) -> None:
        """Delete the registration of the member `name`."""
        await self._registrations.put(name, None)

    def update_liveness(self, name: str, heartbeat: ReplicaIdentity, *, is_up: bool) -> bool:
        """Record a heartbeat or a deregistration, and return whether the agent's directory entry has changed.

        Raises:
            AgentNotFound: `name` is not a member.
        """
        if not self.is_member(name):
            raise AgentNotFound(f"Agent {name} has not registered.")
        (self._liveness.record_heartbeat if is_up else self._liveness.record_deregistration)(name, heartbeat)
        return self._refresh_addresses(name)

    def set_external_agent(
        self, name: str, registration: Registration | None, *, is_up: bool = False, never_called: bool = False
    ) -> None:
        """List an external agent, or remove it if `registration` is None. A member of that name takes precedence."""
        if not self.is_member(name):
            self._set_agent(name, registration, is_up=is_up, never_called=never_called)

    async def rank_skills(
        self, query: RankingRequest, scopes: frozenset[str], history: ChoiceHistory, *, includes_down: bool = False
    ) -> list[Match]:
        """Rank the skills that a caller with `scopes` may use: of live agents, or with `includes_down` of all."""

        def is_available(tool: Tool) -> bool:
            # An external agent's scopes apply to the broker's credentials, not to the caller's.
            agent = self.agents.get(tool.agent)
            if agent is None or not (agent.is_up or includes_down):
                return False
            return agent.registration.is_external or tool.scopes <= scopes

        return await self.chooser.rank(query, is_available, history)

    def _get_tools(self, name: str) -> list[Tool]:
        return self.agents[name].tools if name in self.agents else []

    def _apply_registration(self, name: str, stored: bytes | None) -> None:
        self._set_agent(name, Registration.model_validate_json(stored) if stored else None, is_up=False)
        if stored:
            self._refresh_addresses(name)

    def _set_agent(
        self, name: str, registration: Registration | None, *, is_up: bool, never_called: bool = False
    ) -> None:
        previous, self._revision = self.agents.pop(name, None), None
        if registration:
            tools, card_hash = extract_tools(registration.card, name), compute_digest(registration.card.to_dict())
            self.agents[name] = RegisteredAgent(registration, tools, card_hash, is_up, never_called)
        if not (previous and registration and previous.card_hash == card_hash):
            self.chooser.invalidate_agent(name)

    def _refresh_addresses(self, name: str) -> bool:
        """Update a member's status and addresses from the heartbeats, and return whether they have changed."""
        agent, live_addresses = self.agents[name], self._liveness.list_live_addresses(name)
        state = bool(live_addresses), live_addresses or [agent.registration.address]
        if has_changed := state != (agent.is_up, agent.addresses):
            (agent.is_up, agent.addresses), self._revision = state, None
        return has_changed
