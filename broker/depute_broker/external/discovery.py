"""Contacts an external agent that is being registered, and builds its record."""

from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from depute.broker_api import (
    CredentialsTransport,
    HttpClient,
    Issuer,
    NotFound,
    Verifier,
    discover_card,
    select_binding,
)
from depute.errors import DeputeError
from depute.integrations.mcp import load_mcp
from depute.protocol.card import AgentCard
from depute.protocol.card_reader import UnusableCard, parse_card
from depute.protocol.errors import Forbidden, InvalidRequest, Unauthenticated
from depute.protocol.external import ExternalAgentRequest, StdioCommand
from depute.settings import Settings
from depute_broker.external.mcp_agent import McpConnector
from depute_broker.external.openapi_agent import discover_rest_service
from depute_broker.external.records import ExternalAgentRecord


class CardNotFound(DeputeError):
    """The URL responds, but not with a card, so it may be a network. `NetworkManager` handles it."""


class DiscoveredAgent(NamedTuple):
    record: ExternalAgentRecord
    """Its name is not assigned yet."""
    declared_name: str
    warnings: list[str]


def verify_command_token(command: StdioCommand, issuer: Issuer, settings: Settings) -> None:
    """Raise `Forbidden` unless a holder of the issuer's key has authorized exactly this `command`.

    An approver's token is sent over the network, so it must not be sufficient to run a program on this host.
    """
    verifier = Verifier(issuer, [command.audience], settings)
    with suppress(Unauthenticated):
        # An agent signs its own tokens, so only a user's token is accepted.
        if verifier.verify_authorization(f"Bearer {command.authorization_token}").caller.kind == "person":
            return
    raise Forbidden("A command runs on the broker's machine, so register it there, with the broker's --data.")


async def discover_agent(http: HttpClient, options: ExternalAgentRequest) -> DiscoveredAgent:
    """Fetch the card, tools or operations of the agent in `options`. Raises `InvalidRequest`, redacted, on failure."""
    credentials = CredentialsTransport(http, options, options.url or "")
    try:
        if options.openapi:
            return DiscoveredAgent(*await discover_rest_service(http, options))
        return await (_discover_mcp_server if options.mcp else _discover_a2a_agent)(credentials)
    except CardNotFound:
        raise
    except DeputeError as error:
        # Always the same error type, so that the agent's 401 or 503 is not mistaken for the broker's.
        raise InvalidRequest(credentials.redact(str(error))) from None


async def _discover_mcp_server(credentials: CredentialsTransport) -> DiscoveredAgent:
    if credentials.options.client_id and not credentials.options.token_url:
        await load_mcp()
        from depute.integrations.mcp.oauth_discovery import discover_token_url

        # Only at registration, so that later metadata cannot redirect the secret.
        token_url = await discover_token_url(credentials.http, credentials.origin, credentials.is_allowed_url)
        credentials.set_token_url(token_url)
    connector = McpConnector(credentials)
    try:
        document = await connector.fetch_document()
    finally:
        await connector.close()
    return DiscoveredAgent(
        ExternalAgentRecord(name="", options=credentials.options, origin=credentials.origin, document=document),
        document["name"],
        [*credentials.oauth_client.warnings, *document.get("warnings", ())],
    )


async def _discover_a2a_agent(credentials: CredentialsTransport) -> DiscoveredAgent:
    url, card_url, etag = credentials.options.url, None, None
    if url:
        try:
            fetched = await discover_card(credentials.http, url, await credentials.get_headers(url))
            card, document, card_url, etag = fetched.parse(), fetched.document, fetched.url, fetched.etag
        except (NotFound, UnusableCard) as error:
            raise CardNotFound(credentials.redact(str(error))) from None
    else:
        card = parse_card(document := credentials.options.card)
        url = select_binding(credentials.http, card).interface.url
    credentials.origin = get_origin(url)
    credentials.apply_card_defaults(card)
    await credentials.get_headers(url)  # detects invalid OAuth client credentials at registration
    options = credentials.options.model_copy(update={"card": None if card_url else {}})
    record = ExternalAgentRecord(
        name="",
        options=options,
        origin=credentials.origin,
        document=credentials.redact(document),
        card_url=card_url,
        etag=etag,
    )
    card = record.parse_card()
    return DiscoveredAgent(record, card.name, _list_credential_warnings(credentials, card))


def _list_credential_warnings(credentials: CredentialsTransport, card: AgentCard) -> list[str]:
    options, endpoint = credentials.options, select_binding(credentials.http, card).interface.url
    if not (options.bearer or options.api_key or options.client_id):
        warning = "Its card requires credentials, but none were provided. Set --bearer, --api-key or --client-id."
        return [warning] if card.security_requirements else []
    if credentials.is_allowed_url(endpoint):
        return []
    origin = get_origin(endpoint)
    return [f"Its calls go to {origin} without credentials. To send them, add --allow-origin {origin}"]


def get_origin(url: str) -> str:
    """Return the scheme, host and port of `url`."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
