"""The reverse proxy at /agents/NAME. It exchanges the caller's token, and forwards bodies without parsing them."""

import logging
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from functools import lru_cache, partial
from urllib.parse import quote

import httpx
from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.datastructures import MutableHeaders, QueryParams
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from depute.broker_api import (
    JSON_MEDIA_TYPE,
    SMALL_MESSAGE_BYTES,
    ConnectionSetupFailed,
    Exchange,
    Headers,
    LoadBalancingTransport,
    MetricCounters,
    VerifiedToken,
    build_error_response,
    get_agent_audience,
    get_base_url,
    get_current_request,
    read_agent_certificate,
    read_body,
    reject_cross_origin_request,
    spans,
    tracing,
)
from depute.errors import Unreachable
from depute.protocol.blobs import BASE_URL_HEADER, NAME_PATTERN, PART_BYTES
from depute.protocol.card import MULTIPLEX
from depute.protocol.delegation import AFTER_HEADER, PERSON_HEADER
from depute.protocol.errors import AgentDown, AgentLost, InvalidRequest, ProtocolError
from depute.protocol.requests import EXTENSIONS_HEADER, VERSION_HEADER
from depute.protocol.signals import CALLBACK_KEY_HEADERS, CALLBACKS_PATH
from depute_broker.service import BrokerService

logger = logging.getLogger("depute_broker")

_FORWARDED_REQUEST_HEADERS = (
    *("accept", "authorization", "content-type", "range", "traceparent", "tracestate"),
    *(VERSION_HEADER, EXTENSIONS_HEADER, f"x-{EXTENSIONS_HEADER}", AFTER_HEADER, PERSON_HEADER),
    *CALLBACK_KEY_HEADERS,
)
_FORWARDED_RESPONSE_HEADERS = (
    *("cache-control", "content-type", "retry-after", "www-authenticate", "x-accel-buffering"),
    *("accept-ranges", "content-disposition", "content-range", "x-content-type-options"),
    *(EXTENSIONS_HEADER, f"x-{EXTENSIONS_HEADER}"),
)
_TOKEN_CACHE_SECONDS = 300
_JSON_RPC_PATH = re.compile(r"/agents/([^/]+)/?")
_DOWNLOAD_PATH = re.compile(rf"blobs/[\w-]+\.[\w.-]+/{NAME_PATTERN}")


@lru_cache(maxsize=4096)
def _is_agent_token(authorization: str) -> bool:
    return bool(read_agent_certificate(authorization.partition(" ")[2]))


def _is_signed_download(scope: Scope, subpath: str) -> bool:
    """The agent verifies the signature, which takes the place of a token."""
    return (
        scope["method"] in ("GET", "HEAD")
        and bool(_DOWNLOAD_PATH.fullmatch(subpath))
        and "signature" in QueryParams(scope["query_string"])
    )


def _select_response_headers(response: httpx.Response) -> dict[str, str]:
    return {key: value for key, value in response.headers.items() if key in _FORWARDED_RESPONSE_HEADERS}


_select_cached_response_headers = lru_cache(maxsize=256)(_select_response_headers)


class _ForwardedStream(StreamingResponse):
    """Closes `upstream` even if the client disconnects before the first of `chunks` is read."""

    def __init__(self, upstream: httpx.Response, chunks: AsyncIterator[bytes], headers: Headers) -> None:
        super().__init__(chunks, upstream.status_code, headers)
        self._upstream = upstream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            await self._upstream.aclose()


class GatewayFastPath:
    """Middleware that bypasses the router for an agent's JSON-RPC requests, which are most of the traffic."""

    def __init__(self, app: ASGIApp, gateway: Gateway, meter: MetricCounters) -> None:
        self._app, self._gateway, self._meter = app, gateway, meter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_post = scope.get("method") == "POST" and not scope.get("root_path")
        if not (match := is_post and _JSON_RPC_PATH.fullmatch(scope["path"])):
            return await self._app(scope, receive, send)
        scope["path_params"] = {"name": match[1]}
        try:
            return await self._gateway(scope, receive, send)
        except ProtocolError as error:
            return await build_error_response(self._meter.record_rejection(error))(scope, receive, send)


class Gateway:
    """The ASGI application that routes a request to a hosted agent, a proxy or a remote member."""

    def __init__(self, broker: BrokerService) -> None:
        self._broker = broker
        self._get_exchanged_token = lru_cache(maxsize=4096)(self._exchange_token)
        self._get_load_balancer = lru_cache(maxsize=4096)(
            lambda *addresses: LoadBalancingTransport(broker.http.transport, list(addresses))
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The gateway starts no trace, because it cannot distinguish a call from a poll without parsing the body.
        if tracing.is_enabled and "traceparent" in (headers := MutableHeaders(scope=scope)):
            await self._broker.find_agent(name := scope["path_params"]["name"])
            with spans.trace_gateway_request(name, headers):
                headers.update(tracing.get_trace_headers())
                return await self._route_request(scope, receive, send)
        return await self._route_request(scope, receive, send)

    async def _route_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        name, subpath = scope["path_params"]["name"], scope["path_params"].get("rest", "")
        if ".." in subpath.split("/"):
            raise InvalidRequest("The path must not contain a `..` segment.")
        app = None if self._broker.issuer.is_agent_revoked(name) else self._broker.hosted_apps.get(name)
        is_external = not app and (await self._broker.find_agent(name)).registration.is_external
        get_agent_url = partial(self._get_agent_url, name, scope, scope["headers"])
        headers = MutableHeaders(scope=scope)  # it replaces the scope's list by a copy
        if is_callback := f"/{subpath}".startswith(f"{CALLBACKS_PATH}/") and not is_external:
            del headers["authorization"]  # the URL is the credential, and a provider may send one of its own
        if authorization := headers.get("authorization"):
            if not _is_agent_token(authorization):  # an agent's token has the audience of its target already
                headers["authorization"] = self._exchange_authorization(authorization, name)
        elif not (is_callback or subpath == "healthz" or _is_signed_download(scope, subpath)):
            self._check_anonymous_request(headers)
        root_path = f"{scope.get('root_path', '')}/agents/{name}"
        agent_scope = {**scope, "root_path": root_path, "path": f"{root_path}/{subpath}", "path_params": {}}
        agent_scope[BASE_URL_HEADER] = get_agent_url  # a function, because few responses need the URL
        if is_external and not authorization:
            record = self._broker.external_agents.agents[name].record
            if not (record.source and record.was_called and _is_signed_download(scope, subpath)):
                self._broker.verifier.authenticate_request({})  # no other unauthenticated request starts a proxy
        activity = self._broker.activity
        activity.record_request(name)
        if activity.is_announcing:  # another replica of the broker must learn of it before the response
            await activity.wait_until_announced()
        try:
            if app:
                await app(agent_scope, receive, send)
            elif is_external:
                async with self._broker.external_agents.agents[name].acquire_proxy() as proxy_app:
                    await proxy_app(agent_scope, receive, send)
            else:
                response = await self._forward_request(
                    Request(scope, receive), name, f"/{quote(subpath, safe='/:')}", get_agent_url
                )
                await response(scope, receive, send)
        finally:
            activity.record_request(name)

    def _get_agent_url(self, name: str, scope: Scope, headers: list[tuple[bytes, bytes]]) -> str:
        request = HTTPConnection({**scope, "headers": headers})
        return f"{get_base_url(request, self._broker.settings.public_url)}/agents/{name}"

    def _check_anonymous_request(self, headers: MutableHeaders) -> None:
        """An agent may accept anonymous requests even if the broker does not, but cannot check their origin."""
        try:
            reject_cross_origin_request(headers, self._broker.settings)
        except ProtocolError:
            self._broker.verifier.authenticate_request({})  # a missing token is the more useful error
            raise
        del headers["origin"]  # the agent would reject the broker's host names
        headers["host"] = "localhost"

    def _exchange_authorization(self, authorization: str, agent: str) -> str:
        """Exchange a user's token for one whose audience is `agent`."""
        return self._get_exchanged_token(
            self._broker.verifier.verify_authorization(authorization), agent, int(time.time()) // _TOKEN_CACHE_SECONDS
        )

    def _exchange_token(self, verified_token: VerifiedToken, agent: str, _cache_period: int) -> str:
        token = self._broker.issuer.exchange_token(verified_token, get_agent_audience(agent), 2 * _TOKEN_CACHE_SECONDS)
        return f"Bearer {token}"

    async def _open_exchange(self, name: str, headers: Headers, body: bytes) -> Exchange | None:
        agent = self._broker.registry[name]
        if not agent.registration.card.has_binding(MULTIPLEX):
            return None
        addresses = agent.addresses
        return await self._get_load_balancer(*addresses).open_exchange(f"{addresses[0]}/", headers, body, may_idle=True)

    async def _open_upstream(self, name: str, method: str, path: str, headers: Headers, body: bytes) -> httpx.Response:
        while True:
            addresses = self._broker.registry[name].addresses
            try:
                return await self._get_load_balancer(*addresses).open(
                    method, addresses[0] + path, headers, body, may_idle=True
                )
            except Unreachable as error:
                if error.sent:
                    raise
                await self._broker.sync_now()  # an agent replica may have just registered at another broker
                if set(self._broker.registry[name].addresses) <= set(addresses):
                    raise

    async def _forward_request(
        self, request: Request, name: str, path: str, get_agent_url: Callable[[], str]
    ) -> Response:
        http = self._broker.http
        max_bytes = PART_BYTES if path.startswith("/uploads/") else self._broker.settings.max_request_bytes
        body = await read_body(request.headers, request.receive, max_bytes)
        if reservation := get_current_request():
            reservation.move_to_task_budget()
        headers = {
            key: value
            for key, value in request.headers.items()
            if key in _FORWARDED_REQUEST_HEADERS and value.isascii()
        }
        with suppress(InvalidRequest):
            headers[BASE_URL_HEADER] = quote(get_agent_url(), safe=":/[]%@+")
        if query := request.scope["query_string"]:
            path += f"?{quote(query, safe='=&%+')}"
        try:
            is_json_rpc = path == "/" and request.method == "POST"
            exchange = await self._open_exchange(name, headers, body) if is_json_rpc else None
            if exchange and (content := exchange.get_complete_body()) is not None:
                head = exchange.get_head()
                return Response(content, head.status_code, _select_cached_response_headers(head))
            if exchange:
                response = exchange.create_response()
            else:
                response = await self._open_upstream(name, request.method, path, headers, body)
            response_headers = _select_response_headers(response)
            length = response.headers.get("content-length")
            is_large = length and (int(length) > SMALL_MESSAGE_BYTES or path.startswith("/blobs/"))
            if is_large and "content-encoding" not in response.headers:
                # A large body is streamed, and its length lets the client detect a truncation.
                response_headers["content-length"] = length
            elif length or response_headers.get("content-type") == JSON_MEDIA_TYPE:
                return Response(await http.read_body(response), response.status_code, response_headers)
        except ConnectionSetupFailed as error:  # its message has the address, which only agents may see
            logger.warning("The gateway cannot reach %s: %s", name, error)
            raise AgentDown(
                f"The broker cannot reach {name} because of a TLS or proxy error. The broker's log has the cause."
            ) from error
        except Unreachable as error:
            if error.sent:
                raise AgentLost(f"The broker lost its connection to {name}.") from error
            raise AgentDown(f"{name} is not running. Restart it to resume its tasks.") from error

        async def iter_body() -> AsyncIterator[bytes]:
            with suppress(Unreachable):  # the client sees the stream end early, and resubscribes
                async with aclosing(http.iter_body(response)) as chunks:
                    async for chunk in chunks:
                        yield chunk

        return _ForwardedStream(response, iter_body(), response_headers)
