"""A2A 1.0 on JSON-RPC, as raw requests and through the official client."""

import asyncio
import sqlite3

import httpx
import pytest
from a2a.client import ClientConfig, create_client
from a2a.types import SendMessageRequest, TaskState
from google.protobuf.json_format import MessageToDict, ParseDict
from hypothesis import given
from hypothesis import strategies as st

from depute import Agent, Runtime
from depute.auth.issuer import Issuer
from depute.errors import SetupError
from support.fixtures import create_agent_fixture
from support.messages import build_send_params
from support.servers import HTTP, serve_agent

pytestmark = pytest.mark.both_stores

agent = Agent("lab", "Does small things.")
RETURN_IMMEDIATELY = {"returnImmediately": True}
CARD_PATH = "/.well-known/agent-card.json"


@agent.skill(effect="pure")
async def add(a: int, b: int, runtime: Runtime) -> int:
    """Adds."""
    runtime.write("adding")
    return a + b


@agent.skill(effect="pure")
async def sleep(seconds: float) -> None:
    """Sleeps."""
    await asyncio.sleep(seconds)


@agent.skill(effect="pure")
async def order(runtime: Runtime) -> str:
    """Asks."""
    return await runtime.ask_caller("Which size?")


server = create_agent_fixture(agent, max_request_bytes=100_000)


def send_message(server, *arguments, token=None, **fields):
    return server.call_rpc("SendMessage", build_send_params(*arguments, **fields), token=token)["result"]["task"]


@pytest.mark.parametrize("streaming", [False, True])
async def test_sdk_client_reads_card_and_calls_skill(server, streaming):
    async with httpx.AsyncClient(headers={"authorization": f"Bearer {server.local_token}"}) as http:
        client = await create_client(server.url, ClientConfig(httpx_client=http, streaming=streaming))
        request = ParseDict({"message": build_send_params("add", {"a": 1, "b": 2})["message"]}, SendMessageRequest())
        events = [event async for event in client.send_message(request)]
    if streaming:
        _, progress, result, end = events
        assert progress.status_update.status.message.parts[0].text == "adding"
        artifact, state = result.artifact_update.artifact, end.status_update.status.state
    else:
        artifact, state = events[0].task.artifacts[0], events[0].task.status.state
    assert (MessageToDict(artifact.parts[0].data), state) == (3, TaskState.TASK_STATE_COMPLETED)


def test_skill_is_resolved_by_media_type_or_schema(server):
    mode = agent.card().skills[1].input_modes[0]
    media_type_response = server.call_rpc(
        "SendMessage", build_send_params("", None, metadata=None, parts=[{"data": {}, "mediaType": mode}])
    )
    assert media_type_response["error"]["data"][1]["fieldViolations"] == [
        {"field": "seconds", "description": "Field required"}
    ]
    assert send_message(server, "", {"a": 1, "b": 2}, metadata=None)["artifacts"][0]["parts"][0]["data"] == 3


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("{", -32700),
        ('{"jsonrpc":"2.0","id":NaN}', -32700),
        ("[" * 20, -32700),
        ([], -32600),
        ({"id": 1, "method": "GetTask"}, -32600),
        ({"jsonrpc": "2.0", "id": 1, "method": "Nope"}, -32601),
        ({"jsonrpc": "2.0", "id": 1, "method": "GetTask", "params": {}}, -32602),
        ({"jsonrpc": "2.0", "id": 1, "method": "GetTask", "params": {"id": "x", "historyLength": -1}}, -32602),
        ({"jsonrpc": "2.0", "id": 1, "method": "ListTasks", "params": {"status": "DONE"}}, -32602),
        ({"jsonrpc": "2.0", "id": 1, "method": "ListTasks", "params": {"pageToken": "x"}}, -32602),
        (
            {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": build_send_params("add", 1, parts=[{}])},
            -32602,
        ),
        (
            {
                "jsonrpc": "2.0",
                "id": 1,
                "method": "SendMessage",
                "params": build_send_params("add", 1, parts=[{"raw": "!!!"}]),
            },
            -32602,
        ),
        (
            {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": build_send_params("add", {}, taskId="x")},
            -32001,
        ),
        ({"jsonrpc": "2.0", "id": 1, "method": "SubscribeToTask", "params": {"id": "x"}}, -32001),
    ],
    ids=lambda value: str(value)[:40] if isinstance(value, str | int) else "",
)
def test_invalid_requests_return_specified_error_codes(server, body, code):
    assert server.post(body).json()["error"]["code"] == code


arbitrary_values = st.recursive(
    st.none() | st.integers() | st.text(max_size=5) | st.sampled_from(["ROLE_USER", "add", "TASK_STATE_WORKING"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["id", "data", "text", "skillId", "key", "urn:depute:delegation:v1"]), inner)
    ),
    max_leaves=6,
)


@given(field=st.sampled_from(["messageId", "role", "parts", "taskId", "contextId", "metadata"]), value=arbitrary_values)
def test_malformed_message_never_causes_internal_error(server, field, value):
    response = server.call_rpc("SendMessage", build_send_params("add", {"a": 1, "b": 2}, **{field: value}))
    assert "result" in response or response["error"]["code"] in (-32602, -32001, -32005)


def test_version_header_is_validated(server):
    assert server.call_rpc("ListTasks", {}, headers={"a2a-version": "7.0"})["error"]["code"] == -32009
    assert "result" in server.call_rpc("ListTasks", {}, headers={"a2a-version": "1.0.1"})


def test_oversized_request_is_rejected(server):
    assert server.post(b" " * 100_001).status_code == 413


def test_token_is_required_except_for_card_and_health_check(server, tmp_path):
    body = {"jsonrpc": "2.0", "id": 1, "method": "ListTasks"}
    assert HTTP.post(server.url, json=body).headers["www-authenticate"] == "Bearer"
    for token in ("nonsense", server.issue_token("ada", lifetime=-1), Issuer(tmp_path).issue_token("ada")):
        assert server.post(body, token=token).status_code == 401
    assert HTTP.get(server.url + CARD_PATH).is_success and HTTP.get(f"{server.url}/healthz").is_success


def test_anonymous_callers_share_one_identity(tmp_path):
    with serve_agent(agent, tmp_path, anonymous=True) as server:
        anonymous_headers = {"authorization": ""}
        task = server.call_rpc("SendMessage", build_send_params("add", {"a": 1, "b": 2}), headers=anonymous_headers)[
            "result"
        ]["task"]
        send_message(server, "add", {"a": 1, "b": 2})
        assert [
            listed_task["id"]
            for listed_task in server.call_rpc("ListTasks", {}, headers=anonymous_headers)["result"]["tasks"]
        ] == [task["id"]]


def test_other_callers_task_is_not_found(server):
    task = send_message(server, "order", {}, token=server.issue_token("ada"))
    bob_token = server.issue_token("bob")
    for method in ("GetTask", "CancelTask", "SubscribeToTask"):
        assert server.call_rpc(method, {"id": task["id"]}, token=bob_token)["error"]["code"] == -32001
    assert (
        server.call_rpc("SendMessage", build_send_params("", "large", taskId=task["id"]), token=bob_token)["error"][
            "code"
        ]
        == -32001
    )
    assert server.call_rpc("ListTasks", {}, token=bob_token)["result"] == {
        "tasks": [],
        "nextPageToken": "",
        "pageSize": 50,
        "totalSize": 0,
    }
    for token in (server.issue_token("ada"), server.issue_token("eve", approver=True)):
        assert server.call_rpc("GetTask", {"id": task["id"]}, token=token)["result"]["id"] == task["id"]


def test_list_tasks_paginates_newest_first(server):
    token = server.issue_token("lister")
    tasks = [send_message(server, "add", {"a": n, "b": 0}, token=token, contextId=f"c{n % 2}") for n in range(4)]
    tasks.append(send_message(server, "order", {}, token=token))
    ids = [task["id"] for task in reversed(tasks)]

    def list_tasks(**params):
        page = server.call_rpc("ListTasks", params, token=token)["result"]
        return [task["id"] for task in page["tasks"]], page["totalSize"], page["nextPageToken"]

    *first, next_page = list_tasks(pageSize=3)
    assert first == [ids[:3], 5]
    assert list_tasks(pageSize=3, pageToken=next_page) == (ids[3:], 5, "")
    assert list_tasks(status="TASK_STATE_INPUT_REQUIRED") == (ids[:1], 1, "")
    assert list_tasks(contextId="c1") == ([ids[1], ids[3]], 2, "")
    assert list_tasks(statusTimestampAfter=tasks[3]["status"]["timestamp"]) == (ids[:2], 2, "")
    for include in (False, True):
        page = server.call_rpc("ListTasks", {"includeArtifacts": include}, token=token)["result"]
        assert ("artifacts" in page["tasks"][1]) is include


def test_answer_resumes_task_and_is_appended_to_history(server):
    task = send_message(server, "order", {})
    answer = {"parts": [{"text": "large"}], "taskId": task["id"]}
    assert (
        server.call_rpc("SendMessage", build_send_params("", None, **answer, contextId="other"))["error"]["code"]
        == -32602
    )
    assert send_message(server, "", None, **answer)["artifacts"][0]["parts"] == [{"text": "large"}]
    assert server.call_rpc("SendMessage", build_send_params("", None, **answer))["error"]["code"] == -32004
    history = server.call_rpc("GetTask", {"id": task["id"], "historyLength": 2})["result"]["history"]
    assert [message["parts"][0]["text"] for message in history] == ["Which size?", "large"]
    assert "history" not in server.call_rpc("GetTask", {"id": task["id"], "historyLength": 0})["result"]


@pytest.mark.parametrize(("skill", "arguments"), [("sleep", {"seconds": 60}), ("order", {})])
def test_task_can_be_canceled_only_once(server, skill, arguments):
    target = {"id": send_message(server, skill, arguments, configuration=RETURN_IMMEDIATELY)["id"]}
    for method in ("CancelTask", "GetTask"):
        assert server.call_rpc(method, target)["result"]["status"]["state"] == "TASK_STATE_CANCELED"
    assert server.call_rpc("CancelTask", target)["error"]["code"] == -32002
    assert server.call_rpc("SubscribeToTask", target)["error"]["code"] == -32004


@pytest.mark.parametrize(
    ("headers", "url"),
    [
        ({"host": "agents.example:9000"}, "http://agents.example:9000"),
        ({"host": "0.0.0.0:9000"}, "http://127.0.0.1:9000"),
        (
            {"x-forwarded-proto": "https", "x-forwarded-host": "team.example", "x-forwarded-prefix": "/team/a/"},
            "https://team.example/team/a",
        ),
    ],
)
def test_card_url_is_derived_from_request_headers(server, headers, url):
    card = HTTP.get(server.url + CARD_PATH, headers=headers).json()
    assert {interface["url"] for interface in card["supportedInterfaces"]} == {url}


def test_card_supports_etag_caching(server):
    etag = HTTP.get(server.url + CARD_PATH).headers["etag"]
    assert HTTP.get(server.url + CARD_PATH, headers={"if-none-match": etag}).status_code == 304


def test_tasks_and_keys_survive_restart(tmp_path):
    with serve_agent(agent, tmp_path) as server:
        token = server.issue_token("ada")
        task = send_message(server, "add", {"a": 1, "b": 2}, token=token)
    with serve_agent(agent, tmp_path) as server:
        assert server.call_rpc("GetTask", {"id": task["id"], "historyLength": 0}, token=token)["result"] == task


@pytest.mark.sqlite_only
def test_newer_store_format_is_rejected(tmp_path):
    (tmp_path / "lab").mkdir()
    sqlite3.connect(tmp_path / "lab/tasks.db").execute("PRAGMA user_version = 99").connection.close()
    with pytest.raises(SetupError, match="format 99"), serve_agent(agent, tmp_path):
        pass
