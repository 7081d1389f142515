"""Reads an agent's open tasks without locking, migrating or changing its store, so the agent may be running.

The statements work on every format.
"""

import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from itertools import batched
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from depute.errors import SetupError
from depute.protocol.models import OPEN_STATES
from depute.settings import Settings
from depute.storage.copy_marker import reject_copied_directory
from depute.storage.factory import require_postgres
from depute.storage.interfaces import StoredTask
from depute.storage.queries import decode_tasks
from depute.storage.sqlite.large_entries import build_entries_sql
from depute.storage.sqlite.schema import MIGRATIONS

type _FetchRows = Callable[..., Awaitable[Sequence[Sequence[Any]]]]

_BATCH_SIZE = 200
_OPEN_STATES = ", ".join(f"'{state.value}'" for state in OPEN_STATES)


class OpenTaskReader:
    """Reads in short statements, so that it holds back no checkpoint or vacuum."""

    def __init__(
        self, fetch_rows: _FetchRows, parameter_prefix: str, log_join: str, *, has_parts: bool = False
    ) -> None:
        self._fetch_rows, self._parameter_prefix, self._log_join = fetch_rows, parameter_prefix, log_join
        self._entries, self._log_entries = (
            build_entries_sql(column) if has_parts else column for column in ("entries", "log.entries")
        )

    async def iter_batches(self) -> AsyncIterator[dict[str, StoredTask]]:
        """Yield the open tasks by id, a batch at a time."""
        id_rows = await self._fetch_rows(f"SELECT id FROM tasks WHERE state IN ({_OPEN_STATES}) ORDER BY id")
        for task_ids in batched((row[0] for row in id_rows), _BATCH_SIZE, strict=False):
            placeholders = ", ".join(f"{self._parameter_prefix}{index + 1}" for index in range(len(task_ids)))
            condition = f"WHERE id IN ({placeholders}) AND state IN ({_OPEN_STATES})"
            rows = await self._fetch_rows(
                f"""SELECT id, head, start, {self._entries}, NULL, NULL FROM tasks {condition}
                UNION ALL SELECT id, NULL, log.start, {self._log_entries}, NULL, NULL
                FROM {self._log_join} {condition}""",
                *task_ids,
            )
            tasks = decode_tasks(list(task_ids), rows, 0)
            yield {task_id: task for task_id, task in zip(task_ids, tasks, strict=True) if task}


@asynccontextmanager
async def open_task_reader(settings: Settings, name: str) -> AsyncIterator[OpenTaskReader | None]:
    """Yield a reader for the store of the agent `name`, or None if it has no store.

    Raises:
        SetupError: The store cannot be read, or has the format of a later release.
    """
    async with AsyncExitStack() as stack:
        if settings.database:
            yield await _open_postgres(stack, settings.database, name)
            return
        reject_copied_directory(settings.data / name)
        path = (settings.data / name / "tasks.db").resolve()
        try:
            yield _open_sqlite(stack, path) if path.exists() else None
        except sqlite3.Error as error:
            raise SetupError(f"Cannot read the task store {path}: {error}") from None


def _open_sqlite(stack: AsyncExitStack, path: Path) -> OpenTaskReader:
    # Without a WAL no server has the file open, and a connection that is not immutable would create one.
    mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
    connection = stack.enter_context(closing(sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True)))
    _check_version(version := connection.execute("PRAGMA user_version").fetchone()[0], str(path))

    async def fetch_rows(sql: str, *parameters: Any) -> list[Any]:
        return connection.execute(sql, parameters).fetchall()

    return OpenTaskReader(fetch_rows, "?", "tasks JOIN log ON task = number", has_parts=version > 1)


async def _open_postgres(stack: AsyncExitStack, url: SecretStr, name: str) -> OpenTaskReader | None:
    require_postgres()
    from depute.storage.postgres.database import PostgresDatabase

    database = PostgresDatabase(url, name)
    stack.callback(database.close)
    (await database.connect_at_startup()).terminate()  # its error says why the database cannot be reached
    if not await database.fetch_rows("SELECT FROM pg_namespace WHERE nspname = $1", database.schema):
        return None
    [(version,)] = await database.fetch_rows("SELECT max(version) FROM migrations")
    _check_version(version, f"The schema {database.schema} in {database.address}")
    return OpenTaskReader(database.fetch_rows, "$", "tasks JOIN log ON task = id")


def _check_version(version: int, store: str) -> None:
    if version > len(MIGRATIONS):
        raise SetupError(
            f"{store} has format {version}, and this release reads up to {len(MIGRATIONS)}. Upgrade Depute."
        )
