"""The FastAPI applications: the base that agents and the broker share, and an agent's routes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import get_args

from fastapi import FastAPI, Request, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from depute.auth.card_signature import JWKS_PATH
from depute.protocol.audit import AUDIT_PATH, AuditQuery
from depute.protocol.card import CARD_PATH, LEGACY_CARD_PATH
from depute.protocol.delegation import ApprovalDecision, BudgetGrantRequest, TaskRetryRequest
from depute.protocol.errors import ProtocolError, parse_params
from depute.protocol.schedules import ScheduleAction
from depute.server.agent_service import AgentService
from depute.server.blobs import create_blob_routes
from depute.server.cards import build_card_response, build_jwks_response
from depute.server.jsonrpc import JsonRpcEndpoint
from depute.server.lifecycle import run_service
from depute.server.memory_limits import MemoryLimitMiddleware
from depute.server.metrics import build_metrics_response
from depute.server.requests import read_model
from depute.server.responses import JSON_MEDIA_TYPE, build_error_response, build_model_response
from depute.server.rest import create_rest_routes
from depute.server.service import Service
from depute.server.signals import create_signal_routes
from depute.server.task_search import create_task_search_routes
from depute.telemetry.logs import log_to_stderr

_MAX_EXTENSION_REQUEST_BYTES = 65536


def create_base_app(service: Service) -> FastAPI:
    """Return an application with `service` as `app.state.service`, its lifespan, /healthz, /metrics and A2A errors."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        # Unless a logging option is set, the host application configures logging.
        if service.settings.model_fields_set & {"log_format", "log_level"}:
            log_to_stderr(service.settings.log_format, service.settings.log_level)
        async with run_service(service):
            yield

    async def handle_error(_: Request, error: ProtocolError) -> Response:
        return build_error_response(service.meter.record_rejection(error))

    async def get_health(_: Request) -> Response:
        service.check_health()
        return Response(b'{"status":"ok"}', media_type=JSON_MEDIA_TYPE)

    app = FastAPI(
        title=service.name,
        lifespan=lifespan,
        exception_handlers={ProtocolError: handle_error},
        openapi_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # avoids a provider lookup on every request
    )
    app.state.service = service
    app.add_route("/healthz", get_health)
    app.add_route("/metrics", partial(build_metrics_response, service))
    return app


class _JsonRpcFastPath:
    """Middleware that bypasses the router for JSON-RPC, which is most of the traffic and handles its own errors."""

    def __init__(self, app: ASGIApp, json_rpc: ASGIApp) -> None:
        self._app, self._json_rpc = app, json_rpc

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_json_rpc = scope.get("method") == "POST" and scope["path"] == f"{scope.get('root_path', '')}/"
        await (self._json_rpc if is_json_rpc else self._app)(scope, receive, send)


def create_agent_app(service: AgentService) -> FastAPI:
    """Return the application that serves the agent's card, the HTTP bindings and the delegation extension."""

    # These are Starlette routes, because FastAPI's parameter parsing would only add latency.
    async def get_card(request: Request) -> Response:
        return build_card_response(
            request, service.card, service.signer, service.settings.public_url, grpc=service.list_grpc_interfaces
        )

    async def get_jwks(request: Request) -> Response:
        return build_jwks_response(request, service.signer)

    async def decide_approval(request: Request, *, is_granted: bool) -> Response:
        caller, task_id = service.authenticate(request.headers), request.path_params["id"]
        decision = await read_model(request, ApprovalDecision, _MAX_EXTENSION_REQUEST_BYTES)
        task = await service.engine.decide_approval(caller, task_id, decision, is_granted=is_granted)
        return build_model_response(task)

    async def grant_budget(request: Request) -> Response:
        caller = service.authenticate(request.headers)
        grant_request = await read_model(request, BudgetGrantRequest, _MAX_EXTENSION_REQUEST_BYTES)
        return build_model_response(await service.engine.grant_budget(caller, request.path_params["id"], grant_request))

    async def clear_unknown_outcome(request: Request) -> Response:
        caller = service.authenticate(request.headers)
        return build_model_response(await service.engine.clear_unknown_outcome(caller, request.path_params["id"]))

    async def retry_task(request: Request) -> Response:
        caller = service.authenticate(request.headers)
        retry_request = await read_model(request, TaskRetryRequest, _MAX_EXTENSION_REQUEST_BYTES)
        return build_model_response(await service.engine.retry_task(caller, request.path_params["id"], retry_request))

    async def list_unknown_outcomes(request: Request) -> Response:
        caller = service.authenticate(request.headers)
        return build_model_response(await service.engine.list_unknown_outcomes(caller))

    async def list_audit_records(request: Request) -> Response:
        caller, query = service.authenticate(request.headers), parse_params(AuditQuery, dict(request.query_params))
        return build_model_response(await service.engine.audit_log.list_records(caller, query))

    async def list_schedules(request: Request) -> Response:
        caller = service.authenticate(request.headers)
        return build_model_response(await service.engine.scheduler.list_schedules(caller))

    async def apply_schedule_action(request: Request, *, action: ScheduleAction) -> Response:
        caller, name = service.authenticate(request.headers), request.path_params["name"]
        return build_model_response(await service.engine.scheduler.apply_action(caller, name, action))

    app = create_base_app(service)
    app.router.routes.append(Route("/", json_rpc := JsonRpcEndpoint(service), methods=["POST"]))
    app.add_middleware(_JsonRpcFastPath, json_rpc)  # middleware that is added later still runs first
    app.add_middleware(MemoryLimitMiddleware, service)
    app.add_route("/", get_card)
    app.add_route(CARD_PATH, get_card)
    app.add_route(LEGACY_CARD_PATH, get_card)
    app.add_route(JWKS_PATH, get_jwks)
    app.add_route("/tasks/{id}:approve", partial(decide_approval, is_granted=True), ["POST"])
    app.add_route("/tasks/{id}:deny", partial(decide_approval, is_granted=False), ["POST"])
    app.add_route("/tasks/{id}:borrow", grant_budget, ["POST"])
    app.add_route("/tasks/{id}:clear", clear_unknown_outcome, ["POST"])
    app.add_route("/tasks/{id}:retry", retry_task, ["POST"])
    app.add_route("/unknown-outcomes", list_unknown_outcomes)
    app.add_route(AUDIT_PATH, list_audit_records)
    app.add_route("/schedules", list_schedules)
    for action in get_args(ScheduleAction):
        app.add_route(f"/schedules/{{name}}:{action}", partial(apply_schedule_action, action=action), ["POST"])
    app.router.routes += create_task_search_routes(service)
    app.router.routes += [*create_signal_routes(service), *create_blob_routes(service), *create_rest_routes(service)]
    return app
