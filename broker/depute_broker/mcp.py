"""Serves the network as an MCP server at /mcp. Each request calls the gateway with its caller's credentials."""

import asyncio
import shlex
from functools import lru_cache
from typing import TYPE_CHECKING

import httpx
from fastapi import Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from starlette.types import Message, Receive, Scope, Send

from depute.broker_api import (
    AgentClient,
    AgentDirectory,
    AgentEndpoint,
    Caller,
    ConditionalWrite,
    Headers,
    Network,
    Storage,
    build_error_response,
    get_base_url,
    get_current_request,
    is_allowed_origin,
)
from depute.errors import SetupError
from depute.integrations.mcp import load_mcp
from depute.integrations.mcp.client_state import ClientStateStore
from depute.protocol.directory import Match, RankingRequest
from depute.protocol.errors import Forbidden, Unauthenticated
from depute_broker.service import BrokerService

if TYPE_CHECKING:
    from depute.integrations.mcp.http import McpHttpServer

RESOURCE_METADATA_PATH = "/.well-known/oauth-protected-resource/mcp"
_CLIENT_STATE_NAMESPACE = "mcp-clients"
_DIRECTORY_CACHE_SIZE = 16


class McpEndpoint:
    """The ASGI application at /mcp. The MCP server starts with the first request, since its import is slow."""

    def __init__(self, broker: BrokerService) -> None:
        self._broker = broker
        self._server: McpHttpServer | None = None
        self._start_lock = asyncio.Lock()
        self._get_endpoints = lru_cache(maxsize=1)(self._build_endpoints)
        self._get_directory = lru_cache(maxsize=_DIRECTORY_CACHE_SIZE)(self._create_directory)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        broker, request = self._broker, Request(scope)
        if not is_allowed_origin(request.headers, broker.settings):
            raise Forbidden(
                f"The Origin header {request.headers['origin'][:100]!r} is not this server's origin. "
                "Omit the header, or start the broker with that URL as --public-url."
            )
        try:
            caller = broker.verifier.authenticate_request(request.headers)
        except Unauthenticated as error:
            return await self._build_challenge_response(request, error)(scope, receive, send)
        try:
            server = self._server or await self._start_server()
        except SetupError as error:
            return await PlainTextResponse(f"{error}\n", 501)(scope, receive, send)
        from depute.integrations.mcp.tool_call import McpCaller

        url = get_base_url(request, broker.settings.public_url)
        cache_key = broker.registry.revision, *scope["server"]
        directory = self._get_directory(cache_key, request.headers.get("authorization"), caller)
        visitor = McpCaller(
            Network(url, directory=directory),  # uses the caller's credentials, never the local user's
            _StoredClientState(broker.storage, caller.id),
            lambda *arguments: shlex.join(["depute", *arguments, "--url", url]),
            console=f"{url}/",
        )

        async def receive_message() -> Message:
            message = await receive()
            # The call to the gateway is another request of the same caller, which must fit beside this one.
            if not message.get("more_body") and (reservation := get_current_request()):
                reservation.move_to_task_budget()
            return message

        return await server.serve(visitor, scope, receive_message, send)

    async def get_resource_metadata(self, request: Request) -> Response:
        """Return the endpoint's protected resource metadata (RFC 9728), or 404 if it has no authorization server."""
        if (provider := self._broker.oidc_provider) is None:
            return PlainTextResponse("The broker has no --oidc-issuer. Get a token with `depute token NAME`.\n", 404)
        return JSONResponse(
            {
                "resource": f"{get_base_url(request, self._broker.settings.public_url)}/mcp",
                "authorization_servers": [provider.issuer_url],
                "bearer_methods_supported": ["header"],
                "resource_name": "Depute",
            }
        )

    def _build_challenge_response(self, request: Request, error: Unauthenticated) -> Response:
        response = build_error_response(self._broker.meter.record_rejection(error))
        if self._broker.oidc_provider:
            url = httpx.URL(get_base_url(request, self._broker.settings.public_url) + RESOURCE_METADATA_PATH)
            error_parameter = 'error="invalid_token", ' if "authorization" in request.headers else ""
            response.headers["www-authenticate"] = f'Bearer {error_parameter}resource_metadata="{url}"'
        return response

    async def _start_server(self) -> McpHttpServer:
        async with self._start_lock:
            if self._server is None:
                await load_mcp()
                from depute.integrations.mcp.http import McpHttpServer

                server, started = McpHttpServer(self._broker.settings.max_request_bytes), asyncio.Event()

                async def run_server() -> None:
                    try:
                        async with server.running():
                            started.set()
                            await asyncio.Event().wait()
                    finally:
                        self._server = None

                self._broker.loops.add("MCP server", run_server)
                await started.wait()
                self._server = server
            return self._server

    def _create_directory(
        self, cache_key: tuple[str, str, int], authorization: str | None, caller: Caller
    ) -> AgentDirectory:
        return _DirectorySnapshot(self._broker, self._get_endpoints(*cache_key), authorization, caller)

    def _build_endpoints(self, _revision: str, host: str, port: int) -> dict[str, AgentEndpoint]:
        """Address the agents through this replica's own port, since the public URL may be unreachable from here."""
        url = self._broker.local_url or httpx.URL(scheme="http", host=host, port=port)
        return {
            name: AgentEndpoint(
                self._broker.http,
                agent.build_entry(name, agent.registration.card.with_base_url(f"{url}/agents/{name}")),
            )
            for name, agent in self._broker.registry.agents.items()
        }


class _DirectorySnapshot(AgentDirectory):
    """One revision of the directory, for one caller."""

    def __init__(
        self,
        broker: BrokerService,
        endpoints: dict[str, AgentEndpoint],
        authorization: str | None,
        caller: Caller,
    ) -> None:
        async def get_headers(_: str) -> Headers:
            return {"authorization": authorization} if authorization else {}

        super().__init__(broker.http, lambda _: get_headers)
        self.clients = {name: AgentClient(endpoint, get_headers) for name, endpoint in endpoints.items()}
        self._broker, self._caller = broker, caller

    async def refresh(self, name: str | None = None) -> None:
        """Do nothing: each directory revision has its own instance."""

    async def rank_skills(self, query: RankingRequest) -> list[Match]:
        return await self._broker.rank_skills(query, self._caller)


class _StoredClientState(ClientStateStore):
    """One caller's MCP client state, stored so that any replica can handle its next request."""

    def __init__(self, storage: Storage, caller: str) -> None:
        super().__init__()
        self._storage, self._key = storage, f"{caller}\n"  # the newline is part of the stored key

    async def load(self) -> bytes | None:
        return await self._storage.values.get(_CLIENT_STATE_NAMESPACE, self._key)

    async def compare_and_swap(self, expected: bytes | None, value: bytes) -> bool:
        return await self._storage.values.compare_and_set(
            ConditionalWrite(_CLIENT_STATE_NAMESPACE, self._key, expected, value)
        )
