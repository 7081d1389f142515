"""Measures read latency and startup time for stores of different sizes."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from bench import launchers
from bench.database import StoreName, provide_database_url
from bench.model import BenchmarkError, Endpoint
from bench.process import ServerProcess
from bench.scale import dataset
from bench.scale.rpc import JsonRpcClient
from bench.timing import check_equal
from depute.auth.issuer import Issuer
from depute.protocol.models import TaskState
from depute.settings import load_settings

_PAGE_SIZE = 20
"""Small enough that the unfiltered and the by-state listings return a full page from the small store."""
_READ_ROUNDS, _STARTUP_ROUNDS = 300, 5

Operations = dict[str, Callable[[], object]]


def measure_latencies(store_sizes: list[int], store: StoreName, directory: Path) -> dict[str, list[float]]:
    """Return each operation's median latency in milliseconds, for each of `store_sizes`."""
    with ExitStack() as stack:
        directories = [directory / str(index) for index in range(len(store_sizes))]
        servers = [
            stack.enter_context(_create_populated_server(size, store, server_directory))
            for size, server_directory in zip(store_sizes, directories, strict=True)
        ]
        restarts: list[Operations] = [{"Startup": partial(_restart_server, server)} for server in servers]
        startup_times = _measure_interleaved(restarts, _STARTUP_ROUNDS)
        reads = [
            stack.enter_context(_create_read_operations(*arguments))
            for arguments in zip(servers, store_sizes, directories, strict=True)
        ]
        return _measure_interleaved(reads, _READ_ROUNDS) | startup_times


def _measure_interleaved(operations_by_server: list[Operations], round_count: int) -> dict[str, list[float]]:
    """The servers alternate, so that a temporary slowdown of the machine affects all of them."""

    def time_operation(operation: Callable[[], object]) -> float:
        start_time = time.perf_counter()
        operation()
        return (time.perf_counter() - start_time) * 1000

    names = list(operations_by_server[0])
    rounds = [
        {name: [time_operation(operations[name]) for operations in operations_by_server] for name in names}
        for _ in range(round_count)
    ]
    return {name: [*map(median, zip(*(latencies[name] for latencies in rounds), strict=True))] for name in names}


@contextmanager
def _create_populated_server(task_count: int, store: StoreName, directory: Path) -> Iterator[ServerProcess]:
    """Yield a stopped server whose store contains at least `task_count` tasks."""
    directory.mkdir()
    with (
        provide_database_url(store) as database_url,
        launchers.create_adder_process(directory, database_url) as server,
    ):
        template_ids = asyncio.run(dataset.create_template_tasks(launchers.wait_for_agent(server, directory)))
        server.kill()
        settings = load_settings(data=directory, database=database_url)
        asyncio.run(dataset.populate_store(settings, template_ids, task_count))
        yield server


def _restart_server(server: ServerProcess) -> None:
    server.restart()
    server.wait_until_ready()


@contextmanager
def _create_read_operations(server: ServerProcess, task_count: int, directory: Path) -> Iterator[Operations]:
    rng, issuer = random.Random(task_count), Issuer(directory / "adder")
    stride = dataset.TASKS_PER_CONTEXT * len(dataset.OWNERS)

    def choose_task_index() -> int:
        """Return a uniformly random task of the first owner."""
        return rng.randrange(task_count // stride) * stride + rng.randrange(dataset.TASKS_PER_CONTEXT)

    def list_tasks(client: JsonRpcClient, expected_count: int, **filters: Any) -> None:
        tasks = client.call_method("ListTasks", {"pageSize": _PAGE_SIZE, **filters})["tasks"]
        check_equal(f"the task count of ListTasks with {filters}", len(tasks), expected_count)

    def create_list_operations(role: str, client: JsonRpcClient) -> Operations:
        return {
            f"ListTasks as {role}": lambda: list_tasks(client, _PAGE_SIZE),
            f"ListTasks as {role}, by state": lambda: list_tasks(client, _PAGE_SIZE, status=TaskState.REJECTED.value),
            f"ListTasks as {role}, by context": lambda: list_tasks(
                client, dataset.TASKS_PER_CONTEXT, contextId=dataset.get_context_id(choose_task_index())
            ),
        }

    with (
        JsonRpcClient(Endpoint(server.url, issuer.issue_token(dataset.OWNERS[0]))) as owner,
        JsonRpcClient(launchers.wait_for_agent(server, directory)) as approver,
    ):
        if (stored_count := approver.call_method("ListTasks", {})["totalSize"]) < task_count:
            raise BenchmarkError(f"the store contains {stored_count} tasks, expected at least {task_count}")
        yield {
            "GetTask": lambda: owner.call_method("GetTask", {"id": dataset.get_task_id(choose_task_index())}),
            **create_list_operations("owner", owner),
            **create_list_operations("approver", approver),
        }
