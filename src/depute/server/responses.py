"""Building HTTP responses from models, errors and task streams."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

from fastapi import Response
from fastapi.responses import StreamingResponse
from fastapi.sse import KEEPALIVE_COMMENT, format_sse_event
from pydantic_core import to_json

from depute.concurrency import yield_one_iteration
from depute.engine.streams import TaskStream
from depute.protocol.base import Model
from depute.protocol.errors import InternalError, ProtocolError, Unauthenticated, Unavailable
from depute.protocol.models import Event, generate_id

logger = logging.getLogger("depute.server")

JSON_MEDIA_TYPE = "application/json"
_JSON_CONTENT_TYPE = (b"content-type", JSON_MEDIA_TYPE.encode())
_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-store", "x-accel-buffering": "no"}


def to_protocol_error(error: Exception) -> ProtocolError:
    """Return a `ProtocolError` unchanged. Log any other `error`, and return an `InternalError` without its details."""
    if isinstance(error, ProtocolError):
        return error
    reference = generate_id()[:8]
    logger.error("A request failed (reference %s)", reference, exc_info=error)
    return InternalError(f"An internal error occurred. The server's log has the details, with reference {reference}.")


def get_error_headers(error: ProtocolError) -> dict[str, str]:
    """Return the `WWW-Authenticate` or `Retry-After` header that `error` requires, if any."""
    if isinstance(error, Unauthenticated):
        return {"www-authenticate": "Bearer"}
    return {"retry-after": "1"} if isinstance(error, Unavailable) else {}


def build_error_response(error: ProtocolError, media_type: str = JSON_MEDIA_TYPE) -> Response:
    """Return `error` in the format of the HTTP+JSON binding."""
    return Response(to_json({"error": error.to_rest()}), error.http, get_error_headers(error), media_type)


class JsonBytesResponse(Response):
    """A 200 response with serialized JSON. It builds its headers directly, which `Response` does more slowly."""

    status_code, background = 200, None

    def __init__(self, body: bytes, extra_headers: Mapping[str, str] | None = None) -> None:
        self.body = body
        self.raw_headers = [(b"content-length", b"%d" % len(body)), _JSON_CONTENT_TYPE]
        if extra_headers:
            self.headers.update(extra_headers)


def build_model_response(model: Model) -> Response:
    """Return `model` as JSON."""
    return JsonBytesResponse(model.to_json())


async def build_stream_response(
    stream: TaskStream,
    encode_event: Callable[[Event, bool], bytes],
    encode_error: Callable[[ProtocolError], bytes],
    add_links: Callable[[bytes], Awaitable[bytes]],
    extra_headers: Mapping[str, str] | None,
    error_event: str | None = None,
) -> Response:
    """Return `stream` as server-sent events.

    Args:
        encode_event: Receives an event, and whether it is the last one.
        encode_error: Receives an error that occurs after the headers were sent.
        add_links: Receives each encoded event, and returns it with download URLs for its large files.
        error_event: The SSE event type of such an error.
    """

    async def read_chunk() -> bytes:
        events = await stream.read_events()
        bodies = [await add_links(encode_event(event, stream.is_done and event is events[-1])) for event in events]
        return b"".join([format_sse_event(data_str=body.decode()) for body in bodies]) or KEEPALIVE_COMMENT

    async def iter_chunks(first_chunk: bytes) -> AsyncIterator[bytes]:
        yield first_chunk
        try:
            while not stream.is_done:
                # A backlog is read without suspending, which would starve the event loop and its flow control.
                await yield_one_iteration()
                yield await read_chunk()
        except Exception as error:
            yield format_sse_event(data_str=encode_error(to_protocol_error(error)).decode(), event=error_event)

    first_chunk, headers = await read_chunk(), {**_STREAM_HEADERS, **(extra_headers or {})}
    if stream.is_done:  # avoids the disconnect listener of StreamingResponse, which costs as much as a fast task
        return Response(first_chunk, headers=headers)
    return StreamingResponse(iter_chunks(first_chunk), headers=headers)
