"""Registers, names and removes external agents."""

import asyncio
import logging
from itertools import count, filterfalse

from depute.broker_api import HttpClient, Issuer, Storage
from depute.errors import SetupError
from depute.protocol.directory import Registration
from depute.protocol.errors import Unavailable, UnsupportedOperation
from depute.protocol.external import ExternalAgentRequest, ExternalAgentResponse
from depute.protocol.names import MAX_NAME_LENGTH, slugify_name
from depute.settings import Settings
from depute_broker.directory.registry import AgentRegistry
from depute_broker.external.a2a_agent import A2aExternalAgent
from depute_broker.external.agent import ExternalAgent, ProxyResources
from depute_broker.external.discovery import discover_agent, verify_command_token
from depute_broker.external.encryption_key import EncryptionKeys
from depute_broker.external.mcp_agent import McpExternalAgent
from depute_broker.external.openapi_agent import OpenApiExternalAgent, get_service_identity
from depute_broker.external.records import ExternalAgentRecord, ExternalAgentStore

logger = logging.getLogger("depute_broker.external")

_PLACEHOLDER_ADDRESS = "http://broker"
"""A registration requires an address, but callers reach a proxy only through the gateway."""


class ExternalAgentManager:
    """Keeps `agents` and `registry` consistent with the stored records of external agents.

    Args:
        http: The client for requests to external agents.
        hosted_names: The names of the agents in the broker's process.
    """

    def __init__(
        self,
        settings: Settings,
        storage: Storage,
        registry: AgentRegistry,
        issuer: Issuer,
        http: HttpClient,
        hosted_names: set[str],
    ) -> None:
        self.agents: dict[str, ExternalAgent] = {}
        keys = EncryptionKeys(storage, issuer.directory, is_shared=bool(settings.database))
        self.records = ExternalAgentStore(storage, keys, self._apply_record)
        self._registry, self._hosted_names = registry, hosted_names
        proxy_settings = settings.model_copy(update={"public_url": None, "grpc_port": None})  # those are the broker's
        self.broker_url: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._resources = ProxyResources(self.records, storage, http, issuer, proxy_settings, self.broker_url)
        self._lock = asyncio.Lock()
        self._removed_agents: list[ExternalAgent] = []
        """The agents that any replica has removed, and that this one has not closed yet."""

    async def load_records(self) -> None:
        """Load the stored agents. Raises `SetupError` if one has open tasks and the name of a hosted agent."""
        await self.records.load_encryption_key()
        await self.records.sync()
        for name in self._hosted_names:
            try:
                await self.release_agent_name(name)
            except UnsupportedOperation as error:
                raise SetupError(f"Start without your agent {name} first, or rename it. {error}") from None

    async def close(self) -> None:
        """Stop all proxies. Their open tasks resume at the next start."""
        await asyncio.gather(*(agent.close() for agent in (*self.agents.values(), *self._removed_agents)))

    async def register_agent(self, options: ExternalAgentRequest) -> ExternalAgentResponse:
        """Discover the agent that `options` describes, and add it. Raises `ProtocolError` if that fails."""
        resources = self._resources
        if options.command:
            verify_command_token(options.command, resources.issuer, resources.settings)
        record, declared_name, warnings = await discover_agent(resources.http, options)
        async with self._lock:
            record.name = self._assign_name(record, declared_name)
            record.proxy_card = card = await self.create_agent(record).load_proxy_card()
            await self.close_removed_agents()
            await self._save_record(record)
        return ExternalAgentResponse(name=record.name, skills=[skill.id for skill in card.skills], warnings=warnings)

    async def remove_agent(self, name: str) -> None:
        """Remove an agent. Raises `AgentNotFound`, or `UnsupportedOperation` if it is a member or has open tasks."""
        async with self._lock:
            if not self._registry[name].registration.is_external:
                raise UnsupportedOperation(f"{name} is one of this network's own agents, not an external agent.")
            async with self.agents[name].require_idle(f"Agent {name} has open tasks."):
                await self._delete_record(name)
            await self.close_removed_agents()

    async def release_agent_name(self, name: str) -> None:
        """Rename the external agent `name`, if there is one, so that a member can use the name.

        Raises:
            UnsupportedOperation: The external agent has open tasks.
        """
        if name not in self.agents:
            return
        async with self._lock:
            if agent := self.agents.get(name):
                async with agent.require_idle(f"The external agent {name} cannot be renamed while it has open tasks."):
                    new_name = self._find_free_name(name[:MAX_NAME_LENGTH], first_suffix=2)
                    record = agent.record.model_copy(update={"name": new_name, "was_called": False})
                    record.proxy_card = self.create_agent(record).build_proxy_card()
                    await self._save_record(record)
                    logger.warning("The external agent %s is now %s, because a member has its name.", name, new_name)
                    await self._delete_record(name)
                await self.close_removed_agents()

    async def close_removed_agents(self) -> None:
        """Stop the proxies of the agents whose records have been deleted."""
        for agent in list(self._removed_agents):
            await agent.close()
            self._removed_agents = [other for other in self._removed_agents if other is not agent]

    def create_agent(self, record: ExternalAgentRecord) -> ExternalAgent:
        """Return an agent for `record`, without registering or starting it."""
        if record.options.openapi:
            return OpenApiExternalAgent(record, self._resources)
        return (McpExternalAgent if record.options.mcp else A2aExternalAgent)(record, self._resources)

    def _assign_name(self, record: ExternalAgentRecord, declared_name: str) -> str:
        """An agent that is registered again keeps its name."""
        requested_name = record.options.name
        for name, agent in self.agents.items():
            if _is_same_agent(agent.record, record) and requested_name in (None, name):
                return name
        if requested_name and self._is_name_taken(requested_name):
            raise UnsupportedOperation(
                f"The name {requested_name} is taken by an agent, or by a directory in the broker's --data. "
                "Use another --name."
            )
        return requested_name or self._find_free_name(slugify_name(declared_name))

    def _find_free_name(self, stem: str, first_suffix: int = 1) -> str:
        names = (f"{stem}-{suffix}" if suffix > 1 else stem for suffix in count(first_suffix))
        return next(filterfalse(self._is_name_taken, names))

    def _is_name_taken(self, name: str) -> bool:
        is_in_use = name in self._registry.agents or name in self.agents or name in self._hosted_names
        # An enrolled agent has a data directory, even if it has not registered yet.
        return is_in_use or (self._resources.settings.data / name).exists()

    async def _save_record(self, record: ExternalAgentRecord) -> None:
        def replace_record(stored: ExternalAgentRecord | None) -> ExternalAgentRecord:
            if stored and not _is_same_agent(stored, record):
                raise Unavailable(f"Another agent has just been registered as {record.name}. Retry the registration.")
            return record.model_copy(update={"was_called": bool(stored and stored.was_called)})

        await self.records.update_record(record.name, replace_record)

    async def _delete_record(self, name: str) -> None:
        """The agent's tasks are kept, so that their idempotency keys still apply if it is registered again."""
        await self.records.update_record(name, lambda _: None)

    def _apply_record(self, name: str, record: ExternalAgentRecord | None) -> None:
        if record is None or record.proxy_card is None:
            self._removed_agents.append(self.agents.pop(name))
            self._registry.set_external_agent(name, None)
            return
        if name in self.agents:
            self.agents[name].apply_record(record)
        else:
            self.agents[name] = self.create_agent(record)
        registration = Registration(address=_PLACEHOLDER_ADDRESS, card=record.proxy_card, is_external=True)
        self._registry.set_external_agent(name, registration, is_up=record.is_up, never_called=not record.was_called)


def _is_same_agent(left: ExternalAgentRecord, right: ExternalAgentRecord) -> bool:
    if left.source or right.source:
        return left.source == right.source
    if left.options.openapi or right.options.openapi:
        return get_service_identity(left) == get_service_identity(right)
    if left.options.mcp or right.options.mcp:
        left_identity, right_identity = (
            (options.mcp, options.url, options.command and (options.command.argv, options.command.working_directory))
            for options in (left.options, right.options)
        )
        return left_identity == right_identity
    if left.card_url or right.card_url:
        return left.card_url == right.card_url
    return (left.origin, left.document["name"]) == (right.origin, right.document["name"])
