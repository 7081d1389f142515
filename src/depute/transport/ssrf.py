"""Protects requests to caller-supplied URLs (webhooks and files) against server-side request forgery (SSRF)."""

import asyncio
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import aiohttp
import httpx

from depute.errors import DeputeError, Unreachable
from depute.protocol.errors import InvalidParams
from depute.transport.outbound import Route, get_user_agent
from depute.transport.proxies import ForwardProxy, ProxyScope, select_proxy
from depute.transport.urls import strip_url_secrets

_TIMEOUT_SECONDS = 15.0
_MAX_REDIRECTS = 5
_NAT64 = ip_network("64:ff9b::/96")


class SsrfPolicy:
    """Sends requests only to public addresses.

    Args:
        allowed_hosts: Comma-separated host names and CIDR networks that are allowed although they are private.
    """

    def __init__(self, allowed_hosts: str) -> None:
        self._allowed_hosts = {host.strip().lower() for host in allowed_hosts.split(",") if host.strip()}
        self._allowed_networks = []
        for host in self._allowed_hosts:
            with suppress(ValueError):
                self._allowed_networks.append(ip_network(host, strict=False))

    async def validate_url(self, url: str, field: str) -> None:
        """Validate `url` early. A name that does not resolve passes, because each request validates it again.

        Raises:
            InvalidParams: The URL is not HTTP or resolves to a forbidden address. The violation is named `field`.
        """
        with suppress(Unreachable):
            await self._resolve_addresses(_parse_url(url, field), field)

    @asynccontextmanager
    async def request(
        self, method: str, url: str, headers: Mapping[str, str] | None = None, body: bytes | None = None
    ) -> AsyncIterator[httpx.Response]:
        """Send a request and yield its streamed response.

        It connects, or asks the proxy to connect, to the validated address, so that a second DNS lookup cannot return
        another one. Only an allowed host name is resolved by the proxy.

        Raises:
            InvalidParams: The URL is not HTTP or resolves to a forbidden address.
            Unreachable: The host does not resolve, or the request failed.
        """
        target = _parse_url(url, "url")
        proxy = select_proxy(target, ProxyScope.PUBLIC_HOSTS)
        is_resolved_by_proxy = proxy and target.host in self._allowed_hosts
        hosts = [target.host] if is_resolved_by_proxy else await self._resolve_addresses(target, "url")
        headers = {"user-agent": get_user_agent(), **(headers or {})}
        headers |= {"host": target.netloc.decode(), "accept-encoding": "identity"}
        extensions = {"timeout": dict.fromkeys(("connect", "read"), _TIMEOUT_SECONDS)}
        for host in hosts:
            request = httpx.Request(
                method,
                target.copy_with(host=host),
                headers=headers,
                content=body,
                extensions={**extensions, "sni_hostname": target.raw_host.decode()},
            )
            async with _create_route(request.url, proxy) as route:
                try:
                    response = await route.handle_async_request(request)
                except Unreachable as error:
                    if error.sent or host == hosts[-1]:  # the path may be a credential too
                        text = str(error).replace(strip_url_secrets(request.url), target.host)
                        raise Unreachable(text, sent=error.sent) from None
                    continue
                try:
                    async with aclosing(response):
                        yield response
                except (httpx.HTTPError, aiohttp.ClientError) as error:
                    raise Unreachable(f"The request to {target.host} failed ({type(error).__name__}).") from error
                return

    async def stream_content(self, url: str, max_bytes: int) -> AsyncGenerator[bytes]:
        """Yield the content at `url`, validating each redirect as `request` does.

        Raises:
            DeputeError: The request failed, redirected too often, or returned more than `max_bytes`.
        """
        for _ in range(_MAX_REDIRECTS + 1):
            async with self.request("GET", url) as response:
                if response.has_redirect_location:
                    url = str(httpx.URL(url).join(response.headers["location"]))
                    continue
                if not response.is_success:
                    raise DeputeError(f"The file's host answered HTTP {response.status_code}.")
                byte_count = 0
                async for chunk in response.aiter_raw():
                    if (byte_count := byte_count + len(chunk)) > max_bytes:
                        raise DeputeError(f"The file is over the limit of {max_bytes} bytes.")
                    yield chunk
                return
        raise DeputeError(f"The file's URL redirects more than {_MAX_REDIRECTS} times.")

    async def _resolve_addresses(self, target: httpx.URL, field: str) -> list[str]:
        try:
            records = await asyncio.to_thread(
                socket.getaddrinfo, target.raw_host.decode(), None, type=socket.SOCK_STREAM
            )
        except ValueError:
            raise _build_invalid_url_error(field) from None
        except OSError:
            hint = " For the proxy to resolve it, the operator can list it in --allow-hosts."
            has_proxy = select_proxy(target, ProxyScope.PUBLIC_HOSTS)
            raise Unreachable(f"{target.host} does not resolve.{hint if has_proxy else ''}", sent=False) from None
        addresses = list(dict.fromkeys(str(record[4][0]) for record in records))
        if target.host not in self._allowed_hosts and not all(
            self._is_allowed(ip_address(address)) for address in addresses
        ):
            violation = (
                f"{target.host} is a private, loopback or link-local address; the operator can list it in --allow-hosts"
            )
            raise InvalidParams.from_violations("The URL is refused", {field: violation})
        return addresses

    def _is_allowed(self, address: IPv4Address | IPv6Address) -> bool:
        if isinstance(address, IPv6Address):  # NAT64, 6to4 and IPv4-mapped addresses embed an IPv4 address
            embedded = IPv4Address(int(address) & 0xFFFFFFFF) if address in _NAT64 else None
            address = address.ipv4_mapped or address.sixtofour or embedded or address
        is_public = address.is_global and not (address.is_multicast or address.is_reserved)
        return (is_public and not getattr(address, "is_site_local", False)) or any(
            address in network for network in self._allowed_networks
        )


def _parse_url(url: str, field: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, ValueError):
        target = httpx.URL(url)
        if target.scheme in ("http", "https") and target.host and 0 < (target.port or 80) < 65536:
            return target
    raise _build_invalid_url_error(field)


def _build_invalid_url_error(field: str) -> InvalidParams:
    return InvalidParams.from_violations("The URL is refused", {field: "It must be an http or https URL"})


def _create_route(pinned_url: httpx.URL, proxy: ForwardProxy | None) -> Route:
    """An allowed private address is reached directly, because it may be another host in the proxy's network."""
    return Route(pinned_url.scheme == "https", proxy and select_proxy(pinned_url, ProxyScope.PUBLIC_HOSTS))
