"""`RetryPolicy`, and the retry loop that applies it."""

import dataclasses
import math
from datetime import timedelta

import pytest

from depute.retry import RetryPolicy, call_with_retry


def test_intervals_are_stored_as_seconds():
    policy = RetryPolicy(5, timedelta(seconds=2), 3, timedelta(minutes=1), KeyError)
    assert policy == RetryPolicy(5, 2, 3, 60, (KeyError,))
    assert RetryPolicy(initial_interval=timedelta(hours=1)).max_interval == 360_000


def test_a_policy_is_immutable():
    policy = RetryPolicy()
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.max_attempts = 9
    assert dataclasses.replace(policy, max_attempts=9).max_attempts == 9


@pytest.mark.parametrize(("attempt", "interval"), [(1, 2), (2, 6), (3, 18), (4, 30), (100_000, 30)])
def test_the_delay_grows_to_max_interval_with_jitter(attempt, interval):
    policy = RetryPolicy(initial_interval=2, backoff_factor=3, max_interval=30)
    delays = {policy.compute_delay(attempt) for _ in range(50)}
    assert len(delays) > 1
    assert interval / 2 <= min(delays) <= max(delays) <= interval


@pytest.mark.parametrize(
    ("parameter", "value", "error_type"),
    [
        ("max_attempts", 0, ValueError),
        ("max_attempts", 2.5, TypeError),
        ("max_attempts", True, TypeError),
        ("initial_interval", timedelta(seconds=-1), ValueError),
        ("initial_interval", math.nan, ValueError),
        ("initial_interval", "1s", TypeError),
        ("backoff_factor", 0.5, ValueError),
        ("max_interval", 0.5, ValueError),
        ("max_interval", math.inf, ValueError),
        ("retry_on", KeyError("instance"), TypeError),
        ("retry_on", (KeyboardInterrupt,), TypeError),
    ],
)
def test_an_invalid_argument_is_named(parameter, value, error_type):
    with pytest.raises(error_type, match=f"^{parameter}="):
        RetryPolicy(**{parameter: value})


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("error_type", "retry_timeout", "expected_count"), [(KeyError, 60, 3), (KeyError, 0, 1), (OSError, 60, 1)]
)
async def test_retries_stop_at_max_attempts_the_timeout_or_another_error(error_type, retry_timeout, expected_count):
    attempt_count = 0

    async def raise_error():
        nonlocal attempt_count
        attempt_count += 1
        raise error_type

    with pytest.raises(error_type):
        await call_with_retry(raise_error, retry_timeout, RetryPolicy(3, initial_interval=0, retry_on=KeyError))
    assert attempt_count == expected_count
