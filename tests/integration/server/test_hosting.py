"""Hosting an agent in plain uvicorn, in a FastAPI application, and behind a reverse proxy."""

import asyncio
from contextlib import ExitStack, asynccontextmanager

import httpx
import pytest
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Mount

from depute import Agent, Network
from depute.errors import SetupError
from depute.protocol.card import CARD_PATH
from depute.server import mount
from support.messages import build_send_params
from support.peers import serve_with_uvicorn
from support.servers import HTTP, is_healthy, serve_agent, serve_network
from support.waiting import wait_until

agent = Agent("adder", "Adds.")
ADD_ARGUMENTS = {"a": 1, "b": 2}


@agent.skill(effect="pure")
async def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


@pytest.fixture
async def http():
    async with httpx.AsyncClient(trust_env=False) as http:
        yield http


async def test_local_client_discovers_agent_under_plain_uvicorn(tmp_path):
    async with (
        serve_with_uvicorn(lambda url: agent.app(data=tmp_path, public_url=url)),
        Network(data=tmp_path) as network,
    ):
        assert await network.call("add", ADD_ARGUMENTS) == 3


@pytest.mark.parametrize("path", ["/adder", "/a/b/", "/"])
@pytest.mark.parametrize("mount_agent", [mount, FastAPI.mount])
async def test_mount_preserves_application_routes_and_lifespan(tmp_path, http, path, mount_agent, caplog):
    @asynccontextmanager
    async def lifespan(_):
        yield {"greeting": "hello"}

    app = FastAPI(lifespan=lifespan)

    @app.get("/hello")
    def hello(request: Request):
        return request.state.greeting

    mount_agent(app, path, agent.app(data=tmp_path, anonymous=True))
    async with serve_with_uvicorn(lambda _: app) as url, Network(url + path) as network:
        assert await network.call("add", ADD_ARGUMENTS) == 3
        assert (await http.get(f"{url}/hello")).json() == "hello"
        card = (await http.get(network.url + CARD_PATH)).json()
        assert card["url"] == network.url and card["signatures"]
        assert (await http.get(network.url)).json()["url"] == network.url
        assert (await http.get(f"{network.url}/tasks?A2A-Version=1.0")).json()["totalSize"] == 1
    assert "public_url" in caplog.text


async def test_mount_without_lifespan_returns_503_with_hint(tmp_path, http):
    app = FastAPI()
    app.mount("/adder", agent.app(data=tmp_path))
    async with serve_with_uvicorn(lambda _: app, lifespan="off") as url:
        for response in (await http.get(f"{url}/adder{CARD_PATH}"), await http.post(f"{url}/adder/")):
            assert response.status_code == 503 and "lifespan events" in response.text


async def test_plain_nested_mount_recovers_tasks_without_a_request_and_drains(tmp_path):
    events, is_replayed = [], asyncio.Event()

    @asynccontextmanager
    async def record_lifespan(name):
        events.append(f"{name} started")
        yield
        events.append(f"{name} stopped")

    worker = Agent("worker", "Works.", lifespan=lambda: record_lifespan("agent"))

    @worker.skill(effect="idempotent", approval=False)
    async def work() -> str:
        """Ends only on its second attempt."""
        if "attempt" not in events:
            events.append("attempt")
            await asyncio.Event().wait()
        is_replayed.set()
        return "done"

    def create_app(_):
        agent_mount = Mount("/worker", CORSMiddleware(worker.app(data=tmp_path, anonymous=True, drain=0.1)))
        return Starlette(routes=[Mount("/v1", routes=[agent_mount])], lifespan=lambda _: record_lifespan("host"))

    async with serve_with_uvicorn(create_app) as url, Network(f"{url}/v1/worker") as network:
        task_id = (await network.start("work")).id
        await asyncio.to_thread(wait_until, lambda: "attempt" in events)
    assert events == ["host started", "agent started", "attempt", "agent stopped", "host stopped"]
    async with serve_with_uvicorn(create_app) as url, Network(f"{url}/v1/worker") as network:
        await is_replayed.wait()
        assert await (await network.attach(task_id)).wait() == "done"


async def test_agents_run_in_an_included_router_and_in_another_agent(tmp_path, http):
    outer_app, inner_app = (agent.app(data=tmp_path / name, anonymous=True) for name in ("outer", "inner"))
    outer_app.mount("/inner", inner_app)
    app, router = FastAPI(), APIRouter()
    router.mount("/outer", outer_app)
    router.get("/outer")(lambda: "the host's page")
    app.include_router(router, prefix="/api")
    app.openapi()  # it fills FastAPI's route cache
    async with serve_with_uvicorn(lambda _: app) as url:
        for path in ("/api/outer", "/api/outer/inner"):
            async with Network(url + path) as network:
                assert await network.call("add", ADD_ARGUMENTS) == 3
        assert (await http.get(f"{url}/api/outer")).json() == "the host's page"


async def test_host_without_an_agent_is_unaffected(tmp_path, http):
    class LazyApplication:
        @property
        def app(self):
            raise AssertionError("The host's property was evaluated.")

        async def __call__(self, scope, receive, send):
            raise NotImplementedError

    agent.app(data=tmp_path)
    app = FastAPI()
    app.get("/hello")(lambda: "hello")
    app.mount("/v1", app)
    app.mount("/lazy", LazyApplication())
    routes = list(app.routes)
    async with serve_with_uvicorn(lambda _: app, lifespan="on") as url:
        assert (await http.get(f"{url}/v1/hello")).json() == "hello"
    assert app.routes == routes


async def test_agent_that_the_host_starts_is_not_started_twice(tmp_path):
    agent_app = agent.app(data=tmp_path, anonymous=True)
    app = FastAPI(lifespan=agent_app.router.lifespan_context)
    app.mount("/adder", agent_app)
    async with serve_with_uvicorn(lambda _: app) as url, Network(f"{url}/adder") as network:
        assert await network.call("add", ADD_ARGUMENTS) == 3


async def test_mounted_agent_needs_public_url_to_register_with_broker(tmp_path):
    def create_app(url):
        mount(app := FastAPI(), "/adder", agent.app(data=tmp_path, broker=broker.url, public_url=f"{url}/adder"))
        return app

    with serve_network([], tmp_path) as broker:
        async with serve_with_uvicorn(create_app) as url, broker.create_network() as network:
            await asyncio.to_thread(wait_until, lambda: is_healthy(f"{url}/adder"))
            assert await network.call("adder.add", ADD_ARGUMENTS) == 3
        app_without_public_url = agent.app(data=tmp_path, broker=broker.url)
        with pytest.raises(SetupError, match="public_url"):
            async with app_without_public_url.router.lifespan_context(app_without_public_url):
                pass


@pytest.mark.parametrize("is_hosted", [True, False])
def test_gateway_supports_every_http_binding(tmp_path, is_hosted):
    with ExitStack() as stack:
        broker = stack.enter_context(serve_network([agent] if is_hosted else [], tmp_path))
        if not is_hosted:
            stack.enter_context(serve_agent(agent, tmp_path, broker=broker.url))
        card = HTTP.get(f"{broker.url}/agents/adder{CARD_PATH}").json()
        assert {interface["url"] for interface in card["supportedInterfaces"]} == {f"{broker.url}/agents/adder"}
        assert "extendedAgentCard" not in card["capabilities"]
        assert broker.call_rpc("GetExtendedAgentCard", {}, path="/agents/adder")["error"]["code"] == -32004
        task = broker.post(build_send_params("add", ADD_ARGUMENTS), path="/agents/adder/message:send").json()["task"]
        legacy_response = broker.call_rpc(
            "tasks/get", {"id": task["id"]}, path="/agents/adder", headers={"a2a-version": ""}
        )
        assert legacy_response["result"]["artifacts"][0]["parts"][0]["data"] == {"value": 3}


@pytest.mark.parametrize(("root_path", "prefix"), [("", "/team/a"), ("/team/a", "/team/a"), ("", "team/a/")])
async def test_agent_works_behind_reverse_proxy_with_path_prefix(tmp_path, http, root_path, prefix):
    proxy = FastAPI()

    @proxy.api_route("/team/a{rest:path}", methods=["GET", "POST"])
    async def forward(request: Request, rest: str):
        headers = {**request.headers, "x-forwarded-host": request.headers["host"], "x-forwarded-prefix": prefix}
        response = await http.request(
            request.method, upstream_url + rest, headers=headers, content=await request.body()
        )
        return Response(response.content, response.status_code, media_type=response.headers["content-type"])

    async with (
        serve_with_uvicorn(lambda _: agent.app(data=tmp_path, anonymous=True), root_path=root_path) as upstream_url,
        serve_with_uvicorn(lambda _: proxy) as url,
        Network(f"{url}/team/a") as network,
    ):
        assert await network.call("add", ADD_ARGUMENTS) == 3
        headers = {"host": "team.example", "x-forwarded-proto": "https"}
        card = (await http.get(f"{url}/team/a{CARD_PATH}", headers=headers)).json()
    assert {card["url"], *(interface["url"] for interface in card["supportedInterfaces"])} == {
        "https://team.example/team/a"
    }


async def test_application_middleware_applies_to_calls(tmp_path, http):
    def create_app_with_middleware(url):
        app = agent.app(data=tmp_path, public_url=url)
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=["elsewhere.invalid"])
        urls.append(url)
        return app

    urls = []
    async with serve_with_uvicorn(create_app_with_middleware):
        assert (await http.post(urls[0], json={})).text == "Invalid host header"
