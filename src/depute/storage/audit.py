"""The part of `AuditStore` that both SQL backends share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from depute.storage.interfaces import AuditRow, PendingAuditBatch

AUDIT_COLUMNS = ", ".join(AuditRow._fields)
_MAX_PAGE_ROWS = 200
_MAX_PAGE_BYTES = 4 * 1024 * 1024


def _build_page_sql(columns: str, table: str, key: str, size: str) -> str:
    """Select the first rows with `key` from $1 to $2. Only the last one may exceed `_MAX_PAGE_BYTES`."""
    return f"""
        SELECT {columns} FROM {table} WHERE {key} IN (
            SELECT {key} FROM (
                SELECT {key}, sum(size) OVER (ORDER BY {key}) - size AS preceding_size FROM (
                    SELECT {key}, {size} AS size FROM {table} WHERE {key} BETWEEN $1 AND $2
                    ORDER BY {key} LIMIT {_MAX_PAGE_ROWS}
                ) AS candidates
            ) AS sizes WHERE preceding_size < {_MAX_PAGE_BYTES}
        ) ORDER BY {key}
    """


_LIST_PENDING = _build_page_sql("id, entries, superseded_entries", "audit_outbox", "id", "length(entries)")
_LIST_ROWS = _build_page_sql(AUDIT_COLUMNS, "audit", "sequence", "coalesce(length(content), 0)")
_FIND_RANGE = """
    SELECT (SELECT sequence FROM audit WHERE sort_time >= $1 ORDER BY sort_time, sequence LIMIT 1),
        (SELECT sequence FROM audit WHERE sort_time < $2 ORDER BY sort_time DESC, sequence DESC LIMIT 1)
"""
# The newest record stays, because the next one continues from its number and hash.
_DELETE_ROWS = """
    DELETE FROM audit WHERE sequence < (SELECT max(sequence) FROM audit) AND sequence IN (
        SELECT sequence FROM audit WHERE sort_time < $1 ORDER BY sort_time, sequence LIMIT $2 {lock}
    ) RETURNING 1
"""
_ERASE_CONTENT = """
    UPDATE audit SET content = NULL WHERE sequence IN (
        SELECT sequence FROM audit WHERE content IS NOT NULL AND content_time < $1 LIMIT $2 {lock}
    ) RETURNING 1
"""


class SqlAuditStore(ABC):
    """Implements `AuditStore` on the tables `audit` and `audit_outbox`.

    Args:
        on_deletion: Schedules the removal of deleted bytes from the database's files.
        lock_clause: Makes a deleting statement skip the rows that another replica is deleting.
    """

    def __init__(self, on_deletion: Callable[[], None], lock_clause: str = "") -> None:
        self._on_deletion, self._lock_clause = on_deletion, lock_clause

    @abstractmethod
    async def _read(self, sql: str, *parameters: Any) -> list[Any]:
        """Run a query whose parameters are written as `$1`."""

    @abstractmethod
    async def _write(self, sql: str, *parameters: Any) -> list[Any]:
        """As `_read`, for a statement that writes."""

    @abstractmethod
    async def append_rows(self, rows: Sequence[AuditRow], batch_ids: Sequence[int]) -> None: ...

    async def append_entries(self, entries: bytes) -> None:
        await self._write("INSERT INTO audit_outbox (entries) VALUES ($1)", entries)

    async def get_last_batch_id(self) -> int:
        [(batch_id,)] = await self._read("SELECT coalesce(max(id), 0) FROM audit_outbox")
        return int(batch_id)

    async def list_pending(self, last_batch_id: int) -> list[PendingAuditBatch]:
        return [
            PendingAuditBatch(batch_id, entries.splitlines()[len((superseded or b"").splitlines()) :])
            for batch_id, entries, superseded in await self._read(_LIST_PENDING, 0, last_batch_id)
        ]

    async def get_last_row(self) -> AuditRow | None:
        rows = await self._read(f"SELECT {AUDIT_COLUMNS} FROM audit ORDER BY sequence DESC LIMIT 1")
        return AuditRow(*rows[0]) if rows else None

    async def find_range(self, since: int, until: int) -> range:
        [(first, last)] = await self._read(_FIND_RANGE, since, until)
        return range(first, last + 1) if first and last else range(0)

    async def list_rows(self, sequences: range) -> list[AuditRow]:
        return [AuditRow(*row) for row in await self._read(_LIST_ROWS, sequences.start, sequences.stop - 1)]

    async def delete_expired(self, rows_before: int, content_before: int, limit: int) -> bool:
        counts = [
            len(await self._write(sql.format(lock=self._lock_clause), time, limit))
            for sql, time in ((_DELETE_ROWS, rows_before), (_ERASE_CONTENT, content_before))
        ]
        if any(counts):
            self._on_deletion()
        return limit in counts
