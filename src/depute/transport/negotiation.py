"""Selects the binding through which an agent is called."""

from importlib.util import find_spec
from urllib.parse import urlsplit

from depute.errors import SetupError
from depute.protocol.card import GRPC, HTTP_JSON, JSONRPC, MULTIPLEX, AgentCard, AgentInterface
from depute.protocol.errors import InvalidAgentResponse, VersionNotSupported
from depute.protocol.requests import LEGACY_VERSION, VERSION, strip_patch_version
from depute.transport.bindings import (
    Binding,
    JsonRpcBinding,
    LegacyJsonRpcBinding,
    LegacyRestBinding,
    MultiplexBinding,
    RestBinding,
)
from depute.transport.http import HttpClient

_HTTP_BINDINGS: dict[tuple[str, str], type[Binding]] = {
    (JSONRPC, VERSION): JsonRpcBinding,
    (HTTP_JSON, VERSION): RestBinding,
    (JSONRPC, LEGACY_VERSION): LegacyJsonRpcBinding,
    (HTTP_JSON, LEGACY_VERSION): LegacyRestBinding,
    (JSONRPC, "0.2"): LegacyJsonRpcBinding,
}
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


def select_binding(http: HttpClient, card: AgentCard) -> Binding:
    """Return a binding on `http` for the first supported interface of `card`, preferring A2A 1.0.

    Raises:
        VersionNotSupported: The card has no supported interface.
        SetupError: The card offers only gRPC, and the `grpc` extra is not installed.
        InvalidAgentResponse: The card's gRPC address is invalid.
    """
    lacks_grpc = False
    for interface in sorted(
        card.supported_interfaces, key=lambda candidate: strip_patch_version(candidate.protocol_version) != VERSION
    ):
        kind = interface.protocol_binding, strip_patch_version(interface.protocol_version)
        if kind == (JSONRPC, VERSION) and any(
            other.protocol_binding == MULTIPLEX and other.url == interface.url for other in card.supported_interfaces
        ):
            return MultiplexBinding(http, interface)
        if binding := _HTTP_BINDINGS.get(kind):
            return binding(http, interface)
        if kind == (GRPC, VERSION) and not (lacks_grpc := not (find_spec("grpc") and find_spec("a2a"))):
            from depute.transport.grpc import GrpcBinding

            return GrpcBinding(http, interface.model_copy(update={"url": _build_grpc_url(interface, card)}))
    if lacks_grpc:
        raise SetupError(f"{card.name} supports only gRPC. Install the extra: pip install 'depute[grpc]'")
    offered = ", ".join(
        f"{candidate.protocol_binding} {candidate.protocol_version}" for candidate in card.supported_interfaces
    )
    supported = ", ".join(map(" ".join, [*_HTTP_BINDINGS, (GRPC, VERSION)]))
    raise VersionNotSupported(f"{card.name} offers {offered or 'no interface'}; Depute supports {supported}.")


def _build_grpc_url(interface: AgentInterface, card: AgentCard) -> str:
    """Return `grpc://HOST:PORT`, or `grpcs://HOST:PORT` for TLS.

    An address without a scheme uses TLS, unless it is loopback or the card has a plain HTTP interface on its
    host.
    """
    try:
        address = urlsplit(interface.url if "://" in interface.url else f"//{interface.url}")
        plaintext_hosts = [
            urlsplit(candidate.url).hostname
            for candidate in card.supported_interfaces
            if candidate.url[:7] == "http://"
        ]
        host, port = address.hostname, address.port
    except ValueError:
        host = None
    if not host:
        raise InvalidAgentResponse(
            f"The card of {card.name} gives {interface.url!r} for gRPC, which is not a valid address."
        )
    is_plaintext = (
        address.scheme in ("http", "grpc") if address.scheme else host in (*_LOOPBACK_HOSTS, *plaintext_hosts)
    )
    host = f"[{host}]" if ":" in host else host
    return f"grpc://{host}:{port or 80}" if is_plaintext else f"grpcs://{host}:{port or 443}"
