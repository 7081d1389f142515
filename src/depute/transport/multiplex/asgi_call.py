"""The server's side of one call: it runs the request on an ASGI application, as an HTTP server would."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, MutableMapping
from contextvars import Context
from typing import Any

from pydantic_core import to_json

from depute.protocol.multiplex import ACK, DATA, END, HEAD, MAX_CHUNK_BYTES, RESET, WINDOW_CHUNKS
from depute.transport.multiplex.frame_writer import FrameWriter

logger = logging.getLogger("depute.server")

type AsgiMessage = MutableMapping[str, Any]
type AsgiApp = Callable[
    [AsgiMessage, Callable[[], Awaitable[AsgiMessage]], Callable[[AsgiMessage], Awaitable[None]]], Awaitable[None]
]

HTTP_SCOPE = {"type": "http", "asgi": {"version": "3.0", "spec_version": "2.3"}, "http_version": "1.1"}
"""The fields that the scopes of all calls share."""


class AsgiCall:
    """One request with the body `body`.

    Args:
        writer: The connection's queue, if there is one. The response waits while it is full.
    """

    __slots__ = ("_body", "_changed", "_credit", "_emit_record", "_unsent_bytes", "_writer")

    def __init__(self, body: bytes, writer: FrameWriter | None = None) -> None:
        self._body: bytes | None = body
        self._writer = writer
        self._emit_record: Callable[[int, bytes], None] | None = None
        """None once the response is complete or the client has gone."""
        self._credit = WINDOW_CHUNKS
        self._unsent_bytes = 0
        """What remains of the response's `Content-Length`."""
        self._changed: asyncio.Event | None = None

    def start(self, app: AsgiApp, scope: AsgiMessage, emit_record: Callable[[int, bytes], None]) -> asyncio.Task[None]:
        """Run `app` in a task with an empty context. `emit_record` receives each response record's type and payload."""
        self._emit_record = emit_record
        return asyncio.get_running_loop().create_task(self._run(app, scope), context=Context())

    def receive_control(self, record_type: int) -> None:
        """Apply the client's `ACK` or `CANCEL`. The application sees the second as a disconnection."""
        if record_type == ACK:
            self._credit += 1
        else:
            self._emit_record = None
        self._notify_change()

    def reset(self) -> None:
        """End the response early, unless it has ended."""
        if emit_record := self._emit_record:
            self._emit_record = None
            emit_record(RESET, b"")
            self._notify_change()

    async def _run(self, app: AsgiApp, scope: AsgiMessage) -> None:
        try:
            await app(scope, self._receive, self._send)
        except Exception:
            logger.exception("A request to %s failed", scope["path"])
        finally:
            self.reset()

    async def _receive(self) -> AsgiMessage:
        if (body := self._body) is not None:
            self._body = None
            return {"type": "http.request", "body": body}
        while self._emit_record:
            await self._wait_for_change()
        return {"type": "http.disconnect"}

    async def _send(self, message: AsgiMessage) -> None:
        if message["type"] == "http.response.start":
            headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in message.get("headers", ())}
            self._unsent_bytes = int(headers.get("content-length", 0))
            if self._unsent_bytes <= MAX_CHUNK_BYTES:  # without it most heads are equal, so the client parses them once
                headers.pop("content-length", None)
            if self._emit_record:
                self._emit_record(HEAD, to_json((message["status"], headers)))
            return
        body, has_more = message.get("body", b""), message.get("more_body")
        self._unsent_bytes -= len(body)
        if self._unsent_bytes > 0 and not has_more:  # the gateway has lost its upstream
            self.reset()
        for offset in range(0, len(body) or 1, MAX_CHUNK_BYTES):
            is_last = not has_more and offset + MAX_CHUNK_BYTES >= len(body)
            while not (self._credit or is_last) and self._emit_record:
                await self._wait_for_change()
            if self._writer and self._writer.is_full:
                await self._writer.wait_until_writable()
            if not self._emit_record:
                return
            self._credit -= 1
            self._emit_record(END if is_last else DATA, body[offset : offset + MAX_CHUNK_BYTES])
        if not has_more:
            self._emit_record = None
            self._notify_change()

    async def _wait_for_change(self) -> None:
        self._changed = self._changed or asyncio.Event()
        await self._changed.wait()

    def _notify_change(self) -> None:
        if changed := self._changed:
            self._changed = None
            changed.set()
