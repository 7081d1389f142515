"""Enforces a skill's `concurrency`."""

import asyncio
from typing import Protocol


class ConcurrencyPermit(Protocol):
    """One task's claim on a `ConcurrencyLimiter`. The task's branches share it."""

    @property
    def is_held(self) -> bool:
        """Whether the permit has been granted, and is not known to be released or preempted."""

    async def acquire(self) -> None:
        """Wait until the permit is held, and make it non-preemptible."""

    def allow_preemption(self) -> None:
        """Mark the task as only awaiting children, until its next `acquire`."""

    def release(self) -> None:
        """Release the permit, or withdraw the request for one."""


class ConcurrencyLimiter(Protocol):
    """The permits of one skill."""

    def create_permit(self, *, may_preempt: bool) -> ConcurrencyPermit:
        """Return a permit that is not held yet. `may_preempt` is true if an ancestor of its task holds a permit."""


class LocalLimiter:
    """Grants permits within this process, in the order of their requests.

    A task keeps its permit while it awaits a child, so that `concurrency` also limits what it delegates. Two such
    tasks could wait for each other, as in A -> B -> A. So a task whose ancestor holds a permit, which is the only
    kind that can be part of a cycle, may take the permit of a task that only awaits children.
    """

    def __init__(self, capacity: int) -> None:
        self.free_count = capacity
        self.requests: dict[LocalPermit, None] = {}
        self.priority_requests: dict[LocalPermit, None] = {}
        """Those of `requests` that may preempt."""
        self.preemptible: dict[LocalPermit, None] = {}

    def create_permit(self, *, may_preempt: bool) -> LocalPermit:
        """See `ConcurrencyLimiter`."""
        return LocalPermit(self, may_preempt=may_preempt)

    def grant_permits(self) -> None:
        """Grant free permits in request order, then transfer preemptible permits to priority requests."""
        while self.free_count and self.requests:
            self.free_count -= 1
            next(iter(self.requests)).handle_granted()
        while self.preemptible and self.priority_requests:
            self.preemptible.popitem()[0].is_held = False
            next(iter(self.priority_requests)).handle_granted()


class LocalPermit:
    """Implements `ConcurrencyPermit` for a `LocalLimiter`."""

    __slots__ = ("_granted", "_limiter", "_may_preempt", "is_held")

    def __init__(self, limiter: LocalLimiter, *, may_preempt: bool) -> None:
        self.is_held = False
        self._limiter = limiter
        self._may_preempt = may_preempt
        self._granted: asyncio.Event | None = None

    async def acquire(self) -> None:
        limiter = self._limiter
        limiter.preemptible.pop(self, None)
        while not self.is_held:
            granted = self._granted = self._granted or asyncio.Event()
            limiter.requests[self] = None
            if self._may_preempt:
                limiter.priority_requests[self] = None
            limiter.grant_permits()
            await granted.wait()

    def allow_preemption(self) -> None:
        if self.is_held:
            self._limiter.preemptible[self] = None
            self._limiter.grant_permits()

    def release(self) -> None:
        self._withdraw_request()
        if self.is_held:
            self.is_held = False
            self._limiter.free_count += 1
            self._limiter.grant_permits()

    def handle_granted(self) -> None:
        """Mark the permit as held, and remove its request from the queue."""
        self.is_held = True
        self._withdraw_request()

    def _withdraw_request(self) -> None:
        for permits in (self._limiter.requests, self._limiter.priority_requests, self._limiter.preemptible):
            permits.pop(self, None)
        if self._granted:
            self._granted.set()
            self._granted = None
