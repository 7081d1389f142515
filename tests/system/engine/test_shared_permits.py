"""`concurrency` across two replicas on one PostgreSQL database. They are threads, so the skills share counters."""

import asyncio
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import asyncpg
import pytest

from depute import Agent, NeedsPerson, Runtime, SyncNetwork
from support.ports import reserve_port
from support.processes import run_server_process
from support.servers import Server, serve_network
from support.waiting import wait_until

pytestmark = pytest.mark.system

agent = Agent("desk", "Works under concurrency limits.")
lock, release_event = threading.Lock(), threading.Event()
running_names, running_counts, started_names = set(), [], []


def enter(name):
    with lock:
        running_names.add(name)
        running_counts.append(len(running_names))
        started_names.append(name)


@agent.skill(effect="pure", concurrency=2)
def work(name: str) -> None:
    """Use to work in a thread."""
    enter(name)
    release_event.wait(20)
    threading.Event().wait(0.02)
    running_names.remove(name)


@agent.skill(effect="pure", concurrency=1)
async def hold(name: str, runtime: Runtime, asks: bool = False, delegates: bool = False) -> None:
    """Use to hold the only permit until `release_event` is set."""
    if asks:
        await runtime.ask_caller("Go on?")
    if delegates:
        await runtime.delegate("desk.forward", {"name": f"{name}-grandchild"})
    enter(name)
    try:
        await asyncio.to_thread(release_event.wait, 20)
    finally:
        running_names.remove(name)


@agent.skill(effect="pure")
async def forward(name: str, runtime: Runtime) -> None:
    """Use to call `hold` again."""
    await runtime.delegate("desk.hold", {"name": name})


@pytest.fixture(scope="module")
def cluster(postgres, tmp_path_factory):
    url, data = postgres.create_database(), tmp_path_factory.mktemp("data")
    with ExitStack() as stack:
        servers = [stack.enter_context(serve_network([agent], data, database=url)) for _ in range(2)]
        token = servers[0].issue_token("ada")
        networks = [stack.enter_context(SyncNetwork(server.url, token=token)) for server in servers]
        yield SimpleNamespace(networks=networks, url=url)


@pytest.fixture(autouse=True)
def _reset_counters():
    release_event.clear()
    running_counts.clear()
    started_names.clear()
    yield
    release_event.set()


def fetch_value(cluster, sql):
    async def fetch():
        connection = await asyncpg.connect(cluster.url, server_settings={"search_path": "depute_desk"})
        try:
            return await connection.fetchval(sql)
        finally:
            await connection.close()

    return asyncio.run(fetch())


def wait_for_queued_claim(cluster):
    wait_until(lambda: fetch_value(cluster, "SELECT count(*) FROM permits WHERE NOT is_granted"))


def test_the_limit_counts_the_calls_of_both_replicas(cluster):
    handles = [cluster.networks[index % 2].start("desk.work", {"name": str(index)}) for index in range(12)]
    assert fetch_value(cluster, "SELECT count(DISTINCT replica) FROM tasks") == 2
    wait_until(lambda: len(running_names) >= 2)
    release_event.set()
    for handle in handles:
        handle.wait(timeout=20)
    assert (len(running_counts), max(running_counts)) == (12, 2)
    wait_until(lambda: not fetch_value(cluster, "SELECT count(*) FROM permits"))


def test_a_wait_for_a_person_releases_the_permit_to_the_other_replica(cluster):
    first, second = cluster.networks
    asking = first.start("desk.hold", {"name": "asking", "asks": True})
    with pytest.raises(NeedsPerson):
        asking.wait(timeout=20)
    holding = second.start("desk.hold", {"name": "holding"})
    wait_until(lambda: running_names)
    asking.answer("yes")
    wait_for_queued_claim(cluster)
    release_event.set()
    for handle in (asking, holding):
        handle.wait(timeout=20)
    assert (started_names, running_counts) == (["holding", "asking"], [1, 1])


def test_a_descendant_preempts_its_ancestor_on_either_replica(cluster):
    release_event.set()
    handles = [
        cluster.networks[index % 2].start("desk.hold", {"name": str(index), "delegates": True}) for index in range(8)
    ]
    for handle in handles:
        handle.wait(timeout=20)
    assert running_counts == [1] * 16


HOLDING_AGENT = """
import asyncio
from depute import Agent

agent = Agent("desk", "Holds its permit.")

@agent.skill(effect="pure", concurrency=1, description="Use to hold the only permit forever.")
async def hold(name: str) -> None:
    await asyncio.Event().wait()
"""


def test_the_permit_of_a_killed_replica_is_freed_when_its_lease_expires(cluster, tmp_path, connect):
    (tmp_path / "desk.py").write_text(HOLDING_AGENT)
    server = Server(f"http://127.0.0.1:{(port := reserve_port())}", tmp_path / ".depute", "desk")
    release_event.set()
    with run_server_process("serve", "desk.py", "--database", cluster.url, port=port, cwd=tmp_path):
        replica_id = fetch_value(cluster, "SELECT max(id) FROM replicas")
        connect(server).start("desk.hold", {"name": "killed"})
        wait_until(lambda: fetch_value(cluster, f"SELECT is_granted FROM permits WHERE replica = {replica_id}"))
        handle = cluster.networks[0].start("desk.hold", {"name": "queued"})
        wait_for_queued_claim(cluster)
    assert started_names == []
    fetch_value(cluster, f"UPDATE replicas SET renewed_at = -100 WHERE id = {replica_id}")  # instead of waiting 10 s
    handle.wait(timeout=20)
    wait_until(lambda: len(running_counts) == 2)
    assert (started_names, running_counts) == (["queued", "killed"], [1, 1])
