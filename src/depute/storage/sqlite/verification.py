"""The integrity check of a file that is too large to check before the server starts."""

import logging
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from depute.storage.sqlite.file import find_damage, get_wal_path, is_corruption, open_read_connection

logger = logging.getLogger("depute.store")

_MAX_WAL_BYTES = 128 * 1024 * 1024
"""The WAL cannot be reset during a check. Above this size the check is abandoned, and retried with twice the limit."""
_RETRY_SECONDS = 60.0
_PROGRESS_INSTRUCTIONS = 100_000


@contextmanager
def verify_in_background(path: Path, on_damage: Callable[[str], None]) -> Iterator[None]:
    """Check `path` on a thread, which calls `on_damage` with the reason. Leaving the block ends the check."""
    stop_event = threading.Event()
    thread = threading.Thread(target=_verify_file, args=(path, on_damage, stop_event), name="depute-verification")
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def _verify_file(path: Path, on_damage: Callable[[str], None], stop_event: threading.Event) -> None:
    try:
        with closing(open_read_connection(path)) as connection:
            # One read transaction for each table. The check of sqlite_schema includes the freelist.
            rows = connection.execute("SELECT name FROM sqlite_schema WHERE type = 'table' AND rootpage").fetchall()
            for (table,) in [*rows, ("sqlite_schema",)]:
                if reason := _verify_table(connection, path, table, stop_event):
                    on_damage(reason)
                if reason or stop_event.is_set():
                    return
        logger.info("The database %s passed its integrity check", path)
    except sqlite3.Error as error:
        if is_corruption(error):
            on_damage(str(error))
        else:
            logger.error("The integrity check of %s could not run: %s", path, error)


def _verify_table(connection: sqlite3.Connection, path: Path, table: str, stop_event: threading.Event) -> str | None:
    wal_path, max_wal_bytes, is_interrupted = get_wal_path(path), _MAX_WAL_BYTES, False

    def check_interruption() -> bool:
        nonlocal is_interrupted
        is_interrupted = is_interrupted or stop_event.is_set() or wal_path.stat().st_size > max_wal_bytes
        return is_interrupted

    connection.set_progress_handler(check_interruption, _PROGRESS_INSTRUCTIONS)
    while True:
        try:
            reason = find_damage(connection, table)
            if not is_interrupted:
                return reason
        except sqlite3.Error:
            if not is_interrupted:
                raise
        if stop_event.wait(_RETRY_SECONDS):
            return None
        max_wal_bytes, is_interrupted = 2 * max_wal_bytes, False
