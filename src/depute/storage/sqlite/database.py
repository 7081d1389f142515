"""The connections to one SQLite file: a writer, a reader for scans, and a reader for lookups by key."""

import asyncio
import logging
import sqlite3
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from depute.protocol.errors import Unavailable
from depute.storage.sqlite.file import (
    Migrator,
    get_damage_marker_path,
    is_corruption,
    is_verified_at_start,
    open_read_connection,
    open_write_connection,
)
from depute.storage.sqlite.schema import migrate_schema
from depute.storage.sqlite.verification import verify_in_background

logger = logging.getLogger("depute.store")


class FileHealth:
    """Whether the file at `path` is known to be damaged. From then on it is neither read nor written."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.damage: str | None = None
        """The reason, once the file is known to be damaged."""

    def check(self) -> None:
        """Raise Unavailable if the file is damaged."""
        if self.damage:
            raise self._build_damage_error()

    def record_damage(self, reason: str) -> None:
        """Reject all later operations, in this process and at the next start. Any thread may call it."""
        with suppress(OSError):  # the next process would then find the damage again
            get_damage_marker_path(self._path).touch()
        self.damage = reason
        logger.error("The database %s is damaged: %s. Restore it from a backup.", self._path, reason)

    def report_failure(self, error: sqlite3.Error) -> Unavailable:
        """Log `error`, and return the exception to raise."""
        if is_corruption(error):
            self.record_damage(str(error))
            return self._build_damage_error()
        logger.error("The task store %s failed: %s", self._path, error)
        return Unavailable(f"The task store failed ({self._path.name}: {error}). Retry later.")

    def _build_damage_error(self) -> Unavailable:
        name = f"{self._path.parent.name}/{self._path.name}"  # callers do not see the data directory's path
        return Unavailable(f"The database {name} is damaged: {self.damage}. It must be restored from a backup.")


type _Operation = Callable[[sqlite3.Connection], Any]


class ThreadedConnection:
    """A connection whose operations run in order on a dedicated thread.

    `run_in_executor` would add two linked futures and their locks, about 70 Python calls, to every commit.
    """

    def __init__(self, connection: sqlite3.Connection, health: FileHealth, stack: ExitStack) -> None:
        self._connection = connection
        self._health = health
        self._is_closed = False
        self._queue: SimpleQueue[tuple[_Operation, asyncio.Future[Any]] | None] = SimpleQueue()
        thread = threading.Thread(target=self._run_operations, name="depute-storage", daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(self._stop_thread)

    def _stop_thread(self) -> None:
        self._is_closed = True
        self._queue.put(None)

    def _run_operations(self) -> None:
        while item := self._queue.get():
            with suppress(RuntimeError):  # the future's event loop is closed
                self._run_operation(*item)
            del item  # an idle thread must not keep a large parameter or result alive

    def _run_operation(self, operation: _Operation, future: asyncio.Future[Any]) -> None:
        if future.cancelled():
            return
        try:
            result = operation(self._connection)
        except BaseException as error:
            future.get_loop().call_soon_threadsafe(_resolve_future, future, None, error)
        else:
            future.get_loop().call_soon_threadsafe(_resolve_future, future, result, None)

    async def run[T](self, operation: Callable[[sqlite3.Connection], T]) -> T:
        """Call `operation` with the connection, on its thread. Raises Unavailable for a SQLite error."""
        self._health.check()
        if self._is_closed:  # no thread would resolve the future
            raise Unavailable("The database is closed, because the server is stopping. Retry later.")
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._queue.put((operation, future))
        try:
            return await future
        except sqlite3.Error as error:
            raise self._health.report_failure(error) from error

    async def run_transaction[T](self, operation: Callable[[sqlite3.Connection], T]) -> T:
        """Like `run`, but inside an immediate transaction that is rolled back if `operation` raises."""

        def run_atomically(connection: sqlite3.Connection) -> T:
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                return operation(connection)

        return await self.run(run_atomically)

    async def fetch_rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        """Execute `sql` with `parameters`, and return all rows."""
        return await self.run(lambda connection: connection.execute(sql, parameters).fetchall())


def _resolve_future[T](future: asyncio.Future[T], result: T, error: BaseException | None) -> None:
    if future.done():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(result)


class SqliteDatabase:
    """Opens the file at `path`, and registers its cleanup with `stack`."""

    def __init__(self, path: Path, stack: ExitStack, migrate: Migrator = migrate_schema) -> None:
        self.path = path
        self.health = health = FileHealth(path)
        # Closing any descriptor of the file releases this process's POSIX locks on it, so `file` is closed last.
        file_stack = stack.enter_context(ExitStack())
        connection = stack.enter_context(open_write_connection(path, migrate))
        self.file = file_stack.enter_context(path.open("r+b", buffering=0))
        self._file_lock = threading.Lock()
        if not is_verified_at_start(connection):
            stack.enter_context(verify_in_background(path, health.record_damage))
        self.writer = ThreadedConnection(connection, health, stack)
        self.reader = ThreadedConnection(stack.enter_context(closing(open_read_connection(path))), health, stack)
        self._lookup_connection = stack.enter_context(closing(open_read_connection(path)))

    def read_file(self, offset: int, byte_count: int) -> bytes:
        """Read from the main file, bypassing SQLite."""
        with self._file_lock:
            self.file.seek(offset)
            return self.file.read(byte_count)

    def write_file(self, offset: int, data: bytes) -> None:
        """Write to the main file, bypassing SQLite. The caller must hold the write lock, with an empty WAL."""
        with self._file_lock:
            self.file.seek(offset)
            self.file.write(data)

    def look_up_rows(self, sql: str, parameters: Sequence[Any]) -> list[Any]:
        """Run a query on the event loop's thread. A lookup by key is faster than a thread handoff."""
        self.health.check()
        try:
            return self._lookup_connection.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise self.health.report_failure(error) from error
