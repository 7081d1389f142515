"""An agent's routes for task search and for its change feed."""

from fastapi import Request, Response
from starlette.routing import Route

from depute.protocol.errors import Forbidden
from depute.protocol.task_search import (
    MAX_SEARCH_REQUEST_BYTES,
    TASK_CHANGES_PATH,
    TASK_INDEX_SCOPE,
    TASK_SEARCH_PATH,
    AgentSearchRequest,
    TaskChangesRequest,
)
from depute.server.agent_service import AgentService
from depute.server.requests import read_model
from depute.server.responses import build_model_response


def create_task_search_routes(service: AgentService) -> list[Route]:
    """Return the routes at `TASK_SEARCH_PATH` and `TASK_CHANGES_PATH`."""

    async def search_tasks(request: Request) -> Response:
        caller = service.authenticate(request.headers)
        search = await read_model(request, AgentSearchRequest, MAX_SEARCH_REQUEST_BYTES)
        return build_model_response(await service.dispatcher.search_tasks(caller, search))

    async def read_changes(request: Request) -> Response:
        if TASK_INDEX_SCOPE not in service.authenticate(request.headers).scopes:
            raise Forbidden(f"The change feed has all callers' tasks, so it requires the scope {TASK_INDEX_SCOPE}.")
        changes_request = await read_model(request, TaskChangesRequest, MAX_SEARCH_REQUEST_BYTES)
        return build_model_response(await service.engine.catalog.read_changes(changes_request))

    return [
        Route(TASK_SEARCH_PATH, search_tasks, methods=["POST"]),
        Route(TASK_CHANGES_PATH, read_changes, methods=["POST"]),
    ]
