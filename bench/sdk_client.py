"""Calls the `add` skill with the a2a-sdk client."""

from uuid import uuid4

import httpx
from a2a.client import Client, ClientConfig, ClientFactory
from a2a.helpers import new_data_part
from a2a.types import AgentCard, AgentInterface, Message, Role, SendMessageRequest, Task, TaskState
from httpx_aiohttp import AiohttpTransport

from bench.model import BenchmarkError, Endpoint


def create_http_client(endpoint: Endpoint, *, tuned: bool = True) -> httpx.AsyncClient:
    """`tuned` replaces the httpx transport, which is slow at high concurrency, with aiohttp, as Depute does."""
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
    transport = AiohttpTransport(limits=limits) if tuned else httpx.AsyncHTTPTransport(limits=limits)
    return httpx.AsyncClient(transport=transport, headers=endpoint.headers, timeout=60, trust_env=False)


def create_client(endpoint: Endpoint, http_client: httpx.AsyncClient) -> Client:
    interface = AgentInterface(url=endpoint.url, protocol_binding="JSONRPC", protocol_version="1.0")
    factory = ClientFactory(ClientConfig(streaming=False, httpx_client=http_client))
    return factory.create(AgentCard(supported_interfaces=[interface]))


def build_add_request(a: int, b: int) -> SendMessageRequest:
    parts = [new_data_part({"a": a, "b": b})]
    message = Message(message_id=str(uuid4()), role=Role.ROLE_USER, parts=parts, metadata={"skillId": "add"})
    return SendMessageRequest(message=message)


def extract_sum(task: Task) -> int:
    if task.status.state != TaskState.TASK_STATE_COMPLETED:
        raise BenchmarkError(f"the task is not completed: {task}")
    return int(task.artifacts[0].parts[0].data.number_value)


async def call_add(client: Client, a: int, b: int) -> int:
    [response] = [event async for event in client.send_message(build_add_request(a, b))]
    return extract_sum(response.task)
