"""The broker and agent processes of a chaos run."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from bench.chaos.load_balancer import run_load_balancer
from bench.process import ServerProcess
from depute.auth.data_directory import BROKER_NAME

AGENT_NAMES = ("claims", "rates", "bank")
_AGENTS_FILE = Path(__file__).with_name("agents.py")


@dataclass
class Cluster:
    """A running network. `replicas` maps the name of the broker and of each agent to its processes."""

    broker_url: str = ""
    replicas: dict[str, list[ServerProcess]] = field(default_factory=dict)

    async def wait_until_ready(self) -> None:
        for processes in self.replicas.values():
            for process in processes:
                await asyncio.to_thread(process.wait_until_ready)


@asynccontextmanager
async def run_cluster(directory: Path, database_url: str | None) -> AsyncIterator[Cluster]:
    """Run one replica of each service on SQLite or, with `database_url`, two behind a load balancer."""
    cluster = Cluster()
    async with AsyncExitStack() as stack:

        async def start_service(name: str, *arguments: str) -> str:
            command = ["depute_cli", *arguments]
            replicas = cluster.replicas[name] = [
                ServerProcess(f"{name}-{index}", command, directory, database_url=database_url)
                for index in range(2 if database_url else 1)
            ]
            url = replicas[0].url
            if database_url:
                url = await stack.enter_async_context(run_load_balancer([replica.port for replica in replicas]))
                for replica in replicas:
                    replica.command = [*command, "--public-url", url]
            for replica in replicas:
                stack.enter_context(replica)
            return url

        cluster.broker_url = await start_service(BROKER_NAME, "broker")
        await cluster.wait_until_ready()  # the broker generates the keys that the agents need
        for name in AGENT_NAMES:
            await start_service(name, "serve", f"{_AGENTS_FILE}:{name}", "--broker", cluster.broker_url)
        await cluster.wait_until_ready()
        yield cluster
