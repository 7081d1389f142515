"""Locks, creates, verifies and migrates a SQLite file.

Before version 3.51.3, SQLite can lose commits if one connection checkpoints while another writes
(https://sqlite.org/wal.html#walresetbug). Only the connection from `open_write_connection` may do either, and
a lock file keeps every other Depute process from opening the database meanwhile.
"""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from depute.errors import SetupError
from depute.storage.sqlite.schema import migrate_schema

MAX_VERIFIED_BYTES = 32 * 1024 * 1024
"""A larger file is checked in the background, because the check reads every page."""
AUTOCHECKPOINT_PAGES = 10000

_MIN_PAGE_BYTES = 512
_APPLICATION_ID = 0x44455055
"""Set once the file contains no data that was deleted without `secure_delete`."""
_DURABLE = "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
_WRITER_SETTINGS = f"""
    {_DURABLE} PRAGMA journal_mode = WAL; PRAGMA secure_delete = ON; PRAGMA cache_size = -16000;
    PRAGMA wal_autocheckpoint = {AUTOCHECKPOINT_PAGES}; PRAGMA journal_size_limit = 67108864;
"""

type Migrator = Callable[[sqlite3.Connection, Path], None]
"""Brings the file at a path to its current format, and sets its `user_version`."""


@contextmanager
def open_write_connection(path: Path, migrate: Migrator = migrate_schema) -> Iterator[sqlite3.Connection]:
    """Provide the only connection that may write to `path`, which is created if it does not exist.

    Raises:
        SetupError: The file is in use, damaged, not writable, or has the format of a later release.
    """
    with ExitStack() as stack:
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock"), mode=0o600, thread_local=False, blocking=False))
            _create_if_absent(path, migrate)
            connection = stack.enter_context(closing(_open_connection(path)))
            _verify_file(connection, path)
            connection.executescript(_WRITER_SETTINGS)
            migrate(connection, path)
            if read_pragma(connection, "application_id") != _APPLICATION_ID:
                connection.executescript(f"VACUUM; PRAGMA application_id = {_APPLICATION_ID};")
                truncate_wal(connection)
        except Timeout:
            raise SetupError(
                f"Another process is using {path}. Stop it first, or give this one its own --data."
            ) from None
        except OSError as error:
            raise SetupError(f"Cannot write to {path.parent} ({error.strerror}). Give another --data.") from None
        except sqlite3.Error as error:
            if is_corruption(error):
                raise build_damage_error(path, str(error)) from None
            raise SetupError(f"Cannot open the task store {path}: {error}") from None
        yield connection


def open_read_connection(path: Path) -> sqlite3.Connection:
    """Return a connection that never writes or checkpoints. Close it before the write connection."""
    connection = _open_connection(path)
    connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
    connection.execute("PRAGMA query_only = ON")
    return connection


def open_existing_file(path: Path) -> sqlite3.Connection:
    """As `open_read_connection`, for a file that may be damaged. Raises sqlite3.Error if it is missing or truncated."""
    # SQLite would create a missing file, and delete the WAL of an empty one.
    if (byte_count := path.stat().st_size if path.exists() else 0) < _MIN_PAGE_BYTES:
        raise sqlite3.DatabaseError(f"it is truncated to {byte_count} bytes")
    return open_read_connection(path)


def truncate_wal(connection: sqlite3.Connection) -> bool:
    """Checkpoint and empty the WAL, which holds old page versions. Return False if a reader prevented it."""
    busy_timeout = read_pragma(connection, "busy_timeout")
    connection.execute("PRAGMA busy_timeout = 100")  # commits are blocked while this waits for readers
    try:
        return not read_pragma(connection, "wal_checkpoint(TRUNCATE)")
    finally:
        connection.execute(f"PRAGMA busy_timeout = {busy_timeout}")


def is_corruption(error: sqlite3.Error) -> bool:
    """Whether `error` is SQLITE_CORRUPT or SQLITE_NOTADB."""
    primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return primary_code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _open_connection(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False, cached_statements=256)
    connection.execute("PRAGMA cell_size_check = ON")
    return connection


def read_pragma(connection: sqlite3.Connection, name: str) -> int:
    """Return the first value of the pragma `name`."""
    return int(connection.execute(f"PRAGMA {name}").fetchall()[0][0])


def _get_database_bytes(connection: sqlite3.Connection) -> int:
    return read_pragma(connection, "page_count") * read_pragma(connection, "page_size")


def get_wal_path(path: Path) -> Path:
    """Return the path of the write-ahead log of the database at `path`."""
    return Path(f"{path.resolve()}-wal")


def get_damage_marker_path(path: Path) -> Path:
    """Return the path of the file whose existence makes the next start check all of `path` first."""
    return path.with_suffix(".damaged")


def is_verified_at_start(connection: sqlite3.Connection) -> bool:
    """Whether the database is small enough to be checked before it is used."""
    return _get_database_bytes(connection) <= MAX_VERIFIED_BYTES


def find_damage(connection: sqlite3.Connection, table: str | None = None) -> str | None:
    """Run SQLite's integrity check on `table` and its indexes, or on the whole file. Return the first finding."""
    argument = "1" if table is None else "'" + table.replace("'", "''") + "'"
    result: str = connection.execute(f"PRAGMA integrity_check({argument})").fetchall()[0][0]
    return None if result == "ok" else result.splitlines()[:2][-1]  # the first of several lines is a heading


def _create_if_absent(path: Path, migrate: Migrator) -> None:
    """Create the file by an atomic rename, so that an incomplete file at `path` always indicates damage."""
    if path.exists():
        # Checked before SQLite opens the file, because it deletes the WAL of an empty database.
        if (byte_count := path.stat().st_size) < _MIN_PAGE_BYTES:
            raise build_damage_error(path, f"it is truncated to {byte_count} bytes")
        return
    if get_wal_path(path).exists():
        raise build_damage_error(path, "it is missing, but its -wal file exists")
    temporary_path = path.with_name(f"{path.name}.new")
    temporary_path.unlink(missing_ok=True)
    temporary_path.touch(mode=0o600)  # SQLite gives the -wal and -shm files the same mode
    with closing(_open_connection(temporary_path)) as connection:
        connection.executescript(f"PRAGMA journal_mode = MEMORY; PRAGMA application_id = {_APPLICATION_ID}; {_DURABLE}")
        migrate(connection, path)
    temporary_path.replace(path)  # SQLite syncs the directory when it creates the first journal


def _verify_file(connection: sqlite3.Connection, path: Path) -> None:
    # A damaged file and its WAL must stay unchanged for recovery.
    connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
    if read_pragma(connection, "user_version") == 0:
        raise build_damage_error(path, "it has no format version")
    expected_bytes = _get_database_bytes(connection)
    actual_bytes = sum(file.stat().st_size for file in (path, get_wal_path(path)) if file.exists())
    if actual_bytes < expected_bytes:
        raise build_damage_error(path, f"it is truncated to {actual_bytes} of {expected_bytes} bytes")
    marker_path = get_damage_marker_path(path)
    if (is_verified_at_start(connection) or marker_path.exists()) and (reason := find_damage(connection)):
        raise build_damage_error(path, reason)
    marker_path.unlink(missing_ok=True)
    connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, False)


def build_damage_error(path: Path, reason: str) -> SetupError:
    """Return the error that refuses a start on the damaged file at `path`."""
    return SetupError(
        f"The database {path} is damaged: {reason}. Restore it from a backup. To start empty instead, delete it and"
        " its -wal file; calls with an idempotency key that was already used will then run again."
    )
