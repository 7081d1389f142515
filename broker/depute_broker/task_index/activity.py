"""Tracks which agents may have changed a task, so that a list needs to ask only those."""

import asyncio
import math
import time
from contextlib import suppress

from depute.broker_api import Storage
from depute.protocol.errors import Unavailable
from depute.protocol.models import generate_id
from depute.protocol.replicas import ReplicaIdentity

_NAMESPACE = "active agents"
_ANNOUNCEMENT_SECONDS = 5.0
_ANNOUNCEMENT_TIMEOUT = 0.5
_MAX_REPLICAS = 256


class ActivityTracker:
    """Learns of changes from the gateway and from heartbeats. Times are from the monotonic clock.

    Args:
        shared_storage: The storage that other replicas of the broker read, if there can be any. A replica announces
            there that it forwards requests to an agent, which covers its requests for `_ANNOUNCEMENT_SECONDS`.
    """

    def __init__(self, shared_storage: Storage | None) -> None:
        self._storage = shared_storage
        self._active_until: dict[str, float] = {}
        self._announced_until: dict[str, float] = {}
        self._announcements: dict[str, bytes] = {}
        self._revisions: dict[str, dict[str, int | None]] = {}
        self._writes: set[asyncio.Task[None]] = set()

    def get_active_until(self, name: str) -> float:
        """Return the time up to which agent `name` may have changed a task. It can be in the future."""
        return self._active_until.get(name, -math.inf)

    def record_request(self, name: str) -> None:
        """Record that the gateway begins or ends a request to agent `name`."""
        now = time.monotonic()
        self._extend_activity(name, now)
        if self._storage and now > self._announced_until.get(name, -math.inf):
            self._announced_until[name] = now + _ANNOUNCEMENT_SECONDS
            self._writes.add(write := asyncio.create_task(self._announce_activity(self._storage, name)))
            write.add_done_callback(self._writes.discard)

    @property
    def is_announcing(self) -> bool:
        """Whether an announcement is being written."""
        return bool(self._writes)

    async def wait_until_announced(self) -> None:
        """Wait for the announcements in flight. A database that does not respond delays a request only briefly."""
        await asyncio.wait(self._writes, timeout=_ANNOUNCEMENT_TIMEOUT)

    def record_heartbeat(self, name: str, heartbeat: ReplicaIdentity) -> None:
        """Record a change if the heartbeat is from a new replica, or has a new task revision."""
        revisions = self._revisions.setdefault(name, {})
        if revisions.get(heartbeat.replica, -1) != heartbeat.task_revision:
            if len(revisions) > _MAX_REPLICAS:
                revisions.clear()
            revisions[heartbeat.replica] = heartbeat.task_revision
            self._extend_activity(name, time.monotonic())

    async def load_announcements(self) -> None:
        """Record the requests that other replicas have announced. Raises Unavailable if the database fails."""
        if self._storage:
            previous, self._announcements = self._announcements, await self._storage.values.list_prefix(_NAMESPACE)
            for name, _ in self._announcements.items() - previous.items():
                self._extend_activity(name, time.monotonic() + _ANNOUNCEMENT_SECONDS)

    async def close(self) -> None:
        """Abandon the announcements that are being written."""
        for write in self._writes:
            write.cancel()
        await asyncio.gather(*self._writes, return_exceptions=True)

    def _extend_activity(self, name: str, until: float) -> None:
        self._active_until[name] = max(self._active_until.get(name, until), until)

    async def _announce_activity(self, storage: Storage, name: str) -> None:
        with suppress(Unavailable):  # the gateway works without the database
            await storage.values.put(_NAMESPACE, name, generate_id().encode())
