"""Agent Card signatures, and their interoperability with a2a-sdk."""

import base64
from copy import deepcopy

import pytest
import rfc8785
from a2a.client.card_resolver import parse_agent_card
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.utils.signing import create_agent_card_signer, create_signature_verifier
from joserfc import jws
from jwt import PyJWK

from depute import Agent
from depute.auth.card_signature import JWKS_PATH, BadSignature, sign_card, verify_card
from depute.auth.issuer import Issuer
from depute.auth.signing import generate_key, get_public_jwk, load_key
from depute.auth.verifier import Verifier
from depute.protocol.card import CARD_PATH
from depute.protocol.compat.v03_card import add_legacy_fields
from depute.protocol.errors import Unauthenticated
from depute.settings import Settings
from support.servers import HTTP, serve_agent

agent = Agent("greeter", "Grüßt.")


@agent.skill(effect="pure", scopes=["greet"])
def greet(name: str = "", times: int = 2**63) -> str:
    """Greets."""
    return name


KEY = generate_key()
PINNED_JWKS = {"keys": [get_public_jwk(generate_key()), get_public_jwk(KEY)]}
CARD = add_legacy_fields(agent.card().to_dict())


def get_first_schema(card):
    return card["capabilities"]["extensions"][0]["params"]["schemas"][0]["schema"]


def sign_card_with_sdk():
    sign = create_agent_card_signer(PyJWK(KEY), {"alg": "ES256", "kid": KEY["kid"], "typ": "JOSE"})
    return agent_card_to_dict(sign(parse_agent_card(deepcopy(CARD))))


def test_signatures_interoperate_with_sdk():
    signed_card = sign_card(CARD, load_key(KEY))
    verify_card(signed_card, PINNED_JWKS)
    verify_card(sign_card_with_sdk(), PINNED_JWKS)
    create_signature_verifier(lambda *_: PyJWK(get_public_jwk(KEY)), ["ES256"])(parse_agent_card(deepcopy(signed_card)))


def test_canonical_form_matches_specification():
    card = {"name": "A", "description": "", "capabilities": {"streaming": False, "extensions": []}, "skills": []}
    payload = '{"capabilities":{"streaming":false},"description":"","name":"A","skills":[]}'
    protected, _, signature = jws.serialize_compact({"alg": "ES256"}, payload, load_key(KEY)).split(".")
    verify_card(card | {"signatures": [{"protected": protected, "signature": signature}]}, PINNED_JWKS)


MUTATIONS = [
    lambda card: card.update(description="Another."),
    lambda card: card.update(url="https://other.example"),
    lambda card: card.update(additionalInterfaces=[{"url": "other.example:443", "transport": "GRPC"}]),
    lambda card: card.update(default_input_modes=["text/html"]),
    lambda card: card["securitySchemes"]["bearer"].update(flows={"password": {"tokenUrl": "https://other.example"}}),
]
EMPTY_VALUE_MUTATIONS = [
    lambda card: get_first_schema(card)["properties"].update(more={}),
    lambda card: card["securityRequirements"].append({}),
    lambda card: card.pop("security"),
]


@pytest.mark.parametrize("mutate", MUTATIONS + EMPTY_VALUE_MUTATIONS)
def test_any_mutation_invalidates_signature(mutate):
    card = deepcopy(sign_card(CARD, load_key(KEY)))
    mutate(card)
    for signatures in (card["signatures"], card["signatures"][1:]):
        with pytest.raises(BadSignature):
            verify_card(card | {"signatures": signatures}, PINNED_JWKS)


@pytest.mark.parametrize("mutate", MUTATIONS)
def test_mutation_invalidates_sdk_partial_signature(mutate):
    mutate(card := sign_card_with_sdk())
    with pytest.raises(BadSignature):
        verify_card(card, PINNED_JWKS)


@pytest.mark.parametrize(
    "signatures",
    [None, [], "x", [3], [{}], [{"protected": "e30", "signature": 1}], [{"protected": "MQ", "signature": ""}]],
)
def test_malformed_signatures_are_rejected(signatures):
    with pytest.raises(BadSignature):
        verify_card(CARD | {"signatures": signatures}, PINNED_JWKS)


def test_signature_by_unpinned_key_is_rejected():
    with pytest.raises(BadSignature):
        verify_card(sign_card(CARD, load_key(generate_key())), PINNED_JWKS)


def test_card_signature_is_not_accepted_as_token(tmp_path):
    issuer, claims = Issuer(tmp_path), {"use": "token", "sub": "ada", "iat": 1, "exp": 2**40, "aud": "issuer"}
    [signature] = issuer.sign_card(claims)["signatures"]
    payload = base64.urlsafe_b64encode(rfc8785.dumps(claims)).rstrip(b"=").decode()
    with pytest.raises(Unauthenticated):
        Verifier(issuer, ["issuer"], Settings()).verify_authorization(
            f"Bearer {signature['protected']}.{payload}.{signature['signature']}"
        )


@pytest.mark.parametrize("public_url", [None, "https://greeter.example"])
def test_url_from_request_header_is_never_signed(tmp_path, public_url):
    with serve_agent(agent, tmp_path, public_url=public_url) as server:
        keys = HTTP.get(server.url + JWKS_PATH).json()
        assert not any("d" in key for key in keys["keys"])
        verify_card(HTTP.get(server.url + CARD_PATH).json(), keys)
        for name, value in {
            "host": "other.example",
            "x-forwarded-host": "other.example",
            "x-forwarded-prefix": "/other",
        }.items():
            card = HTTP.get(server.url + CARD_PATH, headers={name: value}).json()
            assert ("signatures" in card, "other" in card["url"]) == (bool(public_url), not public_url)
