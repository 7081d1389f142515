"""The wire format of the multiplexed binding: each binary WebSocket message is a sequence of records."""

import struct
from collections.abc import Iterator
from typing import Final

from depute.protocol.blobs import BASE_URL_HEADER
from depute.protocol.delegation import AFTER_HEADER, PERSON_HEADER
from depute.protocol.requests import EXTENSIONS_HEADER, VERSION_HEADER

SUBPROTOCOL = "depute-multiplex-v1"
CONNECTION_COUNT_HEADER = "depute-connections"
"""In the handshake response: over how many connections to spread the calls, because the URL may have replicas."""
CALL_HEADERS = frozenset(
    {"accept", "traceparent", "tracestate", VERSION_HEADER, EXTENSIONS_HEADER}
    | {AFTER_HEADER, BASE_URL_HEADER, PERSON_HEADER}
)
"""The headers that a call may set. All others come from the handshake, which a proxy has seen."""

MAX_FRAME_BYTES = 256 * 1024
MAX_REQUEST_BYTES = 128 * 1024
"""A larger request uses HTTP, so that it delays no other call."""
MAX_CHUNK_BYTES = 64 * 1024
WINDOW_CHUNKS = 16
"""How many `DATA` records of one call may be unacknowledged."""

# The record types that a client sends
REQUEST: Final = 1
"""The call's headers as a JSON object, a line feed, and the JSON-RPC request."""
ACK: Final = 2
CANCEL: Final = 3

# The record types that a server sends
HEAD: Final = 4
"""The JSON array `[status, headers]`."""
DATA: Final = 5
END: Final = 6
"""The last chunk of the body."""
RESET: Final = 7
"""The response ends early. The request may have been executed."""
REFUSED: Final = 8
"""The request was not executed, and can be sent over HTTP."""

_RECORD_HEADER = struct.Struct("!BII")


class FramingError(Exception):
    """The peer violated the wire format, so the connection must close."""


def encode_record(record_type: int, call_id: int, payload: bytes) -> bytes:
    """Return the record, to be concatenated with others into a frame."""
    return _RECORD_HEADER.pack(record_type, call_id, len(payload)) + payload


def iter_records(frame: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yield the type, call id and payload of each record in `frame`. Raises FramingError if one is truncated."""
    offset, size = 0, len(frame)
    while offset < size:
        if (start := offset + _RECORD_HEADER.size) > size:
            raise FramingError("The frame ends within a record's header.")
        record_type, call_id, length = _RECORD_HEADER.unpack_from(frame, offset)
        if (offset := start + length) > size:
            raise FramingError("The frame ends within a record's payload.")
        yield record_type, call_id, frame[start:offset]
