"""Renders an agent card with the URLs through which the requester reaches the agent."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from fastapi import Request, Response
from pydantic_core import from_json, to_json
from starlette.requests import HTTPConnection

from depute.auth.card_signature import CardSigner
from depute.protocol.base import compute_digest, hash_text
from depute.protocol.card import AgentCard, AgentInterface
from depute.protocol.compat.v03_card import add_legacy_fields
from depute.protocol.errors import InvalidRequest
from depute.server.responses import JSON_MEDIA_TYPE

GrpcInterfaceLookup = Callable[[str], list[AgentInterface]]
"""Maps an agent's HTTP URL to its gRPC interfaces."""

_VARY = "Host, X-Forwarded-Host, X-Forwarded-Proto, X-Forwarded-Prefix"
_BASE_URL_PATTERN = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d{1,5})?(/[\w./~%@+-]*)?")


class RenderedCard(NamedTuple):
    """A serialized agent card and its ETag."""

    body: bytes
    etag: str


def get_base_url(request: HTTPConnection, public_url: str | None) -> str:
    """Return this application's URL as the caller sees it, without a trailing slash.

    X-Forwarded headers are trusted from any proxy, since a forged one affects only its sender.

    Raises:
        InvalidRequest: The headers do not form a valid URL.
    """
    if public_url:
        return public_url

    def get_forwarded_header(name: str) -> str:
        return request.headers.get(f"x-forwarded-{name}", "").partition(",")[0].strip()

    host = get_forwarded_header("host") or request.url.netloc
    prefix = f"/{get_forwarded_header('prefix').lstrip('/')}".rstrip("/")
    root_path = request.scope.get("root_path", "").rstrip("/")
    if not f"{root_path}/".startswith(f"{prefix}/"):  # `root_path` may already include the prefix
        root_path = prefix + root_path
    url = f"{get_forwarded_header('proto') or request.url.scheme}://{host}{root_path}"
    if not _BASE_URL_PATTERN.fullmatch(url):
        raise InvalidRequest("The Host and X-Forwarded headers do not form a valid URL.")
    return url.replace("://0.0.0.0", "://127.0.0.1").replace("://[::]", "://[::1]")


def render_card_for_request(
    request: HTTPConnection,
    card: AgentCard,
    signer: CardSigner,
    public_url: str | None,
    *,
    path: str = "",
    grpc: GrpcInterfaceLookup | None = None,
) -> RenderedCard:
    """Render `card` for the sender of `request`. `path` is the agent's path within this application.

    The card is signed only for `public_url` or the socket's own address. Signing a URL from a header would let an
    attacker obtain a signed card that points to the attacker's server.
    """
    url = get_base_url(request, public_url)
    return render_card(card, url + path, signer if public_url or url in _list_socket_urls(request) else None, grpc)


def render_card(card: AgentCard, url: str, signer: CardSigner | None, grpc: GrpcInterfaceLookup | None) -> RenderedCard:
    """Render `card` with its interfaces at `url`. Without a `signer` it is unsigned."""
    card = card.with_base_url(url)
    card.supported_interfaces += grpc(url) if grpc else []
    return _sign_and_serialize(card.to_json(), signer, signer.key_revision if signer else "")


def build_card_response(
    request: Request,
    card: AgentCard,
    signer: CardSigner,
    public_url: str | None,
    *,
    path: str = "",
    grpc: GrpcInterfaceLookup | None = None,
) -> Response:
    """Return the result of `render_card_for_request` as a cacheable response."""
    return build_cacheable_response(
        request, *render_card_for_request(request, card, signer, public_url, path=path, grpc=grpc)
    )


def build_jwks_response(request: Request, signer: CardSigner) -> Response:
    """Return the public keys of `signer` as a cacheable response."""
    body = to_json(signer.jwks)
    return build_cacheable_response(request, body, hash_text(body.decode()))


def _list_socket_urls(request: HTTPConnection) -> list[str]:
    host, port = request.scope.get("server") or ("", None)
    hosts = [f"[{host}]" if ":" in host else host, *(["localhost"] if host in ("127.0.0.1", "::1") else [])]
    suffix = ("" if port in (80, 443) else f":{port}") + request.scope.get("root_path", "").rstrip("/")
    return [f"{request.scope['scheme']}://{hostname}{suffix}" for hostname in hosts]


@lru_cache(maxsize=256)
def _sign_and_serialize(card: bytes, signer: CardSigner | None, _key_revision: str) -> RenderedCard:
    document = add_legacy_fields(from_json(card))
    # Signatures are not deterministic, so the ETag is a hash of the content and the keys.
    etag = compute_digest([card.decode(), signer and signer.jwks])
    return RenderedCard(to_json(signer.sign_card(document) if signer else document), etag)


def build_cacheable_response(request: Request, body: bytes, etag: str, media_type: str = JSON_MEDIA_TYPE) -> Response:
    """Return `body` with `etag`, or 304 if the request already has that version."""
    headers = {"etag": f'"{etag}"', "cache-control": "max-age=60", "vary": _VARY}
    if headers["etag"] in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(body, headers=headers, media_type=media_type)
