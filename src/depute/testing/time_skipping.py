"""Moves the test's clock to the next timer whenever the observed tasks do nothing but wait."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from depute.client.handle import Handle
from depute.client.network import Network
from depute.protocol.delegation import Step, get_due_time, get_sleep, get_task_info, get_waits
from depute.protocol.models import OPEN_STATES, TERMINAL_STATES, Task
from depute.remote.task_tree import TaskNode
from depute.retry import TRANSIENT_ERRORS
from depute.testing.server import RestartableServer

type IdleHandler = Callable[[list[Task]], Awaitable[bool]]
"""Takes the open tasks of an idle tree, and returns whether it made one of them continue."""

_POLL_SECONDS = 0.005
_LAG_SECONDS = 1.0
"""A task that has not reacted to a due timer or an ended child by then never will, for example if it is blocked."""
_IDLE_TIMEOUT = 30.0
_MAX_LISTED_TASKS = 10_000


class TimeSkipper:
    """Skips the time of `server`, whose tasks it reads through `network`."""

    def __init__(self, network: Network, server: RestartableServer) -> None:
        self._network, self._server = network, server
        self._awaited: list[Handle[Any]] = []

    async def skip_while_awaited(self, handle: Handle[Any], handle_idle: IdleHandler | None = None) -> None:
        """Until canceled, jump to the next timer whenever the tree of `handle` and all other awaited trees are idle."""
        self._awaited.append(handle)
        try:
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                await self._server.wait_until_started()
                if _is_waiting(handle.task):
                    with suppress(*TRANSIENT_ERRORS):  # the server is restarting
                        await self._skip_once(handle, handle_idle)
        finally:
            self._awaited.remove(handle)

    async def advance_to(self, target: datetime) -> None:
        """Stop at each timer and each tick of a schedule up to `target`, and let the tasks run until they wait again.

        Raises:
            AssertionError: A task kept working for `_IDLE_TIMEOUT` seconds.
        """
        while True:
            tasks = await self.wait_until_idle()
            if self._server.clock.now() >= target:
                return
            schedules, _ = await self._network.schedules()
            times = [*_iter_due_times(tasks), *filter(None, (schedule.next_tick for schedule in schedules))]
            now = self._server.clock.now()
            await self._server.advance_clock(min([target, *(due_at for due_at in times if due_at > now)]))

    async def wait_until_idle(self) -> list[Task]:
        """Return the open tasks, once each of them only waits. Raises AssertionError after `_IDLE_TIMEOUT` seconds."""
        try:
            async with asyncio.timeout(_IDLE_TIMEOUT):
                await self._server.wait_until_started()
                return await self._read_idle_trees(self._list_open_task_ids)
        except TimeoutError:
            raise AssertionError(f"A task was still working after {_IDLE_TIMEOUT:g} seconds.") from None

    async def _skip_once(self, handle: Handle[Any], handle_idle: IdleHandler | None) -> None:
        async def list_awaited_ids() -> list[str]:
            return [awaited.id for awaited in self._awaited]

        clock = self._server.clock
        offset = clock.offset
        tasks = await self._read_idle_trees(list_awaited_ids)
        own_tasks = [node.task for node in _iter_open_nodes(await self._network.tree(handle.id)) if node.task]
        if (handle_idle and await handle_idle(own_tasks)) or any(map(get_waits, own_tasks)):
            return
        due_at = min((due_at for due_at in _iter_due_times(tasks) if due_at > clock.now()), default=None)
        if due_at and self._server.clock is clock and clock.offset == offset:  # otherwise `tasks` is outdated
            await self._server.advance_clock(due_at)

    async def _list_open_task_ids(self) -> list[str]:
        lists = [await self._network.tasks(state=state, limit=_MAX_LISTED_TASKS) for state in OPEN_STATES]
        return [task.id for tasks, _ in lists for task in tasks]

    async def _read_idle_trees(self, list_root_ids: Callable[[], Awaitable[list[str]]]) -> list[Task]:
        """Reads are not atomic, so the trees are idle only if two successive ones agree."""
        previous, changed_at = None, 0.0
        while True:
            trees = await asyncio.gather(*map(self._network.tree, await list_root_ids()))
            nodes = [node for tree in trees for node in _iter_open_nodes(tree)]
            tasks = list({node.id: node.task for node in nodes if node.task}.values())
            if tasks != previous or not all(_is_waiting(task) and self._server.is_stored(task.id) for task in tasks):
                previous, changed_at = tasks, time.monotonic()
            elif time.monotonic() > changed_at + _LAG_SECONDS or not any(map(self._is_about_to_continue, nodes)):
                return tasks
            await asyncio.sleep(_POLL_SECONDS)

    def _is_about_to_continue(self, node: TaskNode) -> bool:
        assert node.task is not None
        awaited_ids = {step.task_id for step in list_open_steps(node.task)}
        has_ended_child = any(child.id in awaited_ids and not _is_open(child) for child in node.children)
        return has_ended_child or any(due_at <= self._server.clock.now() for due_at in _iter_due_times([node.task]))


def list_open_steps(task: Task) -> list[Step]:
    """Return the runtime calls of `task` that have no result yet."""
    return [step for step in get_task_info(task).steps or () if step.ended is None]


def _is_open(node: TaskNode) -> bool:
    return node.task is not None and node.task.status.state not in TERMINAL_STATES


def _iter_open_nodes(node: TaskNode) -> Iterator[TaskNode]:
    if _is_open(node):
        yield node
        for child in node.children:
            yield from _iter_open_nodes(child)


def _is_waiting(task: Task) -> bool:
    return bool(get_sleep(task) or get_waits(task) or get_task_info(task).blocked)


def _iter_due_times(tasks: list[Task]) -> Iterator[datetime]:
    for task in tasks:
        step_times = (step.due_at for step in list_open_steps(task))
        yield from filter(None, (get_due_time(get_sleep(task), get_waits(task)), *step_times))
