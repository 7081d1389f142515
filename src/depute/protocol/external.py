"""The request that registers an external agent or an MCP server with a broker, and its response."""

import re
from functools import partial
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from depute.options import parse_url
from depute.protocol.base import Json, Model, compute_digest
from depute.protocol.delegation import AGENT_NAME_PATTERN
from depute.protocol.models import Base64


def validate_url(value: str, *, allows_query: bool = True) -> str:
    """Return `value` without a trailing slash. Raises ValueError unless it is an HTTP URL without credentials."""
    if "?" in value and not allows_query:
        raise ValueError("a base URL must not have a query string")
    if "@" in urlsplit(value.strip()).netloc:
        raise ValueError("a URL must not contain a user name or password; pass credentials separately")
    return parse_url(value)


def _validate_header_value(value: str) -> str:
    if not (value.isascii() and value.strip().isprintable() and value.strip()):
        raise ValueError("it is empty, or contains a line break or a character that is not printable ASCII")
    return value.strip()


def _validate_api_key_location(value: str) -> str:
    if not re.fullmatch(r"(header|query|cookie):[A-Za-z0-9_.$~-]{1,128}", value):
        raise ValueError("write the location as header:NAME, query:NAME or cookie:NAME")
    return value


def _validate_basic_credentials(value: str) -> str:
    if ":" not in value or not value.strip().isprintable():
        raise ValueError("write it as USER:PASSWORD on one line")
    return value.strip()


Url = Annotated[str, Field(max_length=8192), AfterValidator(validate_url)]
BaseUrl = Annotated[str, Field(max_length=8192), AfterValidator(partial(validate_url, allows_query=False))]
Secret = Annotated[str, Field(max_length=8192), AfterValidator(_validate_header_value)]
FieldName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
ApiKeyLocation = Annotated[str, AfterValidator(_validate_api_key_location)]
TokenAuthMethod = Literal["client_secret_basic", "client_secret_post"]


class StdioCommand(Model):
    """The command that starts an MCP server on stdio."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    argv: Annotated[list[str], Field(min_length=1, alias="words")]
    working_directory: Annotated[str, Field(alias="folder")]
    env: dict[FieldName, str] = Field(default={})
    secrets: dict[FieldName, str] = Field(default={}, repr=False)
    """Additional environment variables, whose values are redacted from the program's output."""
    authorization_token: str = Field(default="", repr=False, alias="warrant")
    """A token for `audience`. It proves that a holder of the issuer's key authorized this command."""

    @property
    def audience(self) -> str:
        """The token audience that identifies exactly this command, directory and environment."""
        return f"command:{compute_digest([self.argv, self.working_directory, self.env, self.secrets])}"


class OpenApiOptions(Model):
    """What makes an external agent of a REST service. A pattern is matched as the guide to OpenAPI describes."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    document: Base64 | None = Field(default=None, repr=False)
    """The gzip-compressed JSON or YAML, unless the request has the document's `url`."""
    base_url: BaseUrl | None = None
    """It replaces the document's servers."""
    server_variables: dict[str, str] = Field(default={})
    include: list[str] = Field(default=[])
    """The patterns of the operations that become skills. The default is all."""
    exclude: list[str] = Field(default=[])
    ungated: list[str] = Field(default=[])
    """The patterns of the consequential operations that require no approval."""
    timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 60.0
    """The seconds that one request may take."""


class ExternalAgentRequest(Model):
    """A request to register an external agent, an MCP server or a REST service."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    url: Url | None = None
    """The URL of the agent or of its card."""
    card: Json | None = None
    """The card itself, instead of `url`. It is stored unchanged."""
    mcp: bool = False
    """Whether it is an MCP server, served at `url` or started by `command`."""
    command: StdioCommand | None = None
    openapi: OpenApiOptions | None = None
    """Set if it is a REST service. `url` is then that of its OpenAPI document."""
    trust_annotations: bool = False
    """Whether tools that the MCP server annotates as read-only are treated as pure."""
    name: Annotated[str, Field(pattern=f"^{AGENT_NAME_PATTERN}$")] | None = None
    prefix: Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*(-[a-z0-9_]+)*$", max_length=32)] | None = None
    """For a network: its agents are named `PREFIX-NAME`. It makes `url` a network even if that has a card."""
    gate: bool = False
    """Whether every skill that is not declared pure requires approval."""
    signing_keys: Json | None = None
    """A JSON Web Key Set, of which one key must have signed the card."""
    allow_origins: list[Url] = Field(default=[])
    """The origins, besides the agent's own, to which credentials may be sent."""

    bearer: Secret | None = Field(default=None, repr=False)
    api_key: Secret | None = Field(default=None, repr=False)
    api_key_header: FieldName | None = None
    api_key_query: FieldName | None = None
    basic: Annotated[str, Field(max_length=8192), AfterValidator(_validate_basic_credentials)] | None = Field(
        default=None, repr=False
    )
    """`USER:PASSWORD`, for HTTP basic authentication."""
    credentials: dict[ApiKeyLocation, Secret] = Field(default={}, repr=False)
    """API keys by location, such as `cookie:session`."""
    client_id: Secret | None = None
    client_secret: Secret | None = Field(default=None, repr=False)
    token_url: Url | None = None
    oauth_scopes: list[Secret] = Field(default=[])
    oauth_resource: Secret | None = None
    """The token request's `resource`. An MCP server's default is its URL."""
    oauth_audience: Secret | None = None
    token_auth_method: TokenAuthMethod | None = None
    """How the client secret is sent. By default, both methods are tried in order."""

    def list_api_keys(self) -> list[tuple[str, str, str]]:
        """Return the location, the name and the value of each API key whose location is known."""
        keys = [
            (location, name, value) for key, value in self.credentials.items() for location, name in [key.split(":")]
        ]
        names = {"header": self.api_key_header, "query": self.api_key_query}
        return keys + [(location, name, self.api_key) for location, name in names.items() if name and self.api_key]

    @model_validator(mode="after")
    def _check_field_combinations(self) -> Self:
        conflicts = {
            "give either a URL or a card": (self.url is None) == (self.card is None) and not (self.mcp or self.openapi),
            "give either the URL of an OpenAPI document or the document": self.openapi
            and (self.url is None) == (self.openapi.document is None),
            "`openapi` cannot be combined with `mcp`, `card`, `prefix` or `signing_keys`": self.openapi
            and (self.mcp or self.card is not None or self.prefix or self.signing_keys),
            "`basic` and `credentials` apply only to a REST service": (self.basic or self.credentials)
            and not self.openapi,
            "give basic credentials or a token, not both": self.basic and (self.bearer or self.client_id),
            "a cookie's value cannot contain `;`": any(
                key.startswith("cookie:") and ";" in value for key, value in self.credentials.items()
            ),
            "give either a URL or a command": (self.url is None) == (self.command is None) and self.mcp,
            "`command` and `trust_annotations` apply only to an MCP server": (self.command or self.trust_annotations)
            and not self.mcp,
            "`prefix` applies only to a network's URL": self.prefix and (self.mcp or self.url is None),
            "an MCP server has no card": self.mcp and (self.card is not None or self.signing_keys),
            "an MCP server's API key needs its header": self.mcp and self.api_key and not self.api_key_header,
            "a command takes credentials as variables": self.command
            and (self.bearer or self.api_key or self.client_id),
            "give a bearer token or an OAuth client, not both": self.bearer and self.client_id,
            "an OAuth client needs both its id and its secret": bool(self.client_id) != bool(self.client_secret),
            "a token URL or scope needs an OAuth client": (self.token_url or self.oauth_scopes) and not self.client_id,
            "an OAuth resource, audience or authentication method needs an OAuth client": not self.client_id
            and (self.oauth_resource or self.oauth_audience or self.token_auth_method),
            "an API key goes in a header or in the query, not both": self.api_key_header and self.api_key_query,
            "the API key itself is missing": (self.api_key_header or self.api_key_query) and not self.api_key,
        }
        if messages := [text for text, applies in conflicts.items() if applies]:
            raise ValueError("; ".join(messages))
        return self


class ExternalAgentResponse(Model):
    """The name and the skills under which an external agent was registered."""

    name: str
    skills: list[str]
    warnings: list[str]
    agents: list[str] | None = None
    """For a network, the names of its imported agents. `name` is then the prefix, and `skills` is empty."""
