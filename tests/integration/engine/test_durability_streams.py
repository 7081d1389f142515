"""Task execution is independent of subscriber connections."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.agents.durability_agents import bank, build_rpc_request, reset_state, resume_event, wait_until_paused
from support.fixtures import create_agent_fixture
from support.messages import build_send_params
from support.ports import reserve_port
from support.servers import HTTP, serve_agent

pytestmark = pytest.mark.both_stores

reset_state_fixture = pytest.fixture(reset_state, autouse=True)


server = create_agent_fixture(bank)


def test_task_survives_a_disconnect_and_resubscription_gets_all_chunks(server, connect):
    headers = {"authorization": f"Bearer {server.local_token}", "a2a-version": "1.0"}
    body = build_rpc_request("SendStreamingMessage", build_send_params("count", {"to": 5, "pause_at": 1}))
    with HTTP.stream("POST", server.url, json=body, headers=headers) as response:
        first = next(line for line in response.iter_lines() if "artifactUpdate" in line)
    task_id = json.loads(first[5:])["result"]["artifactUpdate"]["taskId"]
    with HTTP.stream(
        "POST", server.url, json=build_rpc_request("SubscribeToTask", {"id": task_id}), headers=headers
    ) as response:
        resume_event.set()
        snapshot, *rest = [json.loads(line[5:])["result"] for line in response.iter_lines() if line.startswith("data:")]
    artifacts = [*snapshot["task"]["artifacts"], *(event["artifactUpdate"]["artifact"] for event in rest[:-1])]
    assert [part["data"][0] for artifact in artifacts for part in artifact["parts"]] == [0, 1, 2, 3, 4]
    assert rest[-1]["statusUpdate"]["status"]["state"] == "TASK_STATE_COMPLETED"


def test_stalled_subscriber_blocks_neither_the_task_nor_other_subscribers(server, connect):
    network = connect(server)
    handle = network.start("count", {"to": 200, "size": 100_000, "pause_at": 0})
    body = json.dumps(build_rpc_request("SubscribeToTask", {"id": handle.id}))
    head = f"authorization: Bearer {server.local_token}\r\na2a-version: 1.0\r\ncontent-length: {len(body)}"
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as stalled:
        stalled.sendall(f"POST / HTTP/1.1\r\nhost: test\r\nconnection: close\r\n{head}\r\n\r\n{body}".encode())
        assert stalled.recv(12) == b"HTTP/1.1 200"
        resume_event.set()
        assert [update.chunk[0] for update in handle.stream() if not update.state] == list(range(200))
        assert stalled.makefile("rb").read().count(b"artifactUpdate") == 200


def test_client_retry_timeout_resets_for_each_outage(tmp_path, connect):
    port = reserve_port()
    with ThreadPoolExecutor() as pool:
        with serve_agent(bank, tmp_path, port) as server:
            handle = wait_until_paused(connect(server, patience=2).start("pay", {"amount": 11}))
            waiting = pool.submit(handle.wait, for_people=True, timeout=30)
            with pytest.raises(TimeoutError):
                waiting.result(0.2)
        with serve_agent(bank, tmp_path, port), pytest.raises(TimeoutError):
            waiting.result(2.5)
        with serve_agent(bank, tmp_path, port):
            connect(server).attach(handle.id).approve()
            assert waiting.result() == 11
