"""Matches the operator's credentials with a document's security schemes."""

from contextlib import suppress
from typing import Any
from urllib.parse import urljoin

from openapi_pydantic import SecurityScheme

from depute.errors import DefinitionError
from depute.openapi.document import UnusableOperation, get_array, get_object, get_text, parse_fields, resolve_object
from depute.openapi.parameters import get_parameter_key
from depute.protocol.base import Json
from depute.protocol.errors import parse_params
from depute.protocol.external import ExternalAgentRequest
from depute.transport.urls import is_same_origin


class SecuritySchemes:
    """The valid security schemes of `document`."""

    def __init__(self, document: Json) -> None:
        self._schemes: dict[str, SecurityScheme] = {}
        self._token_urls: list[str] = []
        for name, entry in get_object(get_object(document.get("components")).get("securitySchemes")).items():
            with suppress(UnusableOperation):
                fields = resolve_object(entry, document)
                self._schemes[name] = parse_fields(SecurityScheme, fields, ("type", "name", "in", "scheme"), name)
                flow = get_object(get_object(fields.get("flows")).get("clientCredentials"))
                self._token_urls += filter(None, [get_text(flow.get("tokenUrl"))])

    def complete_credentials(self, request: ExternalAgentRequest, base_url: str) -> ExternalAgentRequest:
        """Return `request` with the API key's location and the token URL, so that a later document cannot move them.

        Raises:
            DefinitionError: The document does not determine them, or its token URL is at another origin.
        """
        changes: Json = {}
        if request.api_key and not (request.api_key_header or request.api_key_query):
            keys = sorted(self._list_api_keys() - _list_provided_keys(request))
            if len(keys) != 1:
                declared = f"the API keys {', '.join(keys)}" if keys else "no API key"
                raise DefinitionError(
                    f"The document declares {declared}. Replace `api_key` by `credentials`, which names the location "
                    "of each, such as header:X-API-Key."
                )
            changes = {"api_key": None, "credentials": request.credentials | {keys[0]: request.api_key}}
        if request.client_id and not request.token_url:
            if not self._token_urls:
                raise DefinitionError("The document declares no client credentials flow. Set `token_url`.")
            changes["token_url"] = url = urljoin(f"{base_url}/", self._token_urls[0])
            if not any(is_same_origin(url, origin) for origin in (base_url, *request.allow_origins)):
                raise DefinitionError(f"The document would send the secret to {url}. Confirm that with `token_url`.")
        return parse_params(ExternalAgentRequest, dict(request) | changes)

    def list_credential_keys(self, request: ExternalAgentRequest) -> set[str]:
        """Return the parameters that are credentials, and therefore no arguments."""
        return self._list_api_keys() | _list_provided_keys(request)

    def find_missing_schemes(self, requirements: Any, request: ExternalAgentRequest) -> list[str]:
        """Return the schemes that `request` lacks for the closest alternative in `requirements`."""
        alternatives = (
            [name for name in get_object(requirement) if not self._is_provided(name, request)]
            for requirement in get_array(requirements)
        )
        return min(alternatives, key=len, default=[])

    def _is_provided(self, name: str, request: ExternalAgentRequest) -> bool:
        if (scheme := self._schemes.get(name)) is None:
            return False
        provided_keys = _list_provided_keys(request)
        if scheme.type == "apiKey":
            return _get_scheme_key(scheme) in provided_keys
        return scheme.type != "mutualTLS" and "header:authorization" in provided_keys

    def _list_api_keys(self) -> set[str]:
        return {_get_scheme_key(scheme) for scheme in self._schemes.values() if scheme.type == "apiKey"}


def _get_scheme_key(scheme: SecurityScheme) -> str:
    return get_parameter_key(scheme.security_scheme_in or "header", scheme.name or "")


def _list_provided_keys(request: ExternalAgentRequest) -> set[str]:
    keys = {get_parameter_key(location, name) for location, name, _ in request.list_api_keys()}
    return keys | {"header:authorization"} if request.bearer or request.basic or request.client_id else keys
