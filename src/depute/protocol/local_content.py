"""The content of a large file that is still in the process that created it."""

import asyncio
import hashlib
import threading
import weakref
from collections.abc import AsyncGenerator
from io import BytesIO
from pathlib import Path
from typing import Any, Self

from depute.errors import DeputeError
from depute.protocol.blobs import PART_BYTES, BlobReference


class LocalContent:
    """Hashes the bytes or the file `source`. A file is kept open, so it may be deleted before it is sent."""

    def __init__(self, source: Path | bytes) -> None:
        self._source = source.absolute() if isinstance(source, Path) else source
        self._stream = source.open("rb") if isinstance(source, Path) else BytesIO(source)
        weakref.finalize(self, self._stream.close)
        self._lock = threading.Lock()
        self._digest = hashlib.sha256()
        while part := self._stream.read(PART_BYTES):
            self._digest.update(part)
        self.reference = BlobReference(self._digest.hexdigest(), self._stream.tell())

    def __deepcopy__(self, _memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source,)

    def read_range(self, offset: int, byte_count: int) -> bytes:
        """Return up to `byte_count` bytes from `offset`."""
        with self._lock:
            self._stream.seek(offset)
            return self._stream.read(byte_count)

    async def iter_parts(self) -> AsyncGenerator[bytes]:
        """Yield the content in parts. Raises DeputeError if the file has changed since it was hashed."""
        digest, size = hashlib.sha256(), self.reference.size

        def read_part(offset: int) -> bytes:
            digest.update(part := self.read_range(offset, min(PART_BYTES, size - offset)))
            return part

        for offset in range(0, size, PART_BYTES):
            part = await asyncio.to_thread(read_part, offset)
            if offset + PART_BYTES >= size and digest.digest() != self._digest.digest():
                name = self._source.name if isinstance(self._source, Path) else "content"
                raise DeputeError(f"The file {name} was modified between File.from_path and its transfer.")
            yield part
