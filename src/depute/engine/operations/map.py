"""`runtime.map`: one delegation for each item, made by a fixed number of parallel branches."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from depute.engine.context import ExecutionContext
from depute.engine.journal import JournaledCall, Operation, run_journaled
from depute.engine.log.events import JournalEntry
from depute.engine.operations.delegate import delegation_operation
from depute.errors import DeputeError
from depute.protocol.errors import LimitReached
from depute.remote.errors import OutcomeUnknown
from depute.remote.messages import to_json_data

DEFAULT_MAP_CONCURRENCY = 16


class _MapStart(JournaledCall):
    """Its entry holds the number of branches, which a replay must repeat even if a deploy has changed it."""

    __slots__ = ("_item_count", "_max_concurrency")
    step_operation = "map"

    def __init__(self, name: str, item_count: int, max_concurrency: int) -> None:
        super().__init__("step", name, "map")
        self._item_count, self._max_concurrency = item_count, max_concurrency

    async def execute(self, operation: Operation) -> None:
        operation.context.budget.check_capacity(self._item_count)
        operation.record_result(value={"branches": self._max_concurrency})

    def decode_result(self, entry: JournalEntry) -> JournalEntry:
        return entry


async def map_items(
    context: ExecutionContext,
    name: str,
    items: Iterable[Any],
    call_skill: Callable[[Any], Awaitable[Any]],
    max_concurrency: int,
    *,
    return_exceptions: bool,
) -> list[Any]:
    """Return the result of `call_skill` for each of `items`, in their order. `name` is the skill that it calls."""
    item_list = _validate_items(items)
    if type(max_concurrency) is not int or max_concurrency < 1:
        raise DeputeError(f"`max_concurrency` must be an integer above 0, not {max_concurrency!r}.")
    start: JournalEntry = await run_journaled(context, _MapStart(name, len(item_list), max_concurrency))
    results: dict[int, Any] = {}
    errors: dict[int, Exception] = {}
    indexes, budget, started_count = iter(range(len(item_list))), context.budget, 0

    async def run_branch() -> None:
        nonlocal started_count
        delegation_operation.set("map")
        while not errors and (index := next(indexes, None)) is not None:
            started_count += 1
            budget.planned_count -= 1
            is_failed = False
            try:
                results[index] = await call_skill(item_list[index])
            except Exception as error:
                results[index], is_failed = error, True
                if isinstance(error, LimitReached) or not return_exceptions:
                    errors[index] = error
            context.count_map_items(done=1, failed=is_failed)

    context.count_map_items(total=len(item_list))
    budget.planned_count += len(item_list)
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(start.value["branches"], len(item_list))):
                group.create_task(run_branch())
    finally:
        budget.planned_count -= len(item_list) - started_count
    if context.is_stopping:  # the stop has canceled the branches, which a TaskGroup does not report
        raise asyncio.CancelledError
    if "ended" not in start.value:  # so that the trace shows the duration of the whole map
        step = start.step.model_copy(update={"ended": context.resources.clock.now()})
        context.append(replace(start, step=step, value=start.value | {"ended": True}))
    if errors:  # an unknown outcome comes first, since any other error would invite a retry
        raise errors[min(errors, key=lambda index: (not isinstance(errors[index], OutcomeUnknown), index))]
    return [results[index] for index in range(len(item_list))]


def _validate_items(items: Iterable[Any]) -> list[Any]:
    """Check every item before the first is sent."""
    if isinstance(items, str | bytes | Mapping | BaseModel) or not isinstance(items, Iterable):
        raise DeputeError(f"`items` must be a list with one dict or model for each call, not a {type(items).__name__}.")
    item_list = list(items)
    for index, item in enumerate(item_list):
        if not isinstance(to_json_data(item, f"items[{index}]"), dict):
            raise DeputeError(
                f"items[{index}] must be a dict or a model with the skill's arguments, not a {type(item).__name__}."
            )
    return item_list
