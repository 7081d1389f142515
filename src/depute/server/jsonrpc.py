"""The JSON-RPC binding (A2A section 9), for A2A 1.0 and 0.3."""

from functools import partial
from typing import Any

from fastapi import Response
from pydantic_core import from_json, to_json
from starlette.types import Receive, Scope, Send

from depute.auth.caller import Caller
from depute.engine.streams import TaskStream
from depute.protocol.base import Model
from depute.protocol.compat import v03
from depute.protocol.errors import InvalidRequest, MethodNotFound, ProtocolError, TaskNotFound
from depute.protocol.models import Event
from depute.protocol.requests import LEGACY_VERSION, VERSION, VERSION_HEADER
from depute.server.agent_service import AgentService
from depute.server.blobs import add_links
from depute.server.operations import Headers, check_version, parse_version
from depute.server.requests import decode_headers, get_requested_version, read_json
from depute.server.responses import (
    JSON_MEDIA_TYPE,
    JsonBytesResponse,
    build_stream_response,
    get_error_headers,
    to_protocol_error,
)

_RESULT_TEMPLATE = b'{"jsonrpc":"2.0","id":%b,"result":%b}'
_MAX_ID_LENGTH = 1024


class JsonRpcEndpoint:
    """The ASGI application for JSON-RPC requests. It converts every exception to a JSON-RPC error."""

    def __init__(self, service: AgentService) -> None:
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await _handle_request(self._service, scope, receive)
        await response(scope, receive, send)


async def _handle_request(service: AgentService, scope: Scope, receive: Receive) -> Response:
    request_id: Any = None
    is_legacy = False

    def encode_event(event: Event, is_last: bool) -> bytes:
        body = to_json(v03.event_to_legacy(event.to_dict(), final=is_last)) if is_legacy else event.to_json()
        return _RESULT_TEMPLATE % (to_json(request_id), body)

    def encode_error(error: ProtocolError) -> bytes:
        return to_json({"jsonrpc": "2.0", "id": request_id, "error": error.to_rpc()})

    # A function, since an error in a local of the raising frame is a reference cycle that retains the request.
    def build_rejection(error: ProtocolError) -> Response:
        status = error.http if error.code == ProtocolError.code else 200
        return Response(encode_error(error), status, get_error_headers(error), JSON_MEDIA_TYPE)

    try:
        dispatcher, headers = service.dispatcher, decode_headers(scope)
        caller = dispatcher.authenticate(headers)
        envelope = await read_json(headers, receive, service.settings, envelope_depth=1)
        if not isinstance(envelope, dict) or not isinstance(envelope.get("id"), str | int | float | None):
            raise InvalidRequest("Send one JSON-RPC request object, with a string or a number as its id.")
        if len(str(envelope.get("id"))) > _MAX_ID_LENGTH:  # every event of a stream repeats the id
            raise InvalidRequest(f"The request id must have at most {_MAX_ID_LENGTH} characters.")
        request_id, method, params = envelope.get("id"), envelope.get("method"), envelope.get("params")
        if envelope.get("jsonrpc") != "2.0" or not isinstance(method, str):
            raise InvalidRequest('A request must have "jsonrpc": "2.0" and a method.')
        params = {} if params is None else params
        if headers.get(VERSION_HEADER) != VERSION:
            requested_version = get_requested_version(scope, headers)
            # A 1.0 method without the version header gets VersionNotSupported, not MethodNotFound.
            is_legacy = parse_version(requested_version) == LEGACY_VERSION and not dispatcher.has_operation(method)
            if not is_legacy:
                check_version(requested_version)
        result: bytes | Model | TaskStream
        if is_legacy:
            result = await _dispatch_legacy(service, scope, method, caller, params, headers)
        else:
            result = await dispatcher.dispatch(method, caller, params, headers)
        if isinstance(result, TaskStream):
            return await build_stream_response(
                result,
                encode_event,
                encode_error,
                partial(add_links, service, scope),
                dispatcher.get_extension_headers(headers),
            )
        body = result if isinstance(result, bytes) else service.encode_result(result, scope)
        body = _RESULT_TEMPLATE % (to_json(request_id), await add_links(service, scope, body))
        return JsonBytesResponse(body, dispatcher.get_extension_headers(headers))
    except Exception as error:
        return build_rejection(service.meter.record_rejection(to_protocol_error(error)))


async def _dispatch_legacy(
    service: AgentService, scope: Scope, method: str, caller: Caller, params: Any, headers: Headers
) -> bytes | TaskStream:
    if (operation := v03.OPERATIONS.get(method)) is None:
        raise MethodNotFound(f"A2A {LEGACY_VERSION} has no method {method[:100]!r}.")
    service.dispatcher.check_part_count(params)
    params = v03.params_from_legacy(operation, params)
    # In 0.3 the config id is optional, and defaults to the task's first config.
    lacks_id = operation == "GetTaskPushNotificationConfig" and isinstance(params, dict) and "id" not in params
    dispatched_operation = "ListTaskPushNotificationConfigs" if lacks_id else operation
    result = await service.dispatcher.dispatch(dispatched_operation, caller, params, headers)
    if isinstance(result, TaskStream):
        return result
    document = from_json(service.encode_result(result, scope))
    if lacks_id and not document["configs"]:
        raise TaskNotFound("The task has no push notification config.")
    return to_json(v03.result_to_legacy(operation, document["configs"][0] if lacks_id else document))
