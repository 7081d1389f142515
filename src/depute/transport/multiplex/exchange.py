"""The client's side of one call: it turns response records into a response."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from functools import lru_cache

import httpx
from pydantic import TypeAdapter

from depute.errors import Unreachable
from depute.protocol.errors import InvalidAgentResponse
from depute.protocol.multiplex import ACK, CANCEL, DATA, END, HEAD, REFUSED, RESET, WINDOW_CHUNKS, FramingError
from depute.transport.urls import get_redacted_url


class Exchange(httpx.AsyncByteStream):
    """The response to one request, and the stream of its body.

    Args:
        url: The request's URL.
        read_timeout: The seconds to wait for each record, or None.
        send_control: Sends `ACK` or `CANCEL` to the server.
    """

    def __init__(self, url: str, read_timeout: float | None, send_control: Callable[[int], None]) -> None:
        self.is_finished = False
        """No more records are expected."""
        self.has_timed_out = False
        self._url, self._read_timeout, self._send_control = url, read_timeout, send_control
        self._head = b""
        self._chunks: deque[bytes] = deque()
        self._failure: str | None = None
        self._is_refused = False
        self._waiter: asyncio.Future[None] | None = None

    def receive_record(self, record_type: int, payload: bytes = b"") -> None:
        """Apply a record from the server. Raises FramingError if it is not valid at this point."""
        if record_type == HEAD and not self._head:
            self._head = payload
        elif (record_type == END or (record_type == DATA and len(self._chunks) < WINDOW_CHUNKS)) and self._head:
            self._chunks.append(payload)
            self.is_finished = record_type == END
        elif record_type == RESET:
            self.is_finished, self._failure = True, "ConnectionResetError"
        elif record_type == REFUSED and not self._head:
            self.is_finished = self._is_refused = True
        else:
            raise FramingError(f"A record of type {record_type} is not valid at this point of a call.")
        self._wake_reader()

    async def wait_for_head(self) -> bool:
        """Return True once the response begins, or False if the request was certainly not executed.

        Raises:
            Unreachable: The connection was lost, or the read timeout expired.
        """
        while not (self._head or self._is_refused):
            await self._wait_for_record()
        return not self._is_refused

    def get_complete_body(self) -> bytes | None:
        """Return the body if it has arrived whole, as one chunk."""
        return self._chunks[0] if self.is_finished and len(self._chunks) == 1 and not self._failure else None

    def get_head(self) -> httpx.Response:
        """Return the status and headers, as a shared response without a body. Raises InvalidAgentResponse."""
        try:
            return _parse_head(self._url, self._head)
        except ValueError:
            self._cancel()
            raise InvalidAgentResponse("The head of the agent's response is not `[status, headers]`.") from None

    def create_response(self) -> httpx.Response:
        """Return the response with its body unread. Raises InvalidAgentResponse."""
        head = self.get_head()
        return httpx.Response(head.status_code, headers=head.headers, stream=self, request=head.request)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._chunks or self._failure or not self.is_finished:
            if not self._chunks:
                await self._wait_for_record()
                continue
            chunk = self._chunks.popleft()
            if not self.is_finished:
                self._send_control(ACK)
            yield chunk

    async def aclose(self) -> None:
        """Tell the server that the rest of the response is not needed."""
        self._cancel()

    async def _wait_for_record(self) -> None:
        if self._failure:
            url = get_redacted_url(httpx.Request("POST", self._url))
            raise Unreachable(f"The connection to {url} was lost ({self._failure}).")
        loop = asyncio.get_running_loop()
        self._waiter = loop.create_future()
        timer = None if self._read_timeout is None else loop.call_later(self._read_timeout, self._handle_timeout)
        try:
            await self._waiter
        except asyncio.CancelledError:
            self._cancel()
            raise
        finally:
            self._waiter = None
            if timer:
                timer.cancel()

    def _wake_reader(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _handle_timeout(self) -> None:
        if self._waiter and not self._waiter.done():
            self.has_timed_out, self._failure = True, "ReadTimeout"
            self._cancel()
            self._wake_reader()

    def _cancel(self) -> None:
        if not self.is_finished:
            self.is_finished = True
            self._send_control(CANCEL)


@lru_cache(maxsize=256)
def _parse_head(url: str, head: bytes) -> httpx.Response:
    status, headers = _get_head_adapter().validate_json(head)
    return httpx.Response(status, headers=headers, request=httpx.Request("POST", url))


@lru_cache
def _get_head_adapter() -> TypeAdapter[tuple[int, dict[str, str]]]:
    return TypeAdapter(tuple[int, dict[str, str]])
