"""Workloads that call `add` from Python: Depute's client, a2a-sdk's client, and raw JSON-RPC and gRPC clients."""

import json
from functools import partial
from typing import Any
from uuid import uuid4

import aiohttp
import grpc
from a2a.types.a2a_pb2_grpc import A2AServiceStub

from bench import sdk_client
from bench.model import BenchmarkError, Endpoint, LoadProfile, Measurement
from bench.timing import check_equal, make_synchronous, measure_additions
from depute import Network


def create_session(endpoint: Endpoint) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(headers=endpoint.headers | {"content-type": "application/json"})


async def send_message(
    session: aiohttp.ClientSession, url: str, skill: str, arguments_json: str, method: str = "SendMessage"
) -> bytes:
    """Return the response body. `arguments_json` is already serialized, so that serialization is not measured."""
    message = {"messageId": str(uuid4()), "role": "ROLE_USER", "metadata": {"skillId": skill}, "parts": [{"data": "?"}]}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": {"message": message}})
    async with session.post(url, data=body.replace('"?"', arguments_json).encode()) as response:
        return await response.read()


def parse_result(response: bytes) -> Any:
    """Return the first artifact's value. Raises BenchmarkError unless `response` holds a completed task."""
    if not (task := json.loads(response).get("result", {}).get("task")):
        raise BenchmarkError(f"the response contains no task: {response[:1000]!r}")
    check_equal("the state", task["status"]["state"], "TASK_STATE_COMPLETED")
    part = task["artifacts"][0]["parts"][0]
    return part.get("data", part.get("text"))


async def call_add(session: aiohttp.ClientSession, url: str, a: int, b: int) -> Any:
    return parse_result(await send_message(session, url, "add", json.dumps({"a": a, "b": b})))


@make_synchronous
async def measure_raw_json_rpc(endpoint: Endpoint, profile: LoadProfile) -> Measurement:
    async with create_session(endpoint) as session:
        return await measure_additions(partial(call_add, session, endpoint.url), profile)


@make_synchronous
async def measure_raw_grpc(endpoint: Endpoint, profile: LoadProfile) -> Measurement:
    card_url = f"{endpoint.url}/.well-known/agent-card.json"
    async with create_session(endpoint) as session, session.get(card_url) as response:
        interfaces = (await response.json())["supportedInterfaces"]
    grpc_url = next(interface["url"] for interface in interfaces if interface["protocolBinding"] == "GRPC")
    async with grpc.aio.insecure_channel(grpc_url.rpartition("/")[2], [("grpc.enable_http_proxy", 0)]) as channel:
        send, metadata = A2AServiceStub(channel).SendMessage, tuple(endpoint.headers.items())

        async def call_add_over_grpc(a: int, b: int) -> int:
            return sdk_client.extract_sum((await send(sdk_client.build_add_request(a, b), metadata=metadata)).task)

        return await measure_additions(call_add_over_grpc, profile)


@make_synchronous
async def measure_network_call(endpoint: Endpoint, profile: LoadProfile) -> Measurement:
    async with Network(endpoint.url, token=endpoint.token) as network:
        return await measure_additions(lambda a, b: network.call("adder.add", {"a": a, "b": b}), profile)


@make_synchronous
async def measure_sdk_client(endpoint: Endpoint, profile: LoadProfile, *, tuned: bool) -> Measurement:
    async with sdk_client.create_http_client(endpoint, tuned=tuned) as http_client:
        client = sdk_client.create_client(endpoint, http_client)
        return await measure_additions(partial(sdk_client.call_add, client), profile)
