"""An external agent's credentials: attaching them to requests to allowed origins, OAuth, and redaction."""

import asyncio
import base64
import re
import time
from typing import Any
from urllib.parse import quote, quote_plus, unquote_plus

import httpx
from pydantic_core import from_json, to_json

from depute.protocol.base import Json, Model
from depute.protocol.card import GRPC, AgentCard
from depute.protocol.errors import InvalidParams, parse_params
from depute.protocol.external import ExternalAgentRequest
from depute.transport.connections import Headers, TransportWrapper
from depute.transport.http import HttpClient
from depute.transport.oauth import OAuthClient
from depute.transport.urls import is_same_origin

_REDACTED = "[redacted]"
_MIN_SECRET_LENGTH = 6
"""A shorter secret would match too much ordinary text to be redacted."""
_JSON_STRING_OR_NUMBER = re.compile(r'"(?:[^"\\]++|\\.)*+"|-?[0-9][0-9.eE+-]*')
_RENEWAL_FRACTION = 0.8
"""The fraction of an access token's lifetime after which it is renewed."""


class CredentialsTransport(TransportWrapper):
    """Adds one external agent's credentials to requests on the shared connections of `http`."""

    def __init__(self, http: HttpClient, options: ExternalAgentRequest, origin: str) -> None:
        super().__init__(http.transport)
        self.http = HttpClient(http.limits, self)
        """The client that sends requests with these credentials."""
        self.oauth_client = OAuthClient(http, self.redact)
        self._token = self._previous_token = ""
        self._token_lock = asyncio.Lock()
        self.set_credentials(options, origin)

    def set_credentials(self, options: ExternalAgentRequest, origin: str) -> None:
        """Use the credentials in `options` for requests to `origin`, and expire the cached access token."""
        self.options, self.origin, self._renew_at = options, origin, 0.0

    def is_allowed_url(self, url: str) -> bool:
        """Return whether credentials may be sent to `url`."""
        return any(is_same_origin(url, origin) for origin in (self.origin, *self.options.allow_origins))

    async def get_headers(self, url: str) -> Headers:
        """Return the credential headers for `url`. Raises `DeputeError` if no access token can be obtained."""
        options, headers = self.options, {}
        if self.is_allowed_url(url):
            if token := options.bearer or (options.token_url and await self._get_access_token()):
                headers["authorization"] = f"Bearer {token}"
            elif options.basic:
                headers["authorization"] = f"Basic {_encode_basic_credentials(options.basic)}"
            api_keys = options.list_api_keys()
            headers |= {name.lower(): value for location, name, value in api_keys if location == "header"}
            if cookies := [f"{name}={value}" for location, name, value in api_keys if location == "cookie"]:
                headers["cookie"] = "; ".join(cookies)
        return headers

    async def open(
        self, method: str, url: str, headers: Headers, body: bytes | None = None, *, may_idle: bool = False
    ) -> httpx.Response:
        parameters = {name: value for location, name, value in self.options.list_api_keys() if location == "query"}
        if parameters and self.is_allowed_url(url):
            url = _set_query_parameters(url, parameters)
        response = await super().open(method, url, headers, body, may_idle=may_idle)
        if response.status_code == 401 and self._can_renew(headers):
            await response.aclose()
            response = await super().open(
                method, url, await self.renew_credentials(url, headers) or headers, body, may_idle=may_idle
            )
        return response

    async def renew_credentials(self, url: str, rejected_headers: Headers) -> Headers | None:
        """Return headers with a new access token, or None without OAuth. A rejected request is safe to repeat."""
        if not self._can_renew(rejected_headers):
            return None
        if rejected_headers["authorization"] == f"Bearer {self._token}":
            self._renew_at = 0.0
        return {**rejected_headers, **await self.get_headers(url)}

    def _can_renew(self, rejected_headers: Headers) -> bool:
        return bool(self.options.token_url) and "authorization" in rejected_headers

    def redact(self, value: Any) -> Any:
        """Return the JSON value or model `value` with every secret replaced by a placeholder."""
        options = self.options
        configured = (options.bearer, options.api_key, options.client_secret, self._token, self._previous_token)
        candidates = [
            *configured,
            *options.credentials.values(),
            *(options.command.secrets.values() if options.command else ()),
        ]
        if options.basic:  # if the password is empty or a placeholder such as `x`, the user name is the secret
            user, _, password = options.basic.partition(":")
            candidates += [_encode_basic_credentials(options.basic), password if len(password) > 1 else user]
        secrets = [secret for secret in candidates if secret and len(secret) >= _MIN_SECRET_LENGTH]
        if not secrets:
            return value
        text = (value.to_json() if isinstance(value, Model) else to_json(value)).decode()
        encodings = (
            encoded
            for secret in secrets
            for encoded in (to_json(secret).decode()[1:-1], quote_plus(secret), quote(secret))
        )
        if not (occurring := [encoded for encoded in encodings if encoded in text]):
            return value

        def redact_token(match: re.Match[str]) -> str:
            if not (token := match[0]).startswith('"'):  # an amount may contain the digits of a secret
                return f'"{_REDACTED}"' if token in occurring else token
            for encoded in occurring:
                token = token.replace(encoded, _REDACTED)
            return token

        redacted = _JSON_STRING_OR_NUMBER.sub(redact_token, text)
        return value.model_validate_json(redacted) if isinstance(value, Model) else from_json(redacted)

    async def _get_access_token(self) -> str:
        async with self._token_lock:
            if time.monotonic() >= self._renew_at:
                requested_at, response = time.monotonic(), await self.oauth_client.request_token(self.options)
                self._previous_token, self._token = self._token, response.access_token
                self._renew_at = requested_at + response.lifetime * _RENEWAL_FRACTION
            return self._token

    def set_token_url(self, url: str) -> None:
        """Use `url` as the token endpoint. Raises `InvalidParams` if it is not a valid URL."""
        self.options = _replace_option(self.options, "token_url", url)

    def apply_card_defaults(self, card: AgentCard) -> None:
        """Fill in the API key's location and the token URL from `card`, unless the operator has set them.

        This is done only at registration, so that a later card cannot redirect a secret.

        Raises:
            InvalidParams: The card does not declare them, or its token URL has an origin that is not allowed.
        """
        options = self.options
        if options.api_key and not (options.api_key_header or options.api_key_query):
            scheme = _find_security_scheme(card, "apiKeySecurityScheme")
            if (location := str(scheme.get("location")).lower()) not in ("header", "query"):
                raise _build_option_error(
                    "api_key",
                    "The card does not declare the API key's location. Set --api-key-header or --api-key-query",
                )
            options = _replace_option(options, f"api_key_{location}", scheme.get("name"))
        if options.client_id and not options.token_url:
            url: Any = _find_security_scheme(card, "oauth2SecurityScheme")
            for key in ("flows", "clientCredentials", "tokenUrl"):
                url = url.get(key) if isinstance(url, dict) else None
            if not isinstance(url, str):
                raise _build_option_error("token_url", "The card declares no client credentials flow. Set --token-url")
            options = _replace_option(options, "token_url", url)
            if not self.is_allowed_url(url):
                raise _build_option_error(
                    "token_url", f"The card would send the secret to {url}. Confirm that with --token-url"
                )
        bindings = {interface.protocol_binding for interface in card.supported_interfaces}
        if options.api_key_query and bindings == {GRPC}:
            raise _build_option_error(
                "api_key_query", "The agent supports only gRPC, which has no query string. Set --api-key-header"
            )
        self.options = options


def _encode_basic_credentials(user_and_password: str) -> str:
    return base64.b64encode(user_and_password.encode()).decode()


def _set_query_parameters(url: str, parameters: dict[str, str]) -> str:
    """The other parameters keep their encoding, in which a literal comma differs from `%2C`."""
    target, _, query = url.partition("#")[0].partition("?")
    pairs = [pair for pair in query.split("&") if pair and unquote_plus(pair.partition("=")[0]) not in parameters]
    pairs += [f"{name}={quote_plus(value)}" for name, value in parameters.items()]
    return f"{target}?{'&'.join(pairs)}"


def _find_security_scheme(card: AgentCard, kind: str) -> Json:
    return next((scheme[kind] for scheme in (card.security_schemes or {}).values() if kind in scheme), {})


def _replace_option(options: ExternalAgentRequest, field: str, value: Any) -> ExternalAgentRequest:
    return parse_params(ExternalAgentRequest, dict(options) | {field: str(value)})


def _build_option_error(field: str, message: str) -> InvalidParams:
    return InvalidParams.from_violations("Nothing was registered", {field: message})
