"""Polling with a timeout."""

import time

_POLL_SECONDS = 0.02


def wait_until(condition, timeout=30):
    """Poll `condition` and return its first truthy value. Fails the test after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} was still false after timeout={timeout} s"
        time.sleep(_POLL_SECONDS)
    return value
