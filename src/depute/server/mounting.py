"""Runs the agents that are mounted in a Starlette or FastAPI application."""

import copy
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cache, wraps
from inspect import getattr_static
from typing import Any

from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.routing import Host, Mount, Route, Router
from starlette.types import ASGIApp, Lifespan, Receive, Scope, Send

from depute.errors import SetupError
from depute.server.service import Service


def mount(app: Starlette, path: str, agent_app: FastAPI) -> None:
    """Serve `agent.app(...)` under `path`, starting after the application has started and stopping before it does.

    Under an ASGI server, `app.mount(path, agent_app)` has the same effect. This function also extends
    `app.router.lifespan_context`, for code that enters it directly.

    Args:
        app: The host application.
        path: The URL prefix of the agent.
        agent_app: The result of `Agent.app`.

    Raises:
        SetupError: `path` does not begin with a slash.
    """
    if not path.startswith("/"):
        raise SetupError(f"path={path!r} must begin with a slash, as in '/{path}'.")
    app.mount(path.rstrip("/"), agent_app)
    app.router.lifespan_context = _extend_lifespan(app.router)


@cache
def install_lifespan_hook() -> None:
    """Make every Starlette router run its mounted agents for the duration of its own lifespan.

    Starlette neither tells an application that it is mounted nor forwards lifespan events to it. Starting at the
    first request instead would delay recovery and schedules indefinitely, and would allow no graceful shutdown.
    """
    handle_lifespan = Router.lifespan

    @wraps(handle_lifespan)
    async def handle_extended_lifespan(router: Router, scope: Scope, receive: Receive, send: Send) -> None:
        extended_router = copy.copy(router)
        extended_router.lifespan_context = _extend_lifespan(router)
        await handle_lifespan(extended_router, scope, receive, send)

    Router.lifespan = handle_extended_lifespan  # type: ignore[method-assign, assignment]


def _extend_lifespan(router: Router) -> Lifespan[Any]:
    host_lifespan = router.lifespan_context

    @asynccontextmanager
    async def lifespan(host_app: Any) -> AsyncIterator[Any]:
        async with host_lifespan(host_app) as state, AsyncExitStack() as stack:
            for parent_router, route, agent_app in list(_iter_mounted_agents(router, set())):
                _add_base_url_route(parent_router, route)
                if not agent_app.state.service.is_running:  # the host's lifespan may have started it
                    await stack.enter_async_context(agent_app.router.lifespan_context(agent_app))
            yield state

    return lifespan


def _iter_mounted_agents(router: Router, visited_ids: set[int]) -> Iterator[tuple[Router, Mount | Host, Starlette]]:
    """Yield each agent's application under `router` at any depth, after its route and the router that holds it.

    It visits hosts that have no agent too, so it runs none of their code and tolerates cycles.
    """
    if id(router) in visited_ids:
        return
    visited_ids.add(id(router))
    for route in router.routes:
        if isinstance(route, Mount | Host):
            app = _unwrap_middleware(route.app)
            if isinstance(app, Starlette) and isinstance(getattr(app.state, "service", None), Service):
                yield router, route, app
        else:
            app = getattr_static(route, "original_router", None)  # the result of FastAPI's `include_router`
        if isinstance(app, Starlette | Router):
            yield from _iter_mounted_agents(app.router if isinstance(app, Starlette) else app, visited_ids)


def _unwrap_middleware(app: object) -> object:
    """By convention, a middleware's attribute `app` is the application that it wraps."""
    visited_ids = {id(None)}
    while id(app) not in visited_ids and not issubclass(type(app), Starlette | Router):
        visited_ids.add(id(app))
        app = getattr_static(app, "app", None)
    return None if id(app) in visited_ids else app


def _add_base_url_route(router: Router, route: Mount | Host) -> None:
    """Starlette would answer a call to the URL in the agent's card with a redirect, which clients do not follow."""
    if not (isinstance(route, Mount) and route.path):
        return
    same_path_routes = [other for other in router.routes if isinstance(other, Route) and other.path == route.path]
    if any(isinstance(other.endpoint, _BaseUrlEndpoint) for other in same_path_routes):
        return
    methods = ["POST"] if same_path_routes else ["GET", "POST"]  # the host's own page takes precedence over the card
    endpoint: Any = _BaseUrlEndpoint(route.app)
    router.add_route(route.path, endpoint, methods, include_in_schema=False)  # it invalidates FastAPI's route cache
    router.routes.insert(router.routes.index(route), router.routes.pop())


class _BaseUrlEndpoint:
    """Serves the mount path without its trailing slash."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app({**scope, "root_path": scope["path"], "path": f"{scope['path']}/"}, receive, send)
