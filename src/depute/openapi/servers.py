"""Determines the URLs at which a document's operations are called."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urljoin, urlsplit

from openapi_pydantic import Server

from depute.errors import DefinitionError, suggest_names
from depute.openapi.document import UnusableOperation, get_array, get_object, get_text, parse_fields
from depute.openapi.paths import PATH_VARIABLE
from depute.protocol.base import Json
from depute.protocol.external import ExternalAgentRequest, OpenApiOptions, validate_url
from depute.transport.urls import is_same_origin


class ServerSelector:
    """Selects `base_url`. A document alone cannot direct requests to an origin that the operator has not named.

    Raises:
        DefinitionError: The document has no usable server, or a server variable is invalid.
    """

    def __init__(self, document: Json, request: ExternalAgentRequest, options: OpenApiOptions) -> None:
        self._request, self._variables = request, options.server_variables
        self._servers = [get_object(server) for server in get_array(document.get("servers"))] or [{"url": "/"}]
        self.warnings: list[str] = []
        self.base_url = options.base_url or self._select_base_url()

    def select_operation_url(self, servers: list[Any]) -> str:
        """Return the URL of an operation that has its own `servers`, or else `base_url`.

        Raises:
            UnusableOperation: None of `servers` is at an allowed origin.
        """
        if not servers:
            return self.base_url
        default_urls = [_expand_server(server, self._variables, self._request.url or "") for server in self._servers]
        urls = [_expand_server(get_object(server), self._variables, self.base_url) for server in servers]
        if any(url in default_urls for url in urls):
            return self.base_url
        for url in urls:
            if any(is_same_origin(url, default_url) for default_url in default_urls):  # `base_url` replaces this origin
                url = urljoin(self.base_url, "/" + urlsplit(url).path.lstrip("/"))
            if self._is_allowed_url(url, self.base_url):
                return _validate_server_url(url)
        raise UnusableOperation(f"its own server {_validate_server_url(urls[0])} is not in `allow_origins`")

    def _select_base_url(self) -> str:
        document_url = self._request.url or ""
        names = {name for server in self._servers for name in get_object(server.get("variables"))}
        for name in self._variables.keys() - names:
            raise DefinitionError(f"The document's servers have no variable {name!r}. {suggest_names(name, names)}")
        try:
            urls = [_expand_server(server, self._variables, document_url) for server in self._servers]
            allowed_urls = [url for url in urls if not document_url or self._is_allowed_url(url, document_url)]
            url = _validate_server_url((allowed_urls or urls)[0])
        except UnusableOperation as error:
            raise DefinitionError(f"The document's server is unusable: {error}. Set `base_url`.") from None
        if not allowed_urls:
            raise DefinitionError(f"The document directs calls to another origin. To confirm, set `base_url` to {url}")
        if len(allowed_urls) > 1:
            self.warnings.append(
                f"The document lists {len(urls)} servers. Calls go to {url}, unless you set `base_url`."
            )
        return url

    def _is_allowed_url(self, url: str, origin: str) -> bool:
        return any(is_same_origin(url, allowed) for allowed in (origin, *self._request.allow_origins))


def _expand_server(fields: Json, values: Mapping[str, str], parent_url: str) -> str:
    variables = get_object(fields.get("variables"))

    def get_value(name: str) -> str:
        variable = get_object(variables.get(name))
        choices = [get_text(choice) for choice in get_array(variable.get("enum"))]
        if name in values and choices and values[name] not in choices:
            raise DefinitionError(f"The server variable {name}={values[name]!r} must be one of {', '.join(choices)}.")
        return values.get(name, get_text(variable["default"]) if "default" in variable else f"{{{name}}}")

    template = parse_fields(Server, fields, ("url",), "a server").url
    url = PATH_VARIABLE.sub(lambda match: get_value(match[1]), template.strip())
    try:
        return urljoin(parent_url, url or "/").rstrip("/")
    except ValueError:
        raise UnusableOperation("a server's URL is malformed") from None


def _validate_server_url(url: str) -> str:
    if match := PATH_VARIABLE.search(url):
        raise UnusableOperation(f"the server variable {match[1]} has no default")
    if "://" not in url:
        raise UnusableOperation("it has no absolute URL")
    try:
        return validate_url(url, allows_query=False)
    except ValueError as error:
        raise UnusableOperation(str(error)) from None
