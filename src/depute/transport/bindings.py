"""The JSON-RPC and REST bindings. Each accepts and returns A2A 1.0 JSON data, whatever version the agent uses."""

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing
from typing import Any
from urllib.parse import quote, urlencode

from pydantic_core import to_json

from depute.protocol.base import Json
from depute.protocol.card import AgentInterface
from depute.protocol.compat import v03
from depute.protocol.compat.v03_rest import params_to_legacy_rest, response_from_legacy_rest
from depute.protocol.errors import InvalidAgentResponse, TaskNotFound, UnsupportedOperation
from depute.protocol.requests import LEGACY_VERSION, VERSION, VERSION_HEADER, Request
from depute.protocol.rest import ROUTES
from depute.transport.connections import Headers
from depute.transport.http import HttpClient, NotFound

HttpRequest = tuple[str, str, Headers, bytes | None]


class Binding(ABC):
    """Sends A2A operations through `http` to one `interface` of an agent's card."""

    def __init__(self, http: HttpClient, interface: AgentInterface) -> None:
        self.http = http
        self.interface = interface

    @abstractmethod
    async def call(self, operation: str, params: Json, headers: Headers, *, may_idle: bool = False) -> Any:
        """Send a unary operation and return its result.

        Args:
            operation: The A2A operation name, such as `SendMessage`.
            params: The request as A2A 1.0 JSON data.
            headers: The request headers, including credentials.
            may_idle: Disables the read timeout.

        Raises:
            Unreachable: The connection failed.
            ProtocolError: The agent returned an error or an invalid response.
        """

    def call_request(self, operation: str, request: Request, headers: Headers, *, may_idle: bool) -> Awaitable[Any]:
        """As `call`, for a request model."""
        return self.call(operation, self.build_params(request), headers, may_idle=may_idle)

    def build_params(self, request: Request) -> Json:
        """Return `request` as JSON data, with the interface's tenant."""
        params = request.to_dict()
        if self.interface.tenant:
            params["tenant"] = self.interface.tenant
        return params

    @abstractmethod
    def stream(self, operation: str, params: Json, headers: Headers, *, may_idle: bool = False) -> AsyncGenerator[Any]:
        """Send a streaming operation and yield its events. The arguments and exceptions are those of `call`."""


class _HttpBinding(Binding):
    version = VERSION

    async def call(self, operation: str, params: Json, headers: Headers, *, may_idle: bool = False) -> Any:
        response = await self.http.request_json(
            *self._build_request(operation, params, self._build_headers(headers)), may_idle=may_idle
        )
        return self._parse_result(operation, response)

    async def stream(
        self, operation: str, params: Json, headers: Headers, *, may_idle: bool = False
    ) -> AsyncGenerator[Any]:
        request = self._build_request(operation, params, self._build_headers(headers))
        async with aclosing(self.http.stream_events(*request, may_idle=may_idle)) as responses:
            async for response in responses:
                yield self._parse_result(operation, response)

    def _build_headers(self, headers: Headers) -> Headers:
        return {**headers, "content-type": "application/json", VERSION_HEADER: self.version}

    @abstractmethod
    def _build_request(self, operation: str, params: Json, headers: Headers) -> HttpRequest: ...

    def _parse_result(self, operation: str, response: Any) -> Any:
        return response


class JsonRpcBinding(_HttpBinding):
    """A2A 1.0 over JSON-RPC."""

    def _build_request(self, operation: str, params: Json, headers: Headers) -> HttpRequest:
        return "POST", self.interface.url, headers, _encode_rpc_request(operation, to_json(params))

    def _parse_result(self, operation: str, response: Any) -> Any:
        if not isinstance(response, dict) or "result" not in response:
            raise InvalidAgentResponse("The agent's response is not a JSON-RPC response: it has no `result`.")
        return response["result"]


class MultiplexBinding(JsonRpcBinding):
    """A2A 1.0 over Depute's multiplexed binding. A request that it cannot carry uses JSON-RPC at the same URL."""

    async def call(self, operation: str, params: Json, headers: Headers, *, may_idle: bool = False) -> Any:
        """See `Binding.call`."""
        return await self._send_unary(operation, to_json(params), headers, may_idle)

    def call_request(self, operation: str, request: Request, headers: Headers, *, may_idle: bool) -> Awaitable[Any]:
        """See `Binding.call_request`. The model is serialized directly, without a copy as JSON data."""
        params = to_json(self.build_params(request)) if self.interface.tenant else request.to_json()
        return self._send_unary(operation, params, headers, may_idle)

    async def _send_unary(self, operation: str, params: bytes, headers: Headers, may_idle: bool) -> Any:
        http, url = self.http, self.interface.url
        headers, body = self._build_headers(headers), _encode_rpc_request(operation, params)
        del params  # it may be large, and the call may wait for long
        if exchange := await http.transport.open_exchange(url, headers, body, may_idle=may_idle):
            return self._parse_result(operation, await http.read_exchange_json(exchange))
        return self._parse_result(operation, await http.request_json("POST", url, headers, body, may_idle=may_idle))

    async def stream(
        self, operation: str, params: Json, headers: Headers, *, may_idle: bool = False
    ) -> AsyncGenerator[Any]:
        """See `Binding.stream`."""
        http, url = self.http, self.interface.url
        headers, body = self._build_headers(headers), _encode_rpc_request(operation, to_json(params))
        if exchange := await http.transport.open_exchange(url, headers, body, may_idle=may_idle):
            responses = http.iter_events(exchange.create_response())
        else:
            responses = http.stream_events("POST", url, headers, body, may_idle=may_idle)
        async with aclosing(responses):
            async for response in responses:
                yield self._parse_result(operation, response)


class LegacyJsonRpcBinding(JsonRpcBinding):
    """A2A 0.2 and 0.3 over JSON-RPC."""

    version = LEGACY_VERSION

    def _build_request(self, operation: str, params: Json, headers: Headers) -> HttpRequest:
        _check_legacy_operation(operation)
        return super()._build_request(v03.METHODS[operation], v03.params_to_legacy(operation, params), headers)

    def _parse_result(self, operation: str, response: Any) -> Any:
        convert = v03.task_from_legacy if operation in ("GetTask", "CancelTask") else v03.event_from_legacy
        return convert(super()._parse_result(operation, response))


class RestBinding(_HttpBinding):
    """A2A 1.0 over HTTP+JSON."""

    async def call(self, operation: str, params: Json, headers: Headers, *, may_idle: bool = False) -> Any:
        """See `Binding.call`. A plain 404 for a task's URL raises `TaskNotFound`."""
        try:
            return await super().call(operation, params, headers, may_idle=may_idle)
        except NotFound as error:
            if "id" not in params:
                raise
            raise TaskNotFound(f"There is no task {params['id']}. {error}") from None

    def _build_request(self, operation: str, params: Json, headers: Headers) -> HttpRequest:
        params = dict(params)
        method, template = self._get_route(operation, "tenant" in params)
        path = re.sub(r"{(\w+)}", lambda name: _quote_path_segment(params.pop(name[1])), template)
        base, _, base_query = self.interface.url.partition("?")
        query_params = {} if method == "POST" else params
        query = urlencode(
            {key: value if isinstance(value, str) else to_json(value) for key, value in query_params.items()}
        )
        url = f"{base.rstrip('/')}{path}?{'&'.join(filter(None, [base_query, query]))}".removesuffix("?")
        return method, url, headers, to_json(params) if method == "POST" else None

    def _get_route(self, operation: str, has_tenant: bool) -> tuple[str, str]:
        path, methods = ROUTES[operation]
        return methods[0], "/{tenant}" + path if has_tenant else path


class LegacyRestBinding(RestBinding):
    """A2A 0.3 over HTTP+JSON."""

    version = LEGACY_VERSION

    def _build_request(self, operation: str, params: Json, headers: Headers) -> HttpRequest:
        _check_legacy_operation(operation)
        return super()._build_request(operation, params_to_legacy_rest(operation, params), headers)

    def _get_route(self, operation: str, has_tenant: bool) -> tuple[str, str]:
        path, methods = ROUTES[operation]
        return methods[-1], f"/v1{path}"

    def _parse_result(self, operation: str, response: Any) -> Any:
        return response_from_legacy_rest(response)


def _encode_rpc_request(method: str, params: bytes) -> bytes:
    return b'{"jsonrpc":"2.0","id":1,"method":"%b","params":%b}' % (method.encode(), params)


def _quote_path_segment(text: str) -> str:
    """Escape an id for a URL path. The peer chooses the id, so it must not allow path traversal."""
    if not text.strip("."):
        raise TaskNotFound(f"{text!r} cannot be an id in a URL.")
    return quote(text, safe="")


def _check_legacy_operation(operation: str) -> None:
    if operation not in v03.METHODS:
        raise UnsupportedOperation(f"The agent uses A2A {LEGACY_VERSION}, which has no {operation} operation.")
