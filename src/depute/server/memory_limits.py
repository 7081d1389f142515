"""ASGI middleware that charges large HTTP requests and responses to the server's memory budgets."""

import logging
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from depute.byte_budget import (
    SMALL_MESSAGE_BYTES,
    RequestReservation,
    Reservation,
    TaskReads,
    build_unsent_response_error,
    estimate_parsed_bytes,
    get_current_reads,
)
from depute.protocol.errors import Overloaded, ProtocolError
from depute.server.responses import build_error_response
from depute.server.service import Service

logger = logging.getLogger("depute.server")

UNAUTHENTICATED_CALLER_ID = "unauthenticated"
"""All requests without a valid token, such as callbacks and signed downloads, count as one caller."""
_EXCHANGE_KEY = "depute.exchange"
_WRITE_BYTES = 256 * 1024


class _ResponseAborted(Exception):
    """Stops an application whose response cannot be continued."""


def get_caller_id(scope: Scope) -> str:
    """Return the id of the caller that the request `scope` is charged to."""
    exchange: _Exchange | None = scope.get(_EXCHANGE_KEY)
    return exchange.get_caller_id() if exchange else UNAUTHENTICATED_CALLER_ID


class MemoryLimitMiddleware:
    """It reads nothing itself, so a request that the application rejects unread is never charged."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if exchange := scope.get(_EXCHANGE_KEY):  # behind the gateway, which cannot verify an agent's token
            exchange.authenticator, exchange.headers = self._service, scope["headers"]
            return await self._app(scope, receive, send)
        scope[_EXCHANGE_KEY] = exchange = _Exchange(self._service, scope, receive, send)
        reads = TaskReads(self._service.budgets.task_reads, exchange.get_caller_id)
        try:
            await self._app(scope, exchange.receive, exchange.send)
        except* _ResponseAborted:
            pass
        finally:
            del scope[_EXCHANGE_KEY]  # a reference cycle
            reads.close()
            if exchange.request:
                exchange.request.release()
            if exchange.response:
                exchange.response.release()
        return None


class _Exchange:
    """One request and its response. The class attributes are initial values, which a small request never changes."""

    request: RequestReservation | None = None
    response: Reservation | None = None
    """For a response with a large `Content-Length`: the bytes of its largest chunk."""
    _received_bytes = 0
    _is_body_unread = False
    _held_start: Message | None = None

    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send) -> None:
        self.authenticator = self._service = service
        self.headers = scope["headers"]
        self._scope, self._receive, self._send = scope, receive, send

    def get_caller_id(self) -> str:
        try:
            return self.authenticator.authenticate(Headers(raw=self.headers)).id
        except ProtocolError:
            return UNAUTHENTICATED_CALLER_ID

    async def receive(self) -> Message:
        """Raises Overloaded if the body does not fit the budget."""
        if self._received_bytes > SMALL_MESSAGE_BYTES:
            return await self._receive_large_body(None)
        message = await self._receive()
        self._received_bytes += len(message.get("body", b""))
        return await self._receive_large_body(message) if self._received_bytes > SMALL_MESSAGE_BYTES else message

    async def _receive_large_body(self, message: Message | None) -> Message:
        # Bytes are charged as they arrive, so that a Content-Length alone holds nothing.
        self.request = request = self.request or self._service.budgets.open_request(self.get_caller_id())
        try:
            if message is None:
                async with request.wait_for_peer():
                    message = await self._receive()
                request.grow(estimate_parsed_bytes(message.get("body", b"")))
            else:
                earlier_bytes = self._received_bytes - len(message["body"])
                request.grow(earlier_bytes + estimate_parsed_bytes(message["body"]))
        except Overloaded:
            request.release()
            self._is_body_unread = message is None or bool(message.get("more_body"))
            self._received_bytes = 0
            raise
        if not message.get("more_body"):
            self._received_bytes = 0  # any further call waits for a disconnect, and is no transfer
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            for name, value in message.get("headers", ()):
                if name == b"content-length" and int(value) > SMALL_MESSAGE_BYTES:
                    self._held_start = message  # the first chunk decides whether the status stands
                    if reads := get_current_reads():  # the response is built, and has its own budget
                        reads.release()
                    return
            await self._send(message)
        elif self._held_start or self.response:
            await self._send_sized_body(message)
        elif len(message.get("body", b"")) > SMALL_MESSAGE_BYTES:
            await self._send_large_event(message)
        elif self._is_body_unread:
            await self._send_rejection(message)
        else:
            await self._send(message)

    async def _send_rejection(self, message: Message) -> None:
        """Many clients read only once they have sent the whole body, and a close before that would be a reset."""
        await self._send({**message, "more_body": True})
        remaining_bytes = self._service.settings.max_request_bytes
        while remaining_bytes > 0 and (chunk := await self._receive()).get("more_body"):
            remaining_bytes -= len(chunk.get("body", b""))
        self._is_body_unread = False
        await self._send({**message, "body": b""})

    async def _send_sized_body(self, message: Message) -> None:
        start, self._held_start = self._held_start, None
        self.response = response = self.response or self._service.budgets.responses.reserve(self.get_caller_id())
        try:
            response.grow(max(len(message.get("body", b"")) - response.byte_count, 0))
            if start:
                await self._send(start)
                start = None
            await self._write_chunks(message, response)
        except Overloaded as cause:
            if start:
                is_safe = self._scope["method"] in ("GET", "HEAD")
                error = self._service.meter.record_rejection(cause if is_safe else build_unsent_response_error(cause))
                await build_error_response(error)(self._scope, self._receive, self._send)
            else:
                logger.warning("A response to %s was cut short. %s", response.caller_id, cause)
            raise _ResponseAborted from None

    async def _send_large_event(self, message: Message) -> None:
        """A stream whose event does not fit ends early, and its client subscribes again."""
        try:
            reservation = self._service.budgets.responses.reserve(self.get_caller_id(), len(message["body"]))
        except Overloaded:
            await self._send({"type": "http.response.body", "body": b""})
            raise _ResponseAborted from None
        with suppress(Overloaded), reservation:
            return await self._write_chunks(message, reservation)
        raise _ResponseAborted

    async def _write_chunks(self, message: Message, reservation: Reservation) -> None:
        """Flow control applies between writes, so the reservation lasts until the client has read nearly all."""
        body, has_more = message.get("body", b""), message.get("more_body", False)
        async with reservation.wait_for_peer():
            for offset in range(0, len(body) or 1, _WRITE_BYTES):
                end = offset + _WRITE_BYTES
                await self._send({**message, "body": body[offset:end], "more_body": has_more or end < len(body)})
