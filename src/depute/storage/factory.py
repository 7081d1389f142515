"""Opens the backend that the settings select."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

from pydantic import SecretStr

from depute.errors import SetupError
from depute.settings import Settings
from depute.storage.blobs.object_store import open_blob_store
from depute.storage.copy_marker import reject_copied_directory
from depute.storage.data_files import reject_incomplete_restore
from depute.storage.interfaces import Storage
from depute.storage.sqlite.backend import open_sqlite

if TYPE_CHECKING:
    from depute.storage.postgres.database import PostgresDatabase
    from depute.storage.postgres.erasure import Eraser


def require_postgres() -> None:
    """Raise SetupError if the `postgres` extra is not installed."""
    if not (find_spec("asyncpg") and find_spec("scramp")):
        raise SetupError("PostgreSQL needs asyncpg and scramp. Install them: pip install 'depute[postgres]'")


def create_postgres_pool(
    url: SecretStr, name: str, session_overrides: dict[str, str]
) -> tuple[PostgresDatabase, Eraser]:
    """Return a separate connection pool for the schema of `name`, which connects on first use, and its eraser."""
    from depute.storage.postgres.database import PostgresDatabase
    from depute.storage.postgres.erasure import Eraser

    database = PostgresDatabase(url, name, session_overrides)
    return database, Eraser(database)


@asynccontextmanager
async def open_storage(settings: Settings, name: str, file: str) -> AsyncIterator[Storage]:
    """Open the storage of an agent or of the broker, and migrate it to the current format.

    Args:
        settings: `database` selects PostgreSQL. Without it, SQLite is used under `data`. `blob_store` replaces
            the backend's own blob store.
        name: Determines the PostgreSQL schema, or the subdirectory of `settings.data`.
        file: The name of the SQLite file.

    Raises:
        SetupError: The database is unreachable, in use, damaged, or has the format of a later release.
    """
    async with _open_database(settings, name, file) as storage:
        yield replace(storage, blobs=await open_blob_store(url, name)) if (url := settings.blob_store) else storage


def _open_database(settings: Settings, name: str, file: str) -> AbstractAsyncContextManager[Storage]:
    if settings.database:
        require_postgres()
        from depute.storage.postgres.backend import open_postgres

        return open_postgres(settings.database, name)
    reject_incomplete_restore(settings.data)
    reject_copied_directory(settings.data / name)
    return open_sqlite(settings.data / name / file)
