"""The console's API. It aggregates across agents, for which a browser would need one request per agent."""

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from pydantic_core import to_json

from depute.broker_api import JSON_MEDIA_TYPE, read_model
from depute.protocol.base import Json, Model
from depute.protocol.directory import RankingRequest
from depute_broker.console.cards import describe_agents, describe_pure_skills, describe_skills
from depute_broker.console.inbox import build_inbox
from depute_broker.console.pages import add_static_routes
from depute_broker.console.sign_in import SignInCodes
from depute_broker.console.tasks import build_call_graph, build_task_page, build_task_tree, parse_task_filters
from depute_broker.service import BrokerService

_MAX_SEARCH_BYTES = 128 * 1024


class _SignInRequest(Model):
    code: str


def add_console_routes(app: FastAPI, broker: BrokerService) -> None:
    """Add the console's API and static files to `app`, and set `app.state.sign_in`."""
    sign_in = app.state.sign_in = SignInCodes()

    async def authenticate(request: Request) -> None:
        request.state.caller = broker.verifier.authenticate_request(request.headers)

    @app.post("/console/sign-in")
    async def redeem_code(request: Request) -> Response:
        code = (await read_model(request, _SignInRequest, 1024)).code
        return _build_response({"token": await sign_in.redeem_code(code, broker.issuer, broker.storage)})

    api = APIRouter(prefix="/console", dependencies=[Depends(authenticate)])

    @api.get("/me")
    async def get_caller(request: Request) -> Response:
        caller = request.state.caller
        identity = {"id": caller.id, "kind": caller.kind, "name": caller.name}
        return _build_response(identity | {"approver": caller.approver, "scopes": sorted(caller.scopes)})

    @api.get("/agents")
    async def list_agents() -> Response:
        return _build_response(describe_agents(broker.registry))

    @api.get("/agents/{name}")
    async def list_skills(name: str) -> Response:
        return _build_response(await describe_skills(broker.registry, name))

    @api.post("/search")
    async def search_skills(request: Request) -> Response:
        query = await read_model(request, RankingRequest, _MAX_SEARCH_BYTES)
        matches = await broker.rank_skills(query, request.state.caller, includes_down=True)
        return _build_response({"matches": [match.to_dict() for match in matches]})

    @api.get("/pure-skills")
    async def list_pure_skills() -> Response:
        return _build_response(describe_pure_skills(broker.registry))

    @api.get("/edges")
    async def get_call_graph(request: Request) -> Response:
        return _build_response(await build_call_graph(broker.create_task_index(request)))

    @api.get("/tasks")
    async def list_tasks(request: Request) -> Response:
        filters = parse_task_filters(request.query_params)
        return _build_response(await build_task_page(broker.create_task_index(request), filters))

    @api.get("/tasks/{task_id}")
    async def get_task_tree(request: Request, task_id: str) -> Response:
        return _build_response(await build_task_tree(broker.create_task_index(request), task_id))

    @api.get("/inbox")
    async def get_inbox(request: Request) -> Response:
        return _build_response(await build_inbox(broker.create_task_index(request)))

    app.include_router(api)
    add_static_routes(app)


def _build_response(body: Json) -> Response:
    return Response(to_json(body), headers={"cache-control": "no-store"}, media_type=JSON_MEDIA_TYPE)
