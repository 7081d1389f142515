"""The HTTP client for all outgoing requests: size limits, JSON, server-sent events and error mapping."""

import time
import zlib
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from email.utils import parsedate_to_datetime
from typing import Any, cast

import aiohttp
import httpx
from httpx_sse import EventSource

from depute.errors import DeputeError, Unreachable
from depute.protocol.errors import (
    Forbidden,
    InvalidAgentResponse,
    ParseError,
    ProtocolError,
    RateLimited,
    TooLarge,
    Unauthenticated,
    Unavailable,
    parse_error,
)
from depute.protocol.json_limits import MAX_RESPONSE_NESTING, parse_json
from depute.transport.connection_errors import to_unreachable_error
from depute.transport.connections import ConnectionPool, Headers, HttpTransport
from depute.transport.limits import Limits
from depute.transport.multiplex.exchange import Exchange
from depute.transport.urls import get_redacted_url

_ERRORS_BY_STATUS: dict[int, type[ProtocolError]] = {401: Unauthenticated, 403: Forbidden, 413: TooLarge}
_ERRORS_BY_STATUS |= {429: RateLimited, 431: TooLarge, 503: Unavailable}
_MAX_CHUNK_BYTES = 64 * 1024


class NotFound(DeputeError):
    """An HTTP 404 response without an A2A error in its body."""


class HttpClient:
    """Sends requests through a transport and decodes the responses.

    Args:
        limits: The timeouts and response size limits.
        transport: The transport to use. By default, a new `ConnectionPool`.
    """

    def __init__(self, limits: Limits, transport: HttpTransport | None = None) -> None:
        self.limits = limits
        self.transport = transport or ConnectionPool(limits)

    async def close(self) -> None:
        """Close the transport's connections."""
        await self.transport.close()

    async def iter_body(self, response: httpx.Response) -> AsyncGenerator[bytes]:
        """Yield the decompressed body of `response` in bounded chunks, then close it.

        httpx would decompress each chunk completely before a size limit could apply.

        Raises:
            Unreachable: The connection was lost.
            InvalidAgentResponse: The body cannot be decompressed.
        """
        encoding = response.headers.get("content-encoding", "").strip().lower() or "identity"
        try:
            if encoding not in ("identity", "gzip", "deflate"):
                raise zlib.error(f"Content-Encoding {encoding!r} is not supported")
            decompressor = None if encoding == "identity" else zlib.decompressobj(zlib.MAX_WBITS | 32)
            async for chunk in cast(httpx.AsyncByteStream, response.stream):
                if decompressor is None:
                    yield chunk
                    continue
                while decompressed := decompressor.decompress(chunk, _MAX_CHUNK_BYTES):
                    yield decompressed
                    chunk = decompressor.unconsumed_tail
                if decompressor.eof:
                    return
        except zlib.error as error:
            raise InvalidAgentResponse(
                f"Cannot decompress the response from {get_redacted_url(response.request)}: {error}"
            ) from None
        except (httpx.RequestError, aiohttp.ClientError) as error:
            raise to_unreachable_error(response.request, error) from error
        finally:
            await response.aclose()

    async def read_body(self, response: httpx.Response, max_bytes: int | None = None) -> bytes:
        """Return the body of `response`.

        Raises:
            Unreachable: The connection was lost.
            InvalidAgentResponse: The body exceeds `max_bytes` (by default `limits.reply_bytes`) or
                `limits.transfer`.
        """
        max_bytes = max_bytes or self.limits.reply_bytes
        parts, size, deadline = [], 0, time.monotonic() + self.limits.transfer
        async with aclosing(self.iter_body(response)) as chunks:
            async for chunk in chunks:
                parts.append(chunk)
                if (size := size + len(chunk)) > max_bytes:
                    raise InvalidAgentResponse(
                        f"The response from {get_redacted_url(response.request)} is over {max_bytes} bytes."
                    )
                if time.monotonic() > deadline:
                    url, seconds = get_redacted_url(response.request), self.limits.transfer
                    raise InvalidAgentResponse(
                        f"The response from {url} has not ended after {seconds:g} s (Limits.transfer)."
                    )
        return b"".join(parts)

    async def request_json(
        self, method: str, url: str, headers: Headers, body: bytes | None = None, *, may_idle: bool = False
    ) -> Any:
        """Send a request and return its JSON response. `may_idle` disables the read timeout.

        Raises:
            Unreachable: The connection failed, or a proxy responded with 502 or 504.
            NotFound: The status is 404 and the body has no A2A error.
            ProtocolError: The response is an error, is malformed or exceeds a limit.
        """
        response = await self.transport.open(method, url, headers, body, may_idle=may_idle)
        return _decode_response(response, await self.read_body(response), self.limits)

    async def request_bytes(
        self, method: str, url: str, headers: Headers, body: bytes | None = None, *, may_idle: bool = False
    ) -> bytes:
        """As `request_json`, but return the body of a successful response without parsing it."""
        response = await self.transport.open(method, url, headers, body, may_idle=may_idle)
        content = await self.read_body(response)
        if not response.is_success:
            _decode_response(response, content, self.limits)  # raises the error for the status
        return content

    async def stream_events(
        self, method: str, url: str, headers: Headers, body: bytes | None = None, *, may_idle: bool = False
    ) -> AsyncGenerator[Any]:
        """Yield the JSON of each server-sent event, or of the whole body if the response is not an event stream.

        The arguments and exceptions are those of `request_json`.
        """
        response = await self.transport.open(
            method, url, {**headers, "accept": "text/event-stream"}, body, may_idle=may_idle
        )
        async with aclosing(self.iter_events(response)) as events:
            async for event in events:
                yield event

    async def read_exchange_json(self, exchange: Exchange) -> Any:
        """Return the JSON response of `exchange`. The exceptions are those of `request_json`."""
        if (body := exchange.get_complete_body()) is None or len(body) > self.limits.reply_bytes:
            body = await self.read_body(exchange.create_response())
        return _decode_response(exchange.get_head(), body, self.limits)

    async def iter_events(self, response: httpx.Response) -> AsyncGenerator[Any]:
        """Decode `response` as `stream_events` does."""
        if not response.headers.get("content-type", "").startswith("text/event-stream"):
            yield _decode_response(response, await self.read_body(response), self.limits)
            return
        async with aclosing(self.iter_body(response)) as chunks:
            limited_stream = _SizeLimitedStream(chunks, self.limits.reply_bytes)
            source = EventSource(
                httpx.Response(200, headers={"content-type": "text/event-stream"}, stream=limited_stream)
            )
            async with aclosing(source.aiter_sse()) as events:
                async for event in events:
                    if event.data:
                        limited_stream.size = 0
                        yield _decode_response(response, event.data.encode(), self.limits)


class _SizeLimitedStream(httpx.AsyncByteStream):
    """Fails once `size`, which the reader resets after each event, exceeds `max_bytes`."""

    def __init__(self, chunks: AsyncIterator[bytes], max_bytes: int) -> None:
        self._chunks, self._max_bytes, self.size = chunks, max_bytes, 0

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._chunks:
            self.size += len(chunk)
            if self.size > self._max_bytes:
                raise InvalidAgentResponse(f"An event in the agent's stream is over {self._max_bytes} bytes.")
            yield chunk


def _decode_response(response: httpx.Response, body: bytes, limits: Limits) -> Any:
    try:
        return _parse_response_body(response, body, limits)
    except Unavailable as error:
        retry_after = response.headers.get("retry-after", "").strip()
        with suppress(ValueError, OverflowError):
            seconds = (
                float(retry_after)
                if retry_after.isdecimal()
                else parsedate_to_datetime(retry_after).timestamp() - time.time()
            )
            error.retry_after = max(seconds, 0.0)
        raise


def _parse_response_body(response: httpx.Response, body: bytes, limits: Limits) -> Any:
    status = response.status_code
    try:
        data = parse_json(body, limits.reply_values, MAX_RESPONSE_NESTING) if body else None
    except (ParseError, TooLarge) as error:
        if status < 300:
            raise InvalidAgentResponse(f"Invalid response from {get_redacted_url(response.request)}. {error}") from None
        data = None
    if isinstance(data, dict) and isinstance(data.get("error"), dict):
        failure = parse_error(data["error"])
        if type(failure) is not ProtocolError or status < 300:
            raise failure
    if status < 300:
        return data
    text = f"{get_redacted_url(response.request)} answered HTTP {status} {response.reason_phrase}."
    details = data.get("error", data) if isinstance(data, dict) else None
    if isinstance(details, dict) and isinstance(details.get("message"), str):
        text += f" Message: {details['message'][:1000]}"
    if response.has_redirect_location:
        text += f" It redirects to {response.headers['location']}; use that URL."
    if status in (502, 504):  # the proxy may have forwarded the request before its upstream failed
        raise Unreachable(text)
    raise NotFound(text) if status == 404 else _ERRORS_BY_STATUS.get(status, InvalidAgentResponse)(text)
