"""Authentication with a fake OpenID Connect provider."""

import time

import pytest
from joserfc import jwt
from joserfc.jwk import ECKey, OctKey, RSAKey
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from depute import Agent, Runtime
from depute.auth.keystore import edit_keystore
from depute.errors import SetupError
from depute.protocol.card import CARD_PATH
from depute.settings import load_settings
from support.external_agents import serve_asgi_app
from support.messages import build_send_params
from support.ports import reserve_port
from support.servers import HTTP, serve_agent, serve_network
from support.waiting import wait_until

agent = Agent("desk", "Serves people.")
agent.skill(lambda: "paid", name="pay", description="Pays.", scopes=["pay"])
RSA_KEY = RSAKey.generate_key(auto_kid=True)
HMAC_KEY = OctKey.generate_key(auto_kid=True)


@agent.skill(effect="pure")
async def get_caller(runtime: Runtime) -> list[str | None]:
    """Returns the caller's id and the root user."""
    return [runtime.caller.id, runtime.caller.person]


class FakeOidcProvider:
    def __init__(self):
        self.keys, self.fetch_count = [RSA_KEY.as_dict(private=False), HMAC_KEY.as_dict(), {"kty": "unheard-of"}], 0

    def create_app(self, url):
        def get_jwks(_):
            self.fetch_count += 1
            return JSONResponse({"keys": self.keys})

        self.issuer = f"{url}/"
        discovery_response = JSONResponse({"issuer": self.issuer, "jwks_uri": f"{url}/keys"})
        return Starlette(
            routes=[Route("/.well-known/openid-configuration", lambda _: discovery_response), Route("/keys", get_jwks)]
        )

    def issue_token(self, key=RSA_KEY, alg="RS256", **claims):
        default_claims = {
            "iss": self.issuer,
            "aud": ["depute"],
            "sub": "ada",
            "iat": time.time() - 1,
            "exp": time.time() + 60,
        }
        claims = {name: value for name, value in (default_claims | claims).items() if value is not None}
        return jwt.encode({"alg": alg, "typ": "at+jwt"} | ({"kid": key.kid} if key.kid else {}), claims, key, [alg])


@pytest.fixture(scope="module")
def provider():
    with serve_asgi_app((provider := FakeOidcProvider()).create_app):
        yield provider


@pytest.fixture(scope="module", params=["broker", "alone"])
def server(request, provider, tmp_path_factory):
    options = {"oidc_issuer": provider.issuer, "oidc_audience": "depute"}
    options |= {"oidc_approver_claim": "realm.roles", "oidc_approver_value": "finance"}
    data_directory, has_broker = tmp_path_factory.mktemp("data"), request.param == "broker"
    with (
        serve_network([agent], data_directory, **options)
        if has_broker
        else serve_agent(agent, data_directory, **options) as server
    ):
        server.url += "/agents/desk" * has_broker
        yield server


def get_status_code(server, token):
    return server.post({}, token=token).status_code


def test_oidc_user_is_distinct_from_local_user_of_same_name(server, provider):
    task = server.call_rpc("SendMessage", build_send_params("get_caller", {}), token=provider.issue_token())["result"][
        "task"
    ]
    assert task["artifacts"][0]["parts"][0]["data"] == ["person:oidc:ada", "oidc:ada"]
    assert "error" in server.call_rpc("GetTask", {"id": task["id"]}, token=server.issue_token("ada"))
    with pytest.raises(SetupError, match="reserved for"):
        server.issue_token("oidc:ada")


def test_claims_grant_scopes_and_approver_role(server, provider):
    assert (
        "scope pay"
        in server.call_rpc("SendMessage", build_send_params("pay", {}), token=provider.issue_token())["error"][
            "message"
        ]
    )
    task = server.call_rpc("SendMessage", build_send_params("pay", {}), token=provider.issue_token(scope="openid pay"))[
        "result"
    ]["task"]
    for roles, is_visible in ((["staff", "finance"], True), (["finance-interns"], False), ("not finance", False)):
        token = provider.issue_token(sub="bob", realm={"roles": roles}, approver=True)
        assert ("result" in server.call_rpc("GetTask", {"id": task["id"]}, token=token)) == is_visible


@pytest.mark.parametrize(
    "invalid_claims",
    [
        {"aud": "other"},
        {"aud": None},
        {"iss": "https://other.example"},
        {"sub": None},
        {"sub": "a\nb"},
        {"exp": 1},
        {"exp": None},
        {"exp": "soon"},
        {"nbf": 2**40},
    ],
    ids=str,
)
def test_token_with_invalid_claims_is_rejected(server, provider, invalid_claims):
    assert get_status_code(server, provider.issue_token(**invalid_claims)) == 401


def test_token_not_signed_by_provider_private_key_is_rejected(server, provider):
    same_id_key = RSAKey.generate_key(parameters={"kid": RSA_KEY.kid})
    public_as_secret = OctKey.import_key(RSA_KEY.as_dict()["n"], {"kid": RSA_KEY.kid})
    unsigned = provider.issue_token().rpartition(".")[0] + "."
    for token in (provider.issue_token(same_id_key), provider.issue_token(public_as_secret, "HS256"), unsigned):
        assert get_status_code(server, token) == 401


def test_unknown_key_id_triggers_rate_limited_jwks_refresh(server, provider):
    new_key, initial_fetch_count = ECKey.generate_key(auto_kid=True), provider.fetch_count
    provider.keys.append(new_key.as_dict(private=False))
    wait_until(lambda: get_status_code(server, provider.issue_token(new_key, "ES256")) == 200)
    for _ in range(10):
        assert get_status_code(server, provider.issue_token(ECKey.generate_key(auto_kid=True), "ES256")) == 401
    assert get_status_code(server, provider.issue_token(HMAC_KEY, "HS256")) == 401
    assert provider.fetch_count == initial_fetch_count + 1


def test_key_rotation_without_key_ids(tmp_path):
    provider, (first_key, second_key) = FakeOidcProvider(), (ECKey.generate_key() for _ in range(2))
    provider.keys = [first_key.as_dict(private=False)]
    with (
        serve_asgi_app(provider.create_app),
        serve_agent(agent, tmp_path, oidc_issuer=provider.issuer, oidc_audience="depute") as server,
    ):
        assert get_status_code(server, provider.issue_token(first_key, "ES256")) == 200
        provider.keys = [second_key.as_dict(private=False)]
        assert get_status_code(server, provider.issue_token(second_key, "ES256")) == 503
        wait_until(lambda: get_status_code(server, provider.issue_token(second_key, "ES256")) == 200)
        assert get_status_code(server, provider.issue_token(first_key, "ES256")) == 401


@pytest.mark.parametrize(
    ("path", "claims"),
    [
        ("resource_access.app.example.roles", {"resource_access": {"app": {}, "app.example": {"roles": ["pay"]}}}),
        ("https://app.example/user.roles", {"https://app.example/user": {"roles": ["pay"]}}),
        ("https://app.example/roles", {"https://app.example/roles": ["pay"]}),
    ],
)
def test_claim_path_segments_may_contain_dots(tmp_path, provider, path, claims):
    with serve_agent(
        agent, tmp_path, oidc_issuer=provider.issuer, oidc_audience="depute", oidc_scopes_claim=path
    ) as server:
        assert "result" in server.call_rpc(
            "SendMessage", build_send_params("pay", {}), token=provider.issue_token(**claims)
        )


@pytest.mark.parametrize(
    ("claims", "is_allowed"),
    [
        ({"scp": "read pay"}, True),
        ({"scp": ["read", "pay"]}, True),
        ({"scp": "payroll"}, False),
        ({"scope": "read", "scp": "pay"}, False),
    ],
)
def test_scp_claim_holds_the_scopes_of_a_token_without_scope(server, provider, claims, is_allowed):
    response = server.call_rpc("SendMessage", build_send_params("pay", {}), token=provider.issue_token(**claims))
    assert ("result" in response) == is_allowed


def test_mcp_endpoint_names_the_provider_and_accepts_tokens_for_its_resource(tmp_path, provider):
    public_url, metadata_path = "https://depute.example/team", "/.well-known/oauth-protected-resource/mcp"
    options = {"oidc_issuer": provider.issuer, "oidc_audience": "depute", "oidc_approver_claim": "admin"}
    with serve_network([agent], tmp_path, public_url=public_url, **options) as server:

        def send_request(method, path, audience=None, json=None, **headers):
            token = audience and provider.issue_token(aud=audience, admin=True)
            headers |= {"accept": "application/json, text/event-stream"}
            headers |= {"authorization": f"Bearer {token}"} if token else {}
            return HTTP.request(method, server.url + path, json=json, headers=headers)

        challenge = f'resource_metadata="{public_url}{metadata_path}"'
        assert send_request("POST", "/mcp").headers["www-authenticate"] == f"Bearer {challenge}"
        metadata = send_request("GET", metadata_path).json()
        assert (metadata["resource"], metadata["authorization_servers"]) == (f"{public_url}/mcp", [provider.issuer])
        rejection = send_request("POST", "/mcp", "https://other.example/mcp", host="other.example")
        assert rejection.status_code == 401
        assert rejection.headers["www-authenticate"] == f'Bearer error="invalid_token", {challenge}'

        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "desk__get_caller"}}
        response = send_request("POST", "/mcp", metadata["resource"], call, origin="https://depute.example")
        assert "oidc:ada" in response.text
        assert send_request("DELETE", "/outside/none", metadata["resource"]).status_code == 403
        assert send_request("DELETE", "/outside/none", "depute").status_code == 404


def test_oidc_user_can_be_revoked(server, provider):
    token = provider.issue_token(sub="eve")
    assert get_status_code(server, token) == 200
    with edit_keystore(server.data / server.issuer_name) as keys:
        keys.revoke_subject("person:oidc:eve")
    wait_until(lambda: get_status_code(server, token) == 401)


def test_card_declares_oidc_security_scheme(server, provider):
    card = HTTP.get(server.url + CARD_PATH).json()
    scheme = card["securitySchemes"]["oidc"]["openIdConnectSecurityScheme"]
    assert HTTP.get(scheme["openIdConnectUrl"]).json()["issuer"] == provider.issuer
    assert card["security"] == [{"bearer": []}, {"oidc": []}]
    assert card["skills"][0]["security"] == [{"bearer": ["pay"]}, {"oidc": ["pay"]}]


def test_provider_outage_affects_only_oidc_users(tmp_path, provider):
    unreachable_url = f"http://127.0.0.1:{reserve_port()}"
    with serve_agent(agent, tmp_path, oidc_issuer=unreachable_url, oidc_audience="depute") as server:
        assert (
            get_status_code(server, provider.issue_token(iss=unreachable_url)),
            get_status_code(server, server.local_token),
        ) == (503, 200)


def test_email_claim_requires_email_verified(tmp_path, provider):
    with serve_agent(
        agent, tmp_path, oidc_issuer=provider.issuer, oidc_audience="depute", oidc_name_claim="email"
    ) as server:
        tokens = [
            provider.issue_token(email="ada@example.com", email_verified=is_verified)
            for is_verified in (True, False, None)
        ]
        assert [get_status_code(server, token) for token in tokens] == [200, 401, 401]


@pytest.mark.parametrize(
    ("issuer", "expected_message"), [("http://login.example", "https"), ("https://login.example", "audience")]
)
def test_insecure_oidc_settings_are_rejected(issuer, expected_message):
    with pytest.raises(SetupError, match=expected_message):
        load_settings(oidc_issuer=issuer)
