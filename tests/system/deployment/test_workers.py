"""`--workers`, as real processes on PostgreSQL."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import pytest

from support.messages import build_send_params
from support.ports import reserve_port
from support.processes import run_server_process, start_cli
from support.servers import HTTP, Server
from support.waiting import wait_until

pytestmark = pytest.mark.system

AGENT_SOURCE = '''
import asyncio, os
from pathlib import Path
from depute import Agent

agent = Agent("desk", "Reports its process.")

@agent.skill(approval=False)
async def get_pid(wait: bool = False) -> int:
    """Use to get the process id."""
    if wait:
        Path("started").touch()
        while not Path("released").exists():
            await asyncio.sleep(0.01)
    return os.getpid()
'''


@pytest.fixture
def project(tmp_path):
    (tmp_path / "agents").mkdir()
    (tmp_path / "agents/desk.py").write_text(AGENT_SOURCE)
    return tmp_path


def send_call(server, path="", **arguments):
    """Each call has a new connection, which any worker may accept."""
    params = build_send_params("get_pid", arguments)
    return server.post(params, path=f"{path}/message:send", headers={"connection": "close"})


def get_pid(response):
    return response.json()["task"]["artifacts"][0]["parts"][0]["data"]


def read_metric(url, name, **options):
    """Return the sum of the metric's series for each worker."""
    totals = {}
    with suppress(httpx.TransportError):
        for worker, value in re.findall(rf'^{name}{{.*worker="(\d)"}} (.+)$', HTTP.get(url, **options).text, re.M):
            totals[worker] = totals.get(worker, 0) + float(value)
    return totals


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_workers_share_a_port_and_metrics_are_restarted_and_drain(project, postgres):
    port, metrics_url = reserve_port(), f"http://127.0.0.1:{(metrics_port := reserve_port())}"
    options = "--workers", 2, "--database", postgres.create_database(), "--metrics-port", metrics_port, "--drain", 30
    server = Server(f"http://127.0.0.1:{port}", project / ".depute", "desk")
    with run_server_process("serve", "agents/desk.py", *options, "--grpc-port", 0, port=port, cwd=project) as parent:
        wait_until(lambda: read_metric(metrics_url, "depute_worker_up") == {"0": 1, "1": 1})
        first, second = sorted(psutil.Process(parent.pid).children(), key=psutil.Process.create_time)
        pids = []
        wait_until(lambda: pids.append(get_pid(send_call(server))) or {*pids} == {first.pid, second.pid})
        headers = {"authorization": f"Bearer {server.local_token}", "connection": "close"}
        expected_counts = {"0": pids.count(first.pid), "1": pids.count(second.pid)}
        assert read_metric(f"{server.url}/metrics", "depute_tasks_total", headers=headers) == expected_counts

        second.kill()
        wait_until(lambda: has_exited(second))
        wait_until(lambda: get_pid(send_call(server)) != first.pid)

        workers = psutil.Process(parent.pid).children()
        with ThreadPoolExecutor() as threads:
            running_call = threads.submit(send_call, server, wait=True)
            wait_until((project / "started").exists)
            parent.terminate()
            wait_until(lambda: any(map(has_exited, workers)))  # the idle one
            assert send_call(server).status_code == 503
            (project / "released").touch()
            assert get_pid(running_call.result()) in [worker.pid for worker in workers]
        assert parent.wait(30) == 0
        assert all(map(has_exited, workers))


def test_network_has_one_sign_in_link_and_leaves_no_orphans(project, postgres):
    port, options = reserve_port(), ("--workers", 2, "--database", postgres.create_database())
    server = Server(f"http://127.0.0.1:{port}", project / ".depute", "broker")
    with (
        (log_path := project / "log").open("w") as log,
        run_server_process("up", *options, port=port, cwd=project, stderr=log) as parent,
    ):
        code = wait_until(lambda: re.search(r"sign-in/([\w-]+)", log_path.read_text()))[1]
        first, second = workers = sorted(psutil.Process(parent.pid).children(), key=psutil.Process.create_time)
        first.suspend()  # it created the code
        try:
            responses = [httpx.post(f"{server.url}/console/sign-in", json={"code": code}) for _ in range(2)]
            assert [response.status_code for response in responses] == [200, 401]
        finally:
            first.resume()
        wait_until(lambda: get_pid(send_call(server, "/agents/desk")) == second.pid)
        parent.kill()
        wait_until(lambda: all(map(has_exited, workers)))


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["broker"], "--workers 2 requires PostgreSQL"),
        (["serve", "missing.py", "--database", "postgresql://127.0.0.1/unused"], "The first worker exited"),
    ],
)
def test_faulty_configuration_is_reported_without_restarts(project, arguments, expected_text):
    with start_cli(*arguments, "--workers", 2, "--port", 0, cwd=project, stderr=subprocess.PIPE) as process:
        assert expected_text in process.communicate(timeout=30)[1]
    assert process.returncode == 1
