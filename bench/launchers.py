"""Context managers that start each server under test, and kill it on exit."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bench.cli import REPOSITORY_ROOT
from bench.database import StoreName, provide_database_url
from bench.model import Endpoint
from bench.process import ServerProcess
from depute.auth.data_directory import BROKER_NAME, LOCAL_ACCESS_FILE, LocalAccess
from depute.auth.issuer import Issuer
from depute.auth.signing import get_agent_audience

SERVERS_DIRECTORY = REPOSITORY_ROOT / "bench/servers"


def create_adder_process(directory: Path, database_url: str | None, *options: str) -> ServerProcess:
    """The adder agent with Depute's default settings, so token verification and fsync are enabled."""
    command = ["depute_cli", "serve", str(SERVERS_DIRECTORY / "adder.py"), "--data", str(directory), *options]
    return ServerProcess("adder", command, directory, database_url=database_url)


def create_waiter_process(directory: Path, database_url: str | None) -> ServerProcess:
    """The waiter agent with Depute's default settings, without a broker."""
    command = ["depute_cli", "serve", str(SERVERS_DIRECTORY / "waiter.py"), "--data", str(directory)]
    return ServerProcess("waiter", command, directory, database_url=database_url)


def wait_for_agent(server: ServerProcess, directory: Path) -> Endpoint:
    """Wait until an agent without a broker is ready, and return its endpoint with an approver's token."""
    server.wait_until_ready()
    return Endpoint(server.url, _read_local_token(directory / server.name))


def _read_local_token(directory: Path) -> str:
    return LocalAccess.model_validate_json((directory / LOCAL_ACCESS_FILE).read_bytes()).token


@contextmanager
def run_adder(directory: Path, store: StoreName = "sqlite", options: Sequence[str] = ()) -> Iterator[Endpoint]:
    with provide_database_url(store) as database_url, create_adder_process(directory, database_url, *options) as server:
        yield wait_for_agent(server, directory)


@contextmanager
def run_network(
    directory: Path, *agent_references: str, database_url: str | None = None
) -> Iterator[tuple[Endpoint, list[ServerProcess]]]:
    """Yield a broker's endpoint, and one process for each `FILE:NAME` reference to an agent in bench/servers."""
    with ExitStack() as stack:
        broker_command = ["depute_cli", "broker", "--data", str(directory)]
        broker = stack.enter_context(ServerProcess(BROKER_NAME, broker_command, directory))
        broker.wait_until_ready()  # the broker generates the keys that the agents need
        serve_command = ["depute_cli", "serve", "--data", str(directory), "--broker", broker.url]
        servers = []
        for index, reference in enumerate(agent_references):
            command = [*serve_command, str(SERVERS_DIRECTORY / reference)]
            server = ServerProcess(f"agent{index}", command, directory, database_url=database_url)
            servers.append(stack.enter_context(server))
        for server in servers:
            server.wait_for_output("is ready")
        yield Endpoint(broker.url, _read_local_token(directory / BROKER_NAME)), servers


@contextmanager
def run_gateway(directory: Path) -> Iterator[Endpoint]:
    """Yield the adder's endpoint at the broker's gateway."""
    with run_network(directory, "adder.py:agent") as (broker, _):
        yield Endpoint(f"{broker.url}/agents/adder", broker.token)


@contextmanager
def run_delegation_chain(directory: Path) -> Iterator[Endpoint]:
    """Yield the direct endpoint of the first of three agents, because the peer has no gateway either."""
    with run_network(directory, "delegators.py:front", "delegators.py:middle", "adder.py:agent") as (_, servers):
        issuer = Issuer(directory / BROKER_NAME, create=False)
        yield Endpoint(servers[0].url, issuer.issue_token("bench", lifetime=3600, audience=get_agent_audience("front")))


@contextmanager
def run_single_process_network(agent_name: str, directory: Path) -> Iterator[Endpoint]:
    """Run the agents of `run_delegation_chain` under `depute up`, and yield the endpoint of one at the gateway."""
    (directory / "agents").mkdir()
    for file_name in ("adder.py", "delegators.py"):
        shutil.copy(SERVERS_DIRECTORY / file_name, directory / "agents")
    with ServerProcess("up", ["depute_cli", "up", "--data", str(directory)], directory) as server:
        server.wait_for_output("is ready")
        yield Endpoint(f"{server.url}/agents/{agent_name}", _read_local_token(directory / BROKER_NAME))


@contextmanager
def run_demo(directory: Path) -> Iterator[Endpoint]:
    with ServerProcess("demo", ["depute_cli", "up", "--demo"], directory) as server:
        server.wait_for_output("is ready")
        yield Endpoint(server.url, working_directory=directory)


def _create_uvicorn_process(name: str, factory: str, directory: Path, database_url: str | None = None) -> ServerProcess:
    """`factory` is a `module:function` in bench/servers. It is served with uvicorn's fastest settings."""
    command = ["uvicorn", f"bench.servers.{factory}", "--factory", "--app-dir", str(REPOSITORY_ROOT), "--workers=1"]
    command += ["--loop=uvloop", "--http=httptools", "--log-level=warning"]
    command += ["--no-access-log", "--no-proxy-headers", "--no-server-header", "--no-date-header"]
    return ServerProcess(name, command, directory, "/.well-known/agent-card.json", database_url)


@contextmanager
def run_peer(factory: str, directory: Path, store: StoreName = "sqlite") -> Iterator[Endpoint]:
    """Serve another library's application. `factory` is a `module:function` in bench/servers."""
    with (
        provide_database_url(store) as database_url,
        _create_uvicorn_process("peer", factory, directory, database_url) as server,
    ):
        server.wait_until_ready()
        yield Endpoint(server.url)


@contextmanager
def run_sdk_delegation_chain(directory: Path) -> Iterator[Endpoint]:
    """The a2a-sdk counterpart of `run_delegation_chain`."""
    factory = "a2a_sdk_skills:create_delegator_app"
    front, middle = (_create_uvicorn_process(name, factory, directory) for name in ("front", "middle"))
    adder = _create_uvicorn_process("adder", "a2a_sdk_adder:create_memory_tuned_app", directory)
    front.environment |= {"BENCH_NEXT_URL": middle.url, "BENCH_ADDER_URL": adder.url}
    middle.environment |= {"BENCH_NEXT_URL": adder.url, "BENCH_ADDER_URL": adder.url}
    with front, middle, adder:
        for server in (front, middle, adder):
            server.wait_until_ready()
        yield Endpoint(front.url)
