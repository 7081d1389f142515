"""Measures the resident set size (RSS) of a server whose tasks were created by real calls."""

import asyncio
import time
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import psutil  # type: ignore[import-untyped]

from bench import launchers, wrk
from bench.database import StoreName, provide_database_url
from bench.model import BenchmarkError, Endpoint, LoadProfile
from bench.process import ServerProcess
from bench.scale.rpc import JsonRpcClient
from bench.timing import check_equal
from depute import Limits, NeedsPerson, Network
from depute.protocol.models import TaskState

_CONCURRENCY = 32
_PLATEAU_SECONDS = 5
_PLATEAU_GROWTH_FACTOR = 1.005


class WaitKind(StrEnum):
    """What a task waits for. Each kind is a skill in bench/servers/waiter.py."""

    APPROVAL = "approval"
    QUESTION_CONSEQUENTIAL = "question-consequential"
    QUESTION_IDEMPOTENT = "question-idempotent"
    QUESTION_EVICTABLE = "question-evictable"
    CHILD = "child"
    CHILD_EVICTABLE = "child-evictable"

    @property
    def skill_name(self) -> str:
        return f"waiter.{self.name.lower()}"

    @property
    def is_question(self) -> bool:
        return self.startswith("question")


class MemoryUsage(NamedTuple):
    """The RSS of the agent that owns the waiting tasks, in megabytes."""

    baseline_mb: float
    """After a warm-up, with no open task."""
    waiting_mb: float
    restarted_mb: float | None
    """The peak after a kill and restart. None for a started consequential skill, which is not resumed."""


def measure_finished_tasks(task_counts: list[int], store: StoreName, directory: Path) -> list[tuple[int, float]]:
    """Return the actual task count and the RSS in megabytes, when each of `task_counts` has been reached."""
    samples = []
    with (
        provide_database_url(store) as database_url,
        launchers.create_adder_process(directory, database_url) as server,
    ):
        endpoint = launchers.wait_for_agent(server, directory)
        for task_count in task_counts:
            while (finished_count := _count_tasks(endpoint, TaskState.COMPLETED)) < task_count:
                wrk.measure_send(endpoint, LoadProfile(_CONCURRENCY, warmup_seconds=0, duration_seconds=1))
            samples.append((finished_count, _get_rss_megabytes(server)))
    return samples


def measure_waiting_tasks(kind: WaitKind, task_count: int, store: StoreName, directory: Path) -> MemoryUsage:
    """Measure an agent with `task_count` waiting tasks. Child tasks are in another process, which is not measured.

    Raises:
        BenchmarkError: A task does not wait, or returns an incorrect result once its wait is resolved.
    """
    waiting_state = TaskState.INPUT_REQUIRED if kind.is_question else TaskState.AUTH_REQUIRED
    with (
        provide_database_url(store) as database_url,
        launchers.run_network(directory, "waiter.py:agent", "adder.py:agent", database_url=database_url) as network,
    ):
        broker, [server, _] = network
        gateway = Endpoint(f"{broker.url}/agents/waiter", broker.token)
        # The warm-up keeps lazy imports and connection pools out of the per-task cost.
        asyncio.run(_complete_tasks(broker, kind, asyncio.run(_start_tasks(broker, kind, _CONCURRENCY))))
        baseline_mb = _get_rss_megabytes(server)

        task_ids = asyncio.run(_start_tasks(broker, kind, task_count))
        waiting_mb, restarted_mb = _get_rss_megabytes(server), None
        if kind is not WaitKind.QUESTION_CONSEQUENTIAL:
            server.restart()
            server.wait_until_ready()
            restarted_mb = _measure_peak_rss(server)
        check_equal("the count of waiting tasks", _count_tasks(gateway, waiting_state), task_count)
        asyncio.run(_complete_tasks(broker, kind, task_ids[-1:]))
        return MemoryUsage(baseline_mb, waiting_mb, restarted_mb)


def _measure_peak_rss(server: ServerProcess) -> float:
    """Tasks are replayed in the background after a restart, so sample once a second until the peak stops growing."""
    peaks = [_get_rss_megabytes(server)]
    while len(peaks) <= _PLATEAU_SECONDS or peaks[-1] > peaks[-1 - _PLATEAU_SECONDS] * _PLATEAU_GROWTH_FACTOR:
        time.sleep(1)
        peaks.append(max(peaks[-1], _get_rss_megabytes(server)))
    return peaks[-1]


async def _start_tasks(broker: Endpoint, kind: WaitKind, task_count: int) -> list[str]:
    """Start `task_count` tasks, and return their ids once all of them wait."""
    remaining = iter(range(task_count))
    task_ids: list[str] = []

    async def run_worker() -> None:
        for _ in remaining:
            try:
                result = await network.call(kind.skill_name, {"a": 1, "b": 2})
            except NeedsPerson as error:
                task_ids.append(error.task.id)
            else:
                raise BenchmarkError(f"{kind.skill_name} returned {result!r} without waiting")

    async with Network(broker.url, token=broker.token) as network:
        await asyncio.gather(*(run_worker() for _ in range(_CONCURRENCY)))
    return task_ids


async def _complete_tasks(broker: Endpoint, kind: WaitKind, task_ids: list[str]) -> None:
    """Resolve the wait of each task, and validate its result."""

    async def complete_task(task_id: str) -> None:
        handle = await network.attach(task_id)
        await (handle.answer(1) if kind.is_question else handle.approve())
        check_equal(f"the result of task {task_id}", await handle.wait(), 4)

    async with Network(broker.url, token=broker.token, limits=Limits(patience=60)) as network:
        await asyncio.gather(*map(complete_task, task_ids))


def _count_tasks(endpoint: Endpoint, state: TaskState) -> int:
    with JsonRpcClient(endpoint) as client:
        return int(client.call_method("ListTasks", {"status": state.value, "pageSize": 1})["totalSize"])


def _get_rss_megabytes(server: ServerProcess) -> float:
    return float(psutil.Process(server.pid).memory_info().rss / 1e6)
