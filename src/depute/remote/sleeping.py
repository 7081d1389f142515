"""What a client shows of a task that sleeps."""

from datetime import UTC, datetime, timedelta

from depute.protocol.delegation import get_sleep
from depute.protocol.models import Task
from depute.times import format_time

_LONG_SLEEP = timedelta(seconds=30)
"""An interactive client, such as an MCP host, may time out a request that waits for longer."""


def describe_long_sleep(task: Task) -> str | None:
    """Return a sentence that says until when `task` sleeps, or None if it is awake or about to wake."""
    if (sleep := get_sleep(task)) is None or (sleep.until and sleep.until < datetime.now(UTC) + _LONG_SLEEP):
        return None
    return f"Task {task.id} is sleeping{f' until {format_time(sleep.until)}' if sleep.until else ''}."
