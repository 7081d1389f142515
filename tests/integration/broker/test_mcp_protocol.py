"""Invalid tools, errors and tasks of an MCP server, against a scripted one."""

import json
import threading

import pytest
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse

from depute import DeputeError, NeedsPerson, OutcomeUnknown, SyncNetwork, TaskFailed
from support.fake_mcp import build_rpc_error, build_text_result, run_fake_mcp_server
from support.fixtures import create_network_fixture
from support.servers import HTTP
from support.waiting import wait_until

OBJECT = {"type": "object"}
TIMES = {"createdAt": "2026-01-01T00:00:00Z", "lastUpdatedAt": "2026-01-01T00:00:00Z"}
CONSENT_URL = "https://consent.example/start?a=1&b=<2>"
URL_REQUIRED = build_rpc_error(
    -32042, data={"elicitations": [{"mode": "url", "url": CONSENT_URL, "message": "Connect your account"}]}
)

server = create_network_fixture([])


@pytest.fixture(scope="module")
def network(server):
    with SyncNetwork(data=server.data) as network:
        yield network


@pytest.fixture(scope="module")
def fake_servers(network):
    with run_fake_mcp_server() as legacy, run_fake_mcp_server(is_modern=True) as modern:
        legacy.tools.append({"name": "job", "inputSchema": OBJECT, "execution": {"taskSupport": "required"}})
        modern.tools.append({"name": "job", "inputSchema": OBJECT})
        servers = {"legacy": legacy, "modern": modern}
        for name, mcp in servers.items():
            mcp.name = network.register(mcp.url, mcp=True, name=name).name
        yield servers


@pytest.fixture(params=["legacy", "modern"])
def mcp(request, fake_servers):
    (mcp := fake_servers[request.param]).messages.clear()
    return mcp


def build_task(status, **fields):
    return {"taskId": "t1", "status": status, "pollInterval": 1, "pollIntervalMs": 1, **TIMES, **fields}


def script_task(mcp, *states):
    """Make the tool create a task. Each poll gets the next of `states`, and the last one repeats."""
    task, remaining = build_task("working"), list(states)
    mcp.handlers["tools/call"] = task | {"resultType": "task"} if mcp.is_modern else {"task": task}
    mcp.handlers["tasks/get"] = lambda _: remaining.pop(0) if len(remaining) > 1 else remaining[0]


def send_mcp_request(server, method, **params):
    headers = {"authorization": f"Bearer {server.local_token}", "accept": "application/json, text/event-stream"}
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return HTTP.post(f"{server.url}/mcp", json=body, headers=headers).text


def test_only_form_elicitation_is_declared(network, mcp):
    mcp.handlers["tools/call"] = build_text_result("done")
    assert network.call(f"{mcp.name}.run") == "done"
    [call] = mcp.list_params("tools/call")
    if mcp.is_modern:
        capabilities = call["_meta"]["io.modelcontextprotocol/clientCapabilities"]
    else:
        capabilities = mcp.list_params("initialize")[0]["capabilities"]
    assert capabilities["elicitation"] == {"form": {}}
    assert "task" not in call


@pytest.mark.parametrize("is_modern", [False, True])
def test_invalid_tools_are_repaired_or_skipped_with_a_reason(server, network, is_modern):
    nested = OBJECT
    for _ in range(40):
        nested = OBJECT | {"properties": {"child": nested}}
    with run_fake_mcp_server(is_modern=is_modern) as mcp:
        mcp.tools += [
            {"name": "untyped", "inputSchema": {"properties": {"query": {"type": "string"}}, "required": ["query"]}},
            {"name": "bare"},
            {"name": "fields", "inputSchema": OBJECT, "annotations": {"readOnlyHint": "maybe"}, "description": 3},
            {"name": "scalar", "inputSchema": {"type": "string"}},
            {"name": "deep", "inputSchema": nested},
            {"name": "pattern", "inputSchema": OBJECT | {"properties": {"a": {"pattern": "("}, "b": {"type": "int"}}}},
            {"name": "output", "inputSchema": OBJECT, "outputSchema": OBJECT | {"properties": {"a": {"$ref": "#/x"}}}},
            {"name": "output_type", "inputSchema": OBJECT, "outputSchema": {"type": "int"}},
            {"inputSchema": OBJECT},
            None,
        ]
        registration = network.register(mcp.url, mcp=True, name="mixed", trust_annotations=True)
        assert registration.skills == ["run", "untyped", "bare", "fields", "pattern", "output", "output_type"]
        warnings = "\n".join(registration.warnings)
        for expected in ("'untyped' has no", "'annotations'", "'scalar' was skipped", "'deep' was skipped", "index 9"):
            assert expected in warnings
        assert network.tool("mixed.fields").effect == "consequential"
        assert network.tool("mixed.untyped").input_schema["required"] == ["query"]
        assert [network.call(f"mixed.{skill}", {"query": "a"}) for skill in registration.skills] == ["done"] * 7
        assert "mixed__output_type" in send_mcp_request(server, "tools/list")
        network.unregister("mixed")

        mcp.tools = [{"name": "scalar", "inputSchema": {"type": "string"}}]
        with pytest.raises(DeputeError, match=r"no tools.*'scalar' was skipped.*inputSchema\.type"):
            network.register(mcp.url, mcp=True)


def test_result_that_violates_its_schema_passes_through_the_mcp_endpoint(server, network):
    with run_fake_mcp_server() as mcp:
        mcp.tools[0] |= {"outputSchema": OBJECT, "annotations": {"readOnlyHint": True}}
        network.register(mcp.url, mcp=True, name="untidy", trust_annotations=True)
        assert '"text":"done"' in send_mcp_request(server, "tools/call", name="untidy__run")


def test_required_url_is_shown_in_a_plain_failure(network, mcp):
    mcp.handlers["tools/call"] = URL_REQUIRED
    with pytest.raises(TaskFailed, match="Connect your account") as failure:
        network.call(f"{mcp.name}.run")
    assert CONSENT_URL in str(failure.value)


@pytest.mark.parametrize("mcp", ["legacy"], indirect=True)
@pytest.mark.parametrize(
    ("response", "expected_error"),
    [
        *((build_rpc_error(code), TaskFailed) for code in (-32601, -32602, -32020, -32021, -32022, -32042)),
        *((Response(status_code=status_code), TaskFailed) for status_code in (401, 403, 413, 429)),
        *((build_rpc_error(code), OutcomeUnknown) for code in (-32700, -32600, -32603, -32000, 1)),
        (Response(status_code=502), OutcomeUnknown),
        (Response(status_code=202), OutcomeUnknown),
        (PlainTextResponse("done"), OutcomeUnknown),
        (JSONResponse("done"), OutcomeUnknown),
    ],
)
def test_outcome_is_unknown_unless_the_response_proves_a_rejection(network, mcp, response, expected_error):
    mcp.handlers["tools/call"] = response
    with pytest.raises(expected_error):
        network.call(f"{mcp.name}.run")
    assert len(mcp.list_params("tools/call")) == 1


def test_task_is_polled_across_a_server_error(network, mcp):
    result = build_text_result("report")
    script_task(mcp, Response(status_code=503), build_task("working"), build_task("completed", result=result))
    mcp.handlers["tasks/result"] = result
    assert network.call(f"{mcp.name}.job") == "report"
    assert ("task" in mcp.list_params("tools/call")[0]) == (not mcp.is_modern)
    assert mcp.list_params("tasks/cancel") == []


def test_task_reports_its_status_and_is_canceled(network, mcp):
    script_task(mcp, build_task("working", statusMessage="Step 1"))
    handle = network.start(f"{mcp.name}.job")
    assert any(update.text == "Step 1" for update in handle.stream())
    handle.cancel()
    wait_until(lambda: [params["taskId"] for params in mcp.list_params("tasks/cancel")] == ["t1"])


@pytest.mark.parametrize("mcp", ["legacy"], indirect=True)
def test_task_is_canceled_if_its_id_arrives_after_the_cancellation(network, mcp):
    is_released = threading.Event()

    def stream_task(request_id):
        is_released.wait(30)
        yield json.dumps({"jsonrpc": "2.0", "id": request_id, "result": {"task": build_task("working")}})

    script_task(mcp, build_task("working"))
    mcp.handlers["tools/call"] = lambda _: StreamingResponse(
        stream_task(mcp.messages[-1]["id"]), media_type="application/json"
    )
    handle = network.start(f"{mcp.name}.job")
    wait_until(lambda: mcp.list_params("tools/call"))
    (release := threading.Timer(0.2, is_released.set)).start()  # the assertion holds in either order
    handle.cancel()
    release.join()
    wait_until(lambda: [params["taskId"] for params in mcp.list_params("tasks/cancel")] == ["t1"])


@pytest.mark.parametrize(
    ("state", "expected_message"),
    [
        (build_rpc_error(-32602, "Task not found"), "Task not found"),
        (build_task("cancelled"), "canceled it"),
        (build_task("failed", statusMessage="Disk full", **build_rpc_error(-32602)), "Disk full"),
    ],
)
def test_task_without_a_result_has_an_unknown_outcome(network, mcp, state, expected_message):
    script_task(mcp, state)
    mcp.handlers["tasks/result"] = build_rpc_error(-32602)
    with pytest.raises(OutcomeUnknown, match=f"task t1.*{expected_message}"):
        network.call(f"{mcp.name}.job")


@pytest.mark.parametrize("mcp", ["modern"], indirect=True)
def test_input_request_of_a_task_is_asked_once_and_answered(network, mcp):
    schema = OBJECT | {"properties": {"color": {"type": "string"}}}
    request = {"method": "elicitation/create", "params": {"message": "Which color?", "requestedSchema": schema}}
    script_task(mcp, build_task("input_required", inputRequests={"q1": request}))
    mcp.handlers["tasks/update"] = {}
    handle = network.start(f"{mcp.name}.job")
    with pytest.raises(NeedsPerson, match="Which color"):
        handle.wait()
    wait_until(lambda: len(mcp.list_params("tasks/get")) > 2)
    handle.answer({"color": "red"})
    wait_until(lambda: mcp.list_params("tasks/update"))
    script_task(mcp, build_task("completed", result=build_text_result("painted")))
    assert handle.wait() == "painted"
    [update] = mcp.list_params("tasks/update")
    assert update["inputResponses"] == {"q1": {"action": "accept", "content": {"color": "red"}}}
    headers = [request.headers for request in mcp.http.requests]
    assert {header["mcp-name"] for header in headers if header.get("mcp-method", "").startswith("tasks/")} == {"t1"}
