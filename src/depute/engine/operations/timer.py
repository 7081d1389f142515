"""Durable timers: `runtime.sleep`, `runtime.sleep_until`, a delayed start, and the timeout of any other wait."""

import asyncio
from collections.abc import Awaitable
from datetime import datetime, timedelta

from depute.engine.context import ExecutionContext, WaitCondition
from depute.engine.journal import JournaledCall, Operation, run_journaled
from depute.engine.log.events import JournalEntry
from depute.errors import DeputeError

MAX_CONSEQUENTIAL_SLEEP = timedelta(seconds=60)


class WaitTimeout(DeputeError, TimeoutError):
    """The `timeout` of a durable wait has expired."""


def compute_due_time(operation: Operation, delay: timedelta | datetime | None) -> datetime | None:
    """Return when a wait that is due after, or at, `delay` ends. A replay keeps the journaled time."""
    if operation.entry:
        return operation.entry.step.due_at
    return operation.started + delay if isinstance(delay, timedelta) else delay


def start_timer(operation: Operation, delay: timedelta | datetime | None) -> datetime | None:
    """Journal the start of a wait, unless an earlier run has, and return its `compute_due_time`."""
    due_at = compute_due_time(operation, delay)
    if operation.entry is None:
        operation.record_start(due_at=due_at)
    return due_at


def wait_for_response(
    operation: Operation, condition: WaitCondition, responded: asyncio.Future[bool]
) -> Awaitable[bool]:
    """Suspend until `responded` is set to True, or until `condition.due_at`, which sets it to False. Return its value.

    `condition.due_at` must be the `due_at` in the operation's open entry, where it is found while the task is evicted.
    """
    due_at = condition.due_at
    return operation.suspend(condition, _wait_until_due(operation, due_at, responded) if due_at else responded)


async def wait_for_timer(operation: Operation, due_at: datetime) -> None:
    """Wait until `due_at`, which `start_timer` returned. A skill that cannot be replayed waits as working time."""
    context = operation.context
    if context.header.policy.is_replayable:
        await wait_for_response(operation, WaitCondition([], due_at=due_at), asyncio.get_running_loop().create_future())
    else:
        await context.resources.clock.sleep_until(due_at)


async def _wait_until_due(operation: Operation, due_at: datetime, responded: asyncio.Future[bool]) -> bool:
    # Timers that became due while the task was not running must fire in the order of their due times.
    if operation.sequencer.is_replaying or not operation.context.branches.is_sequential:
        await operation.sequencer.wait_for_all_branches()

    def expire_wait() -> None:
        if not responded.done():
            responded.set_result(False)

    alarm = operation.context.resources.clock.call_at(due_at, expire_wait)
    try:
        return await responded
    finally:
        alarm.cancel()


class _SleepCall(JournaledCall):
    """Its identity omits the delay, so a deploy may change that, and a replay may compute another one."""

    __slots__ = ("_delay",)
    step_operation = "timer"

    def __init__(self, delay: timedelta | datetime) -> None:
        super().__init__("step", "sleep", self.step_operation)
        self._delay = delay

    async def execute(self, operation: Operation) -> None:
        if due_at := start_timer(operation, self._delay):
            await wait_for_timer(operation, due_at)
        operation.record_result()

    def decode_result(self, entry: JournalEntry) -> None:
        return None


async def sleep_durably(context: ExecutionContext, delay: timedelta | datetime) -> None:
    """Suspend the calling branch for the duration, or until the time, `delay`."""
    duration = delay if isinstance(delay, timedelta) else delay - context.resources.clock.now()
    if duration > MAX_CONSEQUENTIAL_SLEEP and not context.header.policy.is_replayable:
        raise DeputeError(
            f"{context.header.skill} cannot sleep for {duration.total_seconds():.0f} s: a consequential skill is not "
            f"replayed after a restart, so it may sleep for at most {MAX_CONSEQUENTIAL_SLEEP.total_seconds():.0f} s. "
            'Declare effect="idempotent", and make each effect a `runtime.step` or a delegation.'
        )
    await run_journaled(context, _SleepCall(delay))


async def wait_for_start_time(context: ExecutionContext, start_at: datetime) -> None:
    """Suspend a task that has not started until `start_at`."""
    clock = context.resources.clock
    if not context.projection.has_started and start_at > clock.now():
        await context.suspend(WaitCondition([], due_at=start_at), clock.sleep_until(start_at))
