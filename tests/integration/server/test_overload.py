"""One caller's large messages and stalled connections, at small limits, do not stop the other callers."""

import asyncio
import http.client
import json
import socket
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import grpc
import pytest

from depute import Agent, Runtime, SyncNetwork, byte_budget
from depute.engine.log import reader
from depute.protocol.delegation import DELEGATION_URI
from depute.protocol.errors import parse_error
from depute.protocol.protobuf import SERVICE, get_message_types, to_message
from support.messages import build_send_params
from support.ports import reserve_port
from support.servers import HTTP, serve_agent, serve_network
from support.waiting import wait_until

SHARE_BYTES = 500_000
LIMITS = {"max_inflight_request_bytes": 2 * SHARE_BYTES, "max_inflight_response_bytes": 40_000_000}
LARGE_TEXT = "x" * 200_000
desk = Agent("desk", "Holds text.")


@desk.skill(effect="pure")
async def measure(text: str) -> int:
    """Use to measure text."""
    return len(text)


@desk.skill(effect="pure")
async def repeat(count: int) -> str:
    """Use to build a long text."""
    return "x" * count


@desk.skill(effect="pure")
async def ask(text: str, runtime: Runtime) -> str:
    """Use to ask a question."""
    return await runtime.ask_caller("Reason?")


@desk.skill(effect="pure")
async def hold(text: str) -> None:
    """Use to keep text in memory briefly."""
    await asyncio.sleep(0.1)


@desk.skill(effect="pure")
async def hang() -> None:
    """Use to wait forever."""
    await asyncio.Event().wait()


@desk.skill()
async def pay(memo: str) -> int:
    """Use to pay."""
    return len(memo)


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    port = reserve_port()
    options = LIMITS | {"grpc_port": port, "max_open_task_bytes": 2 * SHARE_BYTES}
    with serve_agent(desk, tmp_path_factory.mktemp("agent"), **options) as server:
        server.grpc_port = port
        yield server


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with serve_network([desk], tmp_path_factory.mktemp("broker"), **LIMITS) as server:
        yield server


def encode_call(skill, **arguments):
    params = build_send_params(skill, arguments)
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": params}).encode()


def open_socket(server):
    return socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=20)


def build_head(token, content_length, path="/"):
    headers = (
        f"host: localhost\r\nauthorization: Bearer {token}\r\na2a-version: 1.0\r\ncontent-length: {content_length}"
    )
    return f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode()


def is_closed_by_server(connection):
    try:
        while connection.recv(1 << 20):
            pass
    except ConnectionResetError:
        pass
    return True  # otherwise `recv` has timed out


def read_response(connection):
    (response := http.client.HTTPResponse(connection)).begin()
    return response.status, response.read()


@contextmanager
def hold_share(server, name, path="/"):
    """Yield the token of `name` and a socket whose incomplete request holds that caller's whole share."""
    token = server.issue_token(name)

    def send_probe():
        return server.post(encode_call("measure", text=LARGE_TEXT), path=path, token=token).status_code

    with ExitStack() as stack:
        connection = stack.enter_context(open_socket(server))
        # The body exceeds the socket buffers, so the server has read a share of it when `sendall` returns.
        connection.sendall(build_head(token, 30_000_000, path) + b" " * 20_000_000)
        assert send_probe() == 503
        yield token, connection


def test_full_share_rejects_only_that_callers_large_requests(agent):
    with hold_share(agent, "eve") as (token, _):
        rejected = agent.post(build_send_params("measure", {"text": LARGE_TEXT}), path="/message:send", token=token)
        assert (rejected.status_code, rejected.headers["retry-after"]) == (503, "1")
        assert "max_inflight_request_bytes=1000000" in rejected.text
        assert b"COMPLETED" in agent.post(encode_call("measure", text="small"), token=token).content
        assert b"COMPLETED" in agent.post(encode_call("measure", text=LARGE_TEXT)).content
    wait_until(lambda: b"COMPLETED" in agent.post(encode_call("measure", text=LARGE_TEXT), token=token).content)


def test_rejection_reaches_a_client_that_sends_its_whole_body_first(agent):
    with hold_share(agent, "mallory") as (token, _), open_socket(agent) as connection:
        head = build_head(token, 20_000_000).replace(b"host:", b"connection: close\r\nhost:")
        connection.sendall(head + b" " * 20_000_000)
        assert read_response(connection)[0] == 503


def test_grpc_shares_the_budget(agent):
    request = to_message(build_send_params("measure", {"text": LARGE_TEXT}), get_message_types("SendMessage")[0])

    def send_request(token):
        with grpc.insecure_channel(f"127.0.0.1:{agent.grpc_port}") as channel:
            metadata = [("authorization", f"Bearer {token}"), ("a2a-version", "1.0")]
            return channel.unary_unary(f"/{SERVICE.full_name}/SendMessage")(request.SerializeToString(), 20, metadata)

    with hold_share(agent, "trudy") as (token, _):
        with pytest.raises(grpc.RpcError, match="max_inflight_request_bytes"):
            send_request(token)
        for _ in range(4):  # more than a share in all, so each call has released its bytes
            assert b"result" in send_request(agent.local_token)


@pytest.mark.parametrize("path", ["/choose", "/mcp"])
def test_broker_routes_share_the_budget_of_hosted_agents(broker, path):
    with hold_share(broker, f"eve-{path[1:]}", "/agents/desk/") as (token, _):
        headers = {"accept": "application/json, text/event-stream"}
        assert broker.post({"text": LARGE_TEXT}, path=path, token=token, headers=headers).status_code == 503


def test_approvals_answers_and_cancellations_work_with_a_full_budget(agent, monkeypatch):
    monkeypatch.setattr(byte_budget, "SLOW_TRANSFER_SECONDS", 1000)
    payment, question, canceled = (
        agent.post(body).json()["result"]["task"]
        for body in (encode_call("pay", memo="rent"), encode_call("ask", text=""), encode_call("ask", text=""))
    )
    with hold_share(agent, "first"), hold_share(agent, "second"):
        assert agent.post(encode_call("measure", text=LARGE_TEXT)).status_code == 503
        [wait] = payment["metadata"][DELEGATION_URI]["waits"]
        assert agent.post({"digest": wait["digest"]}, path=f"/tasks/{payment['id']}:approve").status_code == 200
        answered = agent.call_rpc("SendMessage", build_send_params("", "late", taskId=question["id"]))
        assert answered["result"]["task"]["status"]["state"] == "TASK_STATE_COMPLETED"
        assert agent.call_rpc("CancelTask", {"id": canceled["id"]})["result"]["status"]["state"].endswith("CANCELED")


def test_slow_senders_keep_only_half_of_the_budget(agent, monkeypatch):
    with hold_share(agent, "slow-1") as (_, first), hold_share(agent, "slow-2") as (_, second):
        monkeypatch.setattr(byte_budget, "SLOW_TRANSFER_SECONDS", 0)
        wait_until(lambda: b"COMPLETED" in agent.post(encode_call("measure", text=LARGE_TEXT)).content)
        for connection in (first, second):
            connection.sendall(b" " * 10_000_000)
        assert sorted(read_response(connection)[0] for connection in (first, second)) == [200, 503]


def test_open_tasks_hold_their_requests_until_they_leave_memory(agent):
    token = agent.issue_token("holder")

    def send_call(skill, **arguments):
        return agent.post(encode_call(skill, **arguments), token=token)

    for _ in range(3):  # a task that waits for approval is evicted
        assert b"AUTH_REQUIRED" in send_call("pay", memo=LARGE_TEXT).content
    task_ids = [send_call("ask", text=LARGE_TEXT).json()["result"]["task"]["id"] for _ in range(2)]
    rejected = send_call("ask", text=LARGE_TEXT)
    assert rejected.status_code == 503 and "max_open_task_bytes" in rejected.text
    agent.call_rpc("CancelTask", {"id": task_ids[0]})
    assert b"INPUT_REQUIRED" in send_call("ask", text=LARGE_TEXT).content


def test_large_tasks_that_are_due_together_resume_within_the_callers_share(tmp_path):
    sleeper, running_texts, running_counts = Agent("sleeper", "Holds text."), [], []

    @sleeper.skill(effect="pure")
    async def hold_text(text: str) -> None:
        """Use to keep text in memory briefly."""
        running_texts.append(text)
        running_counts.append(len(running_texts))
        await asyncio.sleep(0.2)
        running_texts.pop()

    with serve_agent(sleeper, tmp_path, max_open_task_bytes=2 * SHARE_BYTES), SyncNetwork(data=tmp_path) as network:
        start_at = datetime.now(UTC) + timedelta(seconds=3)
        handles = [network.start("sleeper.hold_text", {"text": LARGE_TEXT}, start_at=start_at) for _ in range(5)]
        assert [handle.wait() for handle in handles] == [None] * 5
    assert len(running_counts) == 5 and max(running_counts) <= SHARE_BYTES // len(LARGE_TEXT)


def test_unread_response_holds_its_callers_share(agent):
    token, body = agent.issue_token("reader"), encode_call("repeat", count=15_000_000)
    with open_socket(agent) as connection:
        connection.sendall(build_head(token, len(body)) + body)
        task_id = connection.recv(4096, socket.MSG_PEEK).partition(b'"task":{"id":"')[2].partition(b'"')[0].decode()
        headers = {"authorization": f"Bearer {token}", "a2a-version": "1.0"}
        assert HTTP.get(f"{agent.url}/tasks/{task_id}", headers=headers).status_code == 503
        repeated = agent.post(body, token=token)
        assert repeated.status_code == 502 and "was processed" in repeated.text
        assert parse_error(error := repeated.json()["error"]).is_backpressure
        assert error["details"][0]["reason"] == "AGENT_LOST"  # the only reason that a client of 0.1.0 knows
        assert len(read_response(connection)[1]) > 15_000_000
    assert len(HTTP.get(f"{agent.url}/tasks/{task_id}", headers=headers).content) > 15_000_000


def test_stored_tasks_are_charged_to_the_requests_that_load_them(tmp_path):
    port, text = reserve_port(), "x" * 300_000
    with serve_agent(desk, tmp_path, max_inflight_response_bytes=2 * SHARE_BYTES, grpc_port=port) as server:
        headers = {"authorization": f"Bearer {(token := server.issue_token('reader'))}", "a2a-version": "1.0"}
        repeated_call = encode_call("measure", text=text)
        ended_id, evicted_id, small_id = (
            server.post(body, token=token).json()["result"]["task"]["id"]
            for body in (repeated_call, encode_call("pay", memo=text), encode_call("measure", text="small"))
        )

        def get_status_code(path):
            return HTTP.get(f"{server.url}/tasks{path}", headers=headers).status_code

        def get_task_over_grpc():
            request = to_message({"id": ended_id}, get_message_types("GetTask")[0]).SerializeToString()
            with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
                return channel.unary_unary(f"/{SERVICE.full_name}/GetTask")(request, 20, list(headers.items()))

        with HTTP.stream("POST", f"{server.url}/tasks/{evicted_id}:subscribe", headers=headers) as stream:
            assert stream.status_code == 200
            paths = [f"/{ended_id}", "?includeArtifacts=true", f"/{small_id}", ""]
            assert list(map(get_status_code, paths)) == [503, 503, 200, 200]
            repeated = server.post(repeated_call, token=token)
            assert repeated.status_code == 502 and "was processed" in repeated.text
            with pytest.raises(grpc.RpcError, match="max_inflight_response_bytes"):
                get_task_over_grpc()
            assert server.call_rpc("GetTask", {"id": ended_id})["result"]["id"] == ended_id  # another caller
        wait_until(lambda: get_status_code(f"/{ended_id}") == 200)
        for _ in range(3):  # more than a share in all, so each call has released its bytes
            assert text.encode() in get_task_over_grpc()


def test_fan_out_beyond_the_callers_share_outlasts_the_retry_timeout(tmp_path):
    parent = Agent("parent", "Delegates large calls.")

    @parent.skill(effect="pure")
    async def fan_out(runtime: Runtime) -> int:
        """Use to send calls that the caller's share holds only one at a time."""
        return len(await asyncio.gather(*(runtime.delegate("desk.hold", {"text": LARGE_TEXT}) for _ in range(3))))

    with serve_network([parent, desk], tmp_path, patience=0.2, max_open_task_bytes=SHARE_BYTES) as server:
        task = server.post(encode_call("fan_out"), path="/agents/parent/").json()["result"]["task"]
        assert task["status"]["state"] == "TASK_STATE_COMPLETED", task["status"]


def test_page_of_large_tasks_ends_early(agent, monkeypatch):
    monkeypatch.setattr(reader, "_MAX_PAGE_BYTES", 500_000)
    token, counts = agent.issue_token("lister"), [200_000, 200_001, 200_002, 600_000]
    for count in counts:
        agent.post(encode_call("repeat", count=count), token=token)
    pages, params = [], {"includeArtifacts": True}
    while params.get("pageToken") != "":
        page = agent.call_rpc("ListTasks", params, token=token)["result"]
        pages.append([len(task["artifacts"][0]["parts"][0]["text"]) for task in page["tasks"]])
        params["pageToken"] = page["nextPageToken"]
    assert pages == [[600_000], [200_002, 200_001], [200_000]]


def test_stalled_connections_are_closed_and_waiting_calls_are_not(tmp_path):
    with serve_agent(desk, tmp_path, header_timeout=0.3, body_timeout=0.3) as server, ExitStack() as stack:
        token, hanging, large = server.local_token, encode_call("hang"), encode_call("repeat", count=15_000_000)
        health = b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n"
        waiting, unread, reused, *stalled = (stack.enter_context(open_socket(server)) for _ in range(7))
        waiting.sendall(build_head(token, len(hanging)) + hanging)
        unread.sendall(build_head(token, len(large)) + large)
        for connection, data in zip(
            stalled, [b"", health[:-2], build_head(token, 9) + b"{", health * 500], strict=True
        ):
            connection.sendall(data)
        reused.sendall(health)
        assert read_response(reused)[0] == 200
        reused.sendall(b"GET /")
        assert all(map(is_closed_by_server, [*stalled, reused]))
        unread.recv(1, socket.MSG_PEEK)
        for _ in range(2):  # each lasts one timeout
            assert is_closed_by_server(stack.enter_context(open_socket(server)))
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            read_response(unread)
        [task] = server.call_rpc("ListTasks", {"status": "TASK_STATE_WORKING"})["result"]["tasks"]
        server.call_rpc("CancelTask", {"id": task["id"]})
        assert b"CANCELED" in read_response(waiting)[1]


@pytest.mark.parametrize("is_authenticated", [False, True])
def test_full_connection_table_closes_those_of_the_largest_holder(tmp_path, is_authenticated):
    with serve_agent(desk, tmp_path, max_connections=8, drain=0.01) as server, ExitStack() as stack:

        def start_hanging_call(token):
            connection, body = stack.enter_context(open_socket(server)), encode_call("hang")
            connection.sendall(build_head(token, len(body)) + body)
            return connection

        def list_tasks(token):
            return server.call_rpc("ListTasks", {}, token=token)["result"]["tasks"]

        waiting, token, connections = (
            start_hanging_call(ada := server.issue_token("ada")),
            server.issue_token("eve"),
            [],
        )
        [task] = wait_until(lambda: list_tasks(ada))
        for count in range(1, 11):
            connections.append(
                start_hanging_call(token) if is_authenticated else stack.enter_context(open_socket(server))
            )
            if is_authenticated:
                wait_until(lambda count=count: len(list_tasks(server.local_token)) == count + 1)
        assert is_closed_by_server(connections[0])
        server.call_rpc("CancelTask", {"id": task["id"]})
        assert b"CANCELED" in read_response(waiting)[1]
