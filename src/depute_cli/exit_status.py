"""Exit statuses, and the conversion of an exception to a message and a status."""

from collections.abc import Iterator
from contextlib import contextmanager

from depute.errors import DeputeError, UnknownSkill
from depute_cli.terminal import print_message

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_WAITING = 3
EXIT_INTERRUPTED = 130


class UsageError(DeputeError):
    """The command's arguments or options are invalid."""


@contextmanager
def report_errors() -> Iterator[None]:
    """Print a `DeputeError` without a traceback, and exit. Any other exception is a bug, and propagates."""
    try:
        yield
    except DeputeError as error:
        from depute.protocol.errors import InvalidParams

        print_message(str(error), style="red")
        is_usage_error = isinstance(error, UsageError | UnknownSkill | InvalidParams)
        raise SystemExit(EXIT_USAGE if is_usage_error else EXIT_FAILED) from None
