"""The HTTP client's request headers and TLS certificate verification."""

import httpx
import pytest
import trustme

from depute import Limits
from depute.errors import DeputeError, SetupError, Unreachable
from depute.transport.connections import ConnectionPool
from depute.transport.http import HttpClient
from support.header_echo import serve_header_echo


@pytest.fixture
async def http():
    yield (http := HttpClient(Limits()))
    await http.close()


async def test_client_supports_http_and_https_with_private_ca(http, certificate_authority):
    with (
        serve_header_echo() as http_server,
        serve_header_echo(certificate_authority.issue_cert("127.0.0.1")) as https_server,
    ):
        for server in (http_server, https_server, http_server):
            assert (await http.request_json("GET", server.url, {}))["host"] == f"127.0.0.1:{server.server_port}"


async def test_custom_transport_handles_http_and_https(certificate_authority):
    http = HttpClient(
        Limits(), ConnectionPool(Limits(), httpx.MockTransport(lambda _: httpx.Response(200, json="given")))
    )
    with (
        serve_header_echo() as http_server,
        serve_header_echo(certificate_authority.issue_cert("127.0.0.1")) as https_server,
    ):
        assert [await http.request_json("GET", server.url, {}) for server in (http_server, https_server)] == [
            "given"
        ] * 2


@pytest.mark.parametrize("invalid_field", ["authority", "name"])
async def test_invalid_certificate_is_rejected_before_sending(http, certificate_authority, invalid_field):
    invalid_certificate = (
        trustme.CA().issue_cert("127.0.0.1")
        if invalid_field == "authority"
        else certificate_authority.issue_cert("other.test")
    )
    with (
        serve_header_echo(invalid_certificate) as server,
        pytest.raises(Unreachable, match="CERTIFICATE_VERIFY_FAILED") as raised,
    ):
        await http.request_json("POST", server.url, {}, b"{}")
    assert (raised.value.sent, server.request_count) == (False, 0)


@pytest.mark.parametrize("corrupt_file", [lambda path: path.unlink(), lambda path: path.write_text("no certificate")])
async def test_unreadable_ca_file_error_names_ssl_cert_file(http, certificate_authority, tmp_path, corrupt_file):
    corrupt_file(tmp_path / "ca.pem")
    with (
        serve_header_echo(certificate_authority.issue_cert("127.0.0.1")) as server,
        pytest.raises(SetupError, match="SSL_CERT_FILE"),
    ):
        await http.request_json("GET", server.url, {})


async def test_content_length_and_credentials_are_per_request(http):
    with serve_header_echo() as server:
        for method, body, token in [
            ("POST", b"[1]", "a"),
            ("POST", b"[100]", "a"),
            ("PUT", b"{}", "b"),
            ("POST", None, "a"),
        ]:
            received_headers = await http.request_json(method, server.url, {"authorization": token}, body)
            assert (received_headers["content-length"], received_headers["authorization"]) == (
                str(len(body or b"")),
                token,
            )
            assert "transfer-encoding" not in received_headers
        assert (await http.request_json("GET", server.url, {})).keys() == {"host", "accept-encoding", "user-agent"}


@pytest.mark.parametrize(
    "headers", [{"x-key": "secret\r\nx-more: 1"}, {"x-key": "secret\n"}, {"x-key": "secrét"}, {"x\r\nx-key": "secret"}]
)
async def test_invalid_header_is_rejected_without_leaking_its_value(http, headers):
    with serve_header_echo() as server, pytest.raises(DeputeError, match="x-key") as raised:
        await http.request_json("POST", server.url, headers, b"{}")
    assert "secr" not in str(raised.value)
    assert server.request_count == 0
