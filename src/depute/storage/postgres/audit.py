"""`AuditStore` for PostgreSQL. Any replica extends the chain, and the primary key lets one of them succeed."""

from collections.abc import Callable, Sequence
from typing import Any

from depute.storage.audit import AUDIT_COLUMNS, SqlAuditStore
from depute.storage.interfaces import AuditRow
from depute.storage.postgres.database import PostgresDatabase

_DELETE_BATCHES = "DELETE FROM audit_outbox WHERE id = ANY($1)"
_APPEND_ROWS = f"""
    WITH added AS (
        SELECT * FROM unnest($2::bigint[], $3::bigint[], $4::bigint[], $5::bytea[], $6::bytea[]) AS r ({AUDIT_COLUMNS})
    ),
    first_row AS (
        INSERT INTO audit ({AUDIT_COLUMNS}) SELECT * FROM added
        WHERE sequence = $7 AND $7 = (SELECT coalesce(max(sequence), 0) + 1 FROM audit)
        ON CONFLICT DO NOTHING RETURNING 1
    ),
    other_rows AS (
        INSERT INTO audit ({AUDIT_COLUMNS}) SELECT * FROM added WHERE sequence > $7 AND EXISTS (TABLE first_row)
    )
    {_DELETE_BATCHES} AND EXISTS (TABLE first_row)
"""


class PostgresAuditStore(SqlAuditStore):
    """Implements `AuditStore`. No statement needs the lease, because each has a condition of its own."""

    def __init__(self, database: PostgresDatabase, on_deletion: Callable[[], None]) -> None:
        super().__init__(on_deletion, "FOR UPDATE SKIP LOCKED")
        self._database = database

    async def _read(self, sql: str, *parameters: Any) -> list[Any]:
        return await self._database.fetch_rows(sql, *parameters)

    async def _write(self, sql: str, *parameters: Any) -> list[Any]:
        return await self._database.fetch_rows(sql, *parameters)

    async def append_rows(self, rows: Sequence[AuditRow], batch_ids: Sequence[int]) -> None:
        if rows:
            await self._write(_APPEND_ROWS, batch_ids, *zip(*rows, strict=True), rows[0].sequence)
        else:
            await self._write(_DELETE_BATCHES, batch_ids)
