"""`Network` against third-party agents: one built on a2a-sdk, and fakes that deviate from the protocol."""

import asyncio
import gzip
import sys
import tracemalloc
from contextlib import asynccontextmanager

import grpc
import pytest
from a2a.helpers import new_data_part, new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler, GrpcHandler
from a2a.server.routes import create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCard, Part, a2a_pb2_grpc
from google.protobuf.json_format import ParseDict
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from depute import Limits, NeedsPerson, Network, TaskFailed, Unreachable
from depute.errors import SetupError
from depute.protocol.card import CARD_PATH
from depute.protocol.errors import InvalidAgentResponse, TaskNotFound, VersionNotSupported
from depute.transport.urls import is_same_origin
from support.peers import build_card, serve_with_uvicorn
from support.ports import reserve_port

INTERFACES = ["JSONRPC-1.0", "HTTP+JSON-1.0", "GRPC-1.0", "JSONRPC-0.3", "HTTP+JSON-0.3", "JSONRPC-0.2.5"]


class ShopExecutor(AgentExecutor):
    async def execute(self, context, event_queue):
        if not (task := context.current_task):
            await event_queue.enqueue_event(task := new_task_from_user_message(context.message))
        updater = TaskUpdater(event_queue, task.id, task.context_id)
        text = context.get_user_input()
        if text == "order":
            return await updater.requires_input(updater.new_agent_message([Part(text="Which size?")]))
        await updater.start_work()
        if text == "fail":
            return await updater.failed(updater.new_agent_message([Part(text="Out of stock.")]))
        if text == "hang":
            await asyncio.Event().wait()
        if text == "spell":
            for letter in "abc":
                await updater.add_artifact([Part(text=letter)], "word", append=letter != "a")
        else:
            await updater.add_artifact([new_data_part([3] if text == "list" else {"size": text})])
        return await updater.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


@pytest.fixture(scope="module")
async def sdk_agent_url():
    card = ParseDict(build_card(("unused", "JSONRPC", "1.0"), capabilities={"streaming": True}), AgentCard())
    handler = DefaultRequestHandler(ShopExecutor(), InMemoryTaskStore(), card)
    server = grpc.aio.server()
    a2a_pb2_grpc.add_A2AServiceServicer_to_server(GrpcHandler(handler), server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"

    def get_card(request):
        binding, version = request.path_params["way"].split("-")
        interface = (address if binding == "GRPC" else url, binding, version)
        return JSONResponse(build_card(interface, capabilities={"streaming": request.path_params["streams"] == "True"}))

    routes = [
        Route("/cards/{way}/{streams}.json", get_card),
        *create_jsonrpc_routes(handler, "/", enable_v0_3_compat=True),
        *create_rest_routes(handler, enable_v0_3_compat=True),
    ]
    await server.start()
    async with serve_with_uvicorn(lambda _: Starlette(routes=routes)) as url:
        yield url
    await server.stop(None)


@pytest.mark.parametrize("is_streaming", [True, False])
@pytest.mark.parametrize("interface_name", INTERFACES)
async def test_client_calls_official_sdk_agent(sdk_agent_url, interface_name, is_streaming):
    async with Network(f"{sdk_agent_url}/cards/{interface_name}/{is_streaming}.json") as network:
        assert await network.call("do", "small") == {"size": "small"}
        assert repr(await network.call("do", "list")) in ("[3]", "[3.0]")
        assert await network.call("do", "spell") == "abc"
        with pytest.raises(TaskFailed, match="Out of stock"):
            await network.call("do", "fail")
        with pytest.raises(TaskNotFound):
            await network.attach("missing")

        with pytest.raises(NeedsPerson, match="Which size") as raised:
            await network.call("do", "order")
        handle = await network.attach(raised.value.task.id)
        await handle.answer("large")
        assert (await handle.wait(), handle.task.id) == ({"size": "large"}, raised.value.task.id)

        handle = await network.start("do", "hang")
        await handle.cancel()
        assert handle.task.status.state.label == "canceled"


@asynccontextmanager
async def connect_to_fake_agent(response, *interface, **options):
    """Yield a client of a fake agent that always returns `response`, and the list of received requests."""
    requests = []

    async def handle_request(request):
        requests.append(request)
        return response if isinstance(response, Response) else JSONResponse(response)

    def create_app(url):
        url_template, *rest = interface or ("{url}", "HTTP+JSON", "1.0")
        card = Route(CARD_PATH, JSONResponse(build_card((url_template.format(url=url), *rest))))
        return Starlette(routes=[card, Route("/{path:path}", handle_request, methods=["GET", "POST"])])

    async with serve_with_uvicorn(create_app) as url, Network(url, token="secret", **options) as network:
        yield network, requests


def build_completed_response(status=None, **fields):
    artifacts = [{"artifactId": "a", "parts": [{"text": "ok"}]}]
    status = {"state": "TASK_STATE_COMPLETED"} | (status or {})
    return {"task": {"id": "t", "status": status, "artifacts": artifacts} | fields}


@pytest.mark.parametrize(
    "response",
    [
        build_completed_response({"timestamp": "2026-03-01T10:00:00.123456"}),
        build_completed_response({"timestamp": "yesterday"}),
        build_completed_response({"state": "completed"}),
        build_completed_response({"message": {"role": "agent", "parts": [{"text": "Done."}]}}),
        build_completed_response({"message": {"messageId": "m", "role": "ROLE_AGENT"}}),
        build_completed_response(history=[{"parts": []}]),
        build_completed_response(artifacts=[{"parts": [{}, {"text": "ok"}]}]),
        {"message": {"parts": [{"text": "ok"}]}},
    ],
)
async def test_minor_protocol_violations_are_tolerated(response):
    async with connect_to_fake_agent(response) as (network, _):
        assert await network.call("do", "it") == "ok"


async def test_status_update_without_context_id_is_accepted():
    async with connect_to_fake_agent({"statusUpdate": {"taskId": "t", "status": {"state": "TASK_STATE_FAILED"}}}) as (
        network,
        _,
    ):
        with pytest.raises(TaskFailed):
            await network.call("do", "it")


async def test_unknown_task_state_is_rejected():
    async with connect_to_fake_agent(build_completed_response({"state": "fine"})) as (network, _):
        with pytest.raises(InvalidAgentResponse, match=r"status\.state"):
            await network.call("do", "it")


async def test_tenant_is_path_prefix():
    async with connect_to_fake_agent(build_completed_response(), "{url}/api/", "HTTP+JSON", "1.0", "acme") as (
        network,
        requests,
    ):
        await network.call("do", "it")
    assert [(request.url.path, request.headers["authorization"]) for request in requests] == [
        ("/api/acme/message:send", "Bearer secret")
    ]


@pytest.mark.parametrize(
    ("target", "credential_origin", "is_allowed"),
    [
        ("http://a.example:8001", "http://a.example:8000", False),
        ("grpc://a.example:50051", "http://a.example:8000", True),
        ("grpcs://a.example:50051", "https://a.example", True),
        ("grpc://a.example:50051", "https://a.example", False),
        ("grpcs://b.example:443", "https://a.example", False),
    ],
)
def test_same_origin_check_for_credentials(target, credential_origin, is_allowed):
    assert is_same_origin(target, credential_origin) is is_allowed


async def test_unsupported_version_error_lists_offered_versions():
    async with connect_to_fake_agent(build_completed_response(), "{url}", "JSONRPC", "7.0") as (network, _):
        with pytest.raises(VersionNotSupported, match=r"offers JSONRPC 7\.0"):
            await network.call("do", "it")


async def test_missing_grpc_package_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc", None)
    async with connect_to_fake_agent(build_completed_response(), "127.0.0.1:1", "GRPC", "1.0") as (network, _):
        with pytest.raises(SetupError, match=r"depute\[grpc\]"):
            await network.call("do", "it")


async def test_grpc_connection_failure_is_marked_not_sent():
    async with connect_to_fake_agent(
        build_completed_response(), f"127.0.0.1:{reserve_port()}", "GRPC", "1.0", limits=Limits(patience=0)
    ) as (
        network,
        _,
    ):
        with pytest.raises(Unreachable) as failure:
            await network.call("do", "it")
    assert not failure.value.sent


async def test_gzip_response_is_decompressed():
    body = JSONResponse(
        build_completed_response(artifacts=[{"artifactId": "a", "parts": [{"text": "ok" * 200_000}]}])
    ).body
    async with connect_to_fake_agent(Response(gzip.compress(body), headers={"content-encoding": "gzip"})) as (
        network,
        _,
    ):
        assert await network.call("do", "it") == "ok" * 200_000


@pytest.mark.parametrize("layers", [1, 2])
async def test_response_size_limit_applies_after_decompression(layers):
    body = b" " * 30_000_000
    for _ in range(layers):
        body = gzip.compress(body)
    response = Response(body, headers={"content-encoding": ", ".join(["gzip"] * layers)})
    async with connect_to_fake_agent(response, limits=Limits(reply_bytes=100_000)) as (network, _):
        await network.cards()
        tracemalloc.start()
        try:
            with pytest.raises(InvalidAgentResponse, match=r"over 100000 bytes|Cannot decompress"):
                await network.call("do", "it")
            assert tracemalloc.get_traced_memory()[1] < 8_000_000
        finally:
            tracemalloc.stop()
