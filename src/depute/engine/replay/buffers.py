"""Journals what a step writes to an in-memory buffer, and repeats that in a replay."""

import io
from typing import Any

BUFFER_TYPES = (io.StringIO, io.BytesIO, bytearray)


class BufferSnapshot:
    """The content and the position of `buffer`, one of `BUFFER_TYPES`, before a step."""

    __slots__ = ("_before", "_buffer")

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer
        self._before = self._read_state()

    def find_change(self) -> list[Any] | None:
        """Return the offset of the change, the content from there on and the new position, or None if it is equal."""
        if self._before is None or (after := self._read_state()) in (None, self._before):
            return None
        (old, _), (new, position) = self._before, after
        offset = len(old) if new.startswith(old) else 0
        return [offset, new[offset:], position]

    def apply_change(self, offset: int, content: Any, position: int) -> None:
        """Repeat a result of `find_change`."""
        if isinstance(self._buffer, bytearray):
            self._buffer[offset:] = content
            return
        # Unlike `write`, this does not translate the newlines a second time.
        old, *options = self._buffer.__getstate__()
        options[-2] = position
        self._buffer.__setstate__((old[:offset] + content, *options))

    def _read_state(self) -> Any:
        if isinstance(self._buffer, bytearray):
            return bytes(self._buffer), 0
        return None if self._buffer.closed else (self._buffer.getvalue(), self._buffer.tell())
