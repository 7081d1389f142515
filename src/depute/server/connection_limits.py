"""Closes connections that make no progress, and shares a full connection table fairly between callers."""

import logging
from collections import defaultdict
from collections.abc import Hashable
from enum import Enum, auto
from typing import Protocol

from depute.concurrency import run_periodically
from depute.server.process_limits import compute_max_connections
from depute.settings import Settings

logger = logging.getLogger("depute.server")

_MAX_SWEEP_INTERVAL_SECONDS = 1.0
_SHED_DIVISOR = 32
"""This fraction of a full table is closed at once, because grouping the connections takes linear time."""


class PeerWait(Enum):
    """What a connection needs from its client."""

    HEADERS = auto()
    REQUEST_BODY = auto()
    RESPONSE_READ = auto()


class Connection(Protocol):
    """A client's connection."""

    def get_peer_wait(self) -> tuple[PeerWait, Hashable] | None:
        """Return what the connection waits for, and a value that changes with its progress, or else None."""

    def get_caller_id(self) -> str | None:
        """Return the caller of the request in progress, or None if there is none."""

    def abort(self) -> None:
        """Close the connection, and discard what it has buffered."""


class ConnectionLimiter:
    """Timeouts are counted in sweeps, so a request sets no timer, and a blocked event loop expires nothing."""

    def __init__(self, settings: Settings) -> None:
        self._max_connections = compute_max_connections(settings)
        self._header_timeout, self._body_timeout = settings.header_timeout, settings.body_timeout
        self._interval = min(_MAX_SWEEP_INTERVAL_SECONDS, self._header_timeout / 4, self._body_timeout / 4)
        self._connections: dict[Connection, None] = {}
        """Oldest first."""
        self._waits: dict[Connection, tuple[Hashable, int]] = {}
        """The last progress of each waiting connection, and for how many sweeps it has not changed."""
        self._has_warned = False

    def add_connection(self, connection: Connection) -> None:
        """Track `connection`. If the table is full, older connections are closed in its favor."""
        if len(self._connections) >= self._max_connections:
            self._shed_connections()
        self._connections[connection] = None

    def remove_connection(self, connection: Connection) -> None:
        """Stop tracking `connection`, if it is tracked."""
        self._connections.pop(connection, None)

    async def run(self) -> None:
        """Enforce the timeouts until canceled."""
        await run_periodically(self._close_expired_connections, self._interval)

    async def _close_expired_connections(self) -> None:
        previous_waits, self._waits, self._has_warned = self._waits, {}, False
        for connection in list(self._connections):
            if wait := connection.get_peer_wait():
                previous_wait, sweep_count = previous_waits.get(connection, (None, 0))
                sweep_count = sweep_count + 1 if wait == previous_wait else 0
                timeout = self._header_timeout if wait[0] is PeerWait.HEADERS else self._body_timeout
                if sweep_count * self._interval >= timeout:
                    self._close_connection(connection)
                else:
                    self._waits[connection] = wait, sweep_count

    def _shed_connections(self) -> None:
        """Close the oldest connections of the caller who has the most. Those without a request count as one caller."""
        connections_by_caller: dict[str | None, list[Connection]] = defaultdict(list)
        for connection in self._connections:
            connections_by_caller[connection.get_caller_id()].append(connection)
        caller_id, connections = max(connections_by_caller.items(), key=lambda item: len(item[1]))
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The server has %d connections, which is its limit (max_connections, or half of the file descriptor "
                "limit). Closing the oldest of %s.",
                len(self._connections),
                caller_id or "those without a request",
            )
        for connection in connections[: max(1, min(self._max_connections // _SHED_DIVISOR, len(connections) // 2))]:
            self._close_connection(connection)

    def _close_connection(self, connection: Connection) -> None:
        self.remove_connection(connection)
        connection.abort()
