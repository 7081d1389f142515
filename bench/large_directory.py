"""A broker with many registered agents, and the workloads whose cost may grow with the agent count."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import httpx
import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from bench import clients, launchers
from bench.model import BenchmarkError, Endpoint, LoadProfile, Measurement
from bench.servers.adder import add
from bench.timing import check_equal, make_synchronous, measure_additions, measure_calls
from depute import Agent, Network
from depute.auth.agent_identity import AgentIdentity, enroll_agents
from depute.auth.data_directory import BROKER_NAME
from depute.auth.issuer import Issuer
from depute.auth.signing import ISSUER_AUDIENCE
from depute.protocol.directory import Registration
from depute.skills.export import Format

_ADD_TOOL = "adder__add"
_GENERIC_TOOL = "depute_call"
_EXPORT_FORMATS: tuple[Format, ...] = ("anthropic", "mcp")  # the formats with no limit on the tool count


@contextmanager
def run_broker(agent_count: int, directory: Path) -> Iterator[Endpoint]:
    """Only the adder runs. Each other agent registers a card with one skill, and has no process or heartbeat."""
    key_directory = directory / "keys"  # in the broker's own data directory, each identity would enroll again
    with launchers.run_network(directory, "adder.py:agent") as (broker, _), httpx.Client(trust_env=False) as http:
        names = [f"agent-{number}" for number in range(1, agent_count)]
        enroll_agents(key_directory, names, Issuer(directory / BROKER_NAME, create=False))
        for name in names:
            agent = Agent(name, f"Maintains the ledger of {name}.")
            agent.skill(add, effect="pure", name="post", description=f"Use to post two amounts for {name}.")
            token = AgentIdentity(key_directory, agent.name).get_token(ISSUER_AUDIENCE)
            body = Registration(address=broker.url, card=agent.card()).to_dict()
            headers = Endpoint(broker.url, token).headers
            http.put(f"{broker.url}/directory/{agent.name}", json=body, headers=headers).raise_for_status()
        yield broker


@make_synchronous
async def measure_directory_listing(endpoint: Endpoint, profile: LoadProfile, *, agent_count: int) -> Measurement:
    async with clients.create_session(endpoint) as session:

        async def list_agents(_: int) -> None:
            async with session.get(f"{endpoint.url}/directory") as response:
                check_equal("the agent count", len((await response.json())["agents"]), agent_count)

        return await measure_calls(list_agents, profile)


@make_synchronous
async def measure_tool_export(endpoint: Endpoint, profile: LoadProfile, *, agent_count: int) -> Measurement:
    """Each call creates a client, which reads the directory and exports every skill in two formats."""

    async def export_tools(_: int) -> None:
        async with Network(endpoint.url, token=endpoint.token) as network:
            tools = await network.tools()
            check_equal("the agent count", len({tool.name.partition(".")[0] for tool in tools}), agent_count)
            for export_format in _EXPORT_FORMATS:
                check_equal(f"the tool count for {export_format}", len(await network.tools(export_format)), len(tools))

    return await measure_calls(export_tools, profile)


@asynccontextmanager
async def _connect_mcp(endpoint: Endpoint) -> AsyncIterator[Client]:
    async with (
        httpx2.AsyncClient(headers=endpoint.headers, timeout=60, trust_env=False) as http,
        Client(streamable_http_client(f"{endpoint.url}/mcp", http_client=http), cache=None) as client,
    ):
        yield client


@make_synchronous
async def measure_mcp_listing(endpoint: Endpoint, profile: LoadProfile, *, agent_count: int) -> Measurement:
    async with _connect_mcp(endpoint) as client:

        async def list_tools(_: int) -> None:
            names = {tool.name for tool in (await client.list_tools()).tools}
            if not names & {_ADD_TOOL, _GENERIC_TOOL}:
                raise BenchmarkError(f"the MCP tool list contains neither {_ADD_TOOL} nor {_GENERIC_TOOL}")

        return await measure_calls(list_tools, profile)


@make_synchronous
async def measure_mcp_call(endpoint: Endpoint, profile: LoadProfile, *, agent_count: int) -> Measurement:
    async with _connect_mcp(endpoint) as client:
        is_listed = any(tool.name == _ADD_TOOL for tool in (await client.list_tools()).tools)

        async def call_add(a: int, b: int) -> object:
            operands = {"a": a, "b": b}
            if is_listed:
                result = await client.call_tool(_ADD_TOOL, operands)
            else:
                result = await client.call_tool(_GENERIC_TOOL, {"skill": "adder.add", "arguments": operands})
            text = "".join(block.text for block in result.content if block.type == "text")
            return int(text) if text.isdecimal() else text

        return await measure_additions(call_add, profile)
