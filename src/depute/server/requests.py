"""Reading the headers and the size-limited body of an HTTP request."""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from fastapi import Request
from starlette.datastructures import Headers, QueryParams
from starlette.types import Receive, Scope

from depute.concurrency import yield_to_event_loop
from depute.offloading import MIN_OFFLOADED_BYTES, run_offloaded
from depute.protocol.base import Model
from depute.protocol.card_reader import MAX_CARD_NESTING, MAX_CARD_VALUES
from depute.protocol.errors import InvalidRequest, TooLarge, parse_params
from depute.protocol.json_limits import parse_json
from depute.protocol.requests import EXTENSIONS_HEADER, VERSION_HEADER
from depute.settings import Settings


def decode_headers(scope: Scope) -> dict[str, str]:
    """Return the request's headers. Repeated extension headers are joined; of any other, the last one is kept."""
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
    if len(headers) < len(scope["headers"]):
        for name in [name for name in headers if name.endswith(EXTENSIONS_HEADER)]:
            headers[name] = ",".join(Headers(scope=scope).getlist(name))
    return headers


def get_requested_version(scope: Scope, headers: Mapping[str, str]) -> str | None:
    """Return the A2A version from the header, or else from the query string."""
    return headers.get(VERSION_HEADER) or QueryParams(scope["query_string"]).get("A2A-Version")


async def read_body(headers: Mapping[str, str], receive: Receive, max_bytes: int) -> bytes:
    """Return the request body.

    Raises:
        TooLarge: `Content-Length`, or the number of bytes received so far, exceeds `max_bytes`.
        InvalidRequest: The client disconnected.
    """
    content_length = headers.get("content-length", "")
    chunks, size = [], 0
    while size <= max_bytes and not (content_length.isdecimal() and int(content_length) > max_bytes):
        message = await receive()
        if message["type"] != "http.request":
            raise InvalidRequest("The client disconnected before the request body was complete.")
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        if size <= max_bytes and not message.get("more_body"):
            return b"".join(chunks)
    raise TooLarge(f"The request is over the limit of {max_bytes} bytes.")


async def read_json(
    headers: Mapping[str, str], receive: Receive, settings: Settings, *, envelope_depth: int = 0
) -> Any:
    """Parse the body of an A2A request. The outer `envelope_depth` levels do not count toward `max_nesting`."""
    body = await read_body(headers, receive, settings.max_request_bytes)
    if not (body or envelope_depth):
        return {}
    if len(body) > MIN_OFFLOADED_BYTES:
        return await run_offloaded(
            partial(parse_json, body, settings.max_values, settings.max_nesting, envelope=envelope_depth)
        )
    started_at = time.perf_counter()
    value = parse_json(body, settings.max_values, settings.max_nesting, envelope=envelope_depth)
    await yield_to_event_loop(started_at)
    return value


async def read_model[M: Model](request: Request, model: type[M], max_bytes: int) -> M:
    """Parse the body of a non-A2A request as `model`, with the limits of a card, which is the largest such body."""
    body = await read_body(request.headers, request.receive, max_bytes)
    return parse_params(model, parse_json(body, MAX_CARD_VALUES, MAX_CARD_NESTING, envelope=1))
