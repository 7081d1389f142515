"""The guide's order saga, killed at each of its waits. A backend outside the agent's process counts the effects."""

import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from depute import SyncNetwork, TaskRejected
from depute.protocol.delegation import get_sleep, get_task_info
from support.cli import run_cli
from support.manual import save_titled_blocks
from support.paths import ROOT
from support.ports import reserve_port
from support.processes import run_server_process
from support.servers import HTTP, run_http_server
from support.waiting import wait_until


class Backend(ThreadingHTTPServer):
    """Performs each key's request once. It fails the first response of a charge, and withholds that of a refund."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), BackendHandler)
        self.effects, self.webhooks, self.refund_released = {}, {}, threading.Event()

    def list_paths(self, order_id):
        return [path for path, body in list(self.effects.values()) if body.get("order_id") == order_id]


class BackendHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        key, body = self.headers["Idempotency-Key"], json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_first = key not in self.server.effects or self.path == "/shipments"
        self.server.effects[(key, len(self.server.effects)) if self.path == "/shipments" else key] = self.path, body
        if self.path == "/charges":
            self.server.webhooks[body["order_id"]] = body["webhook"]
        if self.path == "/refunds" and is_first:
            self.server.refund_released.wait()
            return
        self.send_response(503 if self.path == "/charges" and is_first else 200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def has_step(handle, operation, name, *, has_ended=False):
    steps = get_task_info(handle.refresh()).steps or ()
    return any((step.operation, step.name, bool(step.ended)) == (operation, name, has_ended) for step in steps)


def test_each_effect_happens_once_with_a_kill_at_each_wait(tmp_path):
    save_titled_blocks(ROOT / "docs/guides/saga.md", tmp_path)
    with run_http_server(Backend()) as backend, ExitStack() as server_stack:
        options = {
            "port": reserve_port(),
            "cwd": tmp_path,
            "env": {"BACKEND_URL": f"http://127.0.0.1:{backend.server_port}"},
        }

        def kill_and_start():
            server_stack.close()
            server_stack.enter_context(run_server_process("up", **options))

        kill_and_start()
        with SyncNetwork(data=tmp_path / ".depute") as network:
            order = {"skus": ["lamp", "bulb"], "amount": "40.00", "hold": "PT2S"}
            handles = {name: network.start("orders.fulfill", order | {"order_id": name}) for name in ("kept", "denied")}

            def wait_for_all(predicate):
                wait_until(lambda: all(map(predicate, handles.values())))

            wait_for_all(lambda handle: get_sleep(handle.refresh()))
            kill_and_start()  # in the delay before the second attempt of the charge
            wait_for_all(lambda handle: has_step(handle, "signal", "paid"))
            kill_and_start()
            for name in handles:
                HTTP.post(backend.webhooks[name], json={"has_succeeded": True}).raise_for_status()
            wait_for_all(lambda handle: has_step(handle, "signal", "paid", has_ended=True) and get_sleep(handle.task))
            kill_and_start()  # in the hold
            wait_for_all(lambda handle: handle.refresh() and handle.waits)
            kill_and_start()
            run_cli("replay", "--check", cwd=tmp_path, in_process=False)

            handles["kept"].approve()
            assert handles["kept"].wait(for_people=True) == "shipped"
            handles["denied"].deny()
            wait_until(lambda: "/refunds" in backend.list_paths("denied"))
            kill_and_start()  # inside the first compensation
            backend.refund_released.set()
            with pytest.raises(TaskRejected) as rejection:
                handles["denied"].wait(for_people=True)

    paths_before_approval = ["/reservations", "/reservations", "/charges", "/insurances"]
    assert backend.list_paths("kept") == [*paths_before_approval, "/shipments"]
    assert backend.list_paths("denied") == [*paths_before_approval, "/refunds", "/releases"]
    assert [report.outcome for report in rejection.value.compensations] == ["completed"] * 2
