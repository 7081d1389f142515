"""The Agent Card, as in `a2a.proto` 1.0.1."""

from depute.protocol.base import Json, Model
from depute.protocol.requests import LEGACY_VERSION, VERSION

CARD_PATH = "/.well-known/agent-card.json"
LEGACY_CARD_PATH = "/.well-known/agent.json"
JSONRPC, HTTP_JSON, GRPC = "JSONRPC", "HTTP+JSON", "GRPC"
MULTIPLEX = "urn:depute:multiplex:v1"
"""Depute's custom binding: JSON-RPC calls that share a WebSocket."""
SCHEME_TYPES = {
    "apiKeySecurityScheme": "apiKey",
    "httpAuthSecurityScheme": "http",
    "oauth2SecurityScheme": "oauth2",
    "openIdConnectSecurityScheme": "openIdConnect",
    "mtlsSecurityScheme": "mutualTLS",
}
"""Maps the A2A 1.0 key of each security scheme to its `type` in 0.3."""


class AgentInterface(Model):
    """A URL at which an agent serves one protocol binding and version."""

    url: str
    protocol_binding: str
    protocol_version: str
    tenant: str | None = None


def build_interfaces(url: str) -> list[AgentInterface]:
    """Return the HTTP interfaces that a Depute server offers at the base `url`, in order of preference."""
    # The custom binding is last, for clients that take the first interface without reading its binding.
    kinds = (JSONRPC, VERSION), (HTTP_JSON, VERSION), (JSONRPC, LEGACY_VERSION), (MULTIPLEX, VERSION)
    return [AgentInterface(url=url, protocol_binding=binding, protocol_version=version) for binding, version in kinds]


class AgentExtension(Model):
    """A protocol extension that an agent declares, identified by its `uri`."""

    uri: str
    description: str | None = None
    required: bool | None = None
    params: Json | None = None


class AgentCapabilities(Model):
    """The optional A2A features and extensions that an agent supports."""

    streaming: bool | None = None
    push_notifications: bool | None = None
    extended_agent_card: bool | None = None
    extensions: list[AgentExtension] | None = None


class AgentSkill(Model):
    """A skill as an Agent Card describes it. Its schemas are in the card's schema extension."""

    id: str
    name: str
    description: str
    tags: list[str]
    examples: list[str] | None = None
    input_modes: list[str] | None = None
    output_modes: list[str] | None = None
    security_requirements: list[Json] | None = None


class AgentCard(Model):
    """The document that describes an agent: its identity, interfaces, skills and security requirements."""

    name: str
    description: str
    version: str
    supported_interfaces: list[AgentInterface]
    capabilities: AgentCapabilities
    default_input_modes: list[str]
    default_output_modes: list[str]
    skills: list[AgentSkill]
    provider: Json | None = None
    documentation_url: str | None = None
    icon_url: str | None = None
    security_schemes: dict[str, Json] | None = None
    security_requirements: list[Json] | None = None
    signatures: list[Json] | None = None

    def get_extension_params(self, uri: str) -> Json | None:
        """Return the parameters of the extension `uri`, or None if the card does not declare it."""
        for extension in self.capabilities.extensions or ():
            if extension.uri == uri:
                return extension.params or {}
        return None

    def has_binding(self, protocol_binding: str) -> bool:
        """Return whether any interface has this `protocol_binding`."""
        return any(interface.protocol_binding == protocol_binding for interface in self.supported_interfaces)

    def with_base_url(self, url: str) -> AgentCard:
        """Return a copy whose HTTP interfaces are at `url`, without gRPC interfaces or signatures."""
        http_interfaces = [interface for interface in self.supported_interfaces if interface.protocol_binding != GRPC]
        relocated = [interface.model_copy(update={"url": url}) for interface in http_interfaces]
        return self.model_copy(update={"supported_interfaces": relocated, "signatures": None})
