"""The HTTP+JSON binding (A2A section 11)."""

from functools import partial

from fastapi import Response
from pydantic_core import to_json
from starlette.datastructures import QueryParams
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from depute.engine.streams import TaskStream
from depute.protocol.base import Json
from depute.protocol.errors import InvalidRequest, ProtocolError
from depute.protocol.models import Event
from depute.protocol.rest import A2A_JSON, ROUTES
from depute.server.agent_service import AgentService
from depute.server.blobs import add_links
from depute.server.operations import Headers, check_version
from depute.server.requests import decode_headers, get_requested_version, read_json
from depute.server.responses import JSON_MEDIA_TYPE, build_error_response, build_stream_response, to_protocol_error


def create_rest_routes(service: AgentService) -> list[Route]:
    """Return the binding's routes. An agent is single-tenant, so a tenant prefix is accepted and ignored."""
    return [
        Route(prefix + path, _RestEndpoint(service, operation, path), methods=methods)
        for prefix in ("", "/{tenant}")
        for operation, (path, methods) in ROUTES.items()
    ]


class _RestEndpoint:
    def __init__(self, service: AgentService, operation: str, path: str) -> None:
        self._service = service
        self._operation = operation
        self._path_parameters = [name for name in ("id", "taskId") if f"{{{name}}}" in path]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = decode_headers(scope)
        # Clients that predate A2A's media type expect application/json.
        named_types = headers.get("accept", "") + headers.get("content-type", "")
        media_type = A2A_JSON if A2A_JSON in named_types else JSON_MEDIA_TYPE
        try:
            response = await self._handle_request(scope, receive, headers, media_type)
        except Exception as error:
            error_type = media_type if JSON_MEDIA_TYPE in named_types else A2A_JSON
            response = build_error_response(self._service.meter.record_rejection(to_protocol_error(error)), error_type)
        await response(scope, receive, send)

    async def _handle_request(self, scope: Scope, receive: Receive, headers: Headers, media_type: str) -> Response:
        dispatcher = self._service.dispatcher
        caller = dispatcher.authenticate(headers)
        check_version(get_requested_version(scope, headers))
        result = await dispatcher.dispatch(
            self._operation, caller, await self._read_params(scope, receive, headers), headers
        )
        link_files = partial(add_links, self._service, scope)
        if isinstance(result, TaskStream):
            return await build_stream_response(
                result, _encode_event, _encode_error, link_files, dispatcher.get_extension_headers(headers), "error"
            )
        return Response(
            await link_files(self._service.encode_result(result, scope)),
            200,
            dispatcher.get_extension_headers(headers),
            media_type,
        )

    async def _read_params(self, scope: Scope, receive: Receive, headers: Headers) -> Json:
        if scope["method"] == "POST":
            params = await read_json(headers, receive, self._service.settings)
            if not isinstance(params, dict):
                raise InvalidRequest("The body must be one JSON object.")
        else:
            params = {name: value for name, value in QueryParams(scope["query_string"]).items() if value}
        return params | {name: scope["path_params"][name] for name in self._path_parameters}


def _encode_event(event: Event, _is_last: bool) -> bytes:
    return event.to_json()


def _encode_error(error: ProtocolError) -> bytes:
    return to_json({"error": error.to_rest()})
