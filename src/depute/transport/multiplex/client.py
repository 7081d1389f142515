"""The client's WebSocket connections. Whenever none is available, the caller uses HTTP."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Mapping
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial

import aiohttp
import httpx
from pydantic_core import to_json

from depute.errors import DeputeError
from depute.protocol.multiplex import (
    CALL_HEADERS,
    CANCEL,
    CONNECTION_COUNT_HEADER,
    MAX_FRAME_BYTES,
    MAX_REQUEST_BYTES,
    REFUSED,
    REQUEST,
    RESET,
    SUBPROTOCOL,
    FramingError,
    iter_records,
)
from depute.transport.multiplex.exchange import Exchange
from depute.transport.multiplex.frame_writer import FrameWriter
from depute.transport.outbound import get_tls_context, get_user_agent
from depute.transport.proxies import ProxyScope, select_proxy

logger = logging.getLogger("depute.network")

_HANDSHAKE_WAIT_SECONDS = 0.25
"""After this, calls use HTTP until the handshake ends."""
_IDLE_SECONDS = 15.0
"""It is less than the server's ping timeout, so a client whose event loop was blocked uses no stale connection."""
_MAX_AGE_SECONDS = 60.0
"""An older connection takes no new calls, so that a load balancer's new replicas receive traffic."""
_HEARTBEAT_SECONDS = 20.0
_RECONNECT_SECONDS, _REFUSAL_SECONDS = 1.0, 60.0
_MAX_CONNECTION_COUNT = 16
_MAX_OPEN_CONNECTIONS = 512
"""The gateway needs a connection for each active user and agent, while HTTP connections are shared."""


@dataclass(slots=True)
class _Target:
    """The connections to one URL with one credential."""

    url: str
    authorization: str | None
    connections: list[_Connection | None] = field(default_factory=lambda: [None])
    connect_after: float = 0.0
    used_at: float = -math.inf


class MultiplexClient:
    """Opens connections on demand.

    Args:
        connect_timeout: The seconds that a handshake may take.
        proxy_scope: The hosts to which the proxy variables apply.
    """

    def __init__(self, connect_timeout: float, proxy_scope: ProxyScope) -> None:
        self._connect_timeout, self._proxy_scope = connect_timeout, proxy_scope
        self._targets: dict[tuple[str, str | None], _Target] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._pruned_at = time.monotonic()

    async def start_exchange(
        self, url: str, headers: Mapping[str, str], body: bytes, read_timeout: float | None
    ) -> Exchange | None:
        """Queue a JSON-RPC request, or return None if it must use HTTP."""
        call_headers, now = dict(headers), time.monotonic()
        key = url, call_headers.pop("authorization", None)
        call_headers.pop("content-type", None)
        if len(head := to_json(call_headers)) + len(body) >= MAX_REQUEST_BYTES or call_headers.keys() - CALL_HEADERS:
            return None
        if (target := self._targets.get(key)) is None:
            self._prune_targets(now)
            self._targets[key] = target = _Target(*key)
        idle_seconds, target.used_at, connections = now - target.used_at, now, target.connections
        index = random.randrange(len(connections)) if len(connections) > 1 else 0
        if not ((connection := connections[index]) and connection.accepts_calls(now)):
            # A handshake would only delay a client that calls once, or rarely.
            if idle_seconds > _IDLE_SECONDS or now < target.connect_after or len(self._tasks) >= _MAX_OPEN_CONNECTIONS:
                return None
            connection = connections[index] = _Connection(target)
            task = asyncio.create_task(connection.run(self._connect_timeout, self._proxy_scope), context=Context())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            task.add_done_callback(connection.handle_closed)
        if not connection.writer:
            await connection.handshake_wait_ended.wait()
        return connection.start_exchange(b"%b\n%b" % (head, body), read_timeout)

    async def close(self) -> None:
        """Close all connections. Their open calls raise `Unreachable`."""
        self._targets.clear()
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _prune_targets(self, now: float) -> None:
        if (cutoff := now - _REFUSAL_SECONDS) > self._pruned_at:
            self._targets = {key: target for key, target in self._targets.items() if target.used_at > cutoff}
            self._pruned_at = now


class _Connection:
    def __init__(self, target: _Target) -> None:
        self.writer: FrameWriter | None = None
        """It exists from the handshake until the connection is lost."""
        self.handshake_wait_ended = asyncio.Event()
        self._target = target
        self._exchanges: dict[int, Exchange] = {}
        """By call id, which is the request's number among the writer's records."""
        self._used_at = time.monotonic()
        self._retire_at = self._used_at + _MAX_AGE_SECONDS

    def accepts_calls(self, now: float) -> bool:
        return now < self._retire_at and (now - self._used_at < _IDLE_SECONDS or bool(self._exchanges))

    def start_exchange(self, payload: bytes, read_timeout: float | None) -> Exchange | None:
        if not (writer := self.writer):
            return None
        call_id = writer.queued_count + 1
        writer.write_record(REQUEST, call_id, payload)
        exchange = Exchange(self._target.url, read_timeout, partial(self._send_control, call_id))
        self._exchanges[call_id] = exchange
        return exchange

    def handle_closed(self, _: object = None) -> None:
        """Fail the open calls. One whose request was still queued was certainly not sent."""
        sent_count = self.writer.sent_count if self.writer else 0
        self.writer, self._retire_at = None, 0.0
        self.handshake_wait_ended.set()
        while self._exchanges:
            call_id, exchange = self._exchanges.popitem()
            exchange.receive_record(RESET if call_id <= sent_count else REFUSED)

    async def run(self, connect_timeout: float, proxy_scope: ProxyScope) -> None:
        target = self._target
        timer = asyncio.get_running_loop().call_later(_HANDSHAKE_WAIT_SECONDS, self.handshake_wait_ended.set)
        headers = {"user-agent": get_user_agent()}
        async with aiohttp.ClientSession(headers=headers, middlewares=[self._check_handshake]) as session:
            try:
                proxy = select_proxy(url := httpx.URL(target.url), proxy_scope)
                uses_tls = url.scheme == "https" or (proxy and proxy.url.scheme == "https")
                async with asyncio.timeout(connect_timeout):
                    socket = await session.ws_connect(
                        target.url,
                        protocols=[SUBPROTOCOL],
                        headers={"authorization": target.authorization} if target.authorization else None,
                        ssl=get_tls_context() if uses_tls else True,
                        proxy=str(proxy.url) if proxy else None,
                        heartbeat=_HEARTBEAT_SECONDS,
                        max_msg_size=MAX_FRAME_BYTES + 1,
                        timeout=aiohttp.ClientWSTimeout(ws_close=_RECONNECT_SECONDS),
                    )
                async with socket:
                    if socket.protocol != SUBPROTOCOL:
                        raise FramingError(f"The server did not select the subprotocol {SUBPROTOCOL}.")
                    await self._exchange_frames(socket)
            except (aiohttp.ClientError, OSError, ValueError, FramingError, DeputeError, httpx.InvalidURL) as error:
                logger.debug("Calls use HTTP instead of a multiplexed connection (%s)", type(error).__name__)
                delay = _RECONNECT_SECONDS if isinstance(error, aiohttp.ClientConnectorError) else _REFUSAL_SECONDS
                target.connect_after = time.monotonic() + delay
            finally:
                timer.cancel()
                self.handle_closed()

    async def _check_handshake(
        self, request: aiohttp.ClientRequest, send_request: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """`ws_connect` would follow a redirect, and does not return the response's headers."""
        response = await send_request(request)
        if response.status != 101:
            response.close()
            raise FramingError(f"The server answered the upgrade with HTTP {response.status}.")
        count = min(int(response.headers.get(CONNECTION_COUNT_HEADER, 1)), _MAX_CONNECTION_COUNT)
        self._target.connections += [None] * (count - len(self._target.connections))
        return response

    async def _exchange_frames(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self.writer = FrameWriter(socket.send_bytes)
        self.handshake_wait_ended.set()
        helpers = [asyncio.create_task(self._write_frames(self.writer)), asyncio.create_task(self._close_idle(socket))]
        try:
            while (message := await socket.receive()).type is aiohttp.WSMsgType.BINARY:
                self._used_at = time.monotonic()
                for record_type, call_id, payload in iter_records(message.data):
                    if exchange := self._exchanges.get(call_id):  # otherwise the call was canceled
                        exchange.receive_record(record_type, payload)
                        if exchange.is_finished:
                            del self._exchanges[call_id]
        finally:
            for task in helpers:
                task.cancel()
            self.handle_closed()

    async def _write_frames(self, writer: FrameWriter) -> None:
        with suppress(aiohttp.ClientError, OSError):  # the reader ends after the responses that have arrived
            await writer.run()
        self._retire_at = 0.0

    async def _close_idle(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        while self._exchanges or self.accepts_calls(time.monotonic()):
            await asyncio.sleep(_IDLE_SECONDS / 3)
        self.handle_closed()
        await socket.close()

    def _send_control(self, call_id: int, record_type: int) -> None:
        if self.writer:
            self.writer.write_record(record_type, call_id)
        if record_type == CANCEL and (exchange := self._exchanges.pop(call_id, None)) and exchange.has_timed_out:
            self._retire_at = 0.0  # the server may be frozen, and a new connection may reach another replica
