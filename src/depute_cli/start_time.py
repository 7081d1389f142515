"""Parses `--start-at`."""

from datetime import UTC, datetime

from depute.options import parse_duration
from depute.times import InvalidTime, validate_duration, validate_time
from depute_cli.exit_status import UsageError


def parse_start_time(text: str) -> datetime:
    """Parse a delay such as `2h`, or an ISO 8601 time with a time zone. Raises UsageError."""
    now = datetime.now(UTC)
    try:
        if "-" in text.strip()[1:]:
            return validate_time("--start-at", datetime.fromisoformat(text.strip()), now)
        return now + validate_duration("--start-at", float(parse_duration(text)))
    except InvalidTime as error:
        raise UsageError(str(error)) from None
    except ValueError:
        hint = "Pass a delay such as 2h, or a time such as 2030-01-31T09:00+01:00."
        raise UsageError(f"--start-at={text!r} is neither a delay nor a time. {hint}") from None
