"""Erases what deleted rows leave in a SQLite file, in short steps between commits.

`secure_delete` zeroes freed cells and pages. But when SQLite rebalances a B-tree page, the old copies of the moved
cells stay in the page's unallocated region, between the cell pointer array and the cell content area
(https://sqlite.org/fileformat2.html#b_tree_pages). No SQL statement short of `VACUUM` clears that region, so this
module writes zeros to it directly. SQLite never reads the region, so an interrupted write is harmless.
"""

import asyncio
import logging
import os
import sqlite3
import struct
import time
from collections.abc import Iterator
from functools import partial
from itertools import batched

from depute.storage.sqlite.database import SqliteDatabase
from depute.storage.sqlite.file import AUTOCHECKPOINT_PAGES, get_wal_path, read_pragma, truncate_wal

logger = logging.getLogger("depute.store")

_SCAN_BYTES = 4 * 1024 * 1024
_MAX_PAGES_PER_STEP = 64
_MAX_STEP_ATTEMPTS = 20
_STEP_RETRY_SECONDS = 0.2
_MAX_TIME_FRACTION = 0.02
"""The share of the time that passes over a large file may take."""
_UNTHROTTLED_PASS_SECONDS = 0.5

_WAL_HEADER_BYTES = 32
_FRAME_HEADER_BYTES = 24
_INDEX_INTERIOR, _INDEX_LEAF, _TABLE_LEAF = 0x02, 0x0A, 0x0D
_PAGE_HEADER_BYTES = {_INDEX_INTERIOR: 12, _INDEX_LEAF: 8, _TABLE_LEAF: 8}
"""By page type. An interior page of a table holds only row ids."""


class Eraser:
    """Scans the file for stale bytes on a worker thread, and overwrites them on the writer's thread."""

    def __init__(self, database: SqliteDatabase) -> None:
        self._database = database
        self._page_bytes = 0
        self._next_pass_time = 0.0
        self.is_needed = True  # the previous process may have stopped between a deletion and its erasure
        self.is_running = False
        """While it is set, nothing else may checkpoint, because each step must see all new WAL frames."""

    def record_deletion(self) -> None:
        """Schedule an erasure."""
        self.is_needed = True

    async def erase_deleted_data(self) -> None:
        """Erase the deleted rows, if `is_needed`. It stays set if a reader or the throttle defers the work."""
        if not self.is_needed:
            return
        writer, start_time = self._database.writer, time.monotonic()
        if not await writer.run(truncate_wal) or start_time < self._next_pass_time:
            return
        self.is_running = True
        try:
            await writer.fetch_rows("PRAGMA wal_autocheckpoint = 0")
            self.is_needed = not await self._run_pass()
        except OSError as error:
            logger.error("Deleted rows cannot be erased from %s: %s", self._database.path, error)
        finally:
            self.is_running = False
            await asyncio.shield(writer.fetch_rows(f"PRAGMA wal_autocheckpoint = {AUTOCHECKPOINT_PAGES}"))
        if (elapsed_seconds := time.monotonic() - start_time) > _UNTHROTTLED_PASS_SECONDS:
            self._next_pass_time = start_time + elapsed_seconds / _MAX_TIME_FRACTION

    async def _run_pass(self) -> bool:
        self._page_bytes = await self._database.writer.run(partial(read_pragma, name="page_size"))
        for offset in range(0, self._database.path.stat().st_size, _SCAN_BYTES):
            page_numbers = await asyncio.to_thread(self._find_stale_pages, offset)
            for batch in list(batched(page_numbers, _MAX_PAGES_PER_STEP, strict=False)) or [()]:
                if not await self._retry_step(set(batch)):
                    return False
        return True

    async def _retry_step(self, stale_numbers: set[int]) -> bool:
        for _ in range(_MAX_STEP_ATTEMPTS):
            if await self._database.writer.run(partial(self._run_step, stale_numbers=stale_numbers)):
                return True
            await asyncio.sleep(_STEP_RETRY_SECONDS)
        return False

    def _find_stale_pages(self, offset: int) -> list[int]:
        data, first_number = self._database.read_file(offset, _SCAN_BYTES), offset // self._page_bytes + 1
        starts = range(0, len(data) - self._page_bytes + 1, self._page_bytes)
        return [number for number, start in enumerate(starts, first_number) if self._find_stale_region(data, start)]

    def _find_stale_wal_pages(self) -> Iterator[int]:
        """A commit copies a page's stale bytes into the WAL, and can move them to another page number."""
        data, frame_bytes = get_wal_path(self._database.path).read_bytes(), _FRAME_HEADER_BYTES + self._page_bytes
        for start in range(_WAL_HEADER_BYTES, len(data) - frame_bytes + 1, frame_bytes):
            if self._find_stale_region(data, start + _FRAME_HEADER_BYTES):
                yield int.from_bytes(data[start : start + 4])

    def _find_stale_region(self, data: bytes, page_start: int) -> range | None:
        """Return the unallocated region of the page at `page_start` in `data`, unless it holds only zeros."""
        if (header_bytes := _PAGE_HEADER_BYTES.get(data[page_start])) is None:
            return None
        cell_count, content_start = struct.unpack_from(">HH", data, page_start + 3)
        region = range(header_bytes + 2 * cell_count, content_start or 65536)
        if region.stop > self._page_bytes:
            return None
        zero_count = data.count(0, page_start + region.start, page_start + region.stop)
        return region if zero_count < len(region) else None

    def _run_step(self, connection: sqlite3.Connection, stale_numbers: set[int]) -> bool:
        """Add the WAL's stale pages to `stale_numbers`, and erase them all. Return False if the file is in use."""
        stale_numbers.update(self._find_stale_wal_pages())
        if not stale_numbers:
            return truncate_wal(connection)
        if not truncate_wal(connection):
            return False
        with connection:
            connection.execute("BEGIN IMMEDIATE")  # with this lock and an empty WAL, no process can change the file
            if get_wal_path(self._database.path).stat().st_size:
                return False
            page_count, has_pointer_maps = (read_pragma(connection, name) for name in ("page_count", "auto_vacuum"))
            for number in sorted(stale_numbers):
                if number <= page_count:
                    self._erase_page(number, page_count, has_pointer_maps=bool(has_pointer_maps))
        os.fsync(self._database.file)
        connection.execute("PRAGMA shrink_memory")  # a commit would write the cached stale bytes back
        return True

    def _erase_page(self, number: int, page_count: int, *, has_pointer_maps: bool) -> None:
        offset = (number - 1) * self._page_bytes
        page = self._database.read_file(offset, self._page_bytes)
        # Overflow and freelist pages begin with a page number, and a pointer map page can begin with the byte 2.
        if int.from_bytes(page[:4]) <= page_count or (has_pointer_maps and page[0] == _INDEX_INTERIOR):
            return
        if region := self._find_stale_region(page, 0):
            self._database.write_file(offset + region.start, bytes(len(region)))
