"""Outbound requests through the real tinyproxy, which requires a password."""

import asyncio
import os
import subprocess

import pytest

from depute.errors import Unreachable
from depute.transport.http import HttpClient
from depute.transport.limits import Limits
from depute.transport.outbound import get_user_agent
from support.header_echo import serve_header_echo
from support.ports import is_listening, reserve_port
from support.waiting import wait_until

pytestmark = pytest.mark.system
both_schemes = pytest.mark.parametrize("scheme", ["http", "https"])


@pytest.fixture(scope="module")
def proxy_port(tmp_path_factory):
    port, path = reserve_port(), tmp_path_factory.mktemp("tinyproxy") / "tinyproxy.conf"
    path.write_text(f"Listen 127.0.0.1\nPort {port}\nBasicAuth ada secret\nLogLevel Critical\n")
    with subprocess.Popen(["tinyproxy", "-d", "-c", path]) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_listening(port))
            assert process.poll() is None
            yield port
        finally:
            process.kill()


@pytest.fixture
async def send_request(proxy_port, monkeypatch):
    async def send_request(url, userinfo="ada:secret@"):
        monkeypatch.setenv("ALL_PROXY", f"http://{userinfo}127.0.0.1:{proxy_port}")
        return await http.request_json("POST", url, {})

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    http = HttpClient(Limits())
    yield send_request
    await http.close()


@both_schemes
async def test_request_is_forwarded_without_the_password(send_request, certificate_authority, scheme):
    with serve_header_echo(certificate_authority.issue_cert("127.0.0.1") if scheme == "https" else None) as server:
        headers = await send_request(f"{scheme}://127.0.0.1:{server.server_port}/")
    assert headers["user-agent"] == get_user_agent()
    assert "proxy-authorization" not in headers


@both_schemes
@pytest.mark.parametrize(
    ("userinfo", "expected_message"),
    [("", "valid USER:PASSWORD"), ("ada:wrong@", "valid USER:PASSWORD"), ("ada:secret@", "server is running")],
)
async def test_wrong_password_or_stopped_server_is_not_sent(send_request, scheme, userinfo, expected_message):
    with pytest.raises(Unreachable, match=expected_message) as raised:
        await send_request(f"{scheme}://127.0.0.1:{reserve_port()}/", userinfo)
    assert not raised.value.sent


async def test_truncated_response_counts_as_sent(send_request):
    async def send_status_line(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\n")
        writer.close()

    async with await asyncio.start_server(send_status_line, "127.0.0.1", 0) as server:
        with pytest.raises(Unreachable, match=r"was lost\.$") as raised:
            await send_request(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/")
    assert raised.value.sent
