"""Enforces a skill's `concurrency` across replicas, by the rules of `LocalLimiter`."""

import asyncio
from itertools import count, islice

from depute.concurrency import run_periodically
from depute.storage.interfaces import PermitClaim, PermitStore

_POLL_INTERVAL_SECONDS = 1.0
"""A notification can be lost, and none is sent when a replica dies."""


class SharedLimiter:
    """Mirrors this replica's claims on one skill's permits to `store`, which grants them.

    One statement replaces all the claims, so concurrent changes share it, and a failed one is simply repeated.
    """

    def __init__(self, store: PermitStore, skill_name: str, capacity: int) -> None:
        self.holders: dict[SharedPermit, None] = {}
        self.requests: dict[SharedPermit, None] = {}
        self.priority_requests: dict[SharedPermit, None] = {}
        """Those of `requests` that may preempt."""
        self.claim_ids = count(1)
        self._store, self._skill_name, self._capacity = store, skill_name, capacity
        self._wakeup = asyncio.Event()
        self._has_changes = False

    def create_permit(self, *, may_preempt: bool) -> SharedPermit:
        """See `ConcurrencyLimiter`."""
        return SharedPermit(self, may_preempt=may_preempt)

    def request_sync(self) -> None:
        """Send the current claims to the store as soon as possible."""
        self._has_changes = True
        self._wakeup.set()

    async def run(self) -> None:
        """Synchronize the claims until canceled."""
        with self._store.watch_grants(self._skill_name) as self._wakeup:
            await run_periodically(self._sync_claims, _POLL_INTERVAL_SECONDS, 0, wakeup=self._wakeup)

    async def _sync_claims(self) -> None:
        if not (self._has_changes or self.requests):
            return
        # No more than `capacity` requests can be granted at once, so the rest of a long queue stays in memory.
        permits = [
            *self.holders,
            *islice(self.requests, self._capacity),
            *islice(self.priority_requests, self._capacity),
        ]
        claims = {permit: permit.build_claim() for permit in permits}
        self._has_changes = False
        try:
            granted_ids = set(await self._store.sync_claims(self._skill_name, self._capacity, [*claims.values()]))
        except BaseException:
            self._has_changes = True
            raise
        holder_count = len(self.holders)
        for permit, claim in claims.items():
            permit.handle_result(claim, is_granted=claim.id in granted_ids)
        if self.requests and len(self.holders) != holder_count:  # other requests have moved to the head of the queue
            self.request_sync()


class SharedPermit:
    """Implements `ConcurrencyPermit` for a `SharedLimiter`."""

    __slots__ = ("_claim_id", "_granted", "_is_offered", "_is_preemptible", "_limiter", "_may_preempt")

    def __init__(self, limiter: SharedLimiter, *, may_preempt: bool) -> None:
        self._limiter = limiter
        self._may_preempt = may_preempt
        self._claim_id = 0
        """It changes after each release, so that a late result for the earlier claim is ignored."""
        self._granted: asyncio.Event | None = None
        self._is_preemptible = False
        self._is_offered = False
        """The store may have the claim as preemptible, so only the store knows whether it is still granted."""

    @property
    def is_held(self) -> bool:
        return self in self._limiter.holders

    async def acquire(self) -> None:
        limiter = self._limiter
        self._is_preemptible = False
        while self._is_offered or not self.is_held:
            self._is_preemptible = False
            self._claim_id = self._claim_id or next(limiter.claim_ids)
            granted = self._granted = self._granted or asyncio.Event()
            limiter.requests[self] = None
            if self._may_preempt:
                limiter.priority_requests[self] = None
            limiter.request_sync()
            await granted.wait()

    def allow_preemption(self) -> None:
        if self.is_held and not (self._is_preemptible or self._granted):
            self._is_preemptible = True
            self._limiter.request_sync()

    def release(self) -> None:
        if self._claim_id:
            self._claim_id, self._is_preemptible, self._is_offered = 0, False, False
            self._limiter.holders.pop(self, None)
            self._withdraw_request()
            self._limiter.request_sync()

    def build_claim(self) -> PermitClaim:
        """Return the claim to send to the store."""
        self._is_offered |= self._is_preemptible
        return PermitClaim(self._claim_id, self._may_preempt, self._is_preemptible)

    def handle_result(self, claim: PermitClaim, *, is_granted: bool) -> None:
        """Apply the store's result for `claim`, which the permit may have changed since."""
        if claim.id != self._claim_id:
            return
        self._is_offered = claim.is_preemptible
        if not is_granted:
            self._limiter.holders.pop(self, None)
            return
        self._limiter.holders[self] = None
        if not claim.is_preemptible:
            self._withdraw_request()

    def _withdraw_request(self) -> None:
        self._limiter.requests.pop(self, None)
        self._limiter.priority_requests.pop(self, None)
        if self._granted:
            self._granted.set()
            self._granted = None
