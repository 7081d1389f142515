"""Runs a task's synchronous functions off the event loop."""

import asyncio
import contextvars
import inspect
from collections.abc import Callable
from functools import partial

from depute.engine.context import ExecutionContext


async def run_in_thread[T](context: ExecutionContext, function: Callable[[], T], *, is_skill: bool = False) -> T:
    """A thread cannot be interrupted, so a cancellation of the task waits for it and reports what really happened."""
    pool = context.resources.threads if is_skill else context.resources.step_threads
    call_in_context = partial(contextvars.copy_context().run, _call_guarded, function)
    call = asyncio.wrap_future(pool.submit(context.header.owner, call_in_context))
    call.add_done_callback(_retrieve_exception)
    while not call.done():
        try:
            await asyncio.wait([call])  # `shield` would log the function's exception after a cancellation
        except asyncio.CancelledError:
            if not context.is_stopping or context.writer.closed_reason:  # the skill's own timeout, or an eviction
                call.add_done_callback(_close_returned_coroutine)
                raise
    return call.result()


def _retrieve_exception[T](call: asyncio.Future[T]) -> None:
    if not call.cancelled():
        call.exception()  # or asyncio logs the exception of a call that is no longer awaited


def _close_returned_coroutine[T](call: asyncio.Future[T]) -> None:
    """A lambda returns its coroutine unstarted, and Python would warn that it was never awaited."""
    if not (call.cancelled() or call.exception()) and inspect.iscoroutine(coroutine := call.result()):
        coroutine.close()


def _call_guarded[T](function: Callable[[], T]) -> T:
    try:
        return function()
    except (StopIteration, SystemExit) as error:  # a future cannot hold the first, and the second stops the loop
        raise RuntimeError(f"the function raised {type(error).__name__}") from error
