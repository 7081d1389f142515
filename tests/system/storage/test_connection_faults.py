"""Agents and brokers on a PostgreSQL connection that hangs, or drops a statement or its reply."""

import asyncio
import threading
from contextlib import AsyncExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from anyio.from_thread import start_blocking_portal

from depute import Agent, Runtime, SkillError, SyncNetwork
from depute.protocol.errors import Unavailable
from depute.settings import load_settings
from depute.storage.factory import open_storage
from depute_broker.replicated_map import ReplicatedMap
from support.messages import build_send_params
from support.servers import run_http_server, serve_agent, serve_network
from support.storage import run_database_proxy
from support.waiting import wait_until

pytestmark = pytest.mark.system


@pytest.mark.parametrize(("fault", "marker"), [("dropped", b"agents stamps"), ("unanswered", b"doomed")])
async def test_replicated_value_reaches_other_brokers_after_a_failed_version_write(postgres, fault, marker):
    url = postgres.create_database()
    async with run_database_proxy(postgres, url) as proxy, AsyncExitStack() as stack:
        stores = [
            await stack.enter_async_context(open_storage(load_settings(database=store_url), "b", ""))
            for store_url in (proxy.url, url)
        ]
        one, two = (ReplicatedMap(store, "agents", lambda key, value: None) for store in stores)
        await one.sync(), await two.sync()
        proxy.fault, proxy.marker = fault, marker
        with pytest.raises(Unavailable):
            await one.put("maths", b"doomed")
        await one.sync(), await two.sync()
        assert one.entries == two.entries == {"maths": b"doomed"}


def test_partitioned_replica_does_not_cancel_its_successors_child(postgres, tmp_path):
    bank, fail = Agent("bank", "Pays."), threading.Event()

    @bank.skill(approval=True)
    async def pay() -> str:
        """Pays."""
        return "paid"

    def create_front_agent(is_stale):
        agent = Agent("front", "Coordinates.")

        async def fail_if_stale():
            while is_stale:
                if fail.is_set():
                    raise SkillError("Its own database is out of reach too.")
                await asyncio.sleep(0.01)

        @agent.skill(effect="idempotent", approval=False)
        async def claim(runtime: Runtime) -> str:
            """Claims."""
            return (await asyncio.gather(runtime.delegate("bank.pay"), fail_if_stale()))[0]

        return agent

    url = postgres.create_database()
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(run_database_proxy(postgres, url)) as proxy,
        serve_network([bank], tmp_path) as broker,
        SyncNetwork(broker.url, token=broker.local_token) as network,
        serve_agent(create_front_agent(True), tmp_path, broker=broker.url, database=proxy.url, drain=0.01),
    ):
        handle = network.start("front.claim")
        [approval_wait] = wait_until(lambda: handle.refresh() and handle.waits)
        proxy.hangs = True
        postgres.run_sql("DELETE FROM depute_front.replicas", url)
        with serve_agent(create_front_agent(False), tmp_path, broker=broker.url, database=url):
            fail.set()
            child = network.attach(approval_wait.task_id)
            with suppress(AssertionError):
                wait_until(lambda: not (child.refresh() and child.waits), 2)
            proxy.hangs = False
            assert child.task.status.state.label != "canceled"


def test_undecodable_task_does_not_block_failover_of_other_tasks(postgres, tmp_path):
    agent = Agent("bank", "Asks.")

    @agent.skill(effect="pure")
    async def ask(runtime: Runtime) -> str:
        """Asks."""
        return await runtime.ask_caller("Who?")

    url = postgres.create_database()
    with serve_agent(agent, tmp_path, database=url) as successor:
        token = successor.local_token
        with serve_agent(agent, tmp_path, database=url) as first:
            task_ids = [
                first.call_rpc("SendMessage", build_send_params("ask", {}))["result"]["task"]["id"] for _ in range(6)
            ]
            # A row in a newer format. The successor claims it with the other tasks, and loads it first.
            insert_sql = """INSERT INTO depute_bank.tasks SELECT 'bank.0', owner, context_id, state, updated, head, 0,
                '[{"mark":"new"}]', false, 0 FROM depute_bank.tasks LIMIT 1"""
            postgres.run_sql(f"{insert_sql}; DELETE FROM depute_bank.replicas WHERE id = 2", url)
        for task_id in task_ids:
            wait_until(
                lambda task_id=task_id: (
                    "result"
                    in successor.call_rpc("SendMessage", build_send_params("", "Ada", taskId=task_id), token=token)
                ),
                5,
            )


def test_webhook_is_delivered_after_the_first_send_hits_a_database_error(postgres, tmp_path):
    agent, notifications, release = Agent("bank", "Waits."), [], threading.Event()

    @agent.skill(effect="idempotent", approval=False)
    def wait() -> None:
        """Waits."""
        release.wait(30)

    class WebhookHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            notifications.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    async def inject_faults():
        proxy.fault, proxy.marker = "dropped", b"INSERT INTO tasks"
        await proxy.intercepted.wait()
        proxy.fault, proxy.marker = "slow", b"DELETE FROM documents"  # the cleanup after the failed send

    url = postgres.create_database()
    with (
        run_http_server(ThreadingHTTPServer(("127.0.0.1", 0), WebhookHandler)) as webhook,
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(run_database_proxy(postgres, url)) as proxy,
        serve_agent(agent, tmp_path, database=proxy.url, allow_hosts="127.0.0.1") as server,
    ):
        config = {"url": f"http://127.0.0.1:{webhook.server_port}"}
        params = build_send_params(
            "wait", {}, configuration={"returnImmediately": True, "taskPushNotificationConfig": config}
        )
        portal.start_task_soon(inject_faults)
        assert "error" in server.call_rpc("SendMessage", params)
        with suppress(AssertionError):
            wait_until(lambda: proxy.fault is None, 1)
        assert "result" in server.call_rpc("SendMessage", params)
        portal.call(proxy.release.set)
        release.set()
        wait_until(lambda: any(b"COMPLETED" in body for body in notifications), 8)


def test_owner_state_is_never_older_than_another_replicas(postgres, tmp_path):
    agent, release = Agent("bank", "Waits."), threading.Event()
    agent.skill(lambda: release.wait(30), name="wait", description="Waits.", effect="pure")

    def get_state(server):
        return server.call_rpc("GetTask", {"id": task["id"]}, token=token)["result"]["status"]["state"]

    url = postgres.create_database()
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(run_database_proxy(postgres, url)) as proxy,
        serve_agent(agent, tmp_path, database=url) as other,
        serve_agent(agent, tmp_path, database=proxy.url) as owner,
    ):
        token = owner.local_token
        task = owner.call_rpc("SendMessage", build_send_params("wait", {}, configuration={"returnImmediately": True}))[
            "result"
        ]["task"]
        proxy.latency = 0.3
        release.set()
        wait_until(lambda: get_state(other) == "TASK_STATE_COMPLETED")
        assert get_state(owner) == "TASK_STATE_COMPLETED"
        proxy.latency = 0
