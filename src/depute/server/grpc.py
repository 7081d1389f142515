"""The gRPC binding (A2A section 10). It requires the `grpc` extra."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any
from weakref import WeakValueDictionary

import grpc
from pydantic_core import from_json, to_json

from depute.auth.caller import Caller
from depute.byte_budget import (
    SMALL_MESSAGE_BYTES,
    Reservation,
    TaskReads,
    build_unsent_response_error,
    estimate_parsed_bytes,
)
from depute.engine.streams import TaskStream
from depute.errors import SetupError
from depute.protocol.base import Model
from depute.protocol.errors import InvalidParams, InvalidRequest, Overloaded, ProtocolError
from depute.protocol.json_limits import check_json_limits
from depute.protocol.protobuf import SERVICE, STATUS_KEY, decode_message, get_message_types, to_message, to_status
from depute.protocol.requests import VERSION_HEADER
from depute.server.operations import OperationDispatcher, check_version
from depute.server.process_limits import compute_max_connections
from depute.server.responses import to_protocol_error
from depute.server.service import Service
from depute.server.tls import load_certificate

_MAX_CONCURRENT_READS = 8
"""For one caller and method. gRPC reveals a message's size only once it has buffered all of it."""
_IDLE_TIMEOUT_MILLISECONDS = 75_000


@asynccontextmanager
async def serve_grpc(
    dispatcher: OperationDispatcher, encode_result: Callable[[Model], bytes], service: Service
) -> AsyncIterator[int]:
    """Serve gRPC for the duration of the block, and yield the port. Raises `SetupError` if it cannot be bound."""
    settings = service.settings
    handlers = {
        method.name: _create_method_handler(dispatcher, encode_result, method, service) for method in SERVICE.methods
    }
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)],
        # With the default SO_REUSEPORT, a second server would bind a port that is in use and receive some calls.
        options=[
            ("grpc.so_reuseport", int(service.worker is not None)),
            ("grpc.max_receive_message_length", settings.max_request_bytes),
            ("grpc.http2.bdp_probe", 0),  # it would grow the window, and so the buffers, of calls that are not read
            ("grpc.server_handshake_timeout_ms", min(int(settings.header_timeout * 1000), 2**31 - 1)),
            ("grpc.max_connection_idle_ms", _IDLE_TIMEOUT_MILLISECONDS),
            ("grpc.max_allowed_incoming_connections", max(1, compute_max_connections(settings) // 2)),
            ("grpc.max_metadata_size", settings.max_header_bytes),
            ("grpc.absolute_max_metadata_size", settings.max_header_bytes),
        ],
    )
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    address = f"{host}:{service.worker.grpc_port if service.worker else settings.grpc_port}"
    try:
        if certificate := load_certificate(settings):
            credentials = grpc.ssl_server_credentials([(certificate.key_pem, certificate.chain_pem)])
            port = server.add_secure_port(address, credentials)
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        raise SetupError(f"Cannot listen on {host}:{settings.grpc_port}. Change --grpc-port.") from None
    await server.start()
    try:
        yield port
    finally:
        await server.stop(grace=1)


def _build_abort_arguments(error: ProtocolError) -> tuple[Any, ...]:
    status = to_status(error)
    return grpc.StatusCode[error.grpc], status.message, ((STATUS_KEY, status.SerializeToString()),)


def _create_method_handler(
    dispatcher: OperationDispatcher, encode_result: Callable[[Model], bytes], method: Any, service: Service
) -> Any:
    request_type, response_type = get_message_types(method.name)
    add_links, settings, budgets = dispatcher.engine.resources.file_links.add_links, service.settings, service.budgets
    read_permits: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    def release_at_end(reservation: Reservation, context: Any) -> None:
        context.add_done_callback(lambda _: reservation.release())

    async def read_params(caller: Caller, context: Any) -> Any:
        permits = read_permits.setdefault(caller.id, asyncio.Semaphore(_MAX_CONCURRENT_READS))
        try:
            async with permits, asyncio.timeout(settings.body_timeout):
                request = await context.read()
        except TimeoutError:
            raise InvalidRequest(
                f"The request did not arrive within body_timeout={settings.body_timeout:g} s."
            ) from None
        if not isinstance(request, bytes):
            raise InvalidRequest("The call ended without a request message.")
        reservation = None
        if len(request) > SMALL_MESSAGE_BYTES:
            release_at_end(reservation := budgets.open_request(caller.id), context)
            reservation.grow(len(request))
        try:
            params = decode_message(request, request_type, settings.max_values)
        except ValueError as error:
            raise InvalidParams(f"Bad parameters: {error}") from None
        check_json_limits(text := to_json(params), settings.max_values, settings.max_nesting)
        if reservation:
            reservation.grow(max(estimate_parsed_bytes(text) - len(request), 0))
        return params

    async def dispatch_request(context: Any) -> tuple[Caller, Any]:
        headers = {key: value for key, value in context.invocation_metadata() if isinstance(value, str)}
        caller = dispatcher.authenticate(headers)
        check_version(headers.get(VERSION_HEADER))
        reads = TaskReads(budgets.task_reads, lambda: caller.id)
        context.add_done_callback(lambda _: reads.close())
        result = await dispatcher.dispatch(method.name, caller, await read_params(caller, context), headers)
        if extension_headers := dispatcher.get_extension_headers(headers):
            await context.send_initial_metadata(tuple(extension_headers.items()))
        return caller, result

    def reserve_response(caller: Caller, body: bytes) -> Reservation:
        try:
            return budgets.responses.reserve(caller.id, len(body) if len(body) > SMALL_MESSAGE_BYTES else 0)
        except Overloaded as cause:
            raise build_unsent_response_error(cause) from None

    async def abort_call(context: Any, cause: Exception) -> None:
        await context.abort(*_build_abort_arguments(service.meter.record_rejection(to_protocol_error(cause))))

    async def handle_unary(_: object, context: Any) -> Any:
        try:
            caller, result = await dispatch_request(context)
            body = await add_links(encode_result(result))
            if len(body) > SMALL_MESSAGE_BYTES:
                release_at_end(reserve_response(caller, body), context)
            return to_message(from_json(body), response_type)
        except Exception as cause:
            return await abort_call(context, cause)

    async def handle_streaming(_: object, context: Any) -> AsyncIterator[Any]:
        stream: TaskStream
        try:
            caller, stream = await dispatch_request(context)
            while not stream.is_done:
                for event in await stream.read_events():
                    with reserve_response(caller, body := await add_links(event.to_json())):
                        yield to_message(from_json(body), response_type)
        except Exception as cause:
            await abort_call(context, cause)

    # On the wire, a unary request is a stream of one message. As a stream, it is not buffered before authentication.
    if method.server_streaming:
        return grpc.stream_stream_rpc_method_handler(handle_streaming, None, response_type.SerializeToString)
    return grpc.stream_unary_rpc_method_handler(handle_unary, None, response_type.SerializeToString)
