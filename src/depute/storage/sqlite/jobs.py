"""`JobQueue` for SQLite, where this process owns every job."""

from collections.abc import Sequence

from depute.storage.interfaces import Job
from depute.storage.sqlite.database import SqliteDatabase

_SELECT = "SELECT kind, key, payload, due_at FROM jobs WHERE kind = ?"


class SqliteJobQueue:
    """Implements `JobQueue` on the table `jobs`."""

    def __init__(self, database: SqliteDatabase) -> None:
        self._database = database
        self._claimed_kinds: set[str] = set()

    async def enqueue(self, job: Job) -> None:
        await self._database.writer.fetch_rows("REPLACE INTO jobs VALUES (?, ?, ?, ?)", job)

    async def delete(self, kind: str, key: str) -> None:
        await self._database.writer.fetch_rows("DELETE FROM jobs WHERE kind = ? AND key = ?", (kind, key))

    async def claim_orphaned(self, kind: str) -> Sequence[Job]:
        if kind in self._claimed_kinds:  # only the previous process can have left orphans
            return []
        rows = await self._database.reader.fetch_rows(_SELECT, (kind,))
        self._claimed_kinds.add(kind)
        return [Job(*row) for row in rows]

    async def list_due(self, kind: str, now: int, limit: int) -> Sequence[Job]:
        sql = f"{_SELECT} AND due_at <= ? ORDER BY due_at LIMIT ?"
        return [Job(*row) for row in await self._database.reader.fetch_rows(sql, (kind, now, limit))]
