"""Runs the passes over a large payload on a thread that pauses between them, so that small tasks can finish.

The parsers and validators hold the GIL for a whole call, so a thread alone would not help. The pauses do, and the
thread lets synchronous code pause without becoming a coroutine.
"""

import asyncio
import contextvars
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

MIN_OFFLOADED_BYTES = 1024 * 1024
_MAX_UNPAUSED_SECONDS = 0.015
_PAUSE_FRACTION = 0.25


class _ThreadState(threading.local):
    resumed_at: float | None = None
    """On the offloading thread, its CPU time at the end of the last pause."""


_current_thread = _ThreadState()
_executor = ThreadPoolExecutor(1, "depute-payload")  # a second thread would take the GIL during the pauses


def run_offloaded[T](function: Callable[[], T]) -> asyncio.Future[T]:
    """Call `function` on the offloading thread. It must not read data that the event loop may change meanwhile."""

    def call_function() -> T:
        _current_thread.resumed_at = time.thread_time()
        try:
            return function()
        finally:
            yield_gil()

    return asyncio.get_running_loop().run_in_executor(_executor, contextvars.copy_context().run, call_function)


def is_offloaded() -> bool:
    """Return whether the caller runs on the offloading thread."""
    return _current_thread.resumed_at is not None


def yield_gil() -> None:
    """On the offloading thread, pause if it has computed for long. On any other thread, do nothing."""
    if (resumed_at := _current_thread.resumed_at) is not None:
        seconds = time.thread_time() - resumed_at
        if seconds > _MAX_UNPAUSED_SECONDS:
            time.sleep(seconds * _PAUSE_FRACTION)
            _current_thread.resumed_at = time.thread_time()
