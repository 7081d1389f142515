"""The task index on PostgreSQL: commit order, and replicas of the broker and of an agent."""

import asyncio

import asyncpg
import pytest
from pydantic import SecretStr

from depute import Agent
from depute.storage.interfaces import TaskRecord
from depute.storage.postgres.backend import open_postgres
from depute_broker.task_index import indexer
from support.servers import serve_agent, serve_network
from support.waiting import wait_until

pytestmark = pytest.mark.system

maths = Agent("maths", "Calculates.")


@maths.skill(effect="pure")
async def square(number: int) -> int:
    """Use to square a whole number."""
    return number * number


def build_record(task_id):
    return TaskRecord(task_id, "person:ada", task_id, "TASK_STATE_COMPLETED", 1, b"{}", 0, b"[]", False)


@pytest.mark.anyio
@pytest.mark.parametrize("limit", [1, 100])
async def test_change_that_commits_after_later_ones_is_not_skipped(postgres, limit):
    url, cursor = postgres.create_database(), ""

    async def read_changed_ids():
        nonlocal cursor
        task_ids, has_more = set(), True
        while has_more:
            rows, cursor, has_more, _ = await storage.tasks.changes.read_changes(cursor, limit)
            task_ids |= {row.id for row, _ in rows}
        return task_ids

    async with open_postgres(SecretStr(url), "maths") as storage:
        await storage.tasks.save(build_record("slow"))
        assert await read_changed_ids() == {"slow"}
        connection = await asyncpg.connect(url)
        async with connection.transaction():
            await connection.execute("UPDATE depute_maths.tasks SET head = '[]' WHERE id = 'slow'")
            await asyncio.gather(*(storage.tasks.save(build_record(task_id)) for task_id in "abc"))
            assert await read_changed_ids() == {"a", "b", "c"}
            assert await read_changed_ids() == set()
        await connection.close()
        assert await read_changed_ids() == {"slow"}


def test_call_through_one_broker_is_listed_at_once_by_the_other(postgres, tmp_path, connect, monkeypatch):
    monkeypatch.setattr(indexer, "_MAX_POLLED_AGENTS", 0)  # as in a network that is too large to ask every agent
    options = {"database": postgres.create_database()}
    with (
        serve_network([], tmp_path, **options) as first,
        serve_network([], tmp_path, **options) as second,
        serve_agent(maths, tmp_path, broker=first.url, **options),
        serve_agent(maths, tmp_path, broker=second.url, **options),
    ):
        token = first.issue_token("ada")
        networks, task_ids = [connect(first, token), connect(second, token)], []
        wait_until(lambda: all(network.agents() and network.tasks() == ([], {}) for network in networks))
        for number in range(6):
            handle = networks[number % 2].start("maths.square", {"number": number})
            handle.wait()
            task_ids.insert(0, handle.id)
            tasks, errors = networks[1 - number % 2].tasks()
            assert ([task.id for task in tasks], tasks[0].status.state.label, errors) == (task_ids, "completed", {})
