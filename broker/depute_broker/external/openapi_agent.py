"""An external agent that is a REST service. The operations of its OpenAPI document are the proxy's skills."""

import asyncio

from depute.broker_api import (
    Agent,
    CredentialsTransport,
    HttpClient,
    ServiceDescription,
    compile_service,
    create_operation_skills,
    fetch_document,
    load_service,
)
from depute.errors import DeputeError
from depute.protocol.base import Json
from depute.protocol.card import AgentCard
from depute.protocol.external import ExternalAgentRequest
from depute_broker.external.agent import ExternalAgent, logger
from depute_broker.external.proxy_card import ProxyDefinition
from depute_broker.external.records import ExternalAgentRecord

_REFRESH_WAIT_SECONDS = 5.0
"""A health check must end within 10 s. A later check collects the result of a longer refresh."""


async def discover_rest_service(
    http: HttpClient, options: ExternalAgentRequest
) -> tuple[ExternalAgentRecord, str, list[str]]:
    """Return the record of the service in `options`, its title and the warnings. Raises `DeputeError`."""
    service, options = await load_service(http, options)
    # Detects invalid OAuth client credentials at registration.
    await CredentialsTransport(http, options, service.base_url).get_headers(service.base_url)
    record = ExternalAgentRecord(name="", options=options, origin=service.base_url, document=service.to_dict())
    return record, service.title, service.warnings


def get_service_identity(record: ExternalAgentRecord) -> tuple[str, str] | None:
    """Return what stays equal when a REST service is registered again, or None for another kind of agent."""
    return (record.origin, record.document["title"]) if record.options.openapi else None


class OpenApiExternalAgent(ExternalAgent):
    """Its proxy sends one HTTP request for each task."""

    _refresh: asyncio.Task[Json] | None = None
    _refreshed_options: ExternalAgentRequest | None = None
    _rejected_digest = ""

    def _define_proxy(self) -> ProxyDefinition:
        service = ServiceDescription.model_validate(self.record.document)
        agent = Agent(self.record.name, service.description, version=service.version)
        agent.skills = create_operation_skills(agent.name, service, lambda _: self._credentials)
        return ProxyDefinition(agent.skills, agent.card())

    async def load_proxy_card(self) -> AgentCard:
        """Build the skills on a thread, since a thousand of them take a second."""
        while True:
            record = self.record
            definition = await asyncio.to_thread(self._define_proxy)
            if record is self.record:
                return self._install_definition(definition)

    async def check_health(self) -> Json:
        record = self.record
        if record.options.url and not self._refresh:
            self._refresh = asyncio.create_task(self._fetch_changes(record, record.options.url))
            self._refreshed_options = record.options
        is_up = await self._probe_service()
        if not (refresh := self._refresh) or not (await asyncio.wait([refresh], timeout=_REFRESH_WAIT_SECONDS))[0]:
            return {"is_up": is_up}
        self._refresh = None
        return {"is_up": is_up} | (refresh.result() if self._refreshed_options == record.options else {})

    async def close(self) -> None:
        if self._refresh:
            self._refresh.cancel()
        await super().close()

    async def _probe_service(self) -> bool:
        """Any response but a reverse proxy's error counts as healthy. The request has no credentials."""
        try:
            response = await self._resources.http.transport.open("HEAD", self.record.origin, {})
        except DeputeError:
            return False
        await response.aclose()
        return response.status_code not in (502, 503, 504)

    async def _fetch_changes(self, record: ExternalAgentRecord, url: str) -> Json:
        try:
            document = await fetch_document(self._resources.http, self._credentials, url, record.etag)
            if document is None or document.digest == self._rejected_digest:
                return {}
            if document.digest == record.document["digest"]:
                return {"etag": document.etag}
            self._rejected_digest = document.digest  # so that an unusable document is compiled only once
            service = (await compile_service(document, self._credentials)).service
        except DeputeError as error:
            self._log_check_failure(error)
            return {}
        self._rejected_digest = self._last_error = ""
        for warning in service.warnings:
            if warning not in record.document.get("warnings", ()):
                logger.warning("The document of %s has changed. %s", record.name, warning)
        return {"document": service.to_dict(), "etag": document.etag}
