"""Adapts `runtime.store` to LangGraph's store interface."""

from collections.abc import Iterable
from datetime import UTC, datetime

from langgraph.store.base import BaseStore, GetOp, Item, Op, PutOp, Result, SearchItem, SearchOp

from depute.engine.runtime import Runtime
from depute.errors import DeputeError

_EPOCH = datetime.fromtimestamp(0, UTC)
"""The timestamp of every item: LangGraph requires one, and `runtime.store` records none."""


class MemoryStore(BaseStore):
    """A LangGraph store backed by the caller's long-term memory.

    Args:
        runtime: The runtime of the current task.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """Execute operations from a worker thread, and return their results in order.

        Args:
            ops: The operations, as for `abatch`.

        Raises:
            DeputeError: It was called on the event loop, or `abatch` raised.
        """
        try:
            return self._runtime.sync(self.abatch(ops))
        except DeputeError as error:
            error.add_note("In async code, use the store's `aget`, `aput`, `adelete` and `asearch`.")
            raise

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        """Execute operations sequentially, and return their results in order.

        Args:
            ops: Gets, puts, deletes, and searches of one namespace without `filter` or `query`.

        Raises:
            DeputeError: An operation is unsupported, or `runtime.store` rejects its key or value.
        """
        return [await self._execute_operation(operation) for operation in ops]

    async def _execute_operation(self, operation: Op) -> Result:
        store = self._runtime.store
        match operation:
            case GetOp(namespace, key):
                if (value := await store.get(namespace, key)) is None:
                    return None
                return Item(namespace=namespace, key=key, value=value, created_at=_EPOCH, updated_at=_EPOCH)
            case PutOp(namespace, key, value):
                await (store.delete(namespace, key) if value is None else store.put(namespace, key, value))
                return None
            case SearchOp(namespace, None, limit, offset, None):
                page = list((await store.list(namespace)).items())[offset : offset + limit]
                return [SearchItem(namespace, key, value, _EPOCH, _EPOCH) for key, value in page]
        raise DeputeError(
            f"Unsupported store operation {operation!r}. Use get, put, delete, or a search of one namespace "
            "without `filter` or `query`."
        )
