"""Fetches and refreshes the signing keys of an OpenID Connect provider."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from depute.auth.oidc import OidcProvider, get_discovery_url
from depute.concurrency import run_periodically
from depute.errors import DeputeError
from depute.protocol.base import Json, Model
from depute.protocol.errors import parse_response
from depute.server.background import BackgroundLoops
from depute.settings import Settings, parse_oidc_url
from depute.transport.http import HttpClient
from depute.transport.limits import Limits

logger = logging.getLogger("depute.server")

_REFRESH_INTERVAL_SECONDS = 300.0
_RETRY_INTERVAL_SECONDS = 10.0
_FETCH_TIMEOUT_SECONDS = 5.0


class _DiscoveryDocument(Model):
    issuer: str
    jwks_uri: str


class _KeySet(Model):
    keys: list[Json]


@asynccontextmanager
async def open_oidc_provider(settings: Settings, loops: BackgroundLoops) -> AsyncIterator[OidcProvider | None]:
    """Yield the provider at `settings.oidc_issuer`, or None if that is unset, and add its key refresh to `loops`.

    A provider outage does not prevent startup, and the last fetched keys stay valid during one.
    """
    if not settings.oidc_issuer:
        yield None
        return
    provider, http = OidcProvider(settings.oidc_issuer, settings), HttpClient(Limits(reply_bytes=1024 * 1024))
    is_current = False

    async def refresh_keys() -> None:
        nonlocal is_current
        is_current = await _fetch_keys(provider, http)
        provider.refresh_requested.clear()  # this fetch also serves the requests that arrived during it

    def get_interval() -> float:
        return _REFRESH_INTERVAL_SECONDS if is_current else _RETRY_INTERVAL_SECONDS

    try:
        await refresh_keys()
        loops.add(
            "OIDC key refresh", partial(run_periodically, refresh_keys, get_interval, wakeup=provider.refresh_requested)
        )
        yield provider
    finally:
        await http.close()


async def _fetch_keys(provider: OidcProvider, http: HttpClient) -> bool:
    """Return whether the keys were fetched. A failure is logged."""
    try:
        async with asyncio.timeout(_FETCH_TIMEOUT_SECONDS):
            response = await http.request_json("GET", get_discovery_url(provider.issuer_url), {})
            discovery = parse_response(_DiscoveryDocument, response)
            if not provider.matches_issuer(discovery.issuer):
                raise ValueError(
                    f"Its discovery document has issuer={discovery.issuer[:200]!r}. Set --oidc-issuer to it."
                )
            provider.issuer_url = discovery.issuer
            response = await http.request_json("GET", parse_oidc_url(discovery.jwks_uri), {})
            provider.set_keys(parse_response(_KeySet, response).keys)
    except (DeputeError, TimeoutError, ValueError) as error:
        reason = str(error) or f"The request timed out after {_FETCH_TIMEOUT_SECONDS:g} s."
        logger.warning("The keys of OIDC provider %s were not fetched: %s", provider.issuer_url, reason)
        return False
    return True
