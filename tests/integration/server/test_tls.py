"""`--tls-cert` and `--tls-key`."""

import asyncio
import ssl
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from depute import Agent, Network, Runtime
from depute.errors import SetupError
from depute.protocol.card import GRPC, AgentInterface
from depute.protocol.multiplex import SUBPROTOCOL
from depute.server.serving import Listener, serve_app
from depute.settings import load_settings
from depute.transport.discovery import discover_card
from depute.transport.grpc import GrpcBinding
from depute.transport.http import HttpClient
from depute.transport.limits import Limits
from depute.transport.outbound import get_tls_context
from depute_broker.network import create_network_app
from support.messages import build_send_params
from support.processes import start_cli

adder, front = Agent("adder", "Adds."), Agent("front", "Delegates.")


@adder.skill(effect="pure")
async def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


@front.skill(effect="pure")
async def double(number: int, runtime: Runtime) -> int:
    """Doubles a number."""
    return await runtime.delegate("adder.add", {"a": number, "b": number})


def write_certificate(certificate, directory):
    options = {"tls_cert": directory / "cert.pem", "tls_key": directory / "key.pem"}
    certificate.cert_chain_pems[0].write_to_path(options["tls_cert"])
    certificate.private_key_pem.write_to_path(options["tls_key"])
    return options


@asynccontextmanager
async def serve_with_tls(create_app, options):
    listener = Listener("127.0.0.1", 0, settings=load_settings(**options))
    async with serve_app(create_app(listener), listener) as service:
        await service.wait_until_ready()
        yield listener


async def test_agent_serves_https_websocket_and_grpc(tmp_path, certificate_authority):
    options = write_certificate(certificate_authority.issue_cert("127.0.0.1"), tmp_path)
    app = adder.app(data=tmp_path, anonymous=True, grpc_port=0, header_timeout=2, **options)
    http = HttpClient(Limits())
    async with serve_with_tls(lambda _: app, options) as listener, Network(data=tmp_path) as network:
        idle_reader, idle_writer = await asyncio.open_connection("127.0.0.1", listener.port)
        assert network.url == f"https://127.0.0.1:{listener.port}"
        assert await network.call("add", {"a": 1, "b": 2}) == 3
        card = (await discover_card(http, network.url, {})).parse()
        urls = {interface.protocol_binding: interface.url for interface in card.supported_interfaces}
        interface = AgentInterface(url=f"grpcs://{urls.pop(GRPC)}", protocol_binding=GRPC, protocol_version="1.0")
        assert set(urls.values()) == {network.url} and card.signatures
        response = await GrpcBinding(http, interface).call(
            "SendMessage", build_send_params("add", {"a": 1, "b": 2}), {}
        )
        assert response["task"]["status"]["state"] == "TASK_STATE_COMPLETED"
        await http.close()
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(network.url, protocols=[SUBPROTOCOL], ssl=get_tls_context()) as websocket,
        ):
            assert websocket.protocol == SUBPROTOCOL
        assert await idle_reader.read() == b""  # the server closes a connection that starts no handshake
        idle_writer.close()


async def test_hosted_agents_need_not_trust_the_certificate(tmp_path):
    authority = trustme.CA()
    options = write_certificate(authority.issue_cert("127.0.0.1"), tmp_path)
    authority.configure_trust(context := ssl.create_default_context())

    def create_app(listener):
        return create_network_app([adder, front], listener, data=tmp_path, anonymous=True, **options)

    async with serve_with_tls(create_app, options) as listener, aiohttp.ClientSession() as session:
        url, body = f"{listener.url}/agents/front/message:send", build_send_params("double", {"number": 4})
        async with session.post(url, json=body, headers={"a2a-version": "1.0"}, ssl=context) as response:
            assert (await response.json())["task"]["artifacts"][0]["parts"][0]["data"] == 8


async def test_commands_form_a_network_over_tls(tmp_path, certificate_authority):
    options = write_certificate(certificate_authority.issue_cert("localhost"), tmp_path)
    arguments = ["--port", 0, "--tls-cert", "cert.pem", "--tls-key", "key.pem", "--data", tmp_path]
    with start_cli("broker", *arguments, cwd=tmp_path, stderr=subprocess.PIPE) as process:
        try:
            banner = next(line for line in process.stderr if "is ready" in line)
            url = banner.split()[-1].rstrip(".")
            assert url.startswith("https://localhost:")
            async with (
                serve_with_tls(lambda _: adder.app(data=tmp_path, broker=url), options),
                Network(url, data=tmp_path) as network,
            ):
                assert [await network.call("adder.add", {"a": 1, "b": b}) for b in range(4)] == [1, 2, 3, 4]
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("names", "public_url", "expected_host"),
    [
        (["a.example", "127.0.0.1"], None, "127.0.0.1"),
        (["*.example", "a.example"], None, "a.example"),
        (["*.b.example"], "https://a.b.example", "a.b.example"),
    ],
)
def test_listener_url_has_a_host_of_the_certificate(tmp_path, names, public_url, expected_host):
    options = write_certificate(trustme.CA().issue_cert(*names), tmp_path)
    with (listener := Listener("127.0.0.1", 0, settings=load_settings(public_url=public_url, **options))).socket:
        assert listener.urls == (f"https://{expected_host}:{listener.port}",) * 2


def encrypt_key(path):
    key = serialization.load_pem_private_key(path.read_bytes(), None)
    encryption = serialization.BestAvailableEncryption(b"password")
    path.write_bytes(key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption))


@pytest.mark.parametrize(
    ("option", "damage_file", "expected_message"),
    [
        ("tls_cert", Path.unlink, r"Cannot read --tls-cert .*cert.pem \(No such file"),
        ("tls_key", Path.unlink, "Cannot read --tls-key"),
        ("tls_cert", lambda path: path.write_text("text"), "contains no PEM certificate"),
        ("tls_key", lambda path: path.write_text("text"), "contains no PEM private key"),
        ("tls_key", encrypt_key, "is encrypted"),
        ("tls_key", lambda path: trustme.CA().private_key_pem.write_to_path(path), "does not match"),
    ],
)
def test_unusable_file_is_named(tmp_path, option, damage_file, expected_message):
    options = write_certificate(trustme.CA().issue_cert("127.0.0.1"), tmp_path)
    damage_file(options[option])
    with pytest.raises(SetupError, match=expected_message):
        Listener("127.0.0.1", 0, settings=load_settings(**options))


@pytest.mark.parametrize("option", ["tls_cert", "tls_key"])
def test_certificate_and_key_are_required_together(option):
    with pytest.raises(SetupError, match="must be set together"):
        load_settings(**{option: "file.pem"})
