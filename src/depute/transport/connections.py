"""The `HttpTransport` interface, the connection pool that implements it, and the base class for wrappers."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Protocol

import aiohttp
import httpx

from depute.protocol.errors import InvalidAgentResponse, InvalidRequest
from depute.transport.connection_errors import to_unreachable_error
from depute.transport.limits import Limits
from depute.transport.multiplex.client import MultiplexClient
from depute.transport.multiplex.exchange import Exchange
from depute.transport.multiplex.in_process import InProcessServer
from depute.transport.outbound import OutboundTransport, get_user_agent
from depute.transport.proxies import ProxyScope
from depute.transport.urls import parse_cached_url

Headers = Mapping[str, str]

_VALID_HEADER_TEXT = re.compile(r"[\t -~]*")


class HttpTransport(Protocol):
    """Sends HTTP requests. Wrappers add credentials, load balancing or timeouts to a `ConnectionPool`."""

    grpc_channels: dict[str, Any]
    """The open gRPC channels by URL. `close` closes them too."""
    proxy_scope: ProxyScope

    async def open(
        self, method: str, url: str, headers: Headers, body: bytes | None = None, *, may_idle: bool = False
    ) -> httpx.Response:
        """Send a request and return the response with its body unread.

        Redirects are not followed, so credentials never leave their origin. `may_idle` disables the read timeout.
        With the header `connection: close`, the request gets a new connection, and is never repeated after its loss.

        Raises:
            Unreachable: The connection failed. Its `sent` is false if the request was certainly not delivered.
            InvalidRequest: A header contains an invalid character.
            InvalidAgentResponse: `url` is invalid.
        """

    async def open_exchange(self, url: str, headers: Headers, body: bytes, *, may_idle: bool) -> Exchange | None:
        """Send a JSON-RPC request over the multiplexed binding, and return once its response begins.

        Returns:
            None if the request was certainly not executed, so that the caller must send it with `open`.

        Raises:
            Unreachable: The connection was lost after the request was sent.
        """

    async def renew_credentials(self, url: str, rejected_headers: Headers) -> Headers | None:
        """Return the headers with which to repeat a request to `url` that was unauthenticated, or None if there are
        none.
        """

    async def close(self) -> None:
        """Close all connections."""


class ConnectionPool:
    """The `HttpTransport` that owns the connections.

    Args:
        limits: Provides the connection timeout and the read timeout.
        httpx_transport: Replaces the network for every URL scheme, for example with an ASGI application.
        in_process: A server on the same event loop, whose agents are called without a socket.
        proxy_scope: The hosts to which the proxy variables apply.
    """

    def __init__(
        self,
        limits: Limits,
        httpx_transport: httpx.AsyncBaseTransport | None = None,
        in_process: InProcessServer | None = None,
        proxy_scope: ProxyScope = ProxyScope.ALL_HOSTS,
    ) -> None:
        self.proxy_scope = proxy_scope
        self._in_process = in_process
        self._multiplex = None if httpx_transport else MultiplexClient(limits.connect, proxy_scope)
        self.grpc_channels: dict[str, Any] = {}
        self._limits = limits
        self._outbound = OutboundTransport(proxy_scope)
        """Its routes are called directly, because `httpx.AsyncClient` would halve the throughput."""
        self._single_use_outbound = OutboundTransport(proxy_scope, is_single_use=True)
        self._httpx_transport = httpx_transport

    async def open(
        self, method: str, url: str, headers: Headers, body: bytes | None = None, *, may_idle: bool = False
    ) -> httpx.Response:
        """See `HttpTransport.open`."""
        read_timeout = None if may_idle else self._limits.idle
        exchange = self._in_process and self._in_process.start_exchange(method, url, headers, body or b"", read_timeout)
        if exchange and await exchange.wait_for_head():
            return exchange.create_response()
        timeout = {"connect": self._limits.connect, "read": read_timeout}
        try:
            target = parse_cached_url(url)
        except httpx.InvalidURL as error:
            raise InvalidAgentResponse(f"The agent's URL is not valid: {error}") from None
        # Passing the body as `content` makes httpx rebuild the headers, which costs 10% of a call.
        request = httpx.Request(method, target, stream=httpx.ByteStream(body or b""), extensions={"timeout": timeout})
        request.headers = _build_request_headers(target.netloc, *headers.items())
        request.read()
        outbound = self._single_use_outbound if headers.get("connection") == "close" else self._outbound
        try:
            return await (self._httpx_transport or outbound.get_route(target)).handle_async_request(request)
        except (httpx.TransportError, aiohttp.ClientError) as error:
            raise to_unreachable_error(request, error) from error

    async def open_exchange(self, url: str, headers: Headers, body: bytes, *, may_idle: bool) -> Exchange | None:
        """See `HttpTransport.open_exchange`."""
        read_timeout = None if may_idle else self._limits.idle
        exchange = self._in_process and self._in_process.start_exchange("POST", url, headers, body, read_timeout)
        if not exchange and self._multiplex:
            exchange = await self._multiplex.start_exchange(url, headers, body, read_timeout)
        return exchange if exchange and await exchange.wait_for_head() else None

    async def renew_credentials(self, url: str, rejected_headers: Headers) -> Headers | None:
        """Return None: the pool has no credentials."""
        return None

    async def close(self) -> None:
        """Close all HTTP connections, WebSockets and gRPC channels."""
        if self._multiplex:
            await self._multiplex.close()
        await (self._httpx_transport or self._outbound).aclose()
        await self._single_use_outbound.aclose()
        while self.grpc_channels:
            await self.grpc_channels.popitem()[1].close()


class TransportWrapper:
    """An `HttpTransport` that forwards requests to `inner`. Subclasses override the calls that they change."""

    def __init__(self, inner: HttpTransport) -> None:
        self.grpc_channels, self.proxy_scope = inner.grpc_channels, inner.proxy_scope
        self._inner = inner

    async def open(
        self, method: str, url: str, headers: Headers, body: bytes | None = None, *, may_idle: bool = False
    ) -> httpx.Response:
        """See `HttpTransport.open`."""
        return await self._inner.open(method, url, headers, body, may_idle=may_idle)

    async def open_exchange(self, url: str, headers: Headers, body: bytes, *, may_idle: bool) -> Exchange | None:
        """Return None, so that no request bypasses a subclass's `open`."""
        return None

    async def renew_credentials(self, url: str, rejected_headers: Headers) -> Headers | None:
        """See `HttpTransport.renew_credentials`."""
        return await self._inner.renew_credentials(url, rejected_headers)

    async def close(self) -> None:
        """Close the inner transport, which other wrappers may share."""
        await self._inner.close()


@lru_cache(maxsize=1024)
def _build_request_headers(host: bytes, *pairs: tuple[str, str]) -> httpx.Headers:
    """Return headers that are shared between requests and must not be mutated. The transport adds Content-Length."""
    for name, value in pairs:
        if not _VALID_HEADER_TEXT.fullmatch(name + value):  # the value may be a credential, so it is not shown
            raise InvalidRequest(f"The header {name!r} contains a line break or a character that is invalid in HTTP.")
    headers = httpx.Headers({**dict(pairs), "accept-encoding": "identity", "host": host.decode()})
    headers.setdefault("user-agent", get_user_agent())
    return headers
