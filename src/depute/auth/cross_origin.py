"""CSRF and DNS rebinding protection for anonymous requests and the MCP endpoint."""

import ipaddress
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import urlsplit

from depute.protocol.errors import ContentTypeNotSupported, Forbidden
from depute.settings import Settings

_PRIVATE_DOMAIN_SUFFIXES = (".localhost", ".internal", ".cluster.local")


def reject_cross_origin_request(headers: Mapping[str, str], settings: Settings) -> None:
    """Check the `headers` of an anonymous request. Only headers that a web page cannot omit or forge are read.

    Raises:
        Forbidden: `Host` is not a name of this server, or the request comes from another origin.
        ContentTypeNotSupported: The body is `text/plain`, as which an HTML form can submit JSON.
    """
    host, origin = headers.get("host", ""), headers.get("origin", "")
    if not _is_allowed_host(host, settings.host, settings.public_url):
        raise Forbidden(
            f"The Host header {host[:100]!r} is not allowed in an anonymous request. "
            "Send a token, or start the server with that URL as --public-url."
        )
    if not is_allowed_origin(headers, settings):
        raise Forbidden(f"A cross-origin request (Origin: {origin[:100]!r}) cannot be anonymous. Send a token.")
    if (fetch_site := headers.get("sec-fetch-site", "none")) not in ("none", "same-origin"):
        raise Forbidden(
            f"A cross-origin request (Sec-Fetch-Site: {fetch_site[:100]!r}) cannot be anonymous. Send a token."
        )
    if headers.get("content-type", "").lstrip().lower().startswith("text/plain"):
        raise ContentTypeNotSupported(
            "An anonymous request cannot have `Content-Type: text/plain`. Send `Content-Type: application/json`."
        )


def is_allowed_origin(headers: Mapping[str, str], settings: Settings) -> bool:
    """Return whether the `Origin` in `headers` is absent, or is this server under a name that cannot be rebound."""
    host, origin = headers.get("host", ""), headers.get("origin")
    if origin is None or (settings.public_url and f"{settings.public_url}/".startswith(f"{origin}/")):
        return True
    is_same_host = origin in (f"http://{host}", f"https://{host}")
    return is_same_host and _is_allowed_host(host, settings.host, settings.public_url)


@lru_cache(maxsize=256)
def _is_allowed_host(host: str, listen_host: str, public_url: str | None) -> bool:
    """Allow the configured names, IP addresses and private names: DNS rebinding needs a name in the public DNS."""
    try:
        hostname = urlsplit(f"//{host}").hostname or ""
        if hostname in (listen_host.lower(), urlsplit(public_url or "").hostname):
            return True
        is_private_name = "." not in hostname or hostname.endswith(_PRIVATE_DOMAIN_SUFFIXES)
        return is_private_name or bool(ipaddress.ip_address(hostname))
    except ValueError:
        return False
