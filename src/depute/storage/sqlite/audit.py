"""`AuditStore` for SQLite."""

import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from depute.storage.audit import AUDIT_COLUMNS, SqlAuditStore
from depute.storage.interfaces import AuditRow
from depute.storage.sqlite.database import SqliteDatabase
from depute.storage.sqlite.file import open_existing_file, open_write_connection

_INSERT_ROW = f"INSERT INTO audit ({AUDIT_COLUMNS}) VALUES (?, ?, ?, ?, ?)"
_GET_LAST_SEQUENCE = "SELECT coalesce(max(sequence), 0) FROM audit"


class SqliteAuditStore(SqlAuditStore):
    """Implements `AuditStore`."""

    def __init__(self, database: SqliteDatabase, on_deletion: Callable[[], None]) -> None:
        super().__init__(on_deletion)
        self._database = database

    async def _read(self, sql: str, *parameters: Any) -> list[Any]:
        return await self._database.reader.fetch_rows(sql.replace("$", "?"), parameters)

    async def _write(self, sql: str, *parameters: Any) -> list[Any]:
        return await self._database.writer.fetch_rows(sql.replace("$", "?"), parameters)

    async def append_rows(self, rows: Sequence[AuditRow], batch_ids: Sequence[int]) -> None:
        def insert_rows(connection: sqlite3.Connection) -> None:
            if not rows or connection.execute(_GET_LAST_SEQUENCE).fetchall() == [(rows[0].sequence - 1,)]:
                connection.executemany(_INSERT_ROW, rows)
                connection.executemany("DELETE FROM audit_outbox WHERE id = ?", zip(batch_ids, strict=True))

        await self._database.writer.run_transaction(insert_rows)


def copy_later_audit_rows(source_path: Path, target_path: Path) -> int:
    """Extend the audit log of a restored file with that of the file that it replaces. No server may use either.

    Returns:
        The number of rows and pending batches that were added. It is 0 if the source is unreadable, or is not a later
        state of the same store.
    """
    with open_write_connection(target_path) as target:
        try:
            with closing(open_existing_file(source_path)) as source, target:
                target.execute("BEGIN")
                [(last_sequence,)] = target.execute(_GET_LAST_SEQUENCE).fetchall()
                if not _is_later_state(source, target, last_sequence):
                    return 0
                rows = source.execute(f"SELECT {AUDIT_COLUMNS} FROM audit WHERE sequence > ?", (last_sequence,))
                added_count = target.executemany(_INSERT_ROW, rows).rowcount
                # The source has either chained the target's pending entries, or still holds them.
                added_count -= target.execute("DELETE FROM audit_outbox").rowcount
                batches = source.execute("SELECT id, entries, superseded_entries FROM audit_outbox")
                return added_count + target.executemany("INSERT INTO audit_outbox VALUES (?, ?, ?)", batches).rowcount
        except sqlite3.Error:  # the damage may be the reason for the restore
            return 0


def _is_later_state(source: sqlite3.Connection, target: sqlite3.Connection, last_sequence: int) -> bool:
    if last_sequence:
        sql = "SELECT record FROM audit WHERE sequence = ?"
        if source.execute(sql, (last_sequence,)).fetchall() != target.execute(sql, (last_sequence,)).fetchall():
            return False
        next_row = "SELECT 1 FROM audit WHERE sequence > ? LIMIT 1"
        if source.execute(next_row, (last_sequence,)).fetchall():
            return True
    elif source.execute("SELECT 1 FROM audit LIMIT 1").fetchall():
        # No hash links the two yet, so they must share a task, whose id and context id no other store has.
        sql = "SELECT id, context_id FROM tasks ORDER BY number DESC LIMIT 1"
        is_shared = "SELECT 1 FROM tasks WHERE id = ? AND context_id = ?"
        return all(source.execute(is_shared, row).fetchall() for row in target.execute(sql).fetchall())
    is_pending = "SELECT 1 FROM audit_outbox WHERE id = ? AND entries = ?"
    batches = target.execute("SELECT id, entries FROM audit_outbox").fetchall()
    return all(source.execute(is_pending, batch).fetchall() for batch in batches)
