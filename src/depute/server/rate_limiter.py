"""Per-caller rate limiting."""

import time
from collections.abc import Callable

from depute.protocol.errors import RateLimited

_CLEANUP_INTERVAL_SECONDS = 60


class RateLimiter:
    """A token bucket per caller, with a capacity of one second. A bucket is stored as the time at which it is full.

    Args:
        requests_per_second: The refill rate, and the capacity.
        clock: Returns monotonic time in seconds.
    """

    def __init__(self, requests_per_second: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._requests_per_second, self._clock = requests_per_second, clock
        self._full_at: dict[str, float] = {}
        self._cleaned_at = clock()

    def consume_token(self, caller_id: str) -> None:
        """Count one request of `caller_id`. Raises `RateLimited` if its bucket is empty."""
        now = self._clock()
        if now - self._cleaned_at > _CLEANUP_INTERVAL_SECONDS:
            self._full_at = {key: full_at for key, full_at in self._full_at.items() if full_at > now}
            self._cleaned_at = now
        refill_seconds = max(self._full_at.get(caller_id, now) - now, 0) + 1 / self._requests_per_second
        if refill_seconds > 1 + 1e-6:
            raise RateLimited(
                f"The rate limit is {self._requests_per_second} requests a second per caller (--max-rate). Retry later."
            )
        self._full_at[caller_id] = now + refill_seconds
