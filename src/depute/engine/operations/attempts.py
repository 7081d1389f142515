"""The options of `runtime.with_options`, and the retries of steps and delegations.

Each attempt is a journaled call. Its entry says whether and when the next one follows, so a replay repeats the same
attempts under any policy.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from depute.engine.context import ExecutionContext
from depute.engine.log.events import JournalEntry
from depute.engine.operations.awaiting import NotAwaited
from depute.engine.operations.timer import MAX_CONSEQUENTIAL_SLEEP, sleep_durably
from depute.errors import DeputeError, SkillError
from depute.protocol.delegation import get_task_info
from depute.protocol.errors import Forbidden, InvalidParams, LimitReached, TooLarge, Unauthenticated
from depute.remote.errors import TaskError, TaskFailed
from depute.retry import RetryPolicy
from depute.skills.result import InvalidResult
from depute.times import MAX_DELAY, validate_duration

_PERMANENT_ERRORS = (Forbidden, InvalidParams, InvalidResult, LimitReached, NotAwaited, TooLarge, Unauthenticated)
_MAX_NAME_LENGTH = 200


class CallTimeout(DeputeError, TimeoutError):
    """A step or a delegation without an effect has exceeded its `timeout`."""


class OperationOptions(NamedTuple):
    """The arguments of `runtime.with_options`. `timeout` is in seconds."""

    retry: RetryPolicy | None = None
    timeout: float | None = None
    name: str | None = None

    def merge_options(self, retry: object, timeout: object, name: object) -> OperationOptions:
        """Return these options, overridden by the arguments that are not None. Raises DeputeError for a bad one."""
        if not (retry is None or isinstance(retry, RetryPolicy)):
            raise DeputeError(f"retry={retry!r} is invalid. Pass a RetryPolicy, such as RetryPolicy(max_attempts=5).")
        if not (name is None or (isinstance(name, str) and 0 < len(name) <= _MAX_NAME_LENGTH)):
            raise DeputeError(f"name={name!r} is invalid. Pass a string of 1 to {_MAX_NAME_LENGTH} characters.")
        seconds = self.timeout if timeout is None else validate_duration("timeout", timeout).total_seconds()
        if seconds == 0:
            raise DeputeError(f"timeout={timeout!r} is out of range. Pass a duration above 0.")
        return OperationOptions(retry or self.retry, seconds, name or self.name)


NO_OPTIONS = OperationOptions()


@dataclass(slots=True)
class Attempt:
    """One attempt of a step or a delegation."""

    options: OperationOptions
    number: int = 1
    previous_id: str | None = None
    """The `id` of the previous attempt."""
    id: str | None = None
    """Once it has failed: the step's idempotency key, or the id of the child that ended."""
    retry_at: datetime | None = None
    """Once it has failed: when the next attempt is due, if there is one."""

    def annotate_entry(
        self, context: ExecutionContext, entry: JournalEntry, error: BaseException | None, *, is_repeatable: bool
    ) -> None:
        """Add the attempt's number to `entry` and, if it failed with `error`, the decision whether to retry."""
        if (policy := self.options.retry) is None:
            return
        entry.step.attempt = self.number
        if error is not None:
            entry.step.error = type(error).__name__  # its message may hold a secret
            if is_repeatable and not entry.effects:
                entry.retry_at = compute_retry_time(context, policy, error, self.number)


def compute_retry_time(
    context: ExecutionContext, policy: RetryPolicy, error: BaseException, attempt_number: int
) -> datetime | None:
    """Return when to retry after attempt `attempt_number` raised `error`, or None if there is no further attempt."""
    errors = _list_leaf_errors(error)
    if not all(_is_retryable(leaf) and policy.should_retry(leaf, attempt_number) for leaf in errors):
        return None
    max_delay = MAX_DELAY if context.header.policy.is_replayable else MAX_CONSEQUENTIAL_SLEEP
    seconds = min(policy.compute_delay(attempt_number), max_delay.total_seconds())
    return context.resources.clock.now() + timedelta(seconds=seconds)


def _list_leaf_errors(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for member in error.exceptions for leaf in _list_leaf_errors(member)]
    return [error]


def _is_retryable(error: BaseException) -> bool:
    """False for an unknown outcome, a denial, a cancellation, a limit and invalid arguments, under any policy."""
    if isinstance(error, TaskError):
        return isinstance(error, TaskFailed) and not get_task_info(error.task).limit_reached
    return error.state == "failed" if isinstance(error, SkillError) else not isinstance(error, _PERMANENT_ERRORS)


async def run_attempts[T](
    context: ExecutionContext, options: OperationOptions, run_attempt: Callable[[Attempt], Awaitable[T]]
) -> T:
    """Return the result of the first attempt that succeeds, or raise the error of the last one."""
    attempt = Attempt(options)
    while True:
        try:
            return await run_attempt(attempt)
        except Exception:
            if attempt.retry_at is None:
                raise
        await sleep_durably(context, attempt.retry_at)
        attempt = Attempt(options, attempt.number + 1, attempt.id or attempt.previous_id)
