"""Starts the database server that a store requires."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from bench.postgres import PostgresServer

StoreName = Literal["sqlite", "postgres"]


@contextmanager
def run_database(store: StoreName) -> Iterator[PostgresServer | None]:
    """Yield a temporary server with PostgreSQL's default durability (fsync on each commit), or None for SQLite."""
    if store == "sqlite":
        yield None
    else:
        with PostgresServer() as server:
            yield server


@contextmanager
def provide_database_url(store: StoreName) -> Iterator[str | None]:
    """Like `run_database`, but yield only the server's URL."""
    with run_database(store) as server:
        yield server.get_url() if server else None
