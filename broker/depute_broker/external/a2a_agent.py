"""An external agent that implements A2A."""

from functools import partial

from depute.broker_api import (
    TRANSIENT_ERRORS,
    AgentClient,
    AgentEndpoint,
    FetchedCard,
    ProxiedCall,
    create_a2a_proxy_skill,
    fetch_card,
    is_same_origin,
    select_binding,
)
from depute.errors import DeputeError
from depute.protocol.base import Json
from depute.protocol.card import AgentCard
from depute.protocol.directory import DirectoryEntry
from depute_broker.external.agent import ExternalAgent
from depute_broker.external.proxy_card import ProxyDefinition, define_proxy


class A2aExternalAgent(ExternalAgent):
    """Its proxy forwards each task to the A2A agent."""

    _endpoint: AgentEndpoint | None = None
    _depute_call_type = ProxiedCall
    """How calls are forwarded if the agent is a Depute agent."""

    def _define_proxy(self) -> ProxyDefinition:
        name, card, credentials = self.record.name, self.record.parse_card(), self._credentials
        entry = DirectoryEntry(name=name, card=card, up=True)
        if self._endpoint:
            self._endpoint.update(entry)
        else:
            self._endpoint = AgentEndpoint(credentials.http, entry)
        client = AgentClient(self._endpoint, credentials.get_headers)
        call_type = self._depute_call_type if client.is_depute_agent else ProxiedCall
        return define_proxy(
            name,
            card.description or card.name,
            card.version,
            list(self._endpoint.tools.values()),
            partial(create_a2a_proxy_skill, call_type, name, client, credentials.redact),
            requires_approval=self.record.options.gate,
        )

    async def check_health(self) -> Json:
        record, credentials = self.record, self._credentials
        try:
            if record.card_url is None:
                return {"is_up": await self._probe_origin()}
            cached = FetchedCard(record.card_url, record.document, record.etag)
            fetched = await fetch_card(credentials.http, cached.url, await credentials.get_headers(cached.url), cached)
            document = credentials.redact(fetched.document)
            if document != record.document:
                self._check_endpoint_change(record.model_copy(update={"document": document}).parse_card())
            self._last_error = ""
        except DeputeError as error:
            self._log_check_failure(error)
            return {"is_up": not isinstance(error, TRANSIENT_ERRORS)}
        return {"is_up": True, "document": document, "etag": fetched.etag}

    async def _probe_origin(self) -> bool:
        """Without a card URL, any response but a reverse proxy's error counts as healthy."""
        if self.record.origin.startswith("grpc"):
            return True
        response = await self._resources.http.transport.open("GET", self.record.origin, {})
        await response.aclose()
        return response.status_code not in (502, 503, 504)

    def _check_endpoint_change(self, new_card: AgentCard) -> None:
        """SSRF protection: reject an origin that the operator has not allowed. Any host may resolve to a private IP."""
        old_url, new_url = (
            select_binding(self._credentials.http, card).interface.url for card in (self.record.parse_card(), new_card)
        )
        if not (is_same_origin(old_url, new_url) or self._credentials.is_allowed_url(new_url)):
            raise DeputeError(f"It moves the endpoint to {new_url[:200]!r}. To accept that, register the agent again.")
