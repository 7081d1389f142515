"""The OAuth client credentials grant (RFC 6749, section 4.4), with resource indicators (RFC 8707)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args
from urllib.parse import urlsplit

from pydantic_core import from_json

from depute.errors import DeputeError, Unreachable
from depute.protocol.base import Json
from depute.protocol.errors import Unauthenticated
from depute.protocol.external import ExternalAgentRequest, TokenAuthMethod
from depute.transport.connections import Headers
from depute.transport.http import HttpClient

_MAX_RESPONSE_BYTES = 1024 * 1024
_RESOURCE_ERRORS = ("invalid_target", "invalid_resource", "invalid_request")
_AUTHENTICATION_ERRORS = ("invalid_client", "unauthorized_client", "invalid_request")


@dataclass(frozen=True)
class TokenResponse:
    """A response of the token endpoint."""

    status_code: int
    fields: Json

    @property
    def access_token(self) -> str:
        """The token, or "" if the response has none that a header can hold."""
        token = self.fields.get("access_token")
        return token if isinstance(token, str) and token.isascii() and token.isprintable() else ""

    @property
    def lifetime(self) -> float:
        """The token's lifetime in seconds, which is infinite if the server states none."""
        seconds = str(self.fields.get("expires_in"))
        return float(seconds) if seconds.replace(".", "", 1).isdecimal() else math.inf

    def describe_error(self) -> str:
        """Return the OAuth error code and its description."""
        code = self.fields.get("error") or f"HTTP {self.status_code} with no access_token"
        return f"{code}: {description}" if (description := self.fields.get("error_description")) else str(code)

    def rejects_resource(self, resource: str) -> bool:
        """Entra ID rejects the parameter with an error code, and Auth0 with `access_denied` and the resource's URL."""
        return self.fields.get("error") in _RESOURCE_ERRORS or resource in self.describe_error()

    def rejects_authentication(self) -> bool:
        """Whether another client authentication method could succeed."""
        return self.status_code == 401 or self.fields.get("error") in _AUTHENTICATION_ERRORS


class OAuthClient:
    """Requests access tokens, and remembers the authentication method and the resource that were accepted.

    Args:
        http: A client that adds no credentials of its own.
        redact: Removes secrets from an error message.

    Attributes:
        warnings: Says so if the last token was issued only after `resource` was omitted.
    """

    def __init__(self, http: HttpClient, redact: Callable[[str], Any]) -> None:
        self._http, self._redact = http, redact
        self._accepted: tuple[ExternalAgentRequest, str, str | None] | None = None
        self.warnings: list[str] = []

    async def request_token(self, options: ExternalAgentRequest) -> TokenResponse:
        """Return a response with a token. Every attempt goes to `options.token_url`, and follows no redirect.

        Raises:
            Unauthenticated: The server refused the client.
            Unreachable: The server is unavailable.
        """
        methods = [options.token_auth_method] if options.token_auth_method else list(get_args(TokenAuthMethod))
        resources = _list_resources(options)
        accepted, self._accepted = self._accepted, None
        if accepted and accepted[0] == options:
            methods, resources = [accepted[1]], [accepted[2]]
        errors = []
        for method in methods:
            for resource in resources:
                response = await self._send_request(options, method, resource)
                if response.access_token:
                    self._accepted = options, method, resource
                    self.warnings = _list_resource_warnings(options, resource)
                    return response
                errors.append(" ".join(self._redact(response.describe_error()).split())[:300])
                if not (resource and response.rejects_resource(resource)):
                    break
            if not response.rejects_authentication():
                break
        raise Unauthenticated(f"The OAuth server refused the client ({'; '.join(dict.fromkeys(errors))}).")

    async def _send_request(self, options: ExternalAgentRequest, method: str, resource: str | None) -> TokenResponse:
        # Imported here, since most processes have no OAuth client.
        from authlib.oauth2 import ClientAuth
        from authlib.oauth2.rfc6749.parameters import prepare_token_request

        form = prepare_token_request(
            "client_credentials",
            scope=" ".join(options.oauth_scopes),
            resource=resource,
            audience=options.oauth_audience,
        )
        headers: Headers = {"content-type": "application/x-www-form-urlencoded", "accept": "application/json"}
        client = ClientAuth(options.client_id, options.client_secret, method)
        url, request_headers, form = client.prepare("POST", options.token_url or "", dict(headers), form)
        headers = {name.lower(): value for name, value in request_headers.items()}
        try:
            response = await self._http.transport.open("POST", url, headers, form.encode())
            body = await self._http.read_body(response, _MAX_RESPONSE_BYTES)
        except DeputeError as error:
            raise Unreachable(f"Cannot obtain an OAuth token. {error}", sent=False) from None
        if response.status_code >= 500 or response.status_code == 429:
            raise Unreachable(f"The OAuth server returned HTTP {response.status_code}.", sent=False)
        try:
            return TokenResponse(response.status_code, dict(from_json(body)))
        except ValueError, TypeError:
            return TokenResponse(response.status_code, {})


def _list_resources(options: ExternalAgentRequest) -> list[str | None]:
    """Return the values of `resource` to try. MCP requires its server's URL, and other protocols define no default."""
    if options.oauth_resource or not (options.mcp and options.url):
        return [options.oauth_resource]
    url = urlsplit(options.url)  # the query is omitted, since it may hold a secret
    return [f"{url.scheme}://{url.netloc.lower()}{url.path}", None]


def _list_resource_warnings(options: ExternalAgentRequest, accepted_resource: str | None) -> list[str]:
    if (resource := _list_resources(options)[0]) == accepted_resource:
        return []
    return [
        f"The OAuth server rejected resource={resource}, so tokens are requested without it. "
        "If it expects another identifier, set --oauth-resource."
    ]
