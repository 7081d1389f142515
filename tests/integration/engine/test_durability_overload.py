"""An overloaded agent queues or rejects tasks, and the client honors Retry-After."""

import asyncio
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from depute import Limits, SyncNetwork
from depute.protocol.errors import Forbidden, Overloaded, Unavailable
from support.agents.durability_agents import bank, build_rpc_request, effects, get_state, reset_state, wait_until_paused
from support.fixtures import create_agent_fixture
from support.messages import build_send_params
from support.servers import run_http_server, serve_agent

pytestmark = pytest.mark.both_stores

reset_state_fixture = pytest.fixture(reset_state, autouse=True)


server = create_agent_fixture(bank)


def test_waiting_for_a_permit_after_an_answer_does_not_count_toward_the_timeout(server, connect):
    network = connect(server)
    asking = wait_until_paused(network.start("queue", {"asks": True}))
    others = [network.start("queue", {"asks": False}) for _ in range(4)]
    asking.answer("me")
    assert [handle.wait() for handle in (asking, *others)] == [True, False, False, False, False]


def test_overload_rejects_only_new_tasks(tmp_path, connect):
    with serve_agent(bank, tmp_path, max_open_tasks=2) as server:
        network = connect(server)
        network.call("pay", {"amount": 1}, key="done")
        awaiting_approval, asking, spare = (
            wait_until_paused(network.start(*call)) for call in [("pay", {"amount": 11}), ["ask"], ["ask"]]
        )
        rejection = server.post(build_rpc_request("SendMessage", build_send_params("pay", {"amount": 1})))
        assert (rejection.status_code, rejection.headers["retry-after"]) == (503, "1")
        with pytest.raises(Overloaded):
            connect(server, patience=0).call("pay", {"amount": 1})
        assert connect(server, patience=0).call("pay", {"amount": 1}, key="done") == effects["paid"] == 1
        awaiting_approval.approve()  # it was evicted, so it frees no capacity
        for resolve_wait in (lambda: asking.answer("me"), spare.cancel):
            resolve_wait()
            wait_until_paused(network.start("ask"))  # at the limit again, once the client's retry is admitted
        assert (awaiting_approval.wait(), asking.wait(), get_state(spare)) == (11, "me", "canceled")


async def test_burst_admits_at_most_max_open_tasks(tmp_path):
    with serve_agent(bank, tmp_path, max_open_tasks=5) as server:
        async with server.create_network(limits=Limits(patience=0)) as network:
            await network.cards()
            started = await asyncio.gather(*(network.start("ask") for _ in range(60)), return_exceptions=True)
    assert Counter(type(outcome).__name__ for outcome in started) == {"Handle": 5, "Overloaded": 55}


@pytest.mark.parametrize(
    ("header", "attempt_count"), [("3600", 1), ("Fri, 31 Dec 2100 23:59:59 GMT", 1), ("0", 3), ("soon", 3), ("-5", 3)]
)
def test_client_honors_retry_after(header, attempt_count):
    request_bodies = []

    class OverloadedHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.write_response(200, bank.card().with_base_url(url).to_json())

        def do_POST(self):
            request_bodies.append(self.rfile.read(int(self.headers["content-length"])))
            self.write_response(429 if len(request_bodies) < 3 else 403, b"")

        def write_response(self, status, body):
            self.send_response(status)
            self.send_header("retry-after", header)
            self.end_headers()
            self.wfile.write(body)

    with run_http_server(ThreadingHTTPServer(("127.0.0.1", 0), OverloadedHandler)) as http_server:
        url = f"http://127.0.0.1:{http_server.server_port}"
        with SyncNetwork(url, token="t") as network, pytest.raises(Unavailable if attempt_count == 1 else Forbidden):
            network.call("pay", {"amount": 1})
    assert len(request_bodies) == attempt_count
