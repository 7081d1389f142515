"""The broker's HTTP routes."""

from collections.abc import Iterable
from functools import lru_cache

import httpx
from fastapi import FastAPI, Request, Response
from starlette.routing import Route

from depute.broker_api import (
    JSON_MEDIA_TYPE,
    JWKS_PATH,
    AgentService,
    Listener,
    MemoryLimitMiddleware,
    add_oidc_security_scheme,
    build_cacheable_response,
    build_card_response,
    build_jwks_response,
    build_model_response,
    create_base_app,
    get_base_url,
    read_model,
)
from depute.protocol.base import hash_text
from depute.protocol.card import CARD_PATH, LEGACY_CARD_PATH
from depute.protocol.card_reader import MAX_CARD_BYTES
from depute.protocol.catalog import CATALOG_MEDIA_TYPE, CATALOG_PATH
from depute.protocol.directory import DirectoryEntry, HeartbeatResponse, RankingRequest, RankingResponse, Registration
from depute.protocol.errors import Forbidden, InvalidParams
from depute.protocol.external import ExternalAgentRequest
from depute.protocol.replicas import ReplicaDirectory, ReplicaIdentity
from depute.protocol.task_search import MAX_SEARCH_REQUEST_BYTES, TASK_SEARCH_PATH, TaskSearchRequest
from depute.settings import Settings
from depute_broker.catalog import build_catalog
from depute_broker.choice_routes import add_choice_routes
from depute_broker.console.routes import add_console_routes
from depute_broker.gateway import Gateway, GatewayFastPath
from depute_broker.mcp import RESOURCE_METADATA_PATH, McpEndpoint
from depute_broker.service import BrokerService

_MAX_HEARTBEAT_BYTES = 8192


def create_broker_app(
    settings: Settings, hosted_agents: Iterable[AgentService] = (), listener: Listener | None = None
) -> FastAPI:
    """Return the broker's application. `hosted_agents` run in its process, and start and stop with it."""
    broker = BrokerService(settings, hosted_agents, listener)
    app = create_base_app(broker)
    app.add_middleware(GatewayFastPath, gateway := Gateway(broker), broker.meter)
    app.add_middleware(MemoryLimitMiddleware, broker)  # middleware that is added later runs first

    def require_agent(request: Request, name: str) -> None:
        if broker.authenticate(request.headers).id != f"agent:{name}":
            raise Forbidden(f"Only agent {name} may change its directory entry.")

    def require_approver(request: Request) -> None:
        if not broker.authenticate(request.headers).approver:
            raise Forbidden("Only an approver may add or remove external agents: `depute token NAME --approver`.")

    def is_from_agent(request: Request) -> bool:
        # Cards are public, but only agents may see the addresses behind the gateway.
        return "authorization" in request.headers and broker.authenticate(request.headers).kind == "agent"

    def build_entry(name: str, base_url: str, includes_address: bool) -> DirectoryEntry:
        agent = broker.registry[name]
        card = add_oidc_security_scheme(agent.registration.card, settings).with_base_url(f"{base_url}/agents/{name}")
        is_direct = includes_address and not agent.registration.is_external
        return agent.build_entry(name, card, agent.addresses[0] if is_direct else None)

    @lru_cache(maxsize=4)  # after a change, every agent that delegates requests the same response
    def render_directory(revision: str, base_url: str, includes_addresses: bool) -> bytes:
        agents = broker.registry.agents
        entries = [build_entry(name, base_url, includes_addresses) for name in sorted(agents)]
        addresses = {
            name: agent.addresses for name, agent in agents.items() if includes_addresses and len(agent.addresses) > 1
        }
        return ReplicaDirectory(revision=revision, agents=entries, addresses=addresses).to_json()

    def build_revisions_response() -> Response:
        return build_model_response(
            HeartbeatResponse(
                revision=broker.registry.revision,
                key_revision=broker.issuer.key_revision,
                public_url=settings.public_url,
            )
        )

    @app.get("/agents/{name}")
    @app.get("/agents/{name}/")
    @app.get("/agents/{name}" + CARD_PATH)
    @app.get("/agents/{name}" + LEGACY_CARD_PATH)
    async def get_card(request: Request, name: str) -> Response:
        card = add_oidc_security_scheme((await broker.find_agent(name)).registration.card, settings)
        return build_card_response(request, card, broker.issuer, settings.public_url, path=f"/agents/{name}")

    @app.get(JWKS_PATH)
    async def get_jwks(request: Request) -> Response:
        return build_jwks_response(request, broker.issuer)

    @app.get("/agents/{name}" + JWKS_PATH)
    async def get_agent_jwks(request: Request, name: str) -> Response:
        await broker.find_agent(name)
        return await get_jwks(request)

    @app.get("/bulletin/{name}")
    async def get_trust_bundle(name: str) -> Response:
        # Unauthenticated, because an agent whose certificate has expired gets its new one here.
        return build_model_response(broker.issuer.get_trust_bundle(name))

    app.router.routes += [Route("/agents/{name}", gateway), Route("/agents/{name}/{rest:path}", gateway)]
    app.router.routes.append(Route("/mcp", mcp_endpoint := McpEndpoint(broker)))
    app.add_route(RESOURCE_METADATA_PATH, mcp_endpoint.get_resource_metadata)

    @app.get("/directory")
    async def get_directory(request: Request) -> Response:
        base_url = get_base_url(request, settings.public_url)
        body = render_directory(broker.registry.revision, base_url, is_from_agent(request))
        return Response(body, media_type=JSON_MEDIA_TYPE)

    @app.get(CATALOG_PATH)
    async def get_catalog(request: Request) -> Response:
        if "authorization" in request.headers:  # it is public like the directory, which also rejects an invalid token
            broker.authenticate(request.headers)
        body = build_catalog(broker.registry, get_base_url(request, settings.public_url)).to_json()
        return build_cacheable_response(request, body, hash_text(body.decode()), CATALOG_MEDIA_TYPE)

    @app.get("/directory/{name}")
    async def get_entry(request: Request, name: str) -> Response:
        await broker.find_agent(name)
        base_url = get_base_url(request, settings.public_url)
        return build_model_response(build_entry(name, base_url, is_from_agent(request)))

    @app.put("/directory/{name}")
    async def register_agent(request: Request, name: str) -> Response:
        require_agent(request, name)
        registration = await read_model(request, Registration, MAX_CARD_BYTES)
        if registration.card.name != name:
            raise InvalidParams.from_violations("Invalid registration", {"card.name": f"It must be {name}"})
        registration.address = _resolve_wildcard_host(registration.address, request)
        registration.hosted, registration.is_external = name in broker.hosted_apps, False
        await broker.external_agents.release_agent_name(name)
        await broker.registry.register_agent(name, registration)
        return build_revisions_response()

    async def update_liveness(request: Request, name: str, *, is_up: bool) -> Response:
        require_agent(request, name)
        heartbeat = await read_model(request, ReplicaIdentity, _MAX_HEARTBEAT_BYTES)
        heartbeat.address = _resolve_wildcard_host(heartbeat.address, request)
        await broker.find_agent(name)
        broker.activity.record_heartbeat(name, heartbeat)
        if broker.registry.update_liveness(name, heartbeat, is_up=is_up):
            await broker.sync_now()
        return build_revisions_response()

    @app.post("/directory/{name}/heartbeat")
    async def record_heartbeat(request: Request, name: str) -> Response:
        return await update_liveness(request, name, is_up=True)

    @app.post("/directory/{name}/leave")
    async def deregister_replica(request: Request, name: str) -> Response:
        return await update_liveness(request, name, is_up=False)

    @app.post("/outside")
    async def register_external_agent(request: Request) -> Response:
        require_approver(request)
        await broker.sync_now()
        options = await read_model(request, ExternalAgentRequest, MAX_CARD_BYTES)
        return build_model_response(await broker.external_agents.register_agent(options))

    @app.delete("/outside/{name}")
    async def remove_external_agent(request: Request, name: str) -> Response:
        require_approver(request)
        await broker.sync_now()
        await broker.external_agents.remove_agent(name)
        return build_revisions_response()

    @app.post("/choose")
    async def rank_skills(request: Request) -> Response:
        caller = broker.authenticate(request.headers)
        query = await read_model(request, RankingRequest, MAX_CARD_BYTES)
        return build_model_response(RankingResponse(matches=await broker.rank_skills(query, caller)))

    @app.post(TASK_SEARCH_PATH)
    async def search_tasks(request: Request) -> Response:
        index = broker.create_task_index(request)
        search = await read_model(request, TaskSearchRequest, MAX_SEARCH_REQUEST_BYTES)
        return build_model_response(await index.search_tasks(search))

    add_choice_routes(app, broker)
    add_console_routes(app, broker)
    return app


def _resolve_wildcard_host(address: str, request: Request) -> str:
    """Replace a wildcard host in `address` with the client's IP address, on which such an agent also listens."""
    try:
        url = httpx.URL(address)
    except httpx.InvalidURL as error:
        raise InvalidParams.from_violations("Invalid address", {"address": str(error)}) from None
    return str(url.copy_with(host=request.client.host)) if url.host in ("0.0.0.0", "::") and request.client else address
