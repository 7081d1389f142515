"""`TaskChangeLog` for SQLite, where one thread commits the writes in the order in which they were submitted."""

import re
import sqlite3
import time
from collections.abc import Sequence
from typing import Any

from depute.storage import changes
from depute.storage.interfaces import ChangeBatch, ScanQuery, TaskRow
from depute.storage.sqlite.database import SqliteDatabase
from depute.storage.sqlite.large_entries import build_entries_sql, is_reference

_CURSOR = re.compile(r"([0-9]{1,18})-([0-9]{1,18})")
_SELECT = f"SELECT change, number, {changes.build_row_columns('number')} FROM tasks"
# Two ranges, because SQLite cannot seek to a row value that includes the row id.
_READ_CHANGES = (
    f"{_SELECT} WHERE change = ?1 AND number > ?2 ORDER BY number LIMIT ?3",
    f"{_SELECT} WHERE change > ?1 ORDER BY change, number LIMIT ?3",
)


def _decode_row(columns: Sequence[Any]) -> TaskRow:
    *others, first_batch = columns
    return TaskRow._make([*others, None if is_reference(first_batch) else first_batch])


class SqliteChangeLog:
    """Implements `TaskChangeLog`."""

    def __init__(self, database: SqliteDatabase) -> None:
        self.revision = 0
        self._database = database
        self._last_change = 0

    def allocate_change(self) -> int:
        """Return the `change` of the next write, which must be submitted before the next `await`."""
        if not self._last_change:
            [(self._last_change,)] = self._database.look_up_rows("SELECT coalesce(max(change), 0) FROM tasks", ())
        # The time keeps it above the numbers of tasks that were deleted, or lost in a restore.
        self._last_change = max(self._last_change + 1, time.time_ns() // 1000)
        return self._last_change

    async def read_changes(self, cursor: str, limit: int) -> ChangeBatch | None:
        if not (match := _CURSOR.fullmatch(cursor or "0-0")):
            return None

        def read_batch(connection: sqlite3.Connection) -> ChangeBatch:
            rows: list[tuple[TaskRow, str]] = []
            with connection:
                connection.execute("BEGIN")
                for sql in _READ_CHANGES:
                    selected = connection.execute(sql, (int(match[1]), int(match[2]), limit - len(rows)))
                    rows += [(_decode_row(columns), f"{change}-{number}") for change, number, *columns in selected]
                states = changes.decode_states(connection.execute(changes.STATES_SQL))
            return ChangeBatch(rows, rows[-1][1] if rows else match[0], len(rows) == limit, states)

        return await self._database.reader.run(read_batch)

    async def scan(self, query: ScanQuery) -> list[TaskRow]:
        rows = await self._database.reader.fetch_rows(*changes.build_scan_statement(query, "number", "?"))
        return [_decode_row(row) for row in rows]

    async def load_first_batch(self, task_id: str) -> bytes | None:
        first_batch = f"SELECT id, {changes.build_first_batch_sql('number')} AS batch FROM tasks WHERE id = ?"
        sql = f"SELECT {build_entries_sql('batch')} FROM ({first_batch})"
        rows = await self._database.reader.fetch_rows(sql, (task_id,))
        return rows[0][0] if rows else None
