"""Sends the records of one event loop iteration as one frame."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from depute.protocol.multiplex import MAX_FRAME_BYTES, encode_record


class FrameWriter:
    """A queue of records, which `run` passes to `send_frame` in order."""

    def __init__(self, send_frame: Callable[[bytes], Awaitable[None]]) -> None:
        self.queued_count = 0
        """The number of records that were ever queued."""
        self.sent_count = 0
        """How many of them the peer may have received."""
        self.is_full = False
        self._send_frame = send_frame
        self._records: deque[bytes] = deque()
        self._queued_bytes = 0
        self._has_records, self._frame_sent = asyncio.Event(), asyncio.Event()

    def write_record(self, record_type: int, call_id: int, payload: bytes = b"") -> None:
        """Queue a record, even if `is_full`."""
        if not self._records:
            self._has_records.set()
        self._records.append(record := encode_record(record_type, call_id, payload))
        self.queued_count += 1
        self._queued_bytes += len(record)
        self.is_full = self._queued_bytes >= MAX_FRAME_BYTES

    async def wait_until_writable(self) -> None:
        """Wait until less than a frame is queued."""
        while self.is_full:
            await self._frame_sent.wait()

    async def flush(self) -> None:
        """Wait until every queued record has been sent."""
        while self._has_records.is_set():
            await self._frame_sent.wait()

    def close(self) -> None:
        """Drop the queued records and release the waiters, after `run` has been canceled."""
        self._records.clear()
        self._queued_bytes, self.is_full = 0, False
        self._has_records.clear()
        self._frame_sent.set()
        self._frame_sent.clear()

    async def run(self) -> None:
        """Send frames until canceled, or until `send_frame` raises."""
        records = self._records
        while await self._has_records.wait():
            batch, size = [], 0
            while records and size + len(records[0]) <= MAX_FRAME_BYTES:
                batch.append(record := records.popleft())
                size += len(record)
            self.sent_count += len(batch)
            await self._send_frame(b"".join(batch))
            self._queued_bytes -= size
            self.is_full = self._queued_bytes >= MAX_FRAME_BYTES
            if not records:
                self._has_records.clear()
            self._frame_sent.set()
            self._frame_sent.clear()
