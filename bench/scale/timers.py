"""Measures a server that holds many evicted sleeping tasks, and how quickly it fires a burst of timers.

The sleeping tasks are copies of one real stored task, each with its own id. The burst is made of real calls.
"""

import asyncio
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import psutil  # type: ignore[import-untyped]
from pydantic import SecretStr

from bench import launchers
from bench.database import StoreName, provide_database_url
from bench.model import BenchmarkError, Endpoint
from bench.scale.rpc import JsonRpcClient
from bench.timing import check_equal
from depute import Network
from depute.engine.execution.eviction import classify_open_task, encode_wait_label
from depute.engine.log.reducer import reduce_events
from depute.engine.log.task_log import TaskLog
from depute.protocol.delegation import derive_task_id, get_sleep
from depute.protocol.models import TaskState
from depute.settings import Settings
from depute.storage.factory import open_storage

_AGENT, _SKILL = "waiter", "waiter.sleep_until"
_CONCURRENCY = 32
_BATCH_SIZE = 2000
_MIN_CALLS_PER_SECOND = 400
"""The burst is due late enough for a machine that starts its tasks at this rate."""
_IDLE_WINDOW_SECONDS = 3
_MAX_BACKGROUND_SECONDS = 180
_BUSY_CPU_PERCENT = 5
_FIRING_TIMEOUT_SECONDS = 120


class TimerMeasurements(NamedTuple):
    """The results of `measure_timers`."""

    empty_startup_seconds: float
    startup_seconds: float
    background_seconds: float
    """For how long after the start the process was busy, with its integrity check or with claiming tasks."""
    idle_cpu_percent: float
    idle_mb: float
    firing_seconds: float
    """From the due time of the burst until its last task had completed."""
    fired_mb: float


def measure_timers(sleeping_count: int, due_count: int, store: StoreName, directory: Path) -> TimerMeasurements:
    """Start a server on `sleeping_count` sleeping tasks, and let `due_count` more become due at the same instant.

    Raises:
        BenchmarkError: A timer fires early or not at all, or a copied task is missing.
    """
    with provide_database_url(store) as database_url:
        start_time = time.monotonic()
        with launchers.create_waiter_process(directory, database_url) as server:
            endpoint = launchers.wait_for_agent(server, directory)
            empty_startup_seconds = time.monotonic() - start_time
            [template_id] = asyncio.run(_start_sleeping_tasks(endpoint, 1, datetime.now(UTC) + timedelta(days=30)))
            server.kill()
            settings = Settings(data=directory, database=SecretStr(database_url) if database_url else None)
            asyncio.run(_copy_task(settings, template_id, sleeping_count - 1))

            start_time = time.monotonic()
            server.start()
            server.wait_until_ready()
            startup_seconds, process = time.monotonic() - start_time, psutil.Process(server.pid)
            background_seconds = 0
            while (cpu_percent := process.cpu_percent(_IDLE_WINDOW_SECONDS)) > _BUSY_CPU_PERCENT:
                if (background_seconds := background_seconds + _IDLE_WINDOW_SECONDS) >= _MAX_BACKGROUND_SECONDS:
                    break
            idle_mb = process.memory_info().rss / 1e6
            firing_seconds = _measure_burst(endpoint, due_count)
            fired_mb = process.memory_info().rss / 1e6
            sleeping = _list_tasks(endpoint, TaskState.WORKING)
            check_equal("the count of sleeping tasks", sleeping["totalSize"], sleeping_count)
    return TimerMeasurements(
        empty_startup_seconds, startup_seconds, background_seconds, cpu_percent, idle_mb, firing_seconds, fired_mb
    )


def _measure_burst(endpoint: Endpoint, task_count: int) -> float:
    due_at = datetime.now(UTC) + timedelta(seconds=2 + task_count / _MIN_CALLS_PER_SECOND)
    asyncio.run(_start_sleeping_tasks(endpoint, task_count, due_at))
    if (remaining_seconds := (due_at - datetime.now(UTC)).total_seconds()) < 1:
        raise BenchmarkError(f"starting {task_count} tasks was slower than {_MIN_CALLS_PER_SECOND} per second")
    time.sleep(remaining_seconds)
    deadline = time.monotonic() + _FIRING_TIMEOUT_SECONDS
    while (completed := _list_tasks(endpoint, TaskState.COMPLETED))["totalSize"] < task_count:
        check_equal("the count of failed tasks", _list_tasks(endpoint, TaskState.FAILED)["totalSize"], 0)
        if time.monotonic() > deadline:
            raise BenchmarkError(f"only {completed['totalSize']} of {task_count} timers have fired")
        time.sleep(0.1)
    return (datetime.now(UTC) - due_at).total_seconds()


async def _start_sleeping_tasks(endpoint: Endpoint, task_count: int, due_at: datetime) -> list[str]:
    """Return the ids of `task_count` new tasks, once the last of each worker is stored as sleeping."""
    remaining, task_ids = iter(range(task_count)), []

    async def run_worker() -> None:
        handle = None
        for _ in remaining:
            handle = await network.start(_SKILL, {"due_at": due_at})
            task_ids.append(handle.id)
        while handle and not get_sleep(await handle.refresh()) and datetime.now(UTC) < due_at:
            await asyncio.sleep(0.01)

    async with Network(endpoint.url, token=endpoint.token) as network:
        await asyncio.gather(*(run_worker() for _ in range(_CONCURRENCY)))
    return task_ids


async def _copy_task(settings: Settings, template_id: str, copy_count: int) -> None:
    async with open_storage(settings, _AGENT, "tasks.db") as storage:
        if not ((stored := await storage.tasks.load(template_id)) and stored.wake_at):
            raise BenchmarkError(f"task {template_id} was not evicted")
        log = TaskLog.from_stored(stored)
        wait_label = encode_wait_label(classify_open_task(log.header, reduce_events(log.events)))
        template = TaskLog(log.header, log.events).build_record(log.get_last_status())
        task_ids = sorted(derive_task_id(_AGENT, "dataset", str(index)) for index in range(copy_count))
        for batch in batched(enumerate(task_ids), _BATCH_SIZE, strict=False):
            saves = []
            for index, task_id in batch:
                copy = TaskLog(replace(log.header, id=task_id, context_id=task_id))
                record = copy.build_record(log.get_last_status(), stored.wake_at + index, wait_label)
                saves.append(
                    storage.tasks.save(record._replace(entries=template.entries, updated=record.updated + index))
                )
            await asyncio.gather(*saves)


def _list_tasks(endpoint: Endpoint, state: TaskState) -> Any:
    with JsonRpcClient(endpoint) as client:
        return client.call_method("ListTasks", {"status": state.value, "pageSize": 1})
