"""`KeyValueStore` for SQLite. The table is `documents`, and its column `kind` is the namespace."""

import sqlite3

from depute.storage.interfaces import ConditionalWrite
from depute.storage.sqlite.database import SqliteDatabase

_GET = "SELECT value FROM documents WHERE kind = ? AND key = ?"
_PUT = "INSERT INTO documents VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET value = ?3, task_id = ?4"
_DELETE = "DELETE FROM documents WHERE kind = ? AND key = ?"
# No UTF-8 text contains the byte 0xFF, so the upper bound follows every key with the prefix.
_LIST = "SELECT key, value FROM documents WHERE kind = ?1 AND key >= ?2 AND key < CAST(?3 AS TEXT) ORDER BY key"


def apply_write(connection: sqlite3.Connection, write: ConditionalWrite) -> bool:
    """Apply `write` if its condition holds. Must run on the writer's thread, which serializes all writes."""
    rows = connection.execute(_GET, (write.namespace, write.key)).fetchall()
    if (rows[0][0] if rows else None) != write.expected:
        return False
    if write.value is None:
        connection.execute(_DELETE, (write.namespace, write.key))
    else:
        connection.execute(_PUT, (write.namespace, write.key, write.value, write.task_id))
    return True


class SqliteKeyValueStore:
    """Implements `KeyValueStore`."""

    def __init__(self, database: SqliteDatabase) -> None:
        self._database = database

    async def get(self, namespace: str, key: str) -> bytes | None:
        rows = await self._database.reader.fetch_rows(_GET, (namespace, key))
        return rows[0][0] if rows else None

    async def list_prefix(self, namespace: str, prefix: str = "") -> dict[str, bytes]:
        return dict(await self._database.reader.fetch_rows(_LIST, (namespace, prefix, prefix.encode() + b"\xff")))

    async def put(self, namespace: str, key: str, value: bytes, task_id: str | None = None) -> None:
        await self._database.writer.fetch_rows(_PUT, (namespace, key, value, task_id))

    async def delete(self, namespace: str, key: str) -> None:
        await self._database.writer.fetch_rows(_DELETE, (namespace, key))

    async def compare_and_set(self, write: ConditionalWrite) -> bool:
        return await self._database.writer.run(lambda connection: apply_write(connection, write))
