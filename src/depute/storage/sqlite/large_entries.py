"""Stores the entries of a large save in parts, so that the commits of other tasks run between them.

The parts are committed first, and the task's row then gets a reference in place of the entries. The save is therefore
still atomic. A reference starts with a NUL byte, which JSON cannot.
"""

import os
from collections.abc import Awaitable, Callable

from depute.storage.interfaces import TaskRecord
from depute.storage.sqlite.database import ThreadedConnection

PART_BYTES = 1024 * 1024
_REFERENCE_BYTES = 17

_INSERT_PART = "INSERT INTO entry_parts (task_id, reference, part_index, data) VALUES (?, ?, ?, ?)"
# Large saves run one at a time, and each begins with a cleanup, so only the newest parts can lack their row.
_SELECT_NEWEST = "SELECT task_id, reference FROM entry_parts ORDER BY rowid DESC LIMIT 1"
_DELETE_UNREFERENCED = """
    DELETE FROM entry_parts WHERE task_id = ?1 AND reference = ?2
        AND NOT EXISTS (SELECT 1 FROM tasks WHERE id = ?1 AND entries = ?2)
        AND NOT EXISTS (SELECT 1 FROM tasks JOIN log ON task = number WHERE id = ?1 AND log.entries = ?2)
    RETURNING 1
"""
PART_BYTES_SQL = "(SELECT coalesce(sum(length(data)), 0) FROM entry_parts WHERE task_id = id)"
"""The size of all parts of the task `id`."""


def is_reference(entries: bytes | None) -> bool:
    """Whether the stored `entries` stand for parts."""
    return entries is not None and len(entries) == _REFERENCE_BYTES and entries[0] == 0


def build_entries_sql(column: str) -> str:
    """Return the expression for the entries that `column` of the task `id` holds or refers to."""
    # SQLite keeps the ORDER BY of a subquery that feeds group_concat (https://sqlite.org/optoverview.html).
    return f"""CASE WHEN length({column}) = {_REFERENCE_BYTES} AND substr({column}, 1, 1) = x'00' THEN (
        SELECT coalesce(CAST(group_concat(data, '') AS BLOB), {column})
        FROM (SELECT data FROM entry_parts WHERE task_id = id AND reference = {column} ORDER BY part_index)
    ) ELSE {column} END"""


class PartWriter:
    """Saves one large record at a time.

    Args:
        save_row: Commits a record whose entries are a reference.
        run_checkpoint: Called after each part, so that no checkpoint is long.
        on_deletion: Called after parts were deleted.
    """

    def __init__(
        self,
        writer: ThreadedConnection,
        save_row: Callable[[TaskRecord], Awaitable[None]],
        run_checkpoint: Callable[[], Awaitable[None]],
        on_deletion: Callable[[], None],
    ) -> None:
        self._writer, self._save_row = writer, save_row
        self._run_checkpoint, self._on_deletion = run_checkpoint, on_deletion
        self._is_saving = False

    async def delete_incomplete_save(self) -> None:
        """Delete the parts of a save that failed or was interrupted. During a save it does nothing."""
        if self._is_saving:
            return
        newest = await self._writer.fetch_rows(_SELECT_NEWEST)
        if newest and await self._writer.fetch_rows(_DELETE_UNREFERENCED, newest[0]):
            self._on_deletion()

    async def save_batch(self, records: list[TaskRecord]) -> list[None]:
        """Save the one record of a `Batcher` with `max_size=1`."""
        [record] = records
        await self.delete_incomplete_save()
        reference, entries = b"\0" + os.urandom(_REFERENCE_BYTES - 1), memoryview(record.entries)
        self._is_saving = True
        try:
            for index, offset in enumerate(range(0, len(entries), PART_BYTES)):
                part = entries[offset : offset + PART_BYTES]
                await self._writer.fetch_rows(_INSERT_PART, (record.id, reference, index, part))
                await self._run_checkpoint()
            await self._save_row(record._replace(entries=reference))
        finally:
            self._is_saving = False
        return [None]
