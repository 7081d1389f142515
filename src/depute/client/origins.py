"""Handles cards whose URLs are not at the client's origin, as behind a reverse proxy that replaces `Host`."""

import httpx

from depute.client.access import ServerAccess
from depute.errors import Unreachable
from depute.protocol.directory import DirectoryEntry
from depute.protocol.errors import Unauthenticated
from depute.remote.directory import BrokerDirectory
from depute.transport.connections import Headers, HttpTransport, TransportWrapper
from depute.transport.multiplex.exchange import Exchange
from depute.transport.urls import is_same_origin, parse_cached_url, strip_url_secrets


class GatewayDirectory(BrokerDirectory):
    """Calls every agent through the gateway at the URL by which the client reached the broker."""

    def add_agent(self, listing: DirectoryEntry) -> None:
        urls = [interface.url for interface in listing.card.supported_interfaces]
        if not (listing.address or all(is_same_origin(url, self.url) for url in urls)):
            listing = listing.model_copy(update={"address": f"{self.url}/agents/{listing.name}"})
        super().add_agent(listing)


class OriginDiagnosingTransport(TransportWrapper):
    """Names the cause when a request fails at another origin than that of `access`."""

    def __init__(self, inner: HttpTransport, access: ServerAccess) -> None:
        super().__init__(inner)
        self._access = access

    async def open(
        self, method: str, url: str, headers: Headers, body: bytes | None = None, *, may_idle: bool = False
    ) -> httpx.Response:
        """See `HttpTransport.open`. Raises Unauthenticated for a 401 from an origin that was not sent the token."""
        try:
            response = await self._inner.open(method, url, headers, body, may_idle=may_idle)
        except Unreachable as error:
            if error.sent or is_same_origin(url, self._access.url):
                raise
            raise Unreachable(f"{error} {self._describe_mismatch(url)}", sent=False) from error
        if response.status_code == 401 and self._access.token and not is_same_origin(url, self._access.url):
            await response.aclose()
            raise Unauthenticated(f"The token is sent only to the origin of its URL. {self._describe_mismatch(url)}")
        return response

    async def open_exchange(self, url: str, headers: Headers, body: bytes, *, may_idle: bool) -> Exchange | None:
        """See `HttpTransport.open_exchange`. A failed handshake is repeated with `open`."""
        return await self._inner.open_exchange(url, headers, body, may_idle=may_idle)

    def _describe_mismatch(self, url: str) -> str:
        card_url, own_url = (strip_url_secrets(parse_cached_url(text)) for text in (url, self._access.url))
        return (
            f"The card at {own_url} gives another origin, {card_url}. Behind a reverse proxy, forward the Host and "
            f"X-Forwarded-Proto headers, or start the server with --public-url {own_url}. Otherwise use the card's URL."
        )
