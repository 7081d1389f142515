"""Finds an MCP server's OAuth token endpoint from its metadata (RFC 9728) and its issuer's (RFC 8414)."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import httpx2
from mcp.client.auth import utils

from depute.errors import DeputeError
from depute.protocol.base import Model
from depute.protocol.errors import parse_response
from depute.transport.http import HttpClient

_TIMEOUT_SECONDS = 10.0
_PING = b'{"jsonrpc":"2.0","id":1,"method":"ping"}'
_PING_HEADERS = {"content-type": "application/json", "accept": "application/json, text/event-stream"}


class _ResourceMetadata(Model):
    authorization_servers: list[str]


class _IssuerMetadata(Model):
    issuer: str
    token_endpoint: str


async def discover_token_url(http: HttpClient, server_url: str, is_allowed_url: Callable[[str], bool]) -> str:
    """Return the token endpoint for the MCP server at `server_url`. No credentials are sent.

    The server chooses the URLs in its metadata, so only those that `is_allowed_url` accepts are requested or returned.

    Raises:
        DeputeError: The metadata is missing, or names an origin that is not allowed.
    """
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            return await _find_token_url(http, server_url, is_allowed_url)
    except TimeoutError:
        raise DeputeError(f"OAuth discovery timed out after {_TIMEOUT_SECONDS:g} s. Set --token-url.") from None
    except ValueError as error:
        raise DeputeError(f"The OAuth metadata has an invalid URL ({error}). Set --token-url.") from None


async def _find_token_url(http: HttpClient, server_url: str, is_allowed_url: Callable[[str], bool]) -> str:
    async def fetch_metadata[T: Model](model: type[T], urls: list[str]) -> T | None:
        for url in filter(is_allowed_url, urls):
            with suppress(DeputeError):
                return parse_response(model, await http.request_json("GET", url, {}))
        return None

    response = await http.transport.open("POST", server_url, _PING_HEADERS, _PING)
    await response.aclose()
    challenge = httpx2.Response(response.status_code, headers=response.headers.raw)
    metadata_url = utils.extract_resource_metadata_from_www_auth(challenge)
    resource = await fetch_metadata(
        _ResourceMetadata, utils.build_protected_resource_metadata_discovery_urls(metadata_url, server_url)
    )
    if not (resource and resource.authorization_servers):
        raise DeputeError("The MCP server publishes no authorization server. Set --token-url.")
    if not (issuer_url := next(filter(is_allowed_url, resource.authorization_servers), None)):
        raise DeputeError(
            f"The MCP server names the authorization server {resource.authorization_servers[0][:200]!r}. "
            "If that server issued the client secret, confirm it with --token-url or --allow-origin."
        )
    issuer = await fetch_metadata(
        _IssuerMetadata, utils.build_oauth_authorization_server_metadata_discovery_urls(issuer_url, server_url)
    )
    if not (issuer and utils.issuers_match(issuer.issuer, issuer_url)):
        raise DeputeError(f"No metadata was found for the issuer {issuer_url[:200]!r}. Set --token-url.")
    if not is_allowed_url(issuer.token_endpoint):
        raise DeputeError(
            f"The metadata would send the secret to {issuer.token_endpoint[:200]!r}. Confirm that with --token-url."
        )
    return issuer.token_endpoint
