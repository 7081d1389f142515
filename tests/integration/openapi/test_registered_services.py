"""REST services that are registered with a broker."""

import json
import threading

import pytest

from depute import DeputeError, NeedsPerson, OutcomeUnknown, SyncNetwork, TaskFailed
from depute.testing import running
from support.cli import run_cli
from support.fixtures import create_network_fixture
from support.rest_services import (
    BANK_KEY,
    ScriptedResponse,
    build_document,
    create_bank,
    serve_fastapi,
    serve_recorder,
)
from support.servers import serve_network
from support.waiting import wait_until

server = create_network_fixture([], card_refresh=1)


@pytest.fixture(scope="module")
def network(server):
    with SyncNetwork(data=server.data) as network:
        yield network


def test_the_command_registers_a_fastapi_service(server, network, tmp_path):
    def run_command(*arguments, **options):
        return run_cli(*arguments, data=server.data, env={"KEY": BANK_KEY}, **options)

    with serve_fastapi(app := create_bank()) as url:
        assert "security scheme APIKeyHeader" in run_command("register", "--openapi", f"{url}/openapi.json").stderr
        with pytest.raises(TaskFailed, match="HTTP 401"):
            network.call("bank.get_summary")
        assert run_command("register", "--openapi", f"{url}/openapi.json", "--api-key", "env:KEY").stdout == "bank\n"
        assert network.call("bank.get_summary") == "summary"
        with pytest.raises(NeedsPerson):
            network.call("bank.create_transfer", {"body": {"account": "a", "amount": "1"}})

        (path := tmp_path / "bank.json").write_text(json.dumps(app.openapi()), "utf-16")
        options = ["--base-url", url, "--credential", "header:X-Bank-Key=env:KEY", "--name", "payer"]
        run_command("register", "--openapi", path, *options, "--include", "POST *", "--ungated", "create_transfer")
        run_command("call", "payer.create_transfer", "body.account=b", "body.amount=12345678901234567.10")
    assert [str(transfer.amount) for transfer in app.state.transfers] == ["12345678901234567.10"]
    stored_files = [path for path in server.data.rglob("*") if path.is_file()]
    assert [path for path in stored_files if BANK_KEY.encode() in path.read_bytes()] == []


def test_the_command_explains_a_refusal(server, tmp_path):
    (path := tmp_path / "old.yaml").write_text('swagger: "2.0"')
    assert "Swagger 2.0" in run_cli("register", "--openapi", path, data=server.data, status=1).stderr
    assert "require --openapi" in run_cli("register", path.as_uri(), "--include", "a", status=2).stderr


def test_a_fetched_document_cannot_direct_calls_or_credentials_elsewhere(network):
    with serve_recorder() as host, serve_recorder() as service:
        paths = {"/a": {"get": {"description": "Try the token hunter2-secret."}}}
        host.routes["/api"] = lambda _: ScriptedResponse(301, headers={"location": "/api/"})
        host.routes["/api/"] = lambda _: ScriptedResponse(body=build_document(paths, servers=[{"url": service.url}]))
        options = {"openapi": True, "name": "hosted", "bearer": "hunter2-secret"}
        with pytest.raises(DeputeError, match=f"another origin. To confirm, set `base_url` to {service.url}"):
            network.register(f"{host.url}/api/", **options)
        network.register(f"{host.url}/api/", base_url=service.url, **options)
        network.call("hosted.get_a")
        assert network.tool("hosted.get_a").description == "Try the token [redacted]."
        network.unregister("hosted")
    assert {request.headers["authorization"] for request in host.requests} == {None}
    assert [request.headers["authorization"] for request in service.requests if request.target == "/a"] == [
        "Bearer hunter2-secret"
    ]


def test_the_broker_follows_a_protected_document_but_not_its_new_server(network):
    with serve_recorder() as service, serve_recorder() as other:
        documents = [build_document({"/a": {"get": {}}})]
        service.routes["/openapi.json"] = lambda request: ScriptedResponse(
            200 if request.headers["authorization"] else 401, documents[-1]
        )
        network.register(f"{service.url}/openapi.json", openapi=True, name="changing", basic="ada:password")
        documents.append(build_document({"/b": {"get": {}}}, servers=[{"url": other.url}]))
        wait_until(lambda: "changing.get_b" in [tool.name for tool in network.tools()], 30)
        network.call("changing.get_b")
        network.unregister("changing")
    assert "/b" in [request.target for request in service.requests]
    assert other.requests == []


def test_a_crash_keeps_the_registration_and_repeats_no_request():
    with serve_recorder() as service, running(drain=0.01) as network:
        document = build_document({"/pay": {"put": {}}})
        network.register(document, openapi=True, base_url=service.url, bearer="hunter2-secret")
        service.routes["/pay"] = lambda _: ScriptedResponse(status=None, release=release)
        release = threading.Event()
        interrupted, waiting = network.start("shop.put_pay"), network.start("shop.put_pay")
        for handle in (interrupted, waiting):
            with pytest.raises(NeedsPerson):
                handle.wait()
        interrupted.approve()
        wait_until(lambda: [request for request in service.requests if request.method == "PUT"], 30)
        network.restart()
        service.routes.clear()
        release.set()
        with pytest.raises(OutcomeUnknown):
            interrupted.wait()
        waiting.approve()
        assert waiting.wait() == {}
    requests = [request for request in service.requests if request.method == "PUT"]
    assert [request.headers["authorization"] for request in requests] == ["Bearer hunter2-secret"] * 2


@pytest.mark.system
def test_another_replica_calls_the_service_with_its_credentials(postgres, tmp_path):
    options = {"database": postgres.create_database(), "drain": 0.01}
    with (
        serve_recorder() as service,
        serve_network([], tmp_path / "one", **options) as first_broker,
        serve_network([], tmp_path / "two", **options) as second_broker,
        SyncNetwork(first_broker.url, token=first_broker.local_token) as first,
        SyncNetwork(second_broker.url, token=second_broker.local_token) as second,
    ):
        document = build_document({"/pay": {"post": {}}})
        first.register(document, openapi=True, base_url=service.url, ungated=["*"], bearer="hunter2-secret")
        assert [network.call("shop.post_pay", key="order-7") for network in (second, first)] == [{}, {}]
    requests = [request for request in service.requests if request.method == "POST"]
    assert [request.headers["authorization"] for request in requests] == ["Bearer hunter2-secret"]
