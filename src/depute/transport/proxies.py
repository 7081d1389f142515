"""Selects the forward proxy for a URL from HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.request import getproxies

import httpx

from depute.transport.connection_errors import ConnectionSetupFailed

_PRIVATE_NETWORKS = tuple(
    map(
        ip_network,
        ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "169.254.0.0/16", "fc00::/7", "fe80::/10"),
    )
)
_PRIVATE_SUFFIXES = (".internal", ".local", ".svc")
_DEFAULT_PORTS = {"http": 80, "https": 443}
_NO_PROXY_ENTRY = re.compile(
    r"(?:(?P<scheme>\w+)://)?(?:\[(?P<ipv6>.+)\]|\*?\.?(?P<host>[^:]+?)\.?)(?::(?P<port>\d+))?"
)


class ProxyScope(Enum):
    """The hosts to which the proxy variables apply."""

    ALL_HOSTS = auto()
    PUBLIC_HOSTS = auto()
    """For a network's own traffic. A container's name or a private address means nothing to the proxy."""
    NO_HOSTS = auto()
    """For a server that is known to run on this machine."""


@dataclass(frozen=True, slots=True)
class ForwardProxy:
    """A proxy's `url`, which may contain a password, and the environment `variable` that names it."""

    url: httpx.URL = field(repr=False)
    variable: str

    def __str__(self) -> str:
        return f"{self.url.scheme}://{self.url.netloc.decode()} ({self.variable})"


def select_proxy(url: httpx.URL, scope: ProxyScope = ProxyScope.ALL_HOSTS) -> ForwardProxy | None:
    """Return the proxy for the http or https `url`, or None to connect directly. Callers cache the result.

    Raises:
        ConnectionSetupFailed: The variable that applies is not an http or https URL.
    """
    host = url.raw_host.decode().lower().rstrip(".")
    if scope is ProxyScope.NO_HOSTS or (scope is ProxyScope.PUBLIC_HOSTS and _is_private_host(host)):
        return None
    variables = getproxies()
    key = url.scheme if variables.get(url.scheme) else "all"
    entries = variables.get("no", "").lower().replace(",", " ").split()
    if not (value := variables.get(key, "").strip()) or any(_matches_entry(entry, url, host) for entry in entries):
        return None
    try:
        proxy_url = httpx.URL(value if "://" in value else f"http://{value}")
    except httpx.InvalidURL:
        proxy_url = httpx.URL()
    is_supported = proxy_url.scheme in _DEFAULT_PORTS and proxy_url.host and 0 < (proxy_url.port or 80) < 65536
    # A proxy on another machine cannot reach this machine's loopback interface.
    if _is_loopback_host(host) and not (is_supported and _is_loopback_host(proxy_url.host)):
        return None
    variable = f"{key.upper()}_PROXY"
    if not is_supported:  # the value may contain a password, so it is not shown
        raise ConnectionSetupFailed(
            f"Cannot connect to {host}: {variable} must have the form http://[USER:PASSWORD@]HOST:PORT or "
            f"https://..., and SOCKS is not supported. Correct it, or add {host} to NO_PROXY."
        )
    return ForwardProxy(proxy_url, variable)


def _matches_entry(entry: str, url: httpx.URL, host: str) -> bool:
    """Apply one NO_PROXY entry. Domains and CIDR networks match as in curl, and a port or scheme as in httpx."""
    if entry == "*":
        return True
    if match := _NO_PROXY_ENTRY.fullmatch(entry):  # a bare IPv6 address does not match
        port = url.port or _DEFAULT_PORTS.get(url.scheme)
        if match["scheme"] not in (None, "all", url.scheme) or (match["port"] and int(match["port"]) != port):
            return False
        entry = match["ipv6"] or match["host"]
    if (address := _parse_address(host)) is None:
        return host == entry or host.endswith(f".{entry}")
    try:
        return address in ip_network(entry, strict=False)
    except ValueError:
        return False


def _parse_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


def _is_loopback_host(host: str) -> bool:
    if (address := _parse_address(host)) is None:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def _is_private_host(host: str) -> bool:
    if _is_loopback_host(host):
        return True
    if (address := _parse_address(host)) is None:
        return "." not in host or host.endswith(_PRIVATE_SUFFIXES)
    return any(address in network for network in _PRIVATE_NETWORKS)
