"""Every use of uvicorn, including its internals. Review this file when uvicorn is upgraded."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any, cast

import uvicorn
from pydantic_core import to_json
from starlette.types import ASGIApp, Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from depute.byte_budget import SMALL_MESSAGE_BYTES
from depute.protocol.errors import TooLarge
from depute.protocol.multiplex import MAX_FRAME_BYTES
from depute.server.connection_limits import ConnectionLimiter, PeerWait
from depute.server.memory_limits import get_caller_id
from depute.server.multiplex import CALLER_ID_KEY
from depute.server.service import ListenerUrls
from depute.settings import Settings

_MAX_PIPELINED_REQUESTS = 128
SHUTDOWN_GRACE_SECONDS = 1
"""For how long open requests may continue after the drain."""


def get_loop_factory() -> Callable[[], asyncio.AbstractEventLoop] | None:
    """Return the event loop factory that uvicorn selects for this platform."""
    return uvicorn.Config("", log_config=None).get_loop_factory()


@asynccontextmanager
async def serve_http(
    app: ASGIApp,
    server_socket: socket.socket,
    urls: ListenerUrls,
    settings: Settings,
    tls_context: ssl.SSLContext | None,
) -> AsyncIterator[ListenerUrls]:
    """Serve `app` on `server_socket`, without its lifespan, for the duration of the block. Yields the socket's URLs."""
    limiter = ConnectionLimiter(settings)

    class ConfiguredProtocol(_HttpProtocol):
        _limiter = limiter
        _max_header_bytes = settings.max_header_bytes

    class ConfiguredWebSocketProtocol(_WebSocketProtocol):
        _limiter = limiter

    config = uvicorn.Config(
        app,
        http=ConfiguredProtocol,
        lifespan="off",
        ws=ConfiguredWebSocketProtocol,
        ws_max_size=MAX_FRAME_BYTES,
        ws_per_message_deflate=False,
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=SHUTDOWN_GRACE_SECONDS,
    )
    server = _TlsServer(config, tls_context, settings.header_timeout) if tls_context else _Server(config)
    server_task = asyncio.create_task(server.serve([server_socket]))
    limiter_task = asyncio.create_task(limiter.run())
    try:
        yield urls
    finally:
        limiter_task.cancel()
        server.should_exit = True
        await server_task


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `run_until_signal` handles signals, so that tasks drain before the connections close


class _TlsServer(_Server):
    """Limits the duration of a handshake, for which uvicorn has no option."""

    def __init__(self, config: uvicorn.Config, context: ssl.SSLContext, handshake_timeout: float) -> None:
        super().__init__(config)
        self._context, self._handshake_timeout = context, handshake_timeout

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        create_protocol = partial(
            cast(Any, self.config.http_protocol_class),
            config=self.config,
            server_state=self.server_state,
            app_state=self.lifespan.state,
        )
        for server_socket in sockets or ():
            server = await asyncio.get_running_loop().create_server(
                create_protocol,
                sock=server_socket,
                backlog=self.config.backlog,
                ssl=self._context,
                ssl_handshake_timeout=self._handshake_timeout,
            )
            self.servers.append(server)


def _count_unsent_bytes(transport: asyncio.Transport) -> int:
    try:
        return transport.get_write_buffer_size()
    except AttributeError:  # asyncio's TLS transport drops its state when it is closed twice
        return 0


class _CoalescingTransport:
    """Buffers writes until the next event loop iteration.

    uvicorn writes a response's headers and body separately. The second system call, and the client's second wakeup,
    cost a tenth of a fast task.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self.is_closing = transport.is_closing
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self._buffer: list[bytes] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._buffer:
            self._loop.call_soon(self._flush_buffer)
        self._buffer.append(data)
        if len(data) > SMALL_MESSAGE_BYTES:  # flow control sees only the bytes in the socket's transport
            self._flush_buffer()

    def close(self) -> None:
        self._flush_buffer()
        self._transport.close()

    def unwrap(self) -> asyncio.Transport:
        self._flush_buffer()
        return self._transport

    def _flush_buffer(self) -> None:
        chunks, self._buffer = self._buffer, []
        if chunks and not self.is_closing():
            self._transport.write(b"".join(chunks))


class _WebSocketProtocol(WebSocketsSansIOProtocol):
    """Counts toward the connection limit, and is closed if its client stops reading."""

    _limiter: ConnectionLimiter
    _drain_count = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.conn.debug = False  # at the debug level it would log the Authorization header and the frames
        super().connection_made(transport)
        self._limiter.add_connection(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._limiter.remove_connection(self)
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._drain_count += 1
        super().resume_writing()

    def get_peer_wait(self) -> tuple[PeerWait, Hashable] | None:
        if unsent_bytes := _count_unsent_bytes(self.transport):
            return PeerWait.RESPONSE_READ, (self._drain_count, unsent_bytes // SMALL_MESSAGE_BYTES)
        return None

    def get_caller_id(self) -> str | None:
        caller_id: str | None = getattr(self, "scope", {}).get(CALLER_ID_KEY)
        return caller_id

    def abort(self) -> None:
        self.transport.abort()


class _HttpProtocol(HttpToolsProtocol):
    """Adds write coalescing, timeouts and limits. uvicorn buffers any amount of headers and pipelined requests."""

    _limiter: ConnectionLimiter
    _max_header_bytes: int
    _request_count = _body_bytes = _drain_count = 0
    _buffered_bytes = 0
    """The bytes received since the last complete header section or body chunk."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _CoalescingTransport(transport)))
        self._limiter.add_connection(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._limiter.remove_connection(self)
        super().connection_lost(exc)

    def handle_websocket_upgrade(self) -> None:
        self._limiter.remove_connection(self)  # another protocol takes over the transport
        self.transport = cast(_CoalescingTransport, self.transport).unwrap()  # a frame is one write already
        super().handle_websocket_upgrade()

    def resume_writing(self) -> None:
        self._drain_count += 1
        super().resume_writing()

    def get_peer_wait(self) -> tuple[PeerWait, Hashable] | None:
        cycle = self.cycle
        if unsent_bytes := _count_unsent_bytes(self.transport):
            return PeerWait.RESPONSE_READ, (self._drain_count, unsent_bytes // SMALL_MESSAGE_BYTES)
        if cycle is None or cycle.response_complete:  # any received byte cancels uvicorn's keep-alive timer
            return None if self.timeout_keep_alive_task else (PeerWait.HEADERS, self._request_count)
        if cycle.more_body and not (self.flow.read_paused or cycle.waiting_for_100_continue):
            return PeerWait.REQUEST_BODY, (self._request_count, self._body_bytes // SMALL_MESSAGE_BYTES)
        return None

    def get_caller_id(self) -> str | None:
        is_idle = self.cycle is None or self.cycle.response_complete
        return None if is_idle else get_caller_id(cast(Scope, self.cycle.scope))

    def abort(self) -> None:
        self.transport.abort()

    def data_received(self, data: bytes | memoryview) -> None:
        self._buffered_bytes += len(data)
        super().data_received(data)
        if self._buffered_bytes > self._max_header_bytes and not self.transport.is_closing():
            self._reject_large_headers()

    def on_headers_complete(self) -> None:
        if (
            self._buffered_bytes > self._max_header_bytes
            and len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > self._max_header_bytes
        ):
            self._reject_large_headers()
            raise ConnectionAbortedError  # stops the parser
        if len(self.pipeline) >= _MAX_PIPELINED_REQUESTS:
            self.abort()
            raise ConnectionAbortedError
        self._buffered_bytes = 0
        self._request_count += 1
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._buffered_bytes = 0
        self._body_bytes += len(body)
        super().on_body(body)

    def _reject_large_headers(self) -> None:
        error = TooLarge(
            f"The request's URL and headers are over the limit of {self._max_header_bytes} bytes (--max-header-bytes)."
        )
        body = to_json({"error": error.to_rest() | {"code": 431}})
        headers = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
        self.transport.write(STATUS_LINE[431] + headers + body)
        self.transport.close()
