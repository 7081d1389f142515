"""Connections through a pooler such as PgBouncer, where each transaction may run in another server session.

A client cannot tell session pooling from transaction pooling, so neither gets any session state.
"""

import asyncio
from collections.abc import Mapping
from typing import Any, TypeGuard

import asyncpg

from depute.storage.postgres.connection.connector import Connector

APPLICATION_NAME = "depute"
"""Not the schema's name, because a pooled session keeps the name after its replica has stopped."""
POOL_SIZE_HINT = "If PgBouncer has no free server connection, raise default_pool_size or use pool_mode=transaction."
_SESSION_TIMEOUT_SECONDS = 10


async def detect_pooler(connector: Connector) -> bool:
    """Return whether a pooler accepts the connections. It gives its clients process ids of its own."""
    connection = await connector.connect({}, APPLICATION_NAME, statement_cache_size=0)
    try:
        return await fetch_backend_pid(connection) != connection.get_server_pid()
    finally:
        connection.terminate()


async def fetch_backend_pid(connection: asyncpg.Connection) -> int:
    """Run the first statement of `connection`, which waits for a free server session behind a pooler.

    Raises:
        TimeoutError: No session became free. The connection has been terminated, as after any other exception.
    """
    try:
        async with asyncio.timeout(_SESSION_TIMEOUT_SECONDS):
            return int(await connection.fetchval("SELECT pg_backend_pid()"))
    except BaseException as error:
        connection.terminate()
        if isinstance(error, TimeoutError):
            raise TimeoutError(f"no response within {_SESSION_TIMEOUT_SECONDS} s. {POOL_SIZE_HINT}") from None
        raise


def build_local_settings(settings: Mapping[str, str]) -> str:
    """Return the statements that apply `settings` to a transaction that has not run a query yet."""
    return "; ".join(
        f"SET LOCAL {name.removeprefix('default_')} = '{value}'"
        for name, value in settings.items()
        if not name.startswith("tcp_")  # they would apply to the pooler's socket
    )


class PooledConnection(asyncpg.Connection):
    """Its `fetch` runs in a transaction of its own with `local_settings`, unless one is open."""

    local_settings: str

    async def fetch(self, query: str, *args: Any, **options: Any) -> list[Any]:
        """As `asyncpg.Connection.fetch`. After an exception, the caller must terminate the connection."""
        if owns_transaction := not self.is_in_transaction():
            await self.execute(f"BEGIN; {self.local_settings}", **options)
        rows: list[Any] = await super().fetch(query, *args, **options)
        if owns_transaction:
            await self.execute("COMMIT", **options)
        return rows


def is_pooled_connection(connection: asyncpg.Connection) -> TypeGuard[PooledConnection]:
    """asyncpg's metaclass makes `isinstance` true for every connection."""
    return type(connection) is PooledConnection
