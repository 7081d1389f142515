"""During a rolling upgrade, agents, brokers and clients of commit 0fabd10 work with current ones."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from depute import NeedsPerson, SyncNetwork, TaskCanceled, TaskFailed
from support.paths import ROOT
from support.ports import reserve_port
from support.processes import build_environment
from support.servers import is_healthy, serve_network
from support.waiting import wait_until

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]

RELEASED_COMMIT = "0fabd10"
AGENT_FILE = ROOT / "tests/support/agents/interop_agent.py"
TIMEOUT_SECONDS = 60
in_both_directions = pytest.mark.parametrize(("parent", "child"), [("released", "current"), ("current", "released")])

RELEASED_CLIENT = """
import json
from depute import SyncNetwork

with SyncNetwork() as network:
    question = network.start("current.ask_count")
    question.answer(1)
    payment = network.start("current.pay_invoice", {"invoice": "client", "amount": "2.50"}, key="client")
    payment.approve()
    canceled = network.start("current.ask_count").cancel().status.state.label
    print(json.dumps([question.wait(), payment.wait(), canceled, [entry.name for entry in network.agents()]]))
"""


def run_command(*command, cwd, **environment):
    completed = subprocess.run(command, cwd=cwd, env=build_environment(**environment), capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr
    return completed.stdout.strip()


@pytest.fixture(scope="module")
def interpreters(tmp_path_factory):
    """The Python executable of each version."""
    directory = tmp_path_factory.mktemp("released")
    run_command("git", "archive", RELEASED_COMMIT, "--output", directory / "source.tar", cwd=ROOT)
    shutil.unpack_archive(directory / "source.tar", source := directory / "source")
    uv, python = (sys.executable, "-m", "uv"), directory / "venv/bin/python"
    run_command(*uv, "venv", "--python", sys.executable, "venv", cwd=directory)
    constraints = ("--constraints", "constraints.txt", "--build-constraints", "constraints.txt")
    run_command(*uv, "pip", "install", "--python", python, *constraints, ".", cwd=source)
    return {"released": python, "current": sys.executable}


@contextmanager
def run_server(python, *arguments, cwd, **environment):
    """Yield the server's URL once it is healthy."""
    port = reserve_port()
    command, url = [python, "-m", "depute_cli", *arguments, "--port", str(port)], f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, cwd=cwd, env=build_environment(**environment)) as server:
        try:
            wait_until(lambda: server.poll() is not None or is_healthy(url), TIMEOUT_SECONDS)
            assert server.poll() is None, f"{command} exited with {server.returncode}"
            yield url
        finally:
            server.kill()


@pytest.fixture(scope="module", params=["released", "current"], ids=lambda version: f"{version}_broker")
def credentials(request, interpreters, tmp_path_factory):
    """The URL and an approver's token for a broker with one agent of each version, each in its own data directory."""
    directory, broker_python = tmp_path_factory.mktemp("broker"), interpreters[request.param]
    with ExitStack() as stack:
        url = stack.enter_context(run_server(broker_python, "broker", cwd=directory))
        run_command(broker_python, "-m", "depute_cli", "keys", "issue", *interpreters, cwd=directory)
        for name, python in interpreters.items():
            agent_directory = tmp_path_factory.mktemp(name)
            shutil.copytree(directory / ".depute" / name, agent_directory / ".depute" / name)
            stack.enter_context(
                run_server(python, "serve", AGENT_FILE, "--broker", url, cwd=agent_directory, AGENT_NAME=name)
            )
        yield url, run_command(broker_python, "-m", "depute_cli", "token", "ada", "--approver", cwd=directory)


@pytest.fixture(scope="module")
def network(credentials):
    url, token = credentials
    with SyncNetwork(url, token=token) as network:
        wait_until(lambda: {entry.name for entry in network.agents() if entry.up} == {"released", "current"})
        yield network


def start_delegation(network, parent, skill, arguments=None, **options):
    return network.start(f"{parent}.forward_call", {"skill": skill, "arguments": arguments or {}}, **options)


def get_result(handle):
    return handle.wait(for_people=True, timeout=TIMEOUT_SECONDS)


def get_next_wait(handle):
    with pytest.raises(NeedsPerson) as raised:
        handle.wait(timeout=TIMEOUT_SECONDS)
    [wait] = raised.value.waits
    return wait


@in_both_directions
def test_delegation_propagates_caller_root_user_and_context(network, interpreters, parent, child):
    result = get_result(start_delegation(network, parent, f"{child}.describe_call", context={"tenant": "acme"}))
    is_released = Path(result.pop("package")).is_relative_to(interpreters["released"].parent.parent)
    assert is_released == (child == "released")
    assert result == {"caller": parent, "person": "ada", "context": {"tenant": "acme"}}


@in_both_directions
def test_failure_propagates_to_parent_with_reason(network, parent, child):
    with pytest.raises(TaskFailed, match="no credit"):
        get_result(start_delegation(network, parent, f"{child}.check_credit"))


@in_both_directions
def test_input_request_is_answered_through_parent(network, parent, child):
    handle = start_delegation(network, parent, f"{child}.ask_count")
    wait = get_next_wait(handle)
    assert (wait.kind, wait.text, wait.skill) == ("question", "How many?", f"{child}.ask_count")
    handle.answer(41, wait)
    assert get_result(handle) == 42


@in_both_directions
def test_approval_propagates_to_parent_and_pays_once(network, parent, child):
    handle = start_delegation(network, parent, f"{child}.pay_invoice", {"invoice": "approved", "amount": "19.90"})
    wait = get_next_wait(handle)
    assert (wait.kind, wait.skill, wait.arguments["amount"]) == ("approval", f"{child}.pay_invoice", "19.90")
    assert network.call(f"{child}.count_payments", {"invoice": "approved"}) == 0
    handle.approve(wait)
    assert get_result(handle) == "paid 19.90 EUR"
    assert network.call(f"{child}.count_payments", {"invoice": "approved"}) == 1


@in_both_directions
def test_cancellation_propagates_to_child(network, parent, child):
    handle = start_delegation(network, parent, f"{child}.pay_invoice", {"invoice": "canceled", "amount": "1"})
    child_id = get_next_wait(handle).task_id
    handle.cancel()
    for task_id in (handle.id, child_id):
        with pytest.raises(TaskCanceled):
            get_result(network.attach(task_id))
    assert network.call(f"{child}.count_payments", {"invoice": "canceled"}) == 0


@in_both_directions
def test_fan_out_gets_further_budget_grant_from_parent(network, parent, child):
    """A child's initial budget is at most 8 delegations, so 30 need a further grant."""
    handle = start_delegation(network, parent, f"{child}.double_range", {"target": parent, "count": 30})
    assert get_result(handle) == list(range(0, 60, 2))


def test_released_client_calls_current_agent(network, credentials, interpreters, tmp_path):
    url, token = credentials
    output = run_command(
        interpreters["released"], "-c", RELEASED_CLIENT, cwd=tmp_path, DEPUTE_URL=url, DEPUTE_TOKEN=token
    )
    assert json.loads(output) == [2, "paid 2.50 EUR", "canceled", ["current", "released"]]
    assert network.call("current.count_payments", {"invoice": "client"}) == 1


def test_tasks_of_both_versions_are_listed_and_searched(network):
    handles = []
    # A list is ordered by the time of the last status, so each task ends before the next starts.
    for name in ("released", "current"):
        handles.append(start_delegation(network, name, f"{name}.check_credit", key=f"find-{name}"))
        with pytest.raises(TaskFailed):
            get_result(handles[-1])
    expected_ids = [handle.id for handle in reversed(handles)]
    for filters in ({"roots_only": True, "limit": 2}, {"search": "find check_credit", "roots_only": True}):
        tasks, errors = network.tasks(**filters)
        assert ([task.id for task in tasks], errors) == (expected_ids, {})
    assert [task.id for task in network.tasks(key="find-released")[0]] == [handles[0].id]


def test_network_is_imported_by_a_current_broker(credentials, network, tmp_path):
    url, token = credentials
    with serve_network([], tmp_path) as server, SyncNetwork(server.url, token=server.local_token) as importer:
        registration = importer.register(url, bearer=token)
        assert registration.agents == ["remote-current", "remote-released"]
        assert [warning.rpartition(": ")[2] for warning in registration.warnings] == ["remote-released."]
        question = importer.start("remote-released.ask_count")
        question.answer(1, get_next_wait(question))
        expected = network.start("released.ask_count")
        expected.answer(1)
        assert get_result(question) == get_result(expected)
