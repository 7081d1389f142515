"""Retry policies, and the exponential backoff that applies them."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta

from depute.errors import Unreachable
from depute.protocol.errors import Unavailable

TRANSIENT_ERRORS = (Unreachable, Unavailable)
"""The errors after which a later attempt may succeed."""
_BACKPRESSURE_TIMEOUT_FACTOR = 60
"""A fan-out that exceeds the caller's share of a server's memory takes many retry timeouts to pass through it."""


@dataclass(frozen=True, slots=True, init=False)
class RetryPolicy:
    """Which errors to retry, how often, and after what delay. The intervals are stored as seconds.

    Args:
        max_attempts: The number of attempts, including the first. None means no limit.
        initial_interval: The interval before the first retry, as seconds or a `timedelta`.
        backoff_factor: The factor by which each retry multiplies the interval. At least 1.
        max_interval: The upper bound of the interval. By default, 100 times `initial_interval`.
        retry_on: The exception class, or a tuple of classes, to retry.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: A number is out of range, or `max_interval` is less than `initial_interval`.
    """

    max_attempts: int | None
    initial_interval: float
    backoff_factor: float
    max_interval: float
    retry_on: tuple[type[Exception], ...]

    def __init__(
        self,
        max_attempts: int | None = 3,
        initial_interval: float | timedelta = 1.0,
        backoff_factor: float = 2.0,
        max_interval: float | timedelta | None = None,
        retry_on: type[Exception] | tuple[type[Exception], ...] = (Exception,),
    ) -> None:
        if max_attempts is not None:
            if isinstance(max_attempts, bool) or not isinstance(max_attempts, int):
                raise TypeError(f"max_attempts={max_attempts!r} is not an integer. Pass 1 or more, or None.")
            _check_number("max_attempts", max_attempts, minimum=1)
        initial_seconds = _to_seconds("initial_interval", initial_interval)
        max_seconds = 100 * initial_seconds if max_interval is None else _to_seconds("max_interval", max_interval)
        if max_seconds < initial_seconds:
            raise ValueError(
                f"max_interval={max_interval!r} is less than initial_interval={initial_interval!r}. Increase it."
            )
        error_types = retry_on if isinstance(retry_on, tuple) else (retry_on,)
        if not all(isinstance(error_type, type) and issubclass(error_type, Exception) for error_type in error_types):
            raise TypeError(f"retry_on={retry_on!r} is invalid. Pass a subclass of Exception, or a tuple of them.")
        object.__setattr__(self, "max_attempts", max_attempts)
        object.__setattr__(self, "initial_interval", initial_seconds)
        object.__setattr__(self, "backoff_factor", _check_number("backoff_factor", backoff_factor, minimum=1))
        object.__setattr__(self, "max_interval", max_seconds)
        object.__setattr__(self, "retry_on", error_types)

    def should_retry(self, error: BaseException, attempt: int) -> bool:
        """Return whether to retry after attempt number `attempt`, counted from 1, raised `error`."""
        return isinstance(error, self.retry_on) and (self.max_attempts is None or attempt < self.max_attempts)

    def compute_delay(self, attempt: int) -> float:
        """Return the seconds to wait after attempt number `attempt`, counted from 1.

        Jitter makes the delay a random value between half of the interval and the whole of it.

        Raises:
            ValueError: `attempt` is less than 1.
        """
        _check_number("attempt", attempt, minimum=1)
        try:
            interval = min(self.initial_interval * self.backoff_factor ** (attempt - 1), self.max_interval)
        except OverflowError:
            interval = self.max_interval if self.initial_interval else 0.0
        return interval * random.uniform(0.5, 1)


def _to_seconds(parameter: str, duration: float | timedelta) -> float:
    return _check_number(
        parameter, duration.total_seconds() if isinstance(duration, timedelta) else duration, minimum=0
    )


def _check_number(parameter: str, value: object, *, minimum: int) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{parameter}={value!r} is not a number. Pass a number that is at least {minimum}.")
    if not minimum <= value < math.inf:
        raise ValueError(f"{parameter}={value!r} is out of range. Pass a finite number that is at least {minimum}.")
    return float(value)


TRANSIENT_RETRY_POLICY = RetryPolicy(
    max_attempts=None, initial_interval=0.05, max_interval=2.0, retry_on=TRANSIENT_ERRORS
)
"""The policy for requests between processes. A retry timeout limits it, not a number of attempts."""


class Backoff:
    """The state of one retry loop.

    Args:
        retry_timeout: For how many seconds after the first failure to retry. Backpressure gets 60 times as long.
        policy: The policy that computes the delays.
    """

    __slots__ = ("_attempt", "_first_backpressure_time", "_first_failure_time", "_policy", "_retry_timeout")

    def __init__(self, retry_timeout: float = math.inf, policy: RetryPolicy = TRANSIENT_RETRY_POLICY) -> None:
        self._retry_timeout = retry_timeout
        self._policy = policy
        self._attempt = 0
        self._first_failure_time: float | None = None
        self._first_backpressure_time: float | None = None

    def reset(self) -> None:
        """Restart the delays and the retry timeout, after progress."""
        self._attempt, self._first_failure_time, self._first_backpressure_time = 0, None, None

    def reset_timeout(self) -> None:
        """Restart only the retry timeout, after a reconnection, so that the next outage gets all of it."""
        self._first_failure_time = None

    async def wait(self, error: Exception | None = None) -> None:
        """Sleep until the next attempt, adding the `retry_after` seconds of `error` if it has them.

        Args:
            error: The failure to retry. None, as between polls, does not count toward the retry timeout.

        Raises:
            Exception: `error`, if the retry timeout has expired or the policy does not retry it.
        """
        self._attempt += 1
        retry_after: float = getattr(error, "retry_after", 0)
        if error is not None:
            now = time.monotonic()
            if getattr(error, "is_backpressure", False):
                self._first_backpressure_time, self._first_failure_time = self._first_backpressure_time or now, None
                expires_at = self._first_backpressure_time + _BACKPRESSURE_TIMEOUT_FACTOR * self._retry_timeout
            else:
                self._first_failure_time = self._first_failure_time or now
                expires_at = self._first_failure_time + self._retry_timeout
            has_timed_out = now + retry_after >= expires_at
            if has_timed_out or not self._policy.should_retry(error, self._attempt):
                raise error
        await asyncio.sleep(retry_after + self._policy.compute_delay(self._attempt))


async def call_with_retry[T](
    function: Callable[[], Awaitable[T]], retry_timeout: float, policy: RetryPolicy = TRANSIENT_RETRY_POLICY
) -> T:
    """Return the result of `function`, which must be idempotent, retrying it according to `policy`.

    Raises:
        Exception: The last error, once `retry_timeout` seconds have passed since the first or `policy` is
            exhausted.
    """
    backoff = Backoff(retry_timeout, policy)
    while True:
        try:
            return await function()
        except policy.retry_on as error:
            await backoff.wait(error)
