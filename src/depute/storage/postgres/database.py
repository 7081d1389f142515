"""Connections to one agent's schema. Every statement has a timeout, and a failure raises `Unavailable`."""

import asyncio
import hashlib
import logging
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, cast

import asyncpg
from pydantic import SecretStr

from depute.errors import SetupError
from depute.protocol.errors import Unavailable
from depute.storage.postgres import pooler
from depute.storage.postgres.connection.connector import Connector
from depute.storage.postgres.connection.parameters import ConnectionRejected

logger = logging.getLogger("depute.store")

DATABASE_ERRORS = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)
"""A timeout is an OSError too."""

_STATEMENT_TIMEOUT_SECONDS = 10
_STARTUP_TIMEOUT_SECONDS = 15
_MAX_CONNECTIONS = 3
_SESSION_SETTINGS = {
    "synchronous_commit": "on",
    "default_transaction_isolation": "read committed",
    "statement_timeout": f"{_STATEMENT_TIMEOUT_SECONDS}s",
    "idle_in_transaction_session_timeout": f"{_STATEMENT_TIMEOUT_SECONDS}s",
    # The server disconnects a replica that is unreachable or no longer reads. Its session could otherwise hold
    # locks for hours, and fill the notification queue that all sessions share.
    "tcp_user_timeout": f"{_STATEMENT_TIMEOUT_SECONDS}s",
    "tcp_keepalives_idle": "5s",
    "tcp_keepalives_interval": "1s",
    # Every statement has an index. Plans are cached, so none may be optimized for empty tables.
    "plan_cache_mode": "force_generic_plan",
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "jit": "off",
}


def get_schema_name(name: str) -> str:
    """A name that needs no quotes and fits PostgreSQL's 63 bytes, and that no two agents share."""
    if re.fullmatch(r"[a-z0-9_]{1,40}", name):
        return f"depute_{name}"
    stem = re.sub(r"[^a-z0-9]", "_", name.lower())[:40]
    return f"depute_{stem}${hashlib.sha256(name.encode()).hexdigest()[:12]}"


class PostgresDatabase:
    """A small connection pool. asyncpg's own pool blocks on a hung server when a connection is released.

    Raises:
        SetupError: A parameter of `url` is invalid.
    """

    def __init__(self, url: SecretStr, name: str, session_overrides: dict[str, str] | None = None) -> None:
        self._session_settings = _SESSION_SETTINGS | (session_overrides or {})
        self.schema = get_schema_name(name)
        self.address = re.sub(r"^.*?://([^?]*@)?|\?.*", "", url.get_secret_value())
        """The host and the database, with no credentials."""
        self.is_pooled: bool | None = None
        """Whether the connections pass through a pooler. It is known after the first one."""
        try:
            self._connector = Connector(url.get_secret_value())
        except ConnectionRejected as error:
            raise SetupError(f"The database's URL is not valid. {error}") from None
        self._idle: list[asyncpg.Connection] = []
        self._semaphore = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._next_log_time = 0.0

    async def connect(self) -> asyncpg.Connection:
        """Open a new connection. This schema's settings apply to its `fetch`, and within `begin_transaction`."""
        if self.is_pooled is None:
            self.is_pooled = await pooler.detect_pooler(self._connector)
        settings = self._session_settings | {"search_path": self.schema}
        if not self.is_pooled:
            return await self._connector.connect(settings, self.schema)
        connection = await self._connector.connect(
            {}, pooler.APPLICATION_NAME, statement_cache_size=0, connection_class=pooler.PooledConnection
        )
        cast(pooler.PooledConnection, connection).local_settings = pooler.build_local_settings(settings)
        return connection

    async def connect_at_startup(self) -> asyncpg.Connection:
        """Connect, and retry for `_STARTUP_TIMEOUT_SECONDS` while the server is starting."""
        deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
        while True:
            try:
                connection = await self.connect()
                if self.is_pooled:  # the migration has no timeout of its own
                    await pooler.fetch_backend_pid(connection)
                return connection
            except DATABASE_ERRORS as error:
                # A name with several addresses, such as localhost, gives its refusals as one plain OSError.
                is_transient = type(error) is OSError or isinstance(
                    error, ConnectionError | asyncpg.CannotConnectNowError
                )
                if not is_transient or time.monotonic() > deadline:
                    raise SetupError(f"Cannot reach the database {self.address}: {describe_error(error)}") from None
            await asyncio.sleep(0.25)

    async def fetch_rows(self, sql: str, *parameters: Any) -> list[Any]:
        """Run one statement in autocommit mode, so that a frozen process holds no lock.

        Behind a pooler it may hold locks until `idle_in_transaction_session_timeout`.
        """
        try:
            async with asyncio.timeout(_STATEMENT_TIMEOUT_SECONDS), self._semaphore:
                self._idle = [connection for connection in self._idle if not connection.is_closed()]
                connection = self._idle.pop() if self._idle else await self.connect()
                try:
                    rows = await connection.fetch(sql, *parameters)
                except BaseException:
                    connection.terminate()
                    raise
                self._idle.append(connection)
                return rows
        except DATABASE_ERRORS as error:
            raise self.report_failure(error) from error

    def report_failure(self, error: Exception) -> Unavailable:
        """Close the idle connections, log `error` at most every 5 s, and return the exception to raise."""
        self.close()  # the other connections may be broken too
        if time.monotonic() > self._next_log_time:  # in an outage every waiting task fails twice a second
            self._next_log_time = time.monotonic() + 5
            may_lack_sessions = self.is_pooled and isinstance(error, TimeoutError)
            hint = f". {pooler.POOL_SIZE_HINT}" if may_lack_sessions else ""
            logger.error("The database %s failed: %s%s", self.address, describe_error(error), hint)
        return Unavailable("The task store failed, or cannot be reached. Try again later.")

    def close(self) -> None:
        """Terminate the idle connections."""
        while self._idle:
            self._idle.pop().terminate()


@asynccontextmanager
async def begin_transaction(connection: asyncpg.Connection) -> AsyncIterator[None]:
    """Run the block in a transaction, or a savepoint. Change settings in it only with `SET LOCAL`."""
    is_nested = connection.is_in_transaction()
    async with connection.transaction():
        if pooler.is_pooled_connection(connection) and not is_nested:
            await connection.execute(connection.local_settings)
        yield


def describe_error(error: Exception) -> str:
    """Return the message of `error`, or "timed out" if it is empty, as that of a TimeoutError is."""
    return str(error) or "timed out"
