"""`PermitStore` for PostgreSQL. The function `sync_permits` in the schema grants the permits."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractContextManager

from depute.storage.interfaces import PermitClaim
from depute.storage.notifications import NotificationHub
from depute.storage.postgres.database import PostgresDatabase
from depute.storage.postgres.lease import Lease, build_fenced_sql

_SYNC = build_fenced_sql("SELECT unnest(sync_permits($1, $3, $4, $5, $6, $7, $8, $9)) FROM lease")


class PostgresPermitStore:
    """Implements `PermitStore`. Every write is fenced by the replica's lease."""

    def __init__(self, database: PostgresDatabase, lease: Lease, hub: NotificationHub) -> None:
        self._database = database
        self._lease = lease
        self._hub = hub

    async def sync_claims(self, skill_name: str, capacity: int, claims: Sequence[PermitClaim]) -> Sequence[int]:
        columns = ([getattr(claim, name) for claim in claims] for name in PermitClaim._fields)
        channel, topic = self._database.schema, _get_topic(skill_name)
        return await self._lease.execute_fenced(_SYNC, skill_name, capacity, *columns, channel, topic)

    def watch_grants(self, skill_name: str) -> AbstractContextManager[asyncio.Event]:
        return self._hub.subscribe(_get_topic(skill_name))


def _get_topic(skill_name: str) -> str:
    return f"permits-{skill_name}"
