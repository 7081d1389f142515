"""Replicas of one agent as real processes on one PostgreSQL database, each with its own data directory."""

import json
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from depute.protocol.delegation import DELEGATION_URI
from depute.storage.postgres.lease import LEASE_SECONDS
from support.messages import build_send_params
from support.paths import ROOT
from support.ports import reserve_port
from support.postgres import Postgres
from support.processes import run_server_process
from support.servers import HTTP, Server, run_http_server
from support.waiting import wait_until

pytestmark = pytest.mark.system


class Replica(Server):
    def __init__(self, cluster, number):
        port = reserve_port()
        super().__init__(f"http://127.0.0.1:{port}", cluster.effects_directory / f"replica-{number}", "bank")
        arguments = ROOT / "tests/support/agents/replica_agent.py", "--data", self.data, "--allow-hosts", "127.0.0.1"
        env = {"EFFECTS_DIRECTORY": str(cluster.effects_directory), "DEPUTE_DATABASE": cluster.database}
        self.process = cluster.stack.enter_context(
            run_server_process("serve", *arguments, port=port, env=env, stderr=cluster.log)
        )
        self._cluster = cluster

    @property
    def local_token(self):
        return self._cluster.token  # issued by the first replica, valid at all

    def start(self, skill, webhook=None, **data):
        configuration = {"returnImmediately": True, "taskPushNotificationConfig": webhook and {"url": webhook}}
        return self.call_rpc("SendMessage", build_send_params(skill, data, configuration=configuration))["result"][
            "task"
        ]["id"]

    def wait_for_state(self, task_id, state):
        def task():
            task_json = self.call_rpc("GetTask", {"id": task_id}).get("result")
            return task_json and task_json["status"]["state"] == f"TASK_STATE_{state}" and task_json

        return wait_until(task)

    def answer(self, task_id, text):
        return self.call_rpc("SendMessage", build_send_params("", text, taskId=task_id))["result"]["task"]

    def approve(self, task):
        [wait] = task["metadata"][DELEGATION_URI]["waits"]
        return self.post({"digest": wait["digest"]}, path=f"/tasks/{task['id']}:approve").status_code


class Cluster:
    def __init__(self, postgres, effects_directory, stack, replica_count):
        self.database, self.effects_directory, self.stack = postgres.create_database(), effects_directory, stack
        self.log = stack.enter_context((effects_directory / "log").open("ab"))
        self.replicas = [Replica(self, number) for number in range(replica_count)]
        self.token = self.replicas[0].issue_token("ada", approver=True)

    def count_effects(self):
        path = self.effects_directory / "effects"
        return Counter(path.read_text().splitlines() if path.exists() else ())

    def wait_until_held(self, *names):
        wait_until(lambda: all(self.count_effects()[f"held {name}"] for name in names))

    def release(self, *names):
        for name in names:
            (self.effects_directory / name).touch()


@contextmanager
def run_cluster(postgres, effects_directory, replica_count=2):
    with ExitStack() as stack:
        yield Cluster(postgres, effects_directory, stack, replica_count)
    log = (effects_directory / "log").read_text()
    assert postgres.password not in log and "Traceback" not in log, log


@pytest.fixture(scope="module")
def cluster(postgres, tmp_path_factory):
    with run_cluster(postgres, tmp_path_factory.mktemp("world")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def webhook():
    class WebhookHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            update = json.loads(self.rfile.read(int(self.headers["content-length"]))).get("statusUpdate")
            if update:
                notifications.append((update["taskId"], update["status"]["state"]))
            self.send_response(200)
            self.end_headers()

    notifications = []
    with run_http_server(ThreadingHTTPServer(("127.0.0.1", 0), WebhookHandler)) as server:
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", notifications=notifications)


def get_part_values(*artifacts):
    parts = [part for artifact in artifacts for part in artifact["parts"]]
    return [part.get("data", part.get("text")) for part in parts if part.get("text") != ""]  # "" closes a stream


def map_concurrently(replicas, action):
    with ThreadPoolExecutor(len(replicas)) as pool:
        return list(pool.map(action, replicas))


def test_task_streams_from_a_non_owner_replica(cluster):
    a, b = cluster.replicas
    task_id = a.start("count", name="stream")
    cluster.wait_until_held("stream")
    headers = {"authorization": f"Bearer {cluster.token}", "a2a-version": "1.0"}
    body = {"jsonrpc": "2.0", "id": 1, "method": "SubscribeToTask", "params": {"id": task_id}}
    with HTTP.stream("POST", b.url, json=body, headers=headers) as response:
        cluster.release("stream")
        first, *chunks, last = [json.loads(line[5:])["result"] for line in response.iter_lines() if line[:5] == "data:"]
    artifacts = *first["task"].get("artifacts", ()), *(event["artifactUpdate"]["artifact"] for event in chunks)
    assert get_part_values(*artifacts) == list(range(50))
    assert last["statusUpdate"]["status"]["state"] == "TASK_STATE_COMPLETED"


def test_answers_at_alternating_replicas_keep_all_results_and_history(cluster):
    a, b = cluster.replicas
    task_id = a.start("talk", turns=3)
    b.wait_for_state(task_id, "INPUT_REQUIRED")
    states = [replica.answer(task_id, word)["status"]["state"] for replica, word in ((a, "x"), (b, "y"), (a, "z"))]
    assert states == ["TASK_STATE_INPUT_REQUIRED", "TASK_STATE_INPUT_REQUIRED", "TASK_STATE_COMPLETED"]
    history = ["Turn 0?", "x", "Turn 1?", "y", "Turn 2?", "z"]
    for task in (a.wait_for_state(task_id, "COMPLETED"), b.wait_for_state(task_id, "COMPLETED")):
        assert get_part_values(*task["artifacts"]) == ["x", "y", "z"]
        assert [get_part_values(message)[0] for message in task["history"][1:]] == history


def test_non_owner_replica_forwards_cancellations_and_errors(cluster):
    a, b = cluster.replicas
    task_id = a.start("book", name="canceled")
    cluster.wait_until_held("canceled")
    assert (
        "no such open question"
        in b.call_rpc("SendMessage", build_send_params("", "x", taskId=task_id))["error"]["message"]
    )
    assert b.call_rpc("CancelTask", {"id": task_id})["result"]["status"]["state"] == "TASK_STATE_CANCELED"
    assert a.call_rpc("GetTask", {"id": task_id})["result"]["status"]["state"] == "TASK_STATE_CANCELED"


def test_duplicate_message_at_two_replicas_runs_once(cluster):
    for name in (f"twin{number}" for number in range(30)):
        params = build_send_params("pay", {"name": name})
        responses = map_concurrently(
            cluster.replicas * 2, lambda replica, params=params: replica.call_rpc("SendMessage", params)
        )
        tasks = [response["result"]["task"] for response in responses]
        assert (tasks, get_part_values(*tasks[0]["artifacts"]), cluster.count_effects()[f"paid {name}"]) == (
            [tasks[0]] * 4,
            [name],
            1,
        )


def test_concurrent_key_reuse_with_different_arguments_rejects_one_call(cluster):
    for key in (f"rival{number}" for number in range(10)):

        def send(replica, key=key):
            metadata = {"skillId": "pay", DELEGATION_URI: {"key": key}}
            return replica.call_rpc(
                "SendMessage", build_send_params("pay", {"name": f"{key} {replica.url}"}, metadata=metadata)
            )

        [rejection] = [
            response["error"] for response in map_concurrently(cluster.replicas, send) if "error" in response
        ]
        assert "used before" in rejection["message"]
        assert sum(count for effect, count in cluster.count_effects().items() if effect.startswith(f"paid {key} ")) == 1


def test_concurrent_approvals_at_two_replicas_pay_once(cluster):
    a, b = cluster.replicas
    task = b.wait_for_state(a.start("pay", name="gated", gated=True), "AUTH_REQUIRED")
    assert map_concurrently([b, a, b, a], lambda replica: replica.approve(task)) == [200] * 4
    b.wait_for_state(task["id"], "COMPLETED")
    assert cluster.count_effects()["paid gated"] == 1


def test_graceful_shutdown_transfers_tasks_before_the_lease_expires(postgres, cluster):
    third = Replica(cluster, 2)
    task_id = third.start("talk")
    third.wait_for_state(task_id, "INPUT_REQUIRED")
    third.process.terminate()
    assert third.process.wait(30) == 0
    assert postgres.run_sql("SELECT count(*) FROM depute_bank.replicas", cluster.database) == "2"
    assert get_part_values(*cluster.replicas[1].answer(task_id, "on")["artifacts"]) == ["on"]


@pytest.fixture(scope="module")
def failover(postgres, tmp_path_factory, webhook):
    """Of three replicas with open tasks, one has been killed and one is frozen."""
    with ThreadPoolExecutor() as pool, run_cluster(postgres, tmp_path_factory.mktemp("world"), 3) as cluster:
        killed, frozen, successor = cluster.replicas
        failover = SimpleNamespace(cluster=cluster, frozen=frozen, successor=successor)
        failover.booked, failover.stale = killed.start("book", webhook.url, name="k"), frozen.start("book", name="f")
        failover.interrupted = killed.start("pay", name="cut", slow=True)
        failover.gated = successor.wait_for_state(killed.start("pay", name="gated", gated=True), "AUTH_REQUIRED")
        failover.subscription = pool.submit(
            successor.collect_events, "SubscribeToTask", {"id": killed.start("count", name="s")}
        )
        cluster.wait_until_held("k", "f", "cut", "s")
        killed.process.kill()
        frozen.process.send_signal(signal.SIGSTOP)
        cluster.release("k", "f", "cut", "s")
        yield failover


def test_approval_for_a_dead_replicas_task_reaches_the_successor(failover):
    wait_until(lambda: failover.successor.approve(failover.gated) == 200)
    failover.successor.wait_for_state(failover.gated["id"], "COMPLETED")
    assert failover.cluster.count_effects()["paid gated"] == 1


def test_a_dead_replicas_tasks_are_replayed_or_marked_unknown(failover):
    assert get_part_values(*failover.successor.wait_for_state(failover.booked, "COMPLETED")["artifacts"]) == [
        failover.successor.process.pid
    ]
    assert failover.successor.wait_for_state(failover.interrupted, "FAILED")["metadata"][DELEGATION_URI][
        "outcomeUnknown"
    ]
    assert [failover.cluster.count_effects()[effect] for effect in ("opened k", "closed k", "paid cut")] == [1, 1, 1]


def test_an_unknown_outcome_is_cleared_at_a_replica_that_never_ran_the_task(failover):
    failover.successor.wait_for_state(failover.interrupted, "FAILED")
    assert failover.successor.post({}, path=f"/tasks/{failover.interrupted}:clear").status_code == 200
    assert (
        failover.successor.wait_for_state(failover.interrupted, "FAILED")["metadata"][DELEGATION_URI]["clearedBy"]
        == "ada"
    )


def test_stream_at_another_replica_survives_failover(failover):
    first, *rest = failover.subscription.result(60)
    chunks = [event["artifactUpdate"]["artifact"] for event in rest if "artifactUpdate" in event]
    assert get_part_values(*first["task"].get("artifacts", ()), *chunks) == list(range(50))
    assert rest[-1]["statusUpdate"]["status"]["state"] == "TASK_STATE_COMPLETED"


def test_dead_replicas_webhooks_fail_over(failover, webhook):
    wait_until(lambda: (failover.booked, "TASK_STATE_COMPLETED") in webhook.notifications)
    assert webhook.notifications.count((failover.booked, "TASK_STATE_COMPLETED")) == 1


def test_resumed_frozen_replica_is_fenced_and_serves_again(failover):
    task = failover.successor.wait_for_state(failover.stale, "COMPLETED")
    assert get_part_values(*task["artifacts"]) == [failover.successor.process.pid]
    failover.frozen.process.send_signal(signal.SIGCONT)
    params = build_send_params("pay", {"name": "awake"})
    wait_until(lambda: "result" in failover.frozen.call_rpc("SendMessage", params))
    assert (
        failover.frozen.wait_for_state(failover.stale, "COMPLETED")
        == failover.successor.wait_for_state(failover.stale, "COMPLETED")
        == task
    )
    assert failover.cluster.count_effects()["paid awake"] == 1


def test_database_outage_longer_than_the_lease_loses_no_task(tmp_path):
    with Postgres() as postgres, run_cluster(postgres, tmp_path) as cluster:
        a, b = cluster.replicas
        ending, lasting = a.start("pay", name="ending", slow=True), b.start("pay", name="lasting", slow=True)
        gated = a.wait_for_state(b.start("pay", name="gated", gated=True), "AUTH_REQUIRED")
        cluster.wait_until_held("ending", "lasting")
        postgres.stop()
        cluster.release("ending")
        new_request = {
            "jsonrpc": "2.0",
            "id": 1,
            "method": "SendMessage",
            "params": build_send_params("pay", {"name": "new"}),
        }
        outage_end = time.monotonic() + LEASE_SECONDS + 1
        while time.monotonic() < outage_end:
            rejection = a.post(new_request)
            assert (rejection.status_code, rejection.headers["retry-after"], a.approve(gated)) == (503, "1", 503)
            time.sleep(0.2)
        b.process.send_signal(signal.SIGSTOP)  # so that `a` reconnects first and could expire b's lease
        postgres.start()
        a.wait_for_state(ending, "COMPLETED")
        clock_sql = "SELECT seconds FROM depute_bank.clock"
        start_seconds = float(postgres.run_sql(clock_sql, cluster.database))
        wait_until(lambda: float(postgres.run_sql(clock_sql, cluster.database)) > start_seconds + 1.6)
        b.process.send_signal(signal.SIGCONT)
        cluster.release("lasting")
        a.wait_for_state(lasting, "COMPLETED")
        assert (b.post(new_request).status_code, a.approve(gated)) == (200, 200)
        a.wait_for_state(gated["id"], "COMPLETED")
        assert [cluster.count_effects()[f"paid {name}"] for name in ("ending", "lasting", "gated", "new")] == [
            1,
            1,
            1,
            1,
        ]
        assert a.call_rpc("ListTasks", {"status": "TASK_STATE_COMPLETED"})["result"]["totalSize"] == 4


def test_timers_of_a_killed_replica_fire_once_at_another(postgres, cluster):
    doomed, survivor = Replica(cluster, "doomed"), cluster.replicas[0]
    task_ids = [doomed.start(skill, name=skill) for skill in ("pay_later", "pay_later_evicted")]

    def get_info(task_id):
        return survivor.call_rpc("GetTask", {"id": task_id})["result"]["metadata"][DELEGATION_URI]

    due_times = [wait_until(lambda: get_info(task_id).get("sleep"))["until"] for task_id in task_ids]  # noqa: B023
    doomed.process.kill()
    doomed.process.wait()
    newest_id = "(SELECT max(id) FROM depute_bank.replicas)"
    postgres.run_sql(f"UPDATE depute_bank.replicas SET renewed_at = -100 WHERE id = {newest_id}", cluster.database)
    wait_until(lambda: all(cluster.count_effects()[f"paid {name}"] for name in ("pay_later", "pay_later_evicted")))
    for task_id, due_time in zip(task_ids, due_times, strict=True):
        survivor.wait_for_state(task_id, "COMPLETED")
        [timer] = get_info(task_id)["steps"]
        assert timer["dueAt"] == due_time <= timer["ended"]
    assert [cluster.count_effects()[f"paid {name}"] for name in ("pay_later", "pay_later_evicted")] == [1, 1]


def test_compensations_of_a_killed_replica_continue_at_another(postgres, cluster):
    doomed, survivor = Replica(cluster, "compensating"), cluster.replicas[0]
    task_id = doomed.start("reserve", name="seat")
    survivor.wait_for_state(task_id, "INPUT_REQUIRED")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(survivor.call_rpc, "CancelTask", {"id": task_id})
        cluster.wait_until_held("seat")
        doomed.process.kill()
        doomed.process.wait()
        newest_id = "(SELECT max(id) FROM depute_bank.replicas)"
        postgres.run_sql(f"UPDATE depute_bank.replicas SET renewed_at = -100 WHERE id = {newest_id}", cluster.database)
        cluster.release("seat")
        info = survivor.wait_for_state(task_id, "CANCELED")["metadata"][DELEGATION_URI]
    assert [report["outcome"] for report in info["compensations"]] == ["completed"] * 3
    assert "outcomeUnknown" not in info
    effects = cluster.count_effects()
    assert [effects[name] for name in ("released last seat", "held seat", "released first seat")] == [1, 2, 1]
