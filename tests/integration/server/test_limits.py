"""Input over a limit is rejected with an error that names the limit, and input below it is served."""

import asyncio
import itertools
import json
import resource
import socket
from contextlib import contextmanager
from decimal import Decimal
from typing import Annotated
from urllib.parse import urlsplit

import grpc
import pytest
from a2a import types
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, TypeAdapter
from starlette.responses import Response, StreamingResponse

from depute import Network, SyncNetwork, TaskFailed
from depute.protocol.card_reader import UnusableCard, parse_card
from depute.protocol.errors import InvalidAgentResponse, InvalidParams, RateLimited, TooLarge
from depute.protocol.json_limits import MAX_DATA_NESTING, check_json_limits
from depute.protocol.protobuf import SERVICE, decode_message, from_message, to_message
from depute.protocol.tools import extract_tools
from depute.server.rate_limiter import RateLimiter
from depute.settings import Settings
from depute.skills.schema import InputParser, SchemaChecker
from depute.transport.limits import Limits
from support.agents.limited_agent import agent
from support.external_agents import build_artifact_update, build_status_update, build_task, run_fake_agent
from support.fixtures import create_network_fixture
from support.messages import build_send_params
from support.paths import ROOT
from support.ports import reserve_port
from support.processes import run_server_process
from support.servers import HTTP, Server
from support.waiting import wait_until

MB = 1024 * 1024
MESSAGE_ARGUMENTS = {"message": "go"}


def build_nested_object(levels):
    return {"a": build_nested_object(levels - 1)} if levels else 1


def limit_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (512 * MB, 512 * MB))


@contextmanager
def run_memory_limited_server(data_directory):
    """Run a server process whose data segment is limited to 512 MB."""
    port, grpc_port = reserve_port(), reserve_port()
    command = (
        "serve",
        ROOT / "tests/support/agents/limited_agent.py",
        "--data",
        data_directory,
        "--grpc-port",
        grpc_port,
    )
    with run_server_process(*command, port=port, preexec_fn=limit_memory, env={"OPENBLAS_NUM_THREADS": "1"}):
        server = Server(f"http://127.0.0.1:{port}", data_directory, "lab")
        server.grpc = f"127.0.0.1:{grpc_port}"
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_memory_limited_server(tmp_path_factory.mktemp("data")) as server:
        yield server


@pytest.fixture
def fresh_server(tmp_path):
    """A server per test, for large accepted requests whose tasks stay in memory."""
    with run_memory_limited_server(tmp_path) as server:
        yield server


def is_serving(server):
    response = server.call_rpc("SendMessage", build_send_params("count", {"text": "abc"}))
    return response["result"]["task"]["artifacts"][0]["parts"][0]["data"] == 3


def build_params_json(parts, skill="count", role="ROLE_USER"):
    return f'{{"message":{{"messageId":"m","role":"{role}","metadata":{{"skillId":"{skill}"}},"parts":[{parts}]}}}}'


def post_message(server, binding, params, path=""):
    if binding == "rest":
        return server.post(params, path=f"{path}/message:send")
    method, version = {"rpc": ("SendMessage", "1.0"), "legacy": ("message/send", "0.3")}[binding]
    body = f'{{"jsonrpc":"2.0","id":1,"method":"{method}","params":{params}}}'
    return server.post(body, path=path, headers={"a2a-version": version})


def repeat_json_item(item, times):
    return f"{item}," * (times - 1) + item


def build_data_params(field, value):
    return build_params_json(f'{{"data":{{"{field}":{value}}}}}')


REJECTED_REQUESTS = {
    "size": (lambda: build_data_params("text", f'"{"a" * 32 * MB}"'), "limit of 33554432 bytes"),
    "empty lists": (
        lambda: build_data_params("words", f"[{repeat_json_item('[]', 10 * MB)}]"),
        "limit of 1000000 values",
    ),
    "short strings": (
        lambda: build_data_params("words", "[" + repeat_json_item('","', 7 * MB) + "]"),
        "limit of 1000000 values",
    ),
    "tiny parts": (lambda: build_params_json(repeat_json_item('{"text":""}', 2 * MB)), "limit of 1000000 values"),
    "parts": (lambda: build_params_json(repeat_json_item('{"text":""}', 400_000)), "limit of 10000 parts"),
    "brackets": (lambda: "[" * 31 * MB, "limit of 32 levels"),
    "nesting": (
        lambda: build_data_params("words", json.dumps(build_nested_object(MAX_DATA_NESTING))),
        "limit of 32 levels",
    ),
    "digits": (lambda: build_data_params("words", "1" * 31 * MB), "number out of range"),
    "infinity": (lambda: build_data_params("words", "1e999"), "too large for a double"),
    "long infinity": (lambda: build_data_params("words", "9" * 300 + "E+99"), "too large for a double"),
    "wrong items": (lambda: build_data_params("words", f"[{repeat_json_item('1', 990_000)}]"), "words[0]"),
    "unreadable items": (lambda: build_data_params("ids", "[" + repeat_json_item('"x"', 990_000) + "]"), "ids[0]"),
    "wrong fields": (lambda: f'{{"message":{{"extensions":[{repeat_json_item("1", 990_000)}]}}}}', "extensions[0]"),
    "long name": (lambda: build_params_json('{"data":{}}', skill="ab" * 15 * MB), "There is no skill"),
}


@pytest.mark.parametrize(
    ("case", "binding"),
    [
        *itertools.product(REJECTED_REQUESTS, ["rpc"]),
        *itertools.product(["size", "empty lists", "parts", "nesting"], ["rest", "legacy"]),
    ],
)
def test_memory_limited_server_rejects_with_cause_and_keeps_serving(server, case, binding):
    build_payload, expected_message = REJECTED_REQUESTS[case]
    response = post_message(server, binding, build_payload())
    assert expected_message in response.json()["error"]["message"]
    assert response.status_code < 500 and len(response.content) < 100_000
    assert is_serving(server)


@pytest.mark.parametrize(
    "parts",
    [
        pytest.param(
            lambda: repeat_json_item(json.dumps({"text": f'{{"words":[{repeat_json_item("[]", 300_000)}]}}'}), 30),
            id="JSON",
        ),
        pytest.param(lambda: json.dumps({"text": "ids=1 " * MB}), id="pairs"),
    ],
)
def test_text_parts_cannot_bypass_limits(fresh_server, parts):
    assert (
        "INPUT_REQUIRED"
        in post_message(fresh_server, "rpc", build_params_json(parts())).json()["result"]["task"]["status"]["state"]
    )


@pytest.mark.parametrize(
    ("arguments", "size"),
    [({"text": '[{\\",' * 4 * MB}, 20 * MB), ({"words": ["w"] * 990_000}, 990_000)],
    ids=["text", "list"],
)
def test_large_request_below_limits_is_served(fresh_server, arguments, size):
    response = post_message(fresh_server, "rest", json.dumps(build_send_params("count", arguments)))
    assert response.json()["task"]["artifacts"][0]["parts"][0]["data"] == size


def call_grpc(server, operation, raw, **headers):
    headers |= {"authorization": f"Bearer {server.local_token}", "a2a-version": "1.0"}
    with grpc.insecure_channel(server.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        return channel.unary_unary(f"/{SERVICE.full_name}/{operation}")(raw, metadata=list(headers.items()), timeout=60)


def serialize_request(params):
    return to_message(params, types.SendMessageRequest).SerializeToString()


def serialize_empty_parts(times):
    """Repeat the serialized `message` field, whose occurrences protobuf merges into `times` parts."""
    return serialize_request({"message": {"parts": [{}] * 1000}}) * (times // 1000)


@pytest.mark.parametrize(
    ("build_payload", "expected_message"),
    [
        (lambda: serialize_empty_parts(17 * MB), "larger than max"),
        (lambda: serialize_empty_parts(15 * MB), "limit of 1000000 values"),
        (lambda: serialize_empty_parts(11_000), "limit of 10000 parts"),
        (
            lambda: serialize_request(build_send_params("echo", build_nested_object(MAX_DATA_NESTING + 1))),
            "limit of 32 levels",
        ),
        (lambda: serialize_request(build_send_params("echo", build_nested_object(40))), "nested too deeply"),
        (lambda: b"\xff" * 3 * MB, "not a valid SendMessageRequest"),
    ],
)
def test_grpc_enforces_same_limits(server, build_payload, expected_message):
    with pytest.raises(grpc.RpcError, match=expected_message):
        call_grpc(server, "SendMessage", build_payload())
    assert is_serving(server)


def test_grpc_limits_metadata_size(server):
    assert call_grpc(server, "GetExtendedAgentCard", b"", extra="a" * 50_000)
    with pytest.raises(grpc.RpcError, match="metadata size"):
        call_grpc(server, "GetExtendedAgentCard", b"", extra="a" * 70_000)


def test_request_at_max_nesting_round_trips_over_grpc(server):
    arguments = {"value": build_nested_object(MAX_DATA_NESTING - 1)}
    params = build_send_params("echo", arguments, contextId="deep")
    params["message"]["metadata"]["more"] = build_nested_object(MAX_DATA_NESTING + 1)
    assert "result" in server.call_rpc("SendMessage", params)
    list_request = types.ListTasksRequest(
        context_id="deep", include_artifacts=True, history_length=5
    ).SerializeToString()
    [stored] = from_message(types.ListTasksResponse.FromString(call_grpc(server, "ListTasks", list_request)))["tasks"]
    assert stored["history"][0]["parts"][0]["data"] == stored["artifacts"][0]["parts"][0]["data"] == arguments


def test_result_over_max_nesting_fails_task(server):
    with SyncNetwork(server.url, token=server.local_token) as network:
        assert json.dumps(network.call("lab.nest", {"levels": 128})) == "[" * 128 + "]" * 128
        with pytest.raises(TaskFailed):
            network.call("lab.nest", {"levels": 198})


@pytest.mark.parametrize(
    "head",
    [
        b"GET /healthz HTTP/1.1\r\nx: " + b"a" * 66_000 + b"\r\n\r\n",
        b"GET /healthz HTTP/1.1\r\nx: " + b"a" * 66_000,
        b"GET /" + b"a" * 66_000,
        b"GET /healthz HTTP/1.1\r\n" + b"x: a\r\n" * 12_000,
    ],
    ids=["whole", "endless header", "endless URL", "endless headers"],
)
def test_oversized_request_head_is_rejected(server, head):
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=30) as connection:
        connection.sendall(head)
        assert connection.recv(4096).startswith(b"HTTP/1.1 431 ")
    assert HTTP.get(f"{server.url}/healthz", headers={"x": "a" * 60_000}).status_code == 200


JSON = st.recursive(
    st.none() | st.integers(-9, 9) | st.text('"\\[]{},a'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('"\\[,'), inner),
    max_leaves=10,
)


def measure_count_and_depth(value):
    if not isinstance(value, dict | list):
        return 0, 0
    inner = [measure_count_and_depth(child) for child in (value.values() if isinstance(value, dict) else value)]
    return max(len(inner), 1) + sum(count for count, _ in inner), 1 + max((depth for _, depth in inner), default=0)


@given(st.lists(JSON, max_size=3), st.sampled_from([0, 262_140]))
def test_json_value_count_and_depth_are_exact_for_any_string_content(values, padding):
    values = ["," * padding, *values]
    text, (count, depth) = json.dumps(values).encode(), measure_count_and_depth(values)
    check_json_limits(text, count, depth)
    for limits in ((count - 1, depth), (count, depth - 1)):
        with pytest.raises(TooLarge):
            check_json_limits(text, *limits)


@given(JSON)
def test_protobuf_field_limit_accepts_valid_messages(value):
    raw = serialize_request(build_send_params("echo", {"value": value, "text": "a" * 50_000}))
    assert decode_message(raw, types.SendMessageRequest, 20_000)["message"]["parts"][0]["data"]["value"] == value


# RateLimiter


def test_rate_limiter_allows_one_second_burst_per_caller():
    now = [0.0]
    rate_limiter = RateLimiter(10, lambda: now[0])
    for now[0], allowed_count in ((0, 10), (0.35, 3), (100, 10)):
        for _ in range(allowed_count):
            rate_limiter.consume_token("ada")
        with pytest.raises(RateLimited):
            rate_limiter.consume_token("ada")
        rate_limiter.consume_token("bob")


rate_limited_server = create_network_fixture([agent], max_rate=1, max_request_bytes=10_000, card_refresh=0.1)


def exhaust_rate_limit(rate_limited_server, token=None):
    def rejection():
        response = rate_limited_server.post(
            build_send_params("count", {}), path="/agents/lab/message:send", token=token
        )
        return response if response.status_code == 429 else None

    return wait_until(rejection)


def test_gateway_enforces_size_and_rate_limits(rate_limited_server):
    assert (
        post_message(
            rate_limited_server, "rpc", build_data_params("text", f'"{"a" * 10_000}"'), "/agents/lab"
        ).status_code
        == 413
    )
    assert exhaust_rate_limit(rate_limited_server).headers["retry-after"] == "1"
    assert (
        rate_limited_server.post(
            build_send_params("count", {}),
            path="/agents/lab/message:send",
            token=rate_limited_server.issue_token("bob"),
        ).status_code
        == 200
    )


@pytest.mark.anyio
async def test_client_retries_on_rate_limit_and_open_tasks_are_exempt(rate_limited_server):
    exhaust_rate_limit(rate_limited_server)
    async with rate_limited_server.create_network() as network:
        first, second = [await network.start("lab.order") for _ in range(2)]
    async with rate_limited_server.create_network(limits=Limits(patience=0)) as network_without_retries:
        first, second = [await network_without_retries.attach(handle.task.id) for handle in (first, second)]
        exhaust_rate_limit(rate_limited_server)
        await first.approve()
        async for _ in first.stream():
            pass
        await first.answer("large")
        assert await first.wait() == "large"
        await second.cancel()
        assert second.task.status.state.label == "canceled"


# External agents


def generate_unbounded_body(first_chunk, build_payload):
    async def body():
        yield first_chunk
        for number in itertools.count():
            yield build_payload(number)
            await asyncio.sleep(0)

    return body()


def format_sse_event(result):
    return f"data: {json.dumps({'jsonrpc': '2.0', 'id': 1, 'result': result})}\n\n"


def build_numbered_artifact_update(number):
    return {
        "artifactUpdate": build_artifact_update("a")["artifactUpdate"]
        | {"artifact": {"artifactId": str(number), "parts": [{"text": ""}]}}
    }


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("build_payload", "expected_message"),
    [
        (lambda _: format_sse_event(build_artifact_update("a" * 1000)), "100000 bytes"),
        (lambda _: format_sse_event(build_artifact_update("")), "100000 bytes"),
        (lambda number: format_sse_event(build_numbered_artifact_update(number)), "100000 bytes"),
        (lambda _: format_sse_event(build_status_update("WORKING")), "1000 updates"),
        (lambda _: "data: " + "a" * 1000, "100000 bytes"),
        (lambda _: "event: ping\n\n" * 100, "100000 bytes"),
        (lambda _: format_sse_event([[]] * 5000), "1000 values"),
    ],
    ids=["chunks", "empty chunks", "artifacts", "statuses", "one event", "pings", "values"],
)
async def test_unbounded_stream_is_aborted(build_payload, expected_message):
    with run_fake_agent(capabilities={"streaming": True}) as peer:
        stream = StreamingResponse(
            generate_unbounded_body(format_sse_event({"task": build_task("WORKING")}), build_payload),
            media_type="text/event-stream",
        )
        peer.script |= {"SendStreamingMessage": stream, "GetTask": build_task("WORKING")}
        async with Network(peer.url, limits=Limits(reply_bytes=100_000, reply_values=1000, updates=1000)) as network:
            with pytest.raises(InvalidAgentResponse, match=expected_message):
                await network.call("do", MESSAGE_ARGUMENTS)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        (lambda _: StreamingResponse(generate_unbounded_body("{", lambda _: " ")), "has not ended"),
        (lambda _: Response("[" * 199 + "]" * 199), "144 levels"),
    ],
    ids=["trickle", "nesting"],
)
async def test_unbounded_or_deeply_nested_response_is_rejected(response, expected_message):
    with run_fake_agent() as peer:
        peer.script["SendMessage"] = response
        async with Network(peer.url, limits=Limits(transfer=1)) as network:
            with pytest.raises(InvalidAgentResponse, match=expected_message):
                await network.call("do", MESSAGE_ARGUMENTS)


def build_card_with_schema(schema):
    return {"name": "peer", "skills": [{"id": "do", "inputSchema": {"type": "object", **schema}}]}


def build_reference_chain(levels, times=2):
    steps = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"} for _ in range(times)]} for n in range(levels)}
    return {"$ref": "#/$defs/0", "$defs": steps | {str(levels): {"required": ["a"]}}}


@pytest.mark.parametrize(
    ("card", "expected_message"),
    [
        (build_card_with_schema(build_reference_chain(40)), "references inlined"),
        (build_card_with_schema(build_reference_chain(1001, times=1)), "1000 references"),
        (build_card_with_schema({"default": build_nested_object(70)}), "64 levels"),
        (build_card_with_schema({"enum": [0] * 200_000}), "200000 values"),
        ({"name": "peer", "skills": ["a"] * 2001}, "2000 skills"),
    ],
    ids=["blow-up", "references", "nesting", "values", "skills"],
)
def test_card_over_complexity_limits_is_rejected(card, expected_message):
    with pytest.raises(UnusableCard, match=expected_message):
        parse_card(card)


@pytest.mark.parametrize(
    ("pattern", "is_kept"),
    [("^(a+)+$", True), ("^[A-Z]{3}$", True), ("^((?=a*b)a)*c", False), (r"^(a+)+\1$", False), ("(a{999}){99}", False)],
)
def test_only_linear_time_patterns_are_evaluated(pattern, is_kept):
    [tool] = extract_tools(
        parse_card(build_card_with_schema({"properties": {"pattern": {"type": "string", "pattern": pattern}}}))
    )
    assert SchemaChecker(tool.input_schema).accepts({"pattern": "a" * 1_000_000 + "b"}) is not is_kept
    assert pattern in " ".join(tool.input_schema["properties"]["pattern"].values())


@pytest.mark.parametrize("union", ["anyOf", "oneOf", "allOf"])
def test_recursive_schema_validation_avoids_exponential_backtracking(union):
    branch = {"type": "object", "properties": {"a": {"$ref": "#"}}}
    assert len(SchemaChecker({union: [branch] * 4}).find_violations(build_nested_object(27))) == 1


def test_card_refresh_cannot_redirect_calls_to_other_origin(rate_limited_server, caplog):
    with run_fake_agent() as peer, run_fake_agent() as private, SyncNetwork(data=rate_limited_server.data) as network:
        peer.script["SendMessage"] = {"task": build_task("COMPLETED", "theirs")}
        network.register(peer.url)
        peer.card = private.card
        wait_until(lambda: "register the agent again" in caplog.text)
        assert network.call("peer.do", MESSAGE_ARGUMENTS) == "theirs"
        assert private.requests == []
        network.unregister("peer")


def test_docs_list_every_configurable_limit():
    page = (ROOT / "docs/reference/limits.md").read_text()
    options = [f"`--{name.replace('_', '-')}`" for name in Settings.model_fields if name.startswith("max_")]
    assert [
        name for name in [*options, *(f"`{limit_name}`" for limit_name in Limits.__slots__)] if name not in page
    ] == []


class Line(BaseModel):
    price: Annotated[Decimal, AfterValidator(abs)]
    lines: list[Line] = []


def test_large_arguments_are_parsed_normally_and_report_first_error_only():
    parser = InputParser(TypeAdapter(Line))
    parsed = parser.parse({"price": "-1", "lines": [{"price": "-2.5"}] * 20_000}, "Bad")
    assert parsed == Line(price=1, lines=[Line(price="2.5")] * 20_000)
    with pytest.raises(InvalidParams) as rejection:
        parser.parse({"price": "1", "lines": [{"price": "x"}] * 20_000}, "Bad")
    assert list(rejection.value.violations) == ["lines[0].price"]
