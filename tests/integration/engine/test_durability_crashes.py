"""Recovery of real processes from SIGKILL, SIGTERM and a full disk. Effects are counted externally."""

import resource
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import SimpleNamespace

import pytest

from depute import Limits, OutcomeUnknown, SyncNetwork, TaskFailed
from depute.protocol.delegation import get_task_info
from support.cli import run_cli
from support.messages import build_send_params
from support.paths import ROOT
from support.ports import reserve_port
from support.processes import run_server_process
from support.servers import Server
from support.waiting import wait_until

pytestmark = pytest.mark.both_stores

AGENTS = ROOT / "tests/support/agents/crash_agents.py"
TASK_INDEXES = range(10)


class Deployment:
    """The processes that share one data directory, and the directory that records their effects."""

    def __init__(self, directory, stack):
        self.data, self.effects_directory = directory / "data", directory / "world"
        self.effects_directory.mkdir()
        self.ports = {name: reserve_port() for name in ("broker", "front", "bank")}
        self._stack = stack

    def get_url(self, name):
        return f"http://127.0.0.1:{self.ports[name]}"

    def run_process(self, name, *arguments, **options):
        command = ["broker"] if name == "broker" else ["serve", f"{AGENTS}:{name}"]
        env = {"EFFECTS_DIRECTORY": str(self.effects_directory)}
        return run_server_process(*command, *arguments, "--data", self.data, port=self.ports[name], env=env, **options)

    def start(self, name, *arguments, **options):
        return self._stack.enter_context(self.run_process(name, *arguments, **options))

    def start_all(self):
        return [
            self.start("broker"),
            *(self.start(name, "--broker", self.get_url("broker")) for name in ("bank", "front")),
        ]

    def create_network(self, name):
        return self._stack.enter_context(SyncNetwork(self.get_url(name), data=self.data, limits=Limits(patience=60)))

    def count_effects(self, prefix=""):
        return Counter(path.name.partition("@")[0] for path in self.effects_directory.glob(f"{prefix}*@*"))

    def release_tasks(self):
        (self.effects_directory / "released").touch()


@contextmanager
def create_deployment(directory):
    with ExitStack() as stack:
        yield Deployment(directory, stack)


@pytest.fixture
def deployment(tmp_path):
    with create_deployment(tmp_path) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def recovered(tmp_path_factory):
    """Tasks of every kind, which were all open when the broker and both agents were killed."""
    with create_deployment(tmp_path_factory.mktemp("killed")) as deployment:
        processes = deployment.start_all()
        network = deployment.create_network("broker")
        tasks = SimpleNamespace(
            deployment=deployment,
            network=network,
            pure=[network.start("bank.echo", {"name": f"p{index}"}) for index in TASK_INDEXES],
            claims=[network.start("front.claim", {"name": f"c{index}"}) for index in TASK_INDEXES],
            relays=[network.start("front.relay", {"name": f"r{index}"}) for index in TASK_INDEXES],
            interrupted=[
                network.start("bank.pay", {"name": f"u{index}", "slow": True}, key=f"u{index}")
                for index in TASK_INDEXES
            ],
            interrupted_parent=network.start("front.claim", {"name": "above", "slow": True}),
            awaiting_approval=network.start("front.claim", {"name": "gated", "amount": 11}),
            stream=network.start("bank.count").stream(),
        )
        tasks.streamed = [next(update.chunk for update in tasks.stream if not update.state) for _ in range(5)]
        wait_until(
            lambda: (
                len(deployment.count_effects("held")) == 4 * len(TASK_INDEXES) + 2
                and tasks.awaiting_approval.refresh()
                and tasks.awaiting_approval.waits
            )
        )
        for process in processes:
            process.kill()
            process.wait()
        deployment.release_tasks()
        deployment.start_all()
        yield tasks


def test_pure_tasks_are_rerun_after_a_crash(recovered):
    assert [handle.wait() for handle in recovered.pure] == [f"p{index}" for index in TASK_INDEXES]


def test_a_replay_repeats_no_step_and_no_delegation(recovered):
    assert [handle.wait() for handle in recovered.claims] == [[f"receipt c{index}"] for index in TASK_INDEXES]
    assert recovered.deployment.count_effects("paid c") == {f"paid c{index}": 1 for index in TASK_INDEXES}
    assert recovered.deployment.count_effects("booked c") == {f"booked c{index}": 1 for index in TASK_INDEXES}


def test_replay_reattaches_to_open_children(recovered):
    assert [handle.wait() for handle in recovered.relays] == [f"r{index}" for index in TASK_INDEXES]
    tasks, _ = recovered.network.tasks("bank", limit=1000)
    parents = Counter(get_task_info(task).parent for task in tasks)
    assert [parents[handle.id] for handle in recovered.relays] == [1 for _ in TASK_INDEXES]


def test_unknown_outcome_is_not_rerun_by_a_retry(recovered):
    for index in TASK_INDEXES:
        with pytest.raises(OutcomeUnknown, match="Outcome unknown") as failure:
            recovered.network.call("bank.pay", {"name": f"u{index}", "slow": True}, key=f"u{index}")
        assert failure.value.task.id == recovered.interrupted[index].id
    assert recovered.deployment.count_effects("paid u") == {f"paid u{index}": 1 for index in TASK_INDEXES}


def test_unknown_outcome_propagates_to_the_parent(recovered):
    with pytest.raises(OutcomeUnknown, match="Outcome unknown") as failure:
        recovered.interrupted_parent.wait()
    assert [(effect.skill, effect.outcome) for effect in get_task_info(failure.value.task).effects] == [
        ("bank.pay", "unknown")
    ]
    assert recovered.deployment.count_effects("paid above") == {"paid above": 1}


def test_pending_approval_survives_a_crash_and_pays_once(recovered):
    assert not recovered.deployment.count_effects("paid gated")
    recovered.awaiting_approval.approve()
    assert recovered.awaiting_approval.wait() == ["receipt gated"]
    assert recovered.deployment.count_effects("* gated") == {"booked gated": 1, "paid gated": 1, "held claim gated": 1}


def test_stream_resumes_without_gaps_or_duplicates(recovered):
    assert recovered.streamed + [update.chunk for update in recovered.stream if not update.state] == list(range(10))


@pytest.mark.parametrize(
    ("crashing_call", "crash_count"),
    [(("bank.crash", {}), 5), (("bank.ask", {"crashes": True}), 6)],  # attempt 1 journals its question
    ids=["working", "waiting"],
)
@pytest.mark.timeout(300)  # on PostgreSQL, recovery from each crash waits for a lease to expire
def test_crash_loop_fails_only_the_crashing_task(deployment, crashing_call, crash_count):
    bank = deployment.start("bank")
    network = deployment.create_network("bank")
    # It runs longer than a crash-loop candidate's isolation period, so it is in every crash unless it is deferred.
    healthy_task = network.start("bank.sleep", {"seconds": 3})
    asking = network.start("bank.ask")
    wait_until(lambda: asking.refresh() and asking.waits)
    crashing_task = network.start(*crashing_call)
    bank.wait()
    while deployment.count_effects("crashed").total() < crash_count:
        with suppress(AssertionError), deployment.run_process("bank") as bank:  # it may crash before the health check
            bank.wait(30)
    deployment.start("bank")
    with pytest.raises(TaskFailed, match="died 5 times"):
        crashing_task.wait(for_people=True, timeout=30)
    asking.answer("Ada")
    assert (healthy_task.wait(), asking.wait()) == (3, "Ada")
    assert deployment.count_effects("crashed").total() == crash_count


def test_sigterm_drains_and_exits_although_a_function_never_returns(deployment):
    bank = deployment.start("bank", "--drain", 4)
    server, network = Server(deployment.get_url("bank"), deployment.data, "bank"), deployment.create_network("bank")
    stuck, awaiting_approval = (
        network.start("bank.block_forever"),
        network.start("bank.pay", {"name": "gated", "amount": 11}),
    )
    with ThreadPoolExecutor() as pool:
        paying = pool.submit(network.call, "bank.pay", {"name": "slow", "slow": True})
        wait_until(lambda: deployment.count_effects("stuck") and deployment.count_effects("held"))
        bank.terminate()
        # A task admitted just before the drain is deferred to the next start, so the request must not block on it.
        build_new_params = partial(build_send_params, "pay", {"name": "new"}, configuration={"returnImmediately": True})
        rejection = wait_until(lambda: server.call_rpc("SendMessage", build_new_params()).get("error"))
        assert "stopping" in rejection["message"]
        awaiting_approval.approve()  # stored, but execution is deferred to the next start
        deployment.release_tasks()
        assert paying.result() == "receipt slow"
    assert bank.wait(60) == 0
    assert not deployment.count_effects("paid gated")
    deployment.start("bank")
    assert awaiting_approval.wait() == "receipt gated"
    with pytest.raises(OutcomeUnknown, match="Outcome unknown"):
        stuck.wait()
    assert (
        deployment.count_effects("stuck").total()
        == deployment.count_effects("paid gated").total()
        == deployment.count_effects("paid slow").total()
        == 1
    )


@pytest.mark.sqlite_only
def test_a_full_disk_acknowledges_nothing_and_loses_nothing(deployment):
    bank = deployment.start("bank", stderr=subprocess.DEVNULL)
    server, network = Server(deployment.get_url("bank"), deployment.data, "bank"), deployment.create_network("bank")
    running = network.start("bank.pay", {"name": "running", "slow": True})
    awaiting_approval = network.start("bank.pay", {"name": "gated", "amount": 11})
    wait_until(lambda: deployment.count_effects("held") and awaiting_approval.refresh() and awaiting_approval.waits)
    limits = resource.prlimit(bank.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(bank.pid, resource.RLIMIT_FSIZE, (1, limits[1]))
    deployment.release_tasks()
    new_request = {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "SendMessage",
        "params": build_send_params("pay", {"name": "new"}),
    }
    for response in (
        server.post(new_request),
        server.post({"digest": awaiting_approval.waits[0].digest}, path=f"/tasks/{awaiting_approval.id}:approve"),
    ):
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert "task store failed" in response.text
    assert deployment.count_effects("paid") == {"paid running": 1}
    assert running.refresh().status.state.label == "working"
    assert len(network.tasks()[0]) == 2

    resource.prlimit(bank.pid, resource.RLIMIT_FSIZE, limits)
    assert server.post(new_request).json()["result"]["task"]["status"]["state"] == "TASK_STATE_COMPLETED"
    awaiting_approval.approve()
    assert [running.wait(), awaiting_approval.wait()] == ["receipt running", "receipt gated"]
    assert deployment.count_effects("paid") == {"paid running": 1, "paid gated": 1, "paid new": 1}


@pytest.mark.sqlite_only
def test_second_process_on_the_same_sqlite_file_is_rejected(deployment):
    deployment.start("bank")
    paying = deployment.create_network("bank").start("bank.pay", {"name": "a", "slow": True})
    arguments = "serve", f"{AGENTS}:bank", "--data", deployment.data, "--port", 0
    second = run_cli(
        *arguments, env={"EFFECTS_DIRECTORY": str(deployment.effects_directory)}, status=None, in_process=False
    )
    assert second.returncode == 1 and "Another process is using" in second.stderr
    deployment.release_tasks()
    assert paying.wait() == "receipt a"
