"""URL parsing, origin comparison and redaction."""

from functools import lru_cache

import httpx

parse_cached_url = lru_cache(maxsize=1024)(httpx.URL)


@lru_cache(maxsize=1024)
def is_same_origin(url: str, other_url: str) -> bool:
    """Return whether credentials for one URL may be sent to the other. An invalid URL matches nothing.

    gRPC uses a separate port, so between gRPC and HTTP only the host is compared. Credentials for an HTTPS origin
    are never sent without TLS.
    """
    try:
        first, second = sorted((parse_cached_url(url), parse_cached_url(other_url)), key=lambda parsed: parsed.scheme)
    except httpx.InvalidURL:
        return False
    if (first.scheme, second.scheme) in (("grpc", "http"), ("grpcs", "http"), ("grpcs", "https")):
        return first.host == second.host
    return (first.scheme, first.host, first.port) == (second.scheme, second.host, second.port)


def get_redacted_url(request: httpx.Request) -> str:
    """Return the URL of `request` without its query and user information, for use in messages."""
    return strip_url_secrets(request.url)


def strip_url_secrets(url: httpx.URL) -> str:
    """Return `url` without its query and user information, either of which may contain a credential."""
    return str(url.copy_with(query=None, userinfo=b""))
