"""`Agent(lifespan=...)`, `runtime.resources`, and process pools."""

import asyncio
import threading
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import pytest
from fastapi import FastAPI

from depute import Agent, DefinitionError, NeedsPerson, Runtime
from depute.errors import SetupError
from depute.server import mount
from depute.testing import running
from support.servers import serve_agent

pytestmark = pytest.mark.both_stores


@dataclass
class Client:
    token: int


@dataclass
class Resources:
    clients: dict
    cache: dict = field(default_factory=dict)


def test_a_replay_under_new_resources_repeats_no_step(tmp_path, connect):
    events, tokens = [], count()

    @asynccontextmanager
    async def lifespan():
        token = next(tokens)
        await asyncio.sleep(0.05)  # recovery must wait for this
        events.append(f"enter {token}")
        yield Resources({"bank": Client(token)}, {f"key-{token}": token})
        events.append(f"exit {token}")

    agent = Agent("desk", "Charges.", lifespan=lifespan)

    def charge(label, *_, **__):
        events.append(label)

    @agent.skill(effect="idempotent", approval=False)
    async def run(runtime: Runtime[Any, Resources]) -> int:
        """Use to charge."""
        resources, client = runtime.resources, runtime.resources.clients["bank"]
        await runtime.step(charge, "root", resources)
        await runtime.step(charge, "nested", [client], cache=resources.cache)
        await runtime.step(lambda: charge("closure", client))
        await runtime.ask_caller("Go on?")
        return client.token

    with serve_agent(agent, tmp_path) as server:
        handle = connect(server).start("desk.run")
        with pytest.raises(NeedsPerson):
            handle.wait(timeout=20)
    with serve_agent(agent, tmp_path) as server:
        handle = connect(server).attach(handle.id)
        handle.answer("yes")
        assert handle.wait(timeout=20) == 1
    assert events == ["enter 0", "root", "nested", "closure", "exit 0", "enter 1", "exit 1"]


def test_a_sync_lifespan_is_exited_after_the_drain(tmp_path, connect):
    events, has_started = [], threading.Event()

    @contextmanager
    def lifespan():
        yield events
        events.append("exit")

    agent = Agent("desk", "Works.", lifespan=lifespan)

    @agent.skill(effect="pure")
    def work(runtime: Runtime) -> None:
        """Use to work."""
        has_started.set()
        runtime.sync(asyncio.sleep(0.2))
        runtime.resources.append("work")

    with serve_agent(agent, tmp_path) as server:
        connect(server).start("desk.work")
        assert has_started.wait(20)
    assert events == ["work", "exit"]


def create_agent(lifespan):
    agent = Agent("desk", "Reads its resources.", lifespan=lifespan)

    @agent.skill(effect="pure")
    def read(runtime: Runtime) -> str:
        """Use to read the resources."""
        return runtime.resources

    return agent


@pytest.mark.anyio
@pytest.mark.sqlite_only
async def test_a_mounted_agent_exits_its_lifespan_when_the_server_is_canceled(tmp_path):
    events, app = [], FastAPI()

    @asynccontextmanager
    async def lifespan():
        events.append("enter")
        yield
        events.append("exit")

    mount(app, "/desk", create_agent(lifespan).app(data=tmp_path))
    with pytest.raises(asyncio.CancelledError):
        async with app.router.lifespan_context(app):
            assert events == ["enter"]
            raise asyncio.CancelledError
    assert events == ["enter", "exit"]


@pytest.mark.sqlite_only
def test_a_failed_lifespan_is_a_start_error():
    @asynccontextmanager
    async def lifespan():
        raise ConnectionRefusedError("no database")
        yield

    expected = r"(?s)Agent desk cannot start, because its lifespan failed.*ConnectionRefusedError: no database"
    with pytest.raises(SetupError, match=expected), running(create_agent(lifespan)):
        pass


async def undecorated():
    yield


@asynccontextmanager
async def takes_app(app):
    yield


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("lifespan", "expected"),
    [
        (undecorated, "asynccontextmanager"),
        (takes_app, "without arguments.*'app'"),
        (asynccontextmanager(undecorated)(), "do not call it"),
    ],
)
def test_an_invalid_lifespan_is_refused_at_import(lifespan, expected):
    with pytest.raises(DefinitionError, match=expected):
        create_agent(lifespan)


POOL_AGENT = '''
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

from depute import Agent
from squares import square

agent = Agent("ocr", "Computes.")

@dataclass
class Page:
    number: int

def read_page(number):
    return Page(square(number))

@agent.skill(effect="pure")
def compute(method: str) -> list[int | str]:
    """Use to compute in another process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        page = pool.submit(read_page, 7).result()
        return [page.number, pool.submit(square, 3).result(), type(page).__module__]
'''


@pytest.mark.sqlite_only
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_function_of_an_agent_file_runs_in_a_process_pool(tmp_path):
    (tmp_path / "calendar.py").write_text(POOL_AGENT)
    (tmp_path / "squares.py").write_text("def square(number):\n    return number * number\n")
    with running(tmp_path / "calendar.py") as network:
        for method in ("fork", "spawn", "forkserver"):
            assert network.call("ocr.compute", {"method": method}) == [49, 9, "depute_agent_calendar"], method
