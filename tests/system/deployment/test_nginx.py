"""Servers behind the real nginx, with the manual's configuration and with nginx's defaults."""

import asyncio
import os
import subprocess
from contextlib import contextmanager

import pytest

from depute import Agent, File, Network
from depute.errors import Unreachable
from depute.protocol.errors import Unauthenticated
from depute.transport.limits import Limits
from support.manual import read_configuration
from support.paths import ROOT
from support.ports import is_listening, reserve_port
from support.servers import serve_agent, serve_network
from support.waiting import wait_until

pytestmark = pytest.mark.system

agent = Agent("lab", "Does small things.")
received_lines = []


@agent.skill(effect="pure")
async def count_characters(text: str, delay: float = 0) -> int:
    """Counts the characters of a text after a delay."""
    await asyncio.sleep(delay)
    return len(text)


@agent.skill(effect="pure")
async def copy_file(file: File) -> File:
    """Returns the file."""
    return file


@agent.skill(effect="pure")
async def write_lines():
    """Yields a second line once the client has received the first."""
    yield "first"
    await asyncio.to_thread(wait_until, lambda: received_lines)
    yield "second"


@contextmanager
def run_nginx(directory, port, configuration):
    """Run nginx with `configuration` in its http block."""
    temporary_paths = "".join(
        f"{name}_temp_path {directory};" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (directory / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {directory}/nginx.pid; events {{}}"
        f"http {{ access_log {directory}/access.log; {temporary_paths}\n{configuration} }}"
    )
    with subprocess.Popen(["nginx", "-e", "stderr", "-c", directory / "nginx.conf"]) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_listening(port))
            assert process.poll() is None
            yield
        finally:
            process.kill()


def run_default_nginx(directory, port, upstream_url):
    return run_nginx(
        directory, port, f"server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {upstream_url}; }} }}"
    )


@pytest.mark.parametrize(("is_network", "prefix"), [(True, ""), (False, ""), (True, "/team")])
async def test_documented_configuration_carries_every_kind_of_call(tmp_path, certificate_authority, is_network, prefix):
    certificate, port = certificate_authority.issue_cert("127.0.0.1"), reserve_port()
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "fullchain.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    url, content = f"https://127.0.0.1:{port}{prefix}", os.urandom(4 * 1024 * 1024 + 1)  # two parts
    (tmp_path / "large.bin").write_bytes(content)
    received_lines.clear()
    options = {"public_url": url} if prefix else {}
    with serve_network([agent], tmp_path, **options) if is_network else serve_agent(agent, tmp_path) as server:
        configuration = read_configuration(ROOT / "docs/guides/hosting.md", "nginx")
        for documented, actual in {
            "127.0.0.1:8000": server.url.removeprefix("http://"),
            "listen 443": f"listen 127.0.0.1:{port}",
            "/etc/ssl/depute": str(tmp_path),
            "location / ": f"location {prefix}/ ",
            "http://depute;": "http://depute/;" if prefix else "http://depute;",
        }.items():
            assert documented in configuration
            configuration = configuration.replace(documented, actual)
        # The outer timeout stands for nginx's default of 60 s, which the configuration must override.
        with run_nginx(tmp_path, port, f"proxy_read_timeout 200ms;\n{configuration}"):
            async with Network(url, token=server.local_token, limits=Limits(patience=0)) as network:
                [card] = await network.cards()
                assert {interface.url for interface in card.supported_interfaces} == {url + "/agents/lab" * is_network}
                long_text = "x" * 1_100_000  # over nginx's default limit
                assert await network.call("lab.count_characters", {"text": long_text, "delay": 0.5}) == len(long_text)
                for _ in range(3):
                    assert await network.call("lab.count_characters", {"text": "abc"}) == 3
                async for update in (await network.start("lab.write_lines")).stream():
                    if update.chunk is not None:
                        received_lines.append(update.chunk)
                assert received_lines == ["first", "second"]
                file = await network.call(
                    "lab.copy_file", {"file": File.from_path(tmp_path / "large.bin")}, returns=File
                )
                downloaded = b"".join([chunk async for chunk in network.stream_file(file)])
                assert downloaded == content
            wait_until(lambda: '" 101 ' in (tmp_path / "access.log").read_text())
            assert '" 504 ' not in (tmp_path / "access.log").read_text()


async def test_broker_works_behind_default_nginx(tmp_path):
    with serve_network([agent], tmp_path) as server, run_default_nginx(tmp_path, port := reserve_port(), server.url):
        async with Network(f"http://127.0.0.1:{port}", token=server.local_token) as network:
            assert await network.call("lab.count_characters", {"text": "abc"}) == 3


async def test_agent_behind_default_nginx_is_diagnosed(tmp_path):
    url = f"http://127.0.0.1:{(port := reserve_port())}"
    expected_message = f"gives another origin.* forward the Host .* --public-url {url}"
    with serve_agent(agent, tmp_path, reserve_port()) as server, run_default_nginx(tmp_path, port, server.url):
        network = Network(url, token=server.local_token, limits=Limits(patience=0))
        with pytest.raises(Unauthenticated, match=expected_message):
            await network.call("count_characters", {"text": "abc"})
    async with network:  # from another machine, the card's address refuses connections
        with pytest.raises(Unreachable):
            await network.call("count_characters", {"text": "abc"})  # it may use a connection that was closed
        with pytest.raises(Unreachable, match=expected_message):
            await network.call("count_characters", {"text": "abc"})
