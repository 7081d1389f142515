"""`KeyValueStore` for PostgreSQL. The table is `documents`, and its column `kind` is the namespace."""

from typing import Any

from depute.storage.interfaces import ConditionalWrite
from depute.storage.postgres.database import PostgresDatabase
from depute.storage.postgres.lease import HOLDS_LEASE, Lease, build_fenced_sql

WRITE_PARAMETERS_CTE = "parameter_types AS (SELECT $3::text, $4::bytea, $5::bytea, $6::bytea, $7::text),"
"""Declares the types of a `ConditionalWrite`'s parameters, because not every statement uses all of them."""

_MATCHES_KEY = "kind = $3 AND stem = substr($4::bytea, 1, 256) AND digest = sha256($4)"
_GET = "SELECT value FROM documents WHERE kind = $1 AND stem = substr($2::bytea, 1, 256) AND digest = sha256($2)"
_PUT = build_fenced_sql(
    f"""
    INSERT INTO documents SELECT $3, $4, $5, $6 WHERE {HOLDS_LEASE}
    ON CONFLICT (kind, stem, digest) DO UPDATE SET value = $5, task_id = $6 RETURNING 1
    """
)
_DELETE = build_fenced_sql(f"DELETE FROM documents WHERE {_MATCHES_KEY} AND {HOLDS_LEASE} RETURNING 1")
_LIST = r"""
    SELECT key, value FROM documents
    WHERE kind = $1 AND stem >= substr($2::bytea, 1, 256) AND stem < substr($2, 1, 256) || '\xff'::bytea
        AND substr(key, 1, length($2)) = $2
    ORDER BY key
"""


def build_write_sql(write: ConditionalWrite, guard: str) -> str:
    """Build a statement that applies `write` if `guard` is true, and returns a row if it did."""
    if write.expected is None and write.value is None:
        return f"SELECT 1 WHERE {guard} AND NOT EXISTS (SELECT FROM documents WHERE {_MATCHES_KEY})"
    if write.expected is None:
        return f"INSERT INTO documents SELECT $3, $4, $6, $7 WHERE {guard} ON CONFLICT DO NOTHING RETURNING 1"
    action = "DELETE FROM documents" if write.value is None else "UPDATE documents SET value = $6, task_id = $7"
    return f"{action} WHERE {_MATCHES_KEY} AND value = $5 AND {guard} RETURNING 1"


def encode_write(write: ConditionalWrite) -> tuple[Any, ...]:
    """Return the parameters $3 to $7 of `build_write_sql`."""
    return write.namespace, write.key.encode(), write.expected, write.value, write.task_id


class PostgresKeyValueStore:
    """Implements `KeyValueStore`. Every write is fenced by the replica's lease."""

    def __init__(self, database: PostgresDatabase, lease: Lease) -> None:
        self._database = database
        self._lease = lease

    async def get(self, namespace: str, key: str) -> bytes | None:
        rows = await self._database.fetch_rows(_GET, namespace, key.encode())
        return rows[0][0] if rows else None

    async def list_prefix(self, namespace: str, prefix: str = "") -> dict[str, bytes]:
        rows = await self._database.fetch_rows(_LIST, namespace, prefix.encode())
        return {key.decode(): value for key, value in rows}

    async def put(self, namespace: str, key: str, value: bytes, task_id: str | None = None) -> None:
        await self._lease.execute_fenced(_PUT, namespace, key.encode(), value, task_id)

    async def delete(self, namespace: str, key: str) -> None:
        await self._lease.execute_fenced(_DELETE, namespace, key.encode())

    async def compare_and_set(self, write: ConditionalWrite) -> bool:
        sql = build_fenced_sql(build_write_sql(write, HOLDS_LEASE), ctes=WRITE_PARAMETERS_CTE)
        return bool(await self._lease.execute_fenced(sql, *encode_write(write)))
