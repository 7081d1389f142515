"""Tokens and credentials reach their destination, and do not leak into output or storage."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
from starlette.responses import JSONResponse

from depute import DeputeError, SyncNetwork
from depute.auth.keystore import read_keystore
from depute.auth.signing import read_unverified_claims
from depute.protocol.protobuf import SERVICE, get_message_types, to_message
from support.cli import run_cli
from support.external_agents import build_task, run_fake_agent
from support.paths import ROOT
from support.peers import build_card
from support.ports import reserve_port
from support.processes import run_server_process
from support.servers import serve_network

JWT_PATTERN = re.compile(rb"eyJ[\w-]+\.[\w-]+\.[\w-]{86}")
KEY_FILES = {"issuer.json", "membership.json", "local.json", "trust.json"}


def test_secrets_stay_out_of_output_and_storage_and_files_are_private(tmp_path):
    def record_cli(*arguments):
        completed = run_cli(*arguments, cwd=tmp_path, env=variables, status=None, in_process=False)
        outputs.append((completed.stdout + completed.stderr).encode())
        return completed.stdout.strip(), completed.returncode

    data_directory, outputs, variables = tmp_path / ".depute", [], {}
    with (
        (tmp_path / "log").open("wb") as log,
        run_server_process("up", "--demo", port=reserve_port(), cwd=tmp_path, stdout=log, stderr=log, umask=0o022),
    ):
        token, _ = record_cli("token", "ada", "--approver")
        outputs.clear()
        variables["DEPUTE_TOKEN"] = token
        root_task_id, _ = record_cli("call", "expenses.reimburse", "--input", str(ROOT / "agents" / "claim.json"))
        assert record_cli("approve", root_task_id, "--json")[1] == 0
        assert all(
            fragment in outputs[-1] for fragment in (b"ledger.pay needs approval", b'"payee"', b"expenses.reimburse > ")
        )
        assert [
            record_cli(*arguments)[1] for arguments in (["trace", root_task_id, "--json"], ["tasks", "--json"])
        ] == [
            0,
            0,
        ]
        assert record_cli("tasks", "--token", token[:-4] + "AAAA")[1] == 1
        (tmp_path / "bug.py").write_text("import os\n(lambda token: 1 / 0)(os.environ['DEPUTE_TOKEN'])")
        record_cli("cards", "bug.py")
        assert b"ZeroDivisionError" in outputs[-1]

    files = [path for path in data_directory.rglob("*") if path.is_file()]
    all_output = b"\n".join([*outputs, (tmp_path / "log").read_bytes()])
    stored = b"\n".join(path.read_bytes() for path in files if path.name not in KEY_FILES)
    assert root_task_id.encode() in stored and not JWT_PATTERN.search(all_output)
    # An open task stores its on-behalf-of assertion, which is not an access token.
    assert {read_unverified_claims(jwt.decode())["use"] for jwt in JWT_PATTERN.findall(stored)} <= {"statement"}
    for secret in (token.split(".")[1][:60], read_keystore(data_directory / "broker").get_signing_key().jwk["d"]):
        assert secret.encode() not in all_output + stored
    private_files = [
        path for path in files if path.name in KEY_FILES or path.name.startswith(("tasks.db", "directory."))
    ]
    assert [path for path in (*private_files, *data_directory.iterdir()) if path.stat().st_mode & 0o077] == []


@contextmanager
def serve_grpc_agent(rejected_tokens):
    """Run a fake agent that rejects `rejected_tokens`, and echoes any other token."""

    def handle_request(_, context):
        if (token := dict(context.invocation_metadata())["authorization"]) in rejected_tokens:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "revoked")
        return to_message(
            {"task": build_task("COMPLETED", token)}, get_message_types("SendMessage")[1]
        ).SerializeToString()

    handlers = {
        "SendMessage": grpc.unary_unary_rpc_method_handler(handle_request),
        "SendStreamingMessage": grpc.unary_stream_rpc_method_handler(lambda *call: iter([handle_request(*call)])),
    }
    with ThreadPoolExecutor(2) as threads:
        server = grpc.server(threads, [grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}", "GRPC", "1.0"
        finally:
            server.stop(None).wait()


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with serve_network([], tmp_path_factory.mktemp("data")) as broker, SyncNetwork(data=broker.data) as network:
        yield network


def call_only_skill(network, registered):
    return network.call(f"{registered.name}.{registered.skills[0]}", {"message": "go"})


@pytest.mark.parametrize("streaming", [False, True])
def test_rejected_oauth_token_is_refreshed_over_grpc(network, streaming):
    with serve_grpc_agent(rejected_tokens := set()) as interface, run_fake_agent() as oauth:
        oauth.script["/token"] = lambda _: JSONResponse({"access_token": f"t{len(oauth.requests)}"})
        card = build_card(interface, name=f"peer {streaming}", capabilities={"streaming": streaming})
        registered = network.register(card, client_id="me", client_secret="hush-hush", token_url=f"{oauth.url}/token")
        rejected_tokens.add(first_token := call_only_skill(network, registered))
        second_token = call_only_skill(network, registered)
        assert second_token.startswith("Bearer t") and second_token != first_token


def test_query_api_key_excludes_grpc_interface(network):
    key = {"api_key": "s3cret-value", "api_key_query": "key"}
    with serve_grpc_agent(()) as interface, run_fake_agent() as peer:
        with pytest.raises(DeputeError, match=r"only gRPC.*--api-key-header"):
            network.register(build_card(interface), **key)
        peer.script["SendMessage"] = {"task": build_task("COMPLETED", "over HTTP")}
        registered = network.register(build_card(interface, (peer.url, "JSONRPC", "1.0"), name="both"), **key)
        assert call_only_skill(network, registered) == "over HTTP"
        assert peer.get_requests("SendMessage")[0].query_params["key"] == "s3cret-value"
