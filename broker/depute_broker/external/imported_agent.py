"""An agent that was imported from another network."""

from depute.broker_api import CredentialsTransport, FetchedCard, NetworkCall, fetch_card, select_binding
from depute.errors import DeputeError
from depute.protocol.base import Json
from depute.protocol.delegation import DELEGATION_URI, STORES_FILES_PARAMETER
from depute_broker.external.a2a_agent import A2aExternalAgent
from depute_broker.external.network_listing import ListedAgent, describe_foreign_url
from depute_broker.external.proxy_card import ProxyDefinition
from depute_broker.external.records import ExternalAgentRecord, ImportSource


class ImportedAgent(A2aExternalAgent):
    """Its card and its status come from its network's listing."""

    _depute_call_type = NetworkCall

    def _define_proxy(self) -> ProxyDefinition:
        definition = super()._define_proxy()
        if self.record.parse_card().get_extension_params(DELEGATION_URI) is not None:
            (definition.card.get_extension_params(DELEGATION_URI) or {})[STORES_FILES_PARAMETER] = True
        return definition

    async def check_health(self) -> Json:
        return {}


async def build_imported_record(
    credentials: CredentialsTransport, prefix: str, listed: ListedAgent, previous: ExternalAgentRecord | None
) -> ExternalAgentRecord:
    """Return the current record of `listed`, without a name and a proxy card.

    Raises:
        DeputeError: The card cannot be fetched, is unusable, or directs calls to an origin that is not allowed.
    """
    url, document, etag = listed.card_url, listed.document, None
    if document is None:
        _check_origin(credentials, url)
        cached = FetchedCard(url, previous.document, previous.etag) if previous and previous.card_url == url else None
        fetched = await fetch_card(credentials.http, url, await credentials.get_headers(url), cached)
        document, etag = fetched.document, fetched.etag
    if not isinstance(document, dict):
        raise DeputeError("Its card is not a JSON object.")
    record = ExternalAgentRecord(
        name="",
        options=credentials.options,
        origin=credentials.origin,
        document=credentials.redact(document),
        card_url=url,
        etag=etag,
        is_up=listed.is_up,
        source=ImportSource(prefix=prefix, key=listed.key),
    )
    if not (previous and (previous.document, previous.options) == (record.document, record.options)):
        _check_origin(credentials, select_binding(credentials.http, record.parse_card()).interface.url)
    return record


def _check_origin(credentials: CredentialsTransport, url: str) -> None:
    """SSRF protection: the operator has seen none of the URLs that a network lists later."""
    if not credentials.is_allowed_url(url):
        raise DeputeError(describe_foreign_url(url))
