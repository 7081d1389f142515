"""The HTTP routes that send a signal: one for authenticated callers, and the callback URLs."""

from fastapi import Request, Response
from starlette.routing import Route

from depute.protocol.base import compute_digest
from depute.protocol.errors import parse_params
from depute.protocol.json_limits import parse_json
from depute.protocol.signals import CALLBACK_KEY_HEADERS, CALLBACKS_PATH, MAX_SIGNAL_BYTES, SignalRequest
from depute.server.agent_service import AgentService
from depute.server.requests import read_body, read_model
from depute.server.responses import JSON_MEDIA_TYPE, build_model_response


def create_signal_routes(service: AgentService) -> list[Route]:
    """Return the routes `POST /tasks/ID:signal` and `POST /callbacks/ID/SECRET`."""

    async def send_signal(request: Request) -> Response:
        caller = service.authenticate(request.headers)
        signal = await read_model(request, SignalRequest, MAX_SIGNAL_BYTES)
        return build_model_response(await service.engine.signals.send_signal(caller, request.path_params["id"], signal))

    async def receive_callback(request: Request) -> Response:
        signals, settings = service.engine.signals, service.settings
        task, name = await signals.find_callback(request.path_params["id"], request.path_params["secret"])
        body = await read_body(request.headers, request.receive, MAX_SIGNAL_BYTES)
        value = parse_json(body, settings.max_values, settings.max_nesting) if body.strip() else None
        # A provider that sends no key repeats the same body when it retries.
        key = next(filter(None, map(request.headers.get, CALLBACK_KEY_HEADERS)), None) or compute_digest(value)
        await signals.send_callback(task, parse_params(SignalRequest, {"name": name, "value": value, "key": key}))
        return Response(b'{"status":"accepted"}', media_type=JSON_MEDIA_TYPE)

    return [
        Route("/tasks/{id}:signal", send_signal, methods=["POST"]),
        Route(CALLBACKS_PATH + "/{id}/{secret}", receive_callback, methods=["POST"]),
    ]
