"""Group commit: the items that arrive while one batch is in flight form the next batch."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context


class Batcher[Item, Result]:
    """Processes submitted items in batches, one batch at a time."""

    def __init__(
        self, process_batch: Callable[[list[Item]], Awaitable[Sequence[Result | Exception]]], max_size: int
    ) -> None:
        """`process_batch` returns a result or an error for each item. An exception fails the whole batch."""
        self._process_batch = process_batch
        self._max_size = max_size
        self._loop = asyncio.get_running_loop()
        self._pending: list[tuple[Item, asyncio.Future[Result]]] = []
        self._worker: asyncio.Task[None] | None = None

    def submit(self, item: Item) -> asyncio.Future[Result]:
        """Add `item` to the next batch, and return the future of its result."""
        loop = self._loop
        future: asyncio.Future[Result] = loop.create_future()
        self._pending.append((item, future))
        if self._worker is None:
            # An empty context, so that the worker's log records do not carry the first submitter's task id.
            self._worker = loop.create_task(self._process_pending(), context=Context())
        return future

    async def drain(self) -> None:
        """Wait until every submitted item has been processed."""
        if self._worker:
            await asyncio.wait([self._worker])

    async def _process_pending(self) -> None:
        while batch := self._pending[: self._max_size]:
            del self._pending[: self._max_size]
            try:
                results = await self._process_batch([item for item, _ in batch])
            except Exception as error:
                results = [error] * len(batch)
            for (_, future), result in zip(batch, results, strict=True):
                if future.done():
                    continue
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)
        self._worker = None
