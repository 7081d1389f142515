"""What every outbound HTTP request shares: the User-Agent, the trusted CAs and the forward proxy.

`HttpClient` uses this module. Code that needs an `httpx.AsyncClient` calls `create_httpx_client`.
"""

import os
import ssl
from functools import cache
from importlib.metadata import version
from typing import Any

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport

from depute.errors import SetupError
from depute.transport.connection_errors import detect_proxy_failure, to_unreachable_error
from depute.transport.proxies import ForwardProxy, ProxyScope, select_proxy

_KEEPALIVE_SECONDS = 4
"""Idle connections expire before uvicorn's keep-alive timeout of 5 s, so a request never races with the close."""
_MAX_CACHED_ORIGINS = 4096


@cache
def get_user_agent() -> str:
    """Return the value of the User-Agent header."""
    return f"depute/{version('depute')}"


@cache
def get_tls_context() -> ssl.SSLContext:
    """Return the shared TLS context. It is cached, because loading the CA certificates takes 17 ms.

    It trusts the CAs in SSL_CERT_FILE or SSL_CERT_DIR, or else those of certifi and of the operating system.

    Raises:
        SetupError: The CA certificates cannot be read.
    """
    try:
        context = httpx.create_ssl_context()
    except OSError as error:
        raise SetupError(f"Cannot read the CA certificates ({error.strerror}). Check SSL_CERT_FILE.") from None
    if not (os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")):
        context.load_default_certs()
    return context


def create_httpx_client(**options: Any) -> httpx.AsyncClient:
    """Return a client on an `OutboundTransport`. `options` are those of `httpx.AsyncClient`."""
    client = httpx.AsyncClient(transport=OutboundTransport(), trust_env=False, **options)
    client.headers["user-agent"] = get_user_agent()
    return client


class OutboundTransport(httpx.AsyncBaseTransport):
    """Sends each request directly, or through the proxy that the environment names for its origin within `scope`.

    A failed request raises `Unreachable`, whose `sent` is false if it was certainly not delivered. With
    `is_single_use`, a request is sent at most once, on a connection that the server cannot be closing as idle.
    """

    def __init__(self, scope: ProxyScope = ProxyScope.ALL_HOSTS, *, is_single_use: bool = False) -> None:
        self._scope, self._is_single_use = scope, is_single_use
        self._routes: dict[tuple[bool, ForwardProxy | None], Route] = {}
        self._routes_by_origin: dict[tuple[str, bytes], Route] = {}

    def get_route(self, url: httpx.URL) -> Route:
        """Return the route to the origin of `url`. The environment is read once for each origin."""
        if (route := self._routes_by_origin.get(origin := (url.scheme, url.netloc))) is None:
            if len(self._routes_by_origin) >= _MAX_CACHED_ORIGINS:
                self._routes_by_origin.clear()
            key = url.scheme != "http", select_proxy(url, self._scope)
            if key not in self._routes:
                self._routes[key] = Route(*key, is_single_use=self._is_single_use)
            route = self._routes_by_origin[origin] = self._routes[key]
        return route

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        return await self.get_route(request.url).handle_async_request(request)

    async def aclose(self) -> None:
        for route in list(self._routes.values()):
            await route.aclose()


class Route(httpx.AsyncBaseTransport):
    """The connections that use TLS, or do not, and that pass through `proxy`, or through none."""

    def __init__(self, uses_tls: bool, proxy: ForwardProxy | None, *, is_single_use: bool = False) -> None:
        self._proxy_name = str(proxy) if proxy else None
        self._is_forwarded = bool(proxy) and not uses_tls
        # Plain HTTP gets a context without CA certificates, which avoids loading them.
        needs_certificates = uses_tls or (proxy and proxy.url.scheme == "https")
        context = get_tls_context() if needs_certificates else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

        def create_session() -> aiohttp.ClientSession:
            reuse: dict[str, Any] = (
                {"force_close": True} if is_single_use else {"keepalive_timeout": _KEEPALIVE_SECONDS}
            )
            return aiohttp.ClientSession(
                connector=(_ProxyConnector if proxy else aiohttp.TCPConnector)(ssl=context, limit=0, **reuse),
                cookie_jar=aiohttp.DummyCookieJar(),
                middlewares=(_prevent_resend,) if is_single_use else (),
            )

        self._transport = AiohttpTransport(
            context,
            limits=httpx.Limits(max_connections=None, keepalive_expiry=_KEEPALIVE_SECONDS),
            proxy=httpx.Proxy(proxy.url, headers={"user-agent": get_user_agent()}) if proxy else None,
            client=create_session if proxy or is_single_use else None,
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if request.url.userinfo and "authorization" in request.headers:  # aiohttp rejects the combination
            request.url = request.url.copy_with(userinfo=b"")
        try:
            response = await self._transport.handle_async_request(request)
        except (httpx.TransportError, aiohttp.ClientError) as error:
            # aiohttp's error for a proxy holds the request's headers, and thereby the proxy's password.
            raise to_unreachable_error(request, error, self._proxy_name) from None if self._proxy_name else error
        if self._is_forwarded and (failure := detect_proxy_failure(request, response, str(self._proxy_name))):
            await response.aclose()
            raise failure
        return response

    async def aclose(self) -> None:
        await self._transport.aclose()


async def _prevent_resend(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """aiohttp repeats a PUT or a DELETE after these two errors, although the server may have executed it."""
    try:
        return await send(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise aiohttp.ClientConnectionError(type(error).__name__) from error


class _ProxyConnector(aiohttp.TCPConnector):
    """Reports a proxy that drops or garbles a CONNECT as a failure to connect, since the request was not sent."""

    async def connect(self, req: aiohttp.ClientRequest, *args: Any, **options: Any) -> Any:
        try:
            return await super().connect(req, *args, **options)
        except aiohttp.ClientConnectorError, aiohttp.ClientHttpProxyError, TimeoutError:
            raise
        except (aiohttp.ClientError, OSError) as error:
            raise aiohttp.ClientConnectorError(req.connection_key, ConnectionError()) from error
