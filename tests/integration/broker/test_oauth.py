"""Token requests for external agents, against a fake authorization server."""

from urllib.parse import parse_qsl

import pytest
from starlette.responses import JSONResponse, Response

from depute import DeputeError, InvalidParams, SyncNetwork, TaskFailed
from support.cli import run_cli
from support.external_agents import run_fake_agent
from support.fake_mcp import run_fake_mcp_server
from support.fixtures import create_network_fixture

CLIENT = {"client_id": "me", "client_secret": "hush&hush=1"}
TOKEN_RESPONSE = JSONResponse({"access_token": "issued-token", "expires_in": 0})
RESOURCE_METADATA_PATH = "/.well-known/oauth-protected-resource/mcp"
ISSUER_METADATA_PATH = "/.well-known/oauth-authorization-server"

server = create_network_fixture([])


@pytest.fixture(scope="module")
def network(server):
    with SyncNetwork(data=server.data) as network:
        yield network


@pytest.fixture
def mcp():
    with run_fake_mcp_server() as mcp:
        yield mcp


@pytest.fixture
def issuer():
    with run_fake_agent() as issuer:
        issuer.script["/token"] = TOKEN_RESPONSE
        issuer.script[ISSUER_METADATA_PATH] = build_issuer_metadata(issuer.url, f"{issuer.url}/token")
        yield issuer


@pytest.fixture
def register_server(network, mcp, issuer):
    defaults = CLIENT | {"mcp": True, "token_url": f"{issuer.url}/token"}
    return lambda **options: network.register(mcp.url, **defaults | options)


def build_issuer_metadata(issuer_url, token_url):
    return JSONResponse({"issuer": issuer_url, "token_endpoint": token_url})


def parse_form(request):
    return dict(parse_qsl(request.state.body.decode()))


def list_forms(issuer):
    return [parse_form(request) for request in issuer.get_requests("/token")]


def test_resource_defaults_to_the_mcp_url_without_its_query(network, mcp, issuer):
    registration = network.register(f"{mcp.url}?key=1", mcp=True, token_url=f"{issuer.url}/token", **CLIENT)
    assert (registration.warnings, network.call(f"{registration.name}.run")) == ([], "done")
    assert list_forms(issuer)[-1] == {"grant_type": "client_credentials", "resource": mcp.url}
    assert mcp.http.requests[-1].headers["authorization"] == "Bearer issued-token"


def test_command_line_options_reach_the_token_request_of_an_a2a_agent(server, issuer):
    options = ["--client-id", "me", "--client-secret", CLIENT["client_secret"], "--token-url", f"{issuer.url}/token"]
    options += ["--oauth-resource", "api://peer/", "--oauth-audience", "https://peer.example/"]
    with run_fake_agent() as peer:
        run_cli("register", peer.url, *options, "--token-auth-method", "client_secret_post", data=server.data)
    expected_form = {"grant_type": "client_credentials", "resource": "api://peer/", "audience": "https://peer.example/"}
    assert list_forms(issuer)[0] == expected_form | CLIENT
    assert not any("authorization" in request.headers for request in issuer.requests)


@pytest.mark.parametrize(
    ("status_code", "error", "description"),
    [
        (400, "invalid_request", "AADSTS901002: The 'resource' request parameter is not supported."),
        (400, "invalid_target", "AADSTS9010010: The resource parameter does not match the requested scopes."),
        (403, "access_denied", "Service not enabled within domain: {resource}"),
    ],
)
def test_only_a_default_resource_is_omitted_after_a_rejection(
    network, register_server, mcp, issuer, status_code, error, description
):
    rejection = JSONResponse({"error": error, "error_description": description.format(resource=mcp.url)}, status_code)
    issuer.script["/token"] = lambda request: rejection if "resource" in parse_form(request) else TOKEN_RESPONSE
    with pytest.raises(DeputeError, match=f"{error}: {description[:12]}"):
        register_server(oauth_resource=mcp.url)
    issuer.requests.clear()
    registration = register_server()
    assert f"rejected resource={mcp.url}" in registration.warnings[0]
    assert ["resource" in form for form in list_forms(issuer)[:3]] == [True, False, False]
    assert network.call(f"{registration.name}.run") == "done"


def test_client_secret_post_is_tried_after_basic_unless_the_method_is_set(register_server, mcp, issuer):
    rejection = JSONResponse({"error": "invalid_client"}, 401)
    issuer.script["/token"] = lambda request: rejection if "authorization" in request.headers else TOKEN_RESPONSE
    with pytest.raises(DeputeError, match="invalid_client"):
        register_server(token_auth_method="client_secret_basic")
    assert not any("client_secret" in form for form in list_forms(issuer))
    assert register_server().warnings == []
    assert list_forms(issuer)[-1] == {"grant_type": "client_credentials", "resource": mcp.url} | CLIENT


def test_rejection_of_another_parameter_is_reported_without_the_secret(register_server, issuer):
    description = f"Unknown scope for {CLIENT['client_secret']}"
    issuer.script["/token"] = JSONResponse({"error": "invalid_scope", "error_description": description}, 400)
    with pytest.raises(DeputeError, match=r"invalid_scope: Unknown scope for \[redacted\]"):
        register_server()
    assert all("resource" in form and "client_secret" not in form for form in list_forms(issuer))


def test_call_fails_plainly_if_a_rejected_token_cannot_be_renewed(network, register_server, mcp, issuer):
    def reject_call(_):
        issuer.script["/token"] = Response(status_code=503)
        return Response(status_code=401)

    mcp.handlers["tools/call"] = reject_call
    with pytest.raises(TaskFailed, match="OAuth server returned HTTP 503"):
        network.call(f"{register_server().name}.run")


def test_token_request_follows_no_redirect(register_server, issuer):
    issuer.script["/token"] = Response(status_code=307, headers={"location": f"{issuer.url}/other"})
    with pytest.raises(DeputeError, match="307"):
        register_server()
    assert not issuer.get_requests("/other")


def test_discovered_authorization_server_needs_confirmation(network, register_server, mcp, issuer):
    with pytest.raises(DeputeError, match="publishes no authorization server"):
        register_server(token_url=None)
    mcp.http.script[RESOURCE_METADATA_PATH] = JSONResponse({"resource": mcp.url, "authorization_servers": [issuer.url]})
    with pytest.raises(DeputeError, match=f"{issuer.url}.*confirm it"):
        register_server(token_url=None)
    assert issuer.requests == []
    assert not any("authorization" in request.headers for request in mcp.http.requests)

    registration = register_server(token_url=None, allow_origins=[issuer.url])
    issuer.script[ISSUER_METADATA_PATH] = build_issuer_metadata(issuer.url, f"{issuer.url}/other")
    assert network.call(f"{registration.name}.run") == "done"
    assert not issuer.get_requests("/other")


def test_metadata_from_the_challenge_cannot_send_the_secret_to_another_origin(register_server, mcp, issuer):
    own_url = mcp.http.url
    challenge = {"www-authenticate": f'Bearer resource_metadata="{own_url}/metadata"'}
    mcp.handlers["ping"] = Response(status_code=401, headers=challenge)
    mcp.http.script["/metadata"] = JSONResponse({"resource": mcp.url, "authorization_servers": [own_url]})
    for issuer_url, expected_message in ((own_url, "would send the secret"), (issuer.url, "No metadata was found")):
        mcp.http.script[ISSUER_METADATA_PATH] = build_issuer_metadata(issuer_url, f"{issuer.url}/token")
        with pytest.raises(DeputeError, match=expected_message):
            register_server(token_url=None)
    assert issuer.requests == []


def test_invalid_oauth_options_are_rejected(network, register_server, mcp):
    with pytest.raises(InvalidParams, match="client_secret_post"):
        register_server(token_auth_method="post")
    with pytest.raises(InvalidParams, match="needs an OAuth client"):
        network.register(mcp.url, mcp=True, oauth_audience="api")
