"""`JobQueue` for PostgreSQL."""

from collections.abc import Sequence
from typing import Any

from depute.storage.interfaces import Job
from depute.storage.postgres.database import PostgresDatabase
from depute.storage.postgres.lease import HOLDS_LEASE, Lease, build_fenced_sql

_MAX_CLAIMED_JOBS = 5000

_ENQUEUE = build_fenced_sql(
    f"""
    INSERT INTO jobs SELECT $3, $4, $5, $6, $1 WHERE {HOLDS_LEASE}
    ON CONFLICT (kind, digest) DO UPDATE SET payload = $5, due_at = $6, replica = $1 RETURNING 1
    """
)
_DELETE = build_fenced_sql(f"DELETE FROM jobs WHERE kind = $3 AND digest = sha256($4) AND {HOLDS_LEASE} RETURNING 1")
_CLAIM = build_fenced_sql(
    f"""
    UPDATE jobs SET replica = $1 WHERE kind = $3 AND digest = ANY(ARRAY(
        SELECT digest FROM jobs WHERE replica = 0 AND kind = $3 AND {HOLDS_LEASE}
        LIMIT {_MAX_CLAIMED_JOBS} FOR UPDATE SKIP LOCKED
    )) RETURNING 1
    """
)
_LIST_OWNED = "SELECT key, payload, due_at FROM jobs WHERE replica = $1 AND kind = $2"


class PostgresJobQueue:
    """Implements `JobQueue`. Every write is fenced by the replica's lease."""

    def __init__(self, database: PostgresDatabase, lease: Lease) -> None:
        self._database = database
        self._lease = lease
        self._listed_at_token: dict[str, int] = {}
        """By kind, the fencing token when this replica's jobs were last returned, or -1 after a claim."""

    async def enqueue(self, job: Job) -> None:
        await self._lease.execute_fenced(_ENQUEUE, job.kind, job.key.encode(), job.payload, job.due_at)

    async def delete(self, kind: str, key: str) -> None:
        await self._lease.execute_fenced(_DELETE, kind, key.encode())

    async def claim_orphaned(self, kind: str) -> Sequence[Job]:
        token = self._lease.fencing_token
        if await self._lease.execute_fenced(_CLAIM, kind):
            self._listed_at_token[kind] = -1
        if self._listed_at_token.get(kind, 0) == token:  # after a failed write, this replica may own unreported jobs
            return []
        jobs = await self._fetch_owned(_LIST_OWNED, kind)
        self._listed_at_token[kind] = token
        return jobs

    async def list_due(self, kind: str, now: int, limit: int) -> Sequence[Job]:
        return await self._fetch_owned(f"{_LIST_OWNED} AND due_at <= $3 ORDER BY due_at LIMIT $4", kind, now, limit)

    async def _fetch_owned(self, sql: str, kind: str, *parameters: Any) -> list[Job]:
        replica_id = self._lease.replica_id
        rows = await self._database.fetch_rows(sql, replica_id, kind, *parameters)
        if replica_id != self._lease.replica_id:
            return []
        return [Job(kind, key.decode(), payload, due_at) for key, payload, due_at in rows]
