"""Supervision of a service's background loops."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager

logger = logging.getLogger("depute.server")

type Loop = Callable[[], Awaitable[object]]
"""A coroutine function that runs until it is canceled."""


class BackgroundLoops:
    """Runs named loops in one `TaskGroup`.

    A loop that ends does not cancel the service, whose tasks may still finish. It fails the health check instead.
    """

    def __init__(self) -> None:
        self._group: asyncio.TaskGroup | None = None
        self._pending: dict[str, Loop] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def add(self, name: str, loop: Loop) -> None:
        """Start `loop` under a unique `name`. Before `run` is entered, the start is deferred until then."""
        if self._group is None:
            self._pending[name] = loop
        else:
            self._tasks[name] = self._group.create_task(_log_termination(name, loop), name=name)

    async def cancel(self, name: str) -> None:
        """Cancel the loop `name`, if it exists, and wait for it to end. This does not count as a failure."""
        if task := self._tasks.pop(name, None):
            task.cancel()
            await asyncio.wait([task])

    def list_failed(self) -> list[str]:
        """Return the names of the loops that have ended by themselves."""
        return [name for name, task in self._tasks.items() if task.done()]

    @asynccontextmanager
    async def run(self) -> AsyncIterator[None]:
        """Run the loops for the duration of the block."""
        stack = AsyncExitStack()
        self._group = await stack.enter_async_context(asyncio.TaskGroup())
        try:
            while self._pending:
                self.add(*self._pending.popitem())
            yield
        finally:
            self._group = None
            while self._tasks:
                self._tasks.popitem()[1].cancel()
            await stack.aclose()  # the group never sees the block's exception, which it would wrap in an ExceptionGroup


async def _log_termination(name: str, loop: Loop) -> None:
    try:
        await loop()
    except Exception:
        logger.exception("The background loop %r failed. The health check fails until the server is restarted.", name)
    else:
        logger.error("The background loop %r returned. The health check fails until the server is restarted.", name)
