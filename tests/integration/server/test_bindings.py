"""One agent on every binding, called by `Network` and by the official client."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass

import grpc
import httpx
import pytest
from a2a import types
from a2a.client import ClientCallContext, ClientConfig, ClientFactory
from a2a.client.card_resolver import parse_agent_card
from a2a.compat.v0_3 import types as old_types
from a2a.utils import errors as sdk_errors
from fastapi.responses import JSONResponse
from google.protobuf.json_format import MessageToDict, ParseDict
from starlette.applications import Starlette
from starlette.routing import Route

from depute import Agent, File, InvalidParams, Network, Runtime, SkillError, TaskFailed
from depute.auth.card_signature import JWKS_PATH, verify_card
from depute.auth.data_directory import find_local_access
from depute.errors import SetupError
from depute.protocol.card import CARD_PATH, AgentCard
from depute.protocol.delegation import DELEGATION_URI
from depute.protocol.errors import ContentTypeNotSupported, TaskNotFound, Unauthenticated
from depute.protocol.requests import SendMessageRequest
from depute.server.serving import Listener, serve_app
from support.messages import build_send_params
from support.peers import serve_with_uvicorn
from support.ports import reserve_port

agent = Agent("lab", "Does small things.")
INTERFACES = ["JSONRPC-1.0", "HTTP+JSON-1.0", "GRPC-1.0", "JSONRPC-0.3"]


@agent.skill(effect="pure")
async def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


@agent.skill(effect="pure")
async def power(n: int) -> dict[str, int]:
    """Raises two to a power, and adds one."""
    return {"value": 2**n + 1}


@agent.skill(effect="pure")
async def spell(runtime: Runtime) -> AsyncIterator[str]:
    """Streams."""
    for letter in "abc":
        yield letter
        await asyncio.sleep(0)


@agent.skill(effect="pure")
async def order(runtime: Runtime) -> str:
    """Asks."""
    return await runtime.ask_caller("Which size?")


@agent.skill(effect="pure")
async def reverse(file: File) -> File:
    """Reverses a file."""
    return File(name=file.name, media_type="application/octet-stream", content=file.content[::-1])


@agent.skill(effect="pure")
async def fail() -> None:
    """Fails."""
    raise SkillError("Out of stock.")


@dataclass
class RunningAgent:
    url: str
    token: str
    card: dict
    http: httpx.AsyncClient

    def get_card_for_interface(self, interface_name):
        interfaces = self.card["supportedInterfaces"]
        matching_interfaces = [
            interface
            for interface in interfaces
            if f"{interface['protocolBinding']}-{interface['protocolVersion']}" == interface_name
        ]
        return {key: value for key, value in self.card.items() if key != "url"} | {
            "supportedInterfaces": matching_interfaces
        }

    async def call_legacy_rpc(self, method, params):
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return await self.http.post("/", json=body, headers={"a2a-version": ""})


@pytest.fixture(scope="module")
async def server(tmp_path_factory):
    data_directory, listener = tmp_path_factory.mktemp("data"), Listener("127.0.0.1", 0)
    app = agent.app(data=data_directory, grpc_port=0, allow_hosts="127.0.0.1")
    app.router.routes.append(
        Route("/{way}.json", lambda request: JSONResponse(server.get_card_for_interface(request.path_params["way"])))
    )
    async with serve_app(app, listener):
        token = find_local_access(data_directory).token
        headers = {"authorization": f"Bearer {token}", "a2a-version": "1.0"}
        async with httpx.AsyncClient(base_url=listener.url, headers=headers, trust_env=False) as http:
            server = RunningAgent(listener.url, token, (await http.get(CARD_PATH)).json(), http)
            yield server


@pytest.fixture(params=INTERFACES)
def interface_name(request):
    return request.param


@pytest.fixture
async def network(server, interface_name):
    async with Network(f"{server.url}/{interface_name}.json", token=server.token) as network:
        yield network


async def test_results_keep_their_types(network):
    total = await network.call("add", {"a": 1, "b": 2})
    assert (total, type(total)) == (3, int)
    file = await network.call("reverse", {"file": File(name="x", content=b"\xff\xfe\0?")}, returns=File)
    assert (file.name, file.content) == ("x", b"?\0\xfe\xff")


@pytest.mark.parametrize("binding_name", ["JSONRPC-1.0", "HTTP+JSON-1.0", "GRPC-1.0"])  # 0.3 types only file parts
async def test_unsupported_media_type_is_rejected(server, binding_name):
    part = {"data": {"a": 1, "b": 2}, "mediaType": "application/x-unknown"}
    async with Network(f"{server.url}/{binding_name}.json", token=server.token) as network:
        client = await (await network.get_directory()).find_agent("lab")
        with pytest.raises(ContentTypeNotSupported, match="application/x-unknown"):
            await client.send_message(SendMessageRequest.model_validate(build_send_params("add", None, parts=[part])))


async def test_get_of_the_base_url_returns_the_card(server):
    assert (await server.http.get("/")).json()["supportedInterfaces"] == server.card["supportedInterfaces"]


@pytest.mark.parametrize(("accept", "expected_type"), [("*/*", "application/a2a+json"), ("application/json",) * 2])
async def test_http_json_error_has_the_a2a_media_type_unless_json_is_requested(server, accept, expected_type):
    assert (await server.http.get("/tasks/x", headers={"accept": accept})).headers["content-type"] == expected_type


async def test_large_integer_is_not_rounded(network, interface_name):
    expected = str(2**53 + 1) if interface_name.startswith("GRPC") else 2**53 + 1
    assert await network.call("power", {"n": 53}) == {"value": expected}


async def test_error_types_are_preserved(server, network, interface_name):
    with pytest.raises(InvalidParams) as raised:
        await network.call("add", {"a": "one", "b": 2})
    assert list(raised.value.violations) == ["a"]
    with pytest.raises(InvalidParams):
        await network.call("add", {f"é{n}" * 50: 1 for n in range(200)})
    with pytest.raises(TaskFailed, match="Out of stock"):
        await network.call("fail")
    with pytest.raises(TaskNotFound):
        await network.attach("lab.missing")
    async with Network(network.url, token="nonsense") as unauthenticated_network:
        with pytest.raises(Unauthenticated):
            await unauthenticated_network.call("add", {"a": 1, "b": 2})


async def test_streamed_chunks_match_stored_result(network):
    handle = await network.start("spell")
    assert "".join([update.chunk async for update in handle.stream() if update.chunk]) == "abc"
    assert (await network.attach(handle.task.id)).result() == "abc"


async def test_answer_resumes_same_task(network):
    handle = await network.start("order")
    assert [update.text async for update in handle.stream()][-1] == "Which size?"
    task_id = handle.task.id
    await handle.answer("large")
    assert (await handle.wait(), handle.task.id) == ("large", task_id)


async def test_paused_task_can_be_canceled(network):
    handle = await network.start("order")
    await handle.cancel()
    assert handle.task.status.state.label == "canceled"


class SdkClient:
    """a2a-sdk's client, with JSON parameters and results."""

    def __init__(self, server, interface_name, http, streaming):
        config = ClientConfig(
            httpx_client=http,
            streaming=streaming,
            grpc_channel_factory=grpc.aio.insecure_channel,
            supported_protocol_bindings=[interface_name.split("-")[0]],
        )
        card = parse_agent_card(httpx.Response(200, json=server.get_card_for_interface(interface_name)).json())
        self.client = ClientFactory(config).create(card)
        self.context = ClientCallContext(service_parameters={"authorization": f"Bearer {server.token}"})

    async def call_method(self, method, request_type, **params):
        response = await getattr(self.client, method)(ParseDict(params, request_type()), context=self.context)
        return response and MessageToDict(response)

    async def send(self, *arguments, **fields):
        request = ParseDict({"message": build_send_params(*arguments, **fields)["message"]}, types.SendMessageRequest())
        return [MessageToDict(event) async for event in self.client.send_message(request, context=self.context)]


@pytest.fixture
async def sdk_client(server, interface_name, request):
    sdk_client = SdkClient(server, interface_name, httpx.AsyncClient(trust_env=False), getattr(request, "param", False))
    async with sdk_client.client:
        yield sdk_client


async def test_sdk_client_calls_skill(sdk_client):
    [response] = await sdk_client.send("add", {"a": 1, "b": 2})
    assert response["task"]["artifacts"][0]["parts"][0]["data"] == 3
    task = await sdk_client.call_method("get_task", types.GetTaskRequest, id=response["task"]["id"])
    assert task["status"]["state"] == "TASK_STATE_COMPLETED"
    with pytest.raises(sdk_errors.TaskNotCancelableError):
        await sdk_client.call_method("cancel_task", types.CancelTaskRequest, id=task["id"])
    with pytest.raises(sdk_errors.TaskNotFoundError):
        await sdk_client.call_method("get_task", types.GetTaskRequest, id="lab.missing")
    with pytest.raises(sdk_errors.InvalidParamsError):
        await sdk_client.send("add", {"a": 1})
    assert (await sdk_client.call_method("get_extended_agent_card", types.GetExtendedAgentCardRequest))["name"] == "lab"


@pytest.mark.parametrize("sdk_client", [True], indirect=True)
async def test_sdk_client_streams(sdk_client):
    events = await sdk_client.send("spell", {})
    chunks = [event["artifactUpdate"] for event in events if "artifactUpdate" in event]
    assert "".join(part["text"] for chunk in chunks for part in chunk["artifact"]["parts"]) == "abc"
    assert len({chunk["artifact"]["artifactId"] for chunk in chunks}) == 1
    assert [chunk.get("append", False) for chunk in chunks[:3]] == [False, True, True]
    assert events[-1]["statusUpdate"]["status"]["state"] == "TASK_STATE_COMPLETED"


@pytest.mark.parametrize("sdk_client", [True], indirect=True)
async def test_subscribe_to_paused_task_returns_state_immediately(sdk_client):
    task_id = (await sdk_client.send("order", {}))[0]["task"]["id"]
    events = sdk_client.client.subscribe(types.SubscribeToTaskRequest(id=task_id), context=sdk_client.context)
    async with aclosing(events):
        assert (await anext(events)).task.status.state == types.TaskState.TASK_STATE_INPUT_REQUIRED
        await sdk_client.send("", None, taskId=task_id, parts=[{"text": "large"}])
        assert [event async for event in events][-1].status_update.status.state == types.TaskState.TASK_STATE_COMPLETED


async def test_sdk_client_manages_push_configs(sdk_client):
    [response] = await sdk_client.send("order", {})
    target = {"taskId": response["task"]["id"]}
    config = target | {"id": "one", "url": f"http://127.0.0.1:{reserve_port()}/hook"}

    async def list_configs():
        request_type = types.ListTaskPushNotificationConfigsRequest
        return (await sdk_client.call_method("list_task_push_notification_configs", request_type, **target)).get(
            "configs", []
        )

    assert (
        await sdk_client.call_method("create_task_push_notification_config", types.TaskPushNotificationConfig, **config)
        == config
    )
    request_type = types.GetTaskPushNotificationConfigRequest
    assert await sdk_client.call_method("get_task_push_notification_config", request_type, **target, id="one") == config
    assert await list_configs() == [config]
    request_type = types.DeleteTaskPushNotificationConfigRequest
    await sdk_client.call_method("delete_task_push_notification_config", request_type, **target, id="one")
    assert await list_configs() == []


def test_card_is_valid_for_v03_and_v1_clients(server):
    card = old_types.AgentCard.model_validate(server.card)
    assert (card.url, card.preferred_transport, card.security) == (server.url, "JSONRPC", [{"bearer": []}])
    assert card.security_schemes["bearer"].root.scheme == "Bearer"
    assert [
        len(server.get_card_for_interface(interface_name)["supportedInterfaces"]) for interface_name in INTERFACES
    ] == [1, 1, 1, 1]


async def test_extended_card_requires_token_and_is_signed(server):
    assert (await server.http.get("/extendedAgentCard", headers={"authorization": ""})).status_code == 401
    card = (await server.http.get("/extendedAgentCard")).json()
    assert card == server.card == (await server.http.get("/.well-known/agent.json")).json()
    verify_card(card, (await server.http.get(JWKS_PATH)).json())


async def test_v03_stream_sets_final_on_last_event(server):
    message = {"messageId": "m", "role": "user", "parts": [{"kind": "data", "data": {}}]}
    response = await server.call_legacy_rpc("message/stream", {"message": message | {"metadata": {"skillId": "order"}}})
    parse_event = old_types.SendStreamingMessageSuccessResponse.model_validate_json
    task, *updates = [parse_event(line[5:]).result for line in response.text.split("\n") if line.startswith("data:")]
    assert [(update.status.state.value, update.final) for update in updates if update.final] == [
        ("input-required", True)
    ]
    assert (await server.call_legacy_rpc("tasks/pushNotificationConfig/get", {"id": task.id})).json()["error"][
        "code"
    ] == -32001


@pytest.mark.parametrize(
    ("version", "method", "code"),
    [
        ("7.0", "GetTask", -32009),
        ("1.1", "GetTask", -32009),
        ("7.0", "tasks/get", -32009),
        ("", "GetTask", -32009),
        ("1.0", "tasks/get", -32601),
        ("", "tasks/guess", -32601),
        ("", "tasks/get", -32001),
        ("0.3.0", "tasks/get", -32001),
        ("1.0.1", "GetTask", -32001),
    ],
)
async def test_version_header_selects_available_methods(server, version, method, code):
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"id": "x"}}
    assert (await server.http.post("/", json=body, headers={"a2a-version": version})).json()["error"]["code"] == code


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "name", "reason"),
    [
        ("GET", "/tasks/x", None, 404, "NOT_FOUND", "TASK_NOT_FOUND"),
        ("GET", "/acme/tasks/x", None, 404, "NOT_FOUND", "TASK_NOT_FOUND"),
        ("GET", "/tasks/x:subscribe", None, 404, "NOT_FOUND", "TASK_NOT_FOUND"),
        ("POST", "/tasks/x:subscribe", None, 404, "NOT_FOUND", "TASK_NOT_FOUND"),
        ("GET", "/tasks?pageSize=0", None, 400, "INVALID_ARGUMENT", "INVALID_PARAMS"),
        ("GET", "/tasks?status=done", None, 400, "INVALID_ARGUMENT", "INVALID_PARAMS"),
        ("POST", "/message:send", "{", 400, "INVALID_ARGUMENT", "PARSE_ERROR"),
        ("POST", "/message:stream", "[]", 400, "INVALID_ARGUMENT", "INVALID_REQUEST"),
    ],
)
async def test_http_json_error_format_matches_specification(server, method, path, body, status, name, reason):
    response = await server.http.request(method, path, content=body, headers={"accept": "application/a2a+json"})
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["status"]) == (status, status, name)
    assert (error["details"][0]["reason"], response.headers["content-type"]) == (reason, "application/a2a+json")


async def test_http_json_reads_version_and_filters_from_query(server):
    send_response = await server.http.post(
        "/acme/message:send", json=build_send_params("add", {"a": 1, "b": 2}, contextId="c & d")
    )
    query = {"contextId": "c & d", "includeArtifacts": "true", "pageSize": "1"}
    rejected_response = await server.http.get("/tasks", params=query, headers={"a2a-version": ""})
    assert rejected_response.json()["error"]["details"][0]["reason"] == "VERSION_NOT_SUPPORTED"
    page = await server.http.get("/tasks", params=query | {"A2A-Version": "1.0"}, headers={"a2a-version": ""})
    assert page.json()["tasks"] == [send_response.json()["task"]]


@pytest.mark.parametrize("path", ["/", "/message:send", "/message:stream"])
async def test_active_extensions_are_echoed(server, path):
    params = build_send_params("add", {"a": 1, "b": 2})
    body = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": params} if path == "/" else params
    headers = [("a2a-extensions", f"urn:other, {DELEGATION_URI}"), ("a2a-extensions", "urn:third")]
    assert (await server.http.post(path, json=body, headers=headers)).headers["a2a-extensions"] == DELEGATION_URI


async def test_v03_webhook_receives_v03_task(server):
    received = asyncio.Queue()

    async def handle_webhook(request):
        received.put_nowait((request.headers["authorization"], old_types.Task.model_validate(await request.json())))
        return JSONResponse({})

    async with serve_with_uvicorn(lambda _: Starlette(routes=[Route("/", handle_webhook, methods=["POST"])])) as url:
        config = {"url": url, "authentication": {"schemes": ["Bearer"], "credentials": "test"}}
        message = {"messageId": "hooked", "role": "user", "parts": [{"kind": "data", "data": {"n": 1}}]}
        await server.call_legacy_rpc(
            "message/send", {"message": message, "configuration": {"pushNotificationConfig": config}}
        )
        while (last := await received.get())[1].status.state.value != "completed":
            pass
    assert (last[0], last[1].artifacts[0].parts[0].root.data) == ("Bearer test", {"value": 3})


def test_card_with_new_base_url_omits_grpc_interface(server):
    relocated_card = AgentCard.model_validate(server.card).with_base_url("https://broker.example/agents/lab")
    assert [interface.protocol_binding for interface in relocated_card.supported_interfaces] == [
        "JSONRPC",
        "HTTP+JSON",
        "JSONRPC",
        "urn:depute:multiplex:v1",
    ]


async def test_grpc_port_conflict_is_reported(server, tmp_path):
    port = server.get_card_for_interface("GRPC-1.0")["supportedInterfaces"][0]["url"].rpartition(":")[2]
    with pytest.raises(SetupError, match="--grpc-port"):
        async with serve_app(agent.app(data=tmp_path, grpc_port=port), Listener("127.0.0.1", 0)):
            pass
