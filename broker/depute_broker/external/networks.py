"""Imports the agents of other networks under a prefix, and follows their changes."""

import asyncio
import ipaddress
import logging
from contextlib import AsyncExitStack, suppress
from functools import cached_property
from typing import NamedTuple
from urllib.parse import urlsplit

from depute.broker_api import TRANSIENT_ERRORS, CredentialsTransport, NotFound
from depute.errors import DeputeError
from depute.protocol.card import AgentCard
from depute.protocol.delegation import DELEGATION_URI, PARTITION_PARAMETER
from depute.protocol.errors import InvalidRequest, Unavailable, UnsupportedOperation
from depute.protocol.external import ExternalAgentRequest, ExternalAgentResponse
from depute.protocol.names import MAX_NAME_LENGTH, slugify_name
from depute_broker.external.agent import ExternalAgent
from depute_broker.external.discovery import CardNotFound, get_origin
from depute_broker.external.imported_agent import ImportedAgent, build_imported_record
from depute_broker.external.manager import ExternalAgentManager
from depute_broker.external.network_listing import ListedAgent, Listing, discover_listing, fetch_listing
from depute_broker.external.records import ExternalAgentRecord

logger = logging.getLogger("depute_broker.external")

_KEY_PREFIX = "network:"
"""A network's record is stored with those of the agents, so a replica never sees an agent before its network."""
_MAX_CONCURRENT_FETCHES = 16
_LISTING_TIMEOUT_SECONDS, _CARD_TIMEOUT_SECONDS = 30.0, 10.0
_GENERIC_HOST_LABELS = {"a2a", "agent", "agents", "api", "broker", "depute", "localhost", "www"}
_FALLBACK_PREFIX = "remote"
_MAX_DERIVED_PREFIX_LENGTH = 24


class _Network(NamedTuple):
    record: ExternalAgentRecord
    """Its `card_url` is the URL of the listing."""
    credentials: CredentialsTransport
    logged_warnings: set[str]


class NetworkManager(ExternalAgentManager):
    """Manages whole networks in addition to single external agents. Any replica may synchronize a network."""

    @cached_property
    def _networks(self) -> dict[str, _Network]:
        return {}

    async def register_agent(self, options: ExternalAgentRequest) -> ExternalAgentResponse:
        """Add an agent, or the network at a URL that has no card. Raises `ProtocolError` if that fails."""
        card_error = None
        if options.prefix is None:
            try:
                return await super().register_agent(options)
            except CardNotFound as error:
                card_error = error
        url = options.url or ""
        credentials = CredentialsTransport(self._resources.http, options, get_origin(url))
        try:
            listing = await discover_listing(credentials, url)
        except DeputeError as error:
            raise InvalidRequest(credentials.redact(_describe_discovery_failure(url, card_error, error))) from None
        return await self._register_network(credentials, listing)

    async def remove_agent(self, name: str) -> None:
        """Remove an agent, or the network with the prefix `name`. The exceptions are those of the base class."""
        if (agent := self.agents.get(name)) and (source := agent.record.source):
            raise UnsupportedOperation(f"{name} is imported with its network. Unregister {source.prefix} instead.")
        if name not in self._networks:
            return await super().remove_agent(name)
        async with self._lock:
            agents = self._list_imported_agents(name)
            async with AsyncExitStack() as stack:
                for agent in agents:
                    await stack.enter_async_context(agent.require_idle(f"Agent {agent.record.name} has open tasks."))
                for key in (_KEY_PREFIX + name, *(agent.record.name for agent in agents)):
                    await self._delete_record(key)
            return await self.close_removed_agents()

    def create_agent(self, record: ExternalAgentRecord) -> ExternalAgent:
        return ImportedAgent(record, self._resources) if record.source else super().create_agent(record)

    async def sync_networks(self) -> None:
        """Apply each network's current listing, and remove the agents that outlived their network's removal."""
        results = await asyncio.gather(*map(self._sync_network, list(self._networks)), return_exceptions=True)
        for error in filter(None, results):
            if not isinstance(error, Unavailable):  # only the type, because the message may contain credentials
                logger.error("The synchronization of a network raised %s", type(error).__name__)
        async with self._lock:
            for agent in list(self.agents.values()):
                if agent.record.source and agent.record.source.prefix not in self._networks:
                    await self._remove_unlisted_agent(agent)

    async def _register_network(self, credentials: CredentialsTransport, listing: Listing) -> ExternalAgentResponse:
        options = credentials.options
        _check_network_options(options)
        async with self._lock:
            prefix = self._assign_prefix(options, listing.url)
            record = ExternalAgentRecord(
                name=_KEY_PREFIX + prefix, options=options, origin=credentials.origin, document={}, card_url=listing.url
            )
            await self._save_record(record)
        warnings = await self._apply_listing(prefix, credentials, listing)
        records = sorted((agent.record for agent in self._list_imported_agents(prefix)), key=lambda item: item.name)
        warnings += _list_card_warnings(options, {record.name: record.parse_card() for record in records})
        return ExternalAgentResponse(
            name=prefix, skills=[], agents=[record.name for record in records], warnings=warnings
        )

    def _assign_prefix(self, options: ExternalAgentRequest, listing_url: str) -> str:
        """A network that is registered again keeps its prefix."""
        for prefix, network in self._networks.items():
            if network.record.card_url == listing_url and options.prefix in (None, prefix):
                return prefix
        if options.prefix in self._networks or options.prefix in self.agents:
            raise UnsupportedOperation(
                f"The prefix {options.prefix} is taken by another network or an external agent. Use another --prefix."
            )
        return options.prefix or self._find_free_name(derive_prefix(listing_url))

    async def _sync_network(self, prefix: str) -> None:
        if (network := self._networks.get(prefix)) is None:
            return
        credentials = network.credentials
        try:
            async with asyncio.timeout(_LISTING_TIMEOUT_SECONDS):
                listing = await fetch_listing(credentials, network.record.card_url or "")
        except (DeputeError, TimeoutError) as error:
            warnings = [credentials.redact(f"Its agents are listed as down: {str(error) or 'it did not respond.'}")]
            for agent in self._list_imported_agents(prefix):
                await self._mark_down(agent.record)
        else:
            warnings = await self._apply_listing(prefix, credentials, listing)
        for warning in warnings:
            if warning not in network.logged_warnings:
                logger.warning("Network %s: %s", prefix, warning)
        network.logged_warnings.clear()
        network.logged_warnings.update(warnings)

    async def _apply_listing(self, prefix: str, credentials: CredentialsTransport, listing: Listing) -> list[str]:
        """Add, update and remove the agents of one network, and return the warnings."""
        semaphore, warnings = asyncio.Semaphore(_MAX_CONCURRENT_FETCHES), list(listing.warnings)
        previous_records = self._get_records_by_key(prefix)

        async def read_record(listed: ListedAgent) -> ExternalAgentRecord | None:
            previous = previous_records.get(listed.key)
            try:
                async with semaphore, asyncio.timeout(_CARD_TIMEOUT_SECONDS):
                    return await build_imported_record(credentials, prefix, listed, previous)
            except (DeputeError, TimeoutError) as error:
                outcome = "keeps its previous card" if previous else "is not imported"
                warnings.append(f"{listed.key[:200]} {outcome}: {str(error) or 'its card did not arrive in time.'}")
                is_up = listed.is_up and not isinstance(error, (TimeoutError, *TRANSIENT_ERRORS))
                return previous and previous.model_copy(update={"options": credentials.options, "is_up": is_up})

        records = await asyncio.gather(*map(read_record, listing.agents))
        async with self._lock:
            network = self._networks.get(prefix)
            if network is None or network.record.options != credentials.options:  # it was changed during the fetches
                return []
            listed_keys = {listed.key for listed in listing.agents}
            for agent in self._list_imported_agents(prefix):
                if agent.record.source and agent.record.source.key not in listed_keys:
                    await self._remove_unlisted_agent(agent)
            await self.close_removed_agents()
            current_records = self._get_records_by_key(prefix)
            new_records = []
            for listed, record in zip(listing.agents, records, strict=True):
                if record and (current := current_records.get(listed.key)):
                    await self._update_agent(current, record)
                elif record:
                    name = slugify_name(f"{prefix}-{listed.name or record.parse_card().name}")
                    new_records.append(record.model_copy(update={"name": name}))
            # The conflicting names come last, so that a numbered name takes no other agent's own.
            for record in sorted(new_records, key=lambda record: self._is_name_taken(record.name)):
                warnings += await self._add_agent(record)
        return [credentials.redact(warning) for warning in warnings]

    async def _add_agent(self, record: ExternalAgentRecord) -> list[str]:
        if record.source is None or record.source.key in self._get_records_by_key(record.source.prefix):
            return []  # another replica has just added it
        preferred_name, record.name = record.name, self._find_free_name(record.name[:MAX_NAME_LENGTH])
        try:
            record.proxy_card = self.create_agent(record).build_proxy_card()
        except DeputeError as error:
            return [f"{record.source.key[:200]} is not imported: {error}"]
        await self._save_record(record)
        return [] if record.name == preferred_name else [f"{preferred_name} is taken, so the import is {record.name}."]

    async def _update_agent(self, current: ExternalAgentRecord, record: ExternalAgentRecord) -> None:
        fields = ("options", "document", "card_url", "etag", "is_up")
        changes = {name: value for name in fields if (value := getattr(record, name)) != getattr(current, name)}
        if changes.keys() & {"options", "document"}:
            try:
                changes["proxy_card"] = self.create_agent(current.model_copy(update=changes)).build_proxy_card()
            except DeputeError:  # such as a previous card that a new signing key has not signed
                return await self._mark_down(current)
        return await self.records.update_fields(current, changes) if changes else None

    async def _remove_unlisted_agent(self, agent: ExternalAgent) -> None:
        """An agent stays, as down, while it has open tasks or unknown outcomes, which must remain readable."""
        try:
            async with agent.require_idle(""):
                if agent.proxy and await agent.proxy.engine.count_unknown_outcomes():
                    raise UnsupportedOperation(f"Agent {agent.record.name} has unknown outcomes.")
                await self._delete_record(agent.record.name)
        except UnsupportedOperation:
            await self._mark_down(agent.record)

    async def _mark_down(self, record: ExternalAgentRecord) -> None:
        if record.is_up:
            await self.records.update_fields(record, {"is_up": False})

    def _list_imported_agents(self, prefix: str) -> list[ExternalAgent]:
        return [agent for agent in self.agents.values() if agent.record.source and agent.record.source.prefix == prefix]

    def _get_records_by_key(self, prefix: str) -> dict[str, ExternalAgentRecord]:
        records = (agent.record for agent in self._list_imported_agents(prefix))
        return {record.source.key: record for record in records if record.source}

    def _is_name_taken(self, name: str) -> bool:
        return name in self._networks or super()._is_name_taken(name)

    def _apply_record(self, name: str, record: ExternalAgentRecord | None) -> None:
        if not name.startswith(_KEY_PREFIX):
            super()._apply_record(name, record)
        elif record:
            credentials = CredentialsTransport(self._resources.http, record.options, record.origin)
            self._networks[name.removeprefix(_KEY_PREFIX)] = _Network(record, credentials, set())
        else:
            del self._networks[name.removeprefix(_KEY_PREFIX)]


def derive_prefix(url: str) -> str:
    """Return the first distinctive label of the host of `url`, such as `acme` for `agents.acme.com`."""
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        ipaddress.ip_address(host)
        return _FALLBACK_PREFIX
    labels = (label for label in host.split(".")[:-1] or [host] if label not in _GENERIC_HOST_LABELS)
    return slugify_name(next(labels, _FALLBACK_PREFIX))[:_MAX_DERIVED_PREFIX_LENGTH].rstrip("-")


def _describe_discovery_failure(url: str, card_error: CardNotFound | None, listing_error: DeputeError) -> str:
    if card_error and urlsplit(url).path.endswith(".json"):  # one document, which is meant as a card or as a catalog
        return str(card_error if isinstance(listing_error, NotFound) else listing_error)
    return f"{card_error or ''} {listing_error}".strip()


def _check_network_options(options: ExternalAgentRequest) -> None:
    """A network has no card that could declare where a secret goes."""
    if options.name:
        raise InvalidRequest(f"{options.url} is a network, so name={options.name!r} does not apply. Use --prefix.")
    if options.api_key and not (options.api_key_header or options.api_key_query):
        raise InvalidRequest("A network's API key needs its location. Set --api-key-header or --api-key-query.")
    if options.client_id and not options.token_url:
        raise InvalidRequest("A network's OAuth client needs its token endpoint. Set --token-url.")


def _list_card_warnings(options: ExternalAgentRequest, cards: dict[str, AgentCard]) -> list[str]:
    warnings = []
    has_credentials = options.bearer or options.api_key or options.client_id
    if not has_credentials and any(card.security_requirements for card in cards.values()):
        warnings.append("Its agents require credentials, but none were provided. Register it again with --bearer.")
    if outdated_names := [
        name
        for name, card in cards.items()
        if (params := card.get_extension_params(DELEGATION_URI)) is not None and not params.get(PARTITION_PARAMETER)
    ]:
        warnings.append(
            f"These agents run Depute 0.1.0, so all your callers share one runtime.store in each: "
            f"{', '.join(outdated_names)}."
        )
    return warnings
