"""The multiplexed binding. Each call on a WebSocket runs as a `POST` to its URL, so it passes every HTTP check."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import lru_cache, partial

from pydantic_core import from_json
from starlette.types import ASGIApp, Receive, Scope, Send

from depute.protocol.errors import ProtocolError
from depute.protocol.multiplex import (
    ACK,
    CALL_HEADERS,
    CANCEL,
    CONNECTION_COUNT_HEADER,
    MAX_REQUEST_BYTES,
    REFUSED,
    REQUEST,
    SUBPROTOCOL,
    FramingError,
    iter_records,
)
from depute.server.requests import decode_headers
from depute.server.service import Service
from depute.settings import Settings
from depute.transport.multiplex.asgi_call import HTTP_SCOPE, AsgiCall
from depute.transport.multiplex.frame_writer import FrameWriter

CALLER_ID_KEY = "depute.caller_id"
"""In the scope of an accepted WebSocket."""
MAX_OPEN_CALLS = 1024
"""Per connection, while `max_connections` limits their total. The client sends a refused call over HTTP."""
_IDLE_SECONDS = 30.0
_REPLICATED_CONNECTION_COUNT = 8
_HANDSHAKE_HEADER = re.compile(rb"sec-websocket-.*|connection|upgrade|content-.*|transfer-encoding|accept-encoding")
_VALID_HEADER_VALUE = re.compile(r"[\t -~]*")
_NORMAL_CLOSURE, _PROTOCOL_ERROR = 1000, 1002


class MultiplexServer:
    """An ASGI application that adds the multiplexed binding to `app`, the application of `service`."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service
        self._sessions: set[_Session] = set()
        self._is_closing = False
        self._tasks: set[asyncio.Task[None]] = set()
        """The open calls of all connections, including closed ones."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "websocket":
            return await self._app(scope, receive, send)
        await receive()
        if not self._accepts_handshake(scope):
            return await send({"type": "websocket.close"})
        settings = self._service.settings
        count = _REPLICATED_CONNECTION_COUNT if settings.database else 1
        self._sessions.add(session := _Session(self._app, scope, send, settings, self._tasks))
        try:
            headers = [(CONNECTION_COUNT_HEADER.encode(), b"%d" % count)]
            await send({"type": "websocket.accept", "subprotocol": SUBPROTOCOL, "headers": headers})
            return await session.run(receive)
        finally:
            self._sessions.remove(session)

    @asynccontextmanager
    async def serve(self, grace_seconds: float) -> AsyncIterator[None]:
        """After the block, refuse new calls, give the open ones `grace_seconds` to respond, and disconnect."""
        try:
            yield
        finally:
            self._is_closing = True
            with suppress(TimeoutError):
                async with asyncio.timeout(grace_seconds):
                    await asyncio.gather(*(session.drain() for session in self._sessions))

    def _accepts_handshake(self, scope: Scope) -> bool:
        headers = decode_headers(scope)
        # The same-origin policy does not cover WebSockets, but a browser always sends Origin.
        if self._is_closing or "origin" in headers or SUBPROTOCOL not in scope["subprotocols"]:
            return False
        try:
            scope[CALLER_ID_KEY] = self._service.authenticate_connection(headers).id
        except ProtocolError:  # the client repeats the call over HTTP, which reports and counts the rejection
            return False
        return True


class _Session:
    def __init__(
        self, app: ASGIApp, handshake: Scope, send: Send, settings: Settings, server_tasks: set[asyncio.Task[None]]
    ) -> None:
        self._app, self._send = app, send
        self._server_tasks, self._max_server_tasks = server_tasks, settings.max_connections
        self._scope = {key: handshake.get(key) for key in ("server", "client", "root_path", "path", "query_string")}
        self._scope |= HTTP_SCOPE | {"method": "POST", "scheme": "https" if handshake["scheme"] == "wss" else "http"}
        self._headers = [
            (name, value)
            for name, value in ((name.lower(), value) for name, value in handshake["headers"])
            if not (_HANDSHAKE_HEADER.fullmatch(name) or name.decode() in CALL_HEADERS)
        ]
        self._headers.append((b"content-type", b"application/json"))
        self._max_head_bytes = settings.max_header_bytes - sum(len(name) + len(value) for name, value in self._headers)
        self._writer = FrameWriter(lambda frame: send({"type": "websocket.send", "bytes": frame}))
        self._calls: dict[int, tuple[AsgiCall, asyncio.Task[None]]] = {}
        self._is_draining = False

    async def run(self, receive: Receive) -> None:
        reader = asyncio.create_task(self._read_frames(receive))
        writer = asyncio.create_task(self._write_frames())
        try:
            sent_count = 0
            while not (await asyncio.wait([reader, writer], timeout=_IDLE_SECONDS, return_when="FIRST_COMPLETED"))[0]:
                if not self._calls and self._writer.queued_count == sent_count:
                    break
                sent_count = self._writer.sent_count
        finally:
            reader.cancel()
            writer.cancel()
            self._writer.close()
            for call, _ in self._calls.values():
                call.receive_control(CANCEL)

    async def drain(self) -> None:
        self._is_draining = True
        if self._calls:
            await asyncio.wait([task for _, task in self._calls.values()])
        await self._writer.flush()
        await self._send_close(_NORMAL_CLOSURE)

    async def _send_close(self, code: int) -> None:
        with suppress(OSError, RuntimeError):  # the connection is closed already
            await self._send({"type": "websocket.close", "code": code})

    async def _write_frames(self) -> None:
        with suppress(OSError, RuntimeError):  # the connection is closed
            await self._writer.run()

    async def _read_frames(self, receive: Receive) -> None:
        try:
            while (message := await receive())["type"] == "websocket.receive":
                if (frame := message.get("bytes")) is None:
                    raise FramingError("A frame must be binary.")
                for record_type, call_id, payload in iter_records(frame):
                    if record_type == REQUEST and call_id not in self._calls:
                        self._start_call(call_id, payload)
                    elif record_type not in (ACK, CANCEL):
                        raise FramingError(f"A record of type {record_type} is not valid for call {call_id}.")
                    elif entry := self._calls.get(call_id):
                        entry[0].receive_control(record_type)
                await self._writer.wait_until_writable()  # a client that does not read gets no further work done
        except FramingError:
            await self._send_close(_PROTOCOL_ERROR)

    def _start_call(self, call_id: int, payload: bytes) -> None:
        head, _, body = payload.partition(b"\n")
        is_too_large = len(payload) > MAX_REQUEST_BYTES or len(head) > self._max_head_bytes
        call_headers = None if is_too_large else _parse_call_headers(head)
        is_full = len(self._calls) >= MAX_OPEN_CALLS or len(self._server_tasks) >= self._max_server_tasks
        if call_headers is None or is_full or self._is_draining:
            self._writer.write_record(REFUSED, call_id)
            return
        writer, headers = self._writer, [*self._headers, *call_headers, (b"content-length", b"%d" % len(body))]
        call = AsgiCall(body, writer)
        task = call.start(
            self._app,
            {**self._scope, "headers": headers},
            lambda record_type, chunk: writer.write_record(record_type, call_id, chunk),
        )
        self._calls[call_id] = call, task
        self._server_tasks.add(task)
        task.add_done_callback(partial(self._remove_call, call_id))

    def _remove_call(self, call_id: int, task: asyncio.Task[None]) -> None:
        del self._calls[call_id]
        self._server_tasks.remove(task)


@lru_cache(maxsize=128)
def _parse_call_headers(head: bytes) -> list[tuple[bytes, bytes]] | None:
    """Return None unless `head` is a JSON object of valid `CALL_HEADERS`."""
    try:
        headers = from_json(head)
    except ValueError:
        return None
    if not (isinstance(headers, dict) and headers.keys() <= CALL_HEADERS):
        return None
    if not all(isinstance(value, str) and _VALID_HEADER_VALUE.fullmatch(value) for value in headers.values()):
        return None
    return [(name.encode(), value.encode()) for name, value in headers.items()]
