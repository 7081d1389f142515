"""Helpers for background work and fairness on the event loop."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import perf_counter
from typing import NoReturn

from depute.protocol.errors import Unavailable

logger = logging.getLogger("depute")

_LONG_COMPUTATION_SECONDS = 0.015


async def yield_to_event_loop(started_at: float) -> None:
    """Pause after a long computation, such as parsing a large payload, so that small requests can finish.

    A thread would not help, since the parsers hold the GIL. One loop iteration is too little, since a request
    takes many.

    Args:
        started_at: The value of `time.perf_counter()` when the computation began.
    """
    if (seconds := perf_counter() - started_at) > _LONG_COMPUTATION_SECONDS:
        await asyncio.sleep(seconds / 8)


async def yield_one_iteration() -> None:
    """Let the ready callbacks run, in a loop that may never suspend. It is for fairness and guarantees no order."""
    await asyncio.sleep(0)


async def run_periodically(
    function: Callable[[], Awaitable[object]],
    interval: float | Callable[[], float],
    first_delay: float | None = None,
    *,
    wakeup: asyncio.Event | None = None,
) -> NoReturn:
    """Call `function` after every pause of `interval` seconds, until canceled. A call that fails is logged.

    Args:
        interval: The seconds between calls, or a function that returns them before each pause.
        first_delay: The seconds before the first call, if they differ from `interval`.
        wakeup: Setting it ends the pause early. It is cleared before each call.
    """
    while True:
        delay = first_delay if first_delay is not None else interval() if callable(interval) else interval
        first_delay = None
        if wakeup is None:
            await asyncio.sleep(delay)
        else:
            with suppress(TimeoutError):
                await asyncio.wait_for(wakeup.wait(), delay)
            wakeup.clear()
        try:
            await function()
        except Unavailable:
            continue  # the store logs its own outages
        except Exception:
            logger.exception("The periodic task %s failed", getattr(function, "__qualname__", function))
