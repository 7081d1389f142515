"""Validates the durations and times that users pass to timers."""

from datetime import UTC, datetime, timedelta

from depute.errors import DeputeError

MAX_DELAY = timedelta(days=36_500)


class InvalidTime(DeputeError, ValueError):
    """A duration or a time has the wrong type, or is out of range."""


def validate_duration(parameter: str, value: object) -> timedelta:
    """Return `value`, which is seconds or a `timedelta`, as a `timedelta`. Raises InvalidTime, naming `parameter`."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise InvalidTime(f"{parameter}={value!r} is not a duration. Pass a number of seconds or a timedelta.")
    if not 0 <= seconds <= MAX_DELAY.total_seconds():  # also true for NaN
        raise InvalidTime(f"{parameter}={value!r} is out of range. Pass a duration between 0 seconds and 100 years.")
    return value if isinstance(value, timedelta) else timedelta(seconds=seconds)


def validate_time(parameter: str, value: object, now: datetime) -> datetime:
    """Return the aware datetime `value` in UTC. It may be before `now`. Raises InvalidTime, naming `parameter`."""
    if not isinstance(value, datetime):
        raise InvalidTime(f"{parameter}={value!r} is not a datetime. Pass a datetime that has a time zone.")
    if value.utcoffset() is None:
        raise InvalidTime(f"{parameter}={value.isoformat()} has no time zone. Add one, for example tzinfo=UTC.")
    if abs(value - now) > MAX_DELAY:
        raise InvalidTime(f"{parameter}={value.isoformat()} is out of range. Pass a time within 100 years from now.")
    return value.astimezone(UTC)


def format_time(time: datetime) -> str:
    """Return `time` as an ISO 8601 timestamp in UTC, in whole seconds."""
    return time.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
