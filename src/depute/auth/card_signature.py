"""Agent Card signatures (A2A section 8.4), created and verified on the card's wire JSON.

Implementations disagree on the signed payload, so a card has three canonical forms:

1. The full card, without default values.
2. The first form without the A2A 0.3 fields, which a protobuf-based reader discards.
3. The form of a2a-sdk: the second without any empty value, even inside a schema.

Depute signs each form. Signatures over the partial forms (2 and 3) are flagged in their protected header and are never
accepted by Depute, so stripping the full signature is not a downgrade. Another signer's signature over a partial form
is accepted if that form covers every URL in the card.
"""

import base64
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Protocol

import rfc8785
from joserfc import jwk, jws
from joserfc.errors import JoseError
from joserfc.jwk import ECKey
from pydantic_core import from_json

from depute.auth.signing import ALGORITHM
from depute.errors import DeputeError
from depute.protocol.base import Json
from depute.protocol.compat.v03_card import remove_legacy_fields

JWKS_PATH = "/.well-known/jwks.json"

# HMAC is excluded to prevent algorithm confusion, in which a public key is used as the shared secret.
ASYMMETRIC_ALGORITHMS = [
    "ES256",
    "ES384",
    "ES512",
    "RS256",
    "RS384",
    "RS512",
    "PS256",
    "PS384",
    "PS512",
    "EdDSA",
    "Ed25519",
]
_MAX_SIGNATURES = 16
_PARTIAL_FORM_HEADER = "narrow"

_ALWAYS_PRESENT_FIELDS = {
    "": {"name", "description", "version", "supportedInterfaces", "defaultInputModes", "defaultOutputModes", "skills"}
    | {"documentationUrl", "iconUrl"},
    "capabilities": {"streaming", "pushNotifications", "extendedAgentCard"},
    "provider": {"url", "organization"},
    "skills": {"id", "name", "description", "tags"},
    "supportedInterfaces": {"url", "protocolBinding", "protocolVersion"},
}
"""The proto's REQUIRED and `optional` fields, by the key of their parent object."""

_REGISTRY = jws.JWSRegistry(algorithms=ASYMMETRIC_ALGORITHMS, strict_check_header=False)
_REGISTRY.max_header_length = 16 * 1024
_REGISTRY.max_payload_length = 64 * 1024 * 1024


class BadSignature(DeputeError):
    """A card is not signed by any of the keys that were pinned for it."""


class CardSigner(Protocol):
    """The holder of a card signing key: the issuer or an agent."""

    key_revision: str
    """Changes whenever the keys change, which invalidates cached signatures."""

    @property
    def jwks(self) -> Json:
        """The public keys, as a JSON Web Key Set."""

    def sign_card(self, card: Json) -> Json:
        """Return a signed copy of `card`."""

    def __hash__(self) -> int: ...


def sign_card(card: Json, key: ECKey) -> Json:
    """Return a copy of `card` whose signatures are replaced by those of the private `key`."""
    signatures: list[Json] = []
    for payload in dict.fromkeys(map(rfc8785.dumps, _build_canonical_forms(card))):
        header = {"alg": ALGORITHM, "kid": key.kid, "typ": "JOSE"} | (
            {_PARTIAL_FORM_HEADER: True} if signatures else {}
        )
        protected, _, signature = jws.serialize_compact(header, payload, key, registry=_REGISTRY).split(".")
        signatures.append({"protected": protected, "signature": signature})
    return card | {"signatures": signatures}


def verify_card(card: Json, jwks: Json) -> None:
    """Raise BadSignature unless a public key in `jwks` signed `card`. The signature's `jku` header is ignored."""
    try:
        keys = [jwk.import_key(key) for key in jwks["keys"]]
    except (JoseError, LookupError, TypeError, ValueError) as error:
        raise BadSignature(f"The pinned keys are not a JSON Web Key Set ({error}). Pin the agent's JWKS.") from None
    signatures = card.get("signatures")
    if not isinstance(signatures, list) or not signatures:
        raise BadSignature("The card is not signed, but keys are pinned for it. Have its publisher sign it.")
    try:
        forms = _build_canonical_forms(card)
        urls = set(_iterate_urls(forms[0]))
        payloads = [_encode_base64url(rfc8785.dumps(form)) for form in forms if urls <= set(_iterate_urls(form))]
    except (ValueError, RecursionError) as error:
        raise BadSignature(f"The card cannot be canonicalized according to RFC 8785 ({error}).") from None
    for signature in signatures[:_MAX_SIGNATURES]:
        if any(_is_valid_signature(signature, payload, key) for payload in dict.fromkeys(payloads) for key in keys):
            return
    raise BadSignature(
        "The card is not signed by a pinned key, or was changed after it was signed. Check the pinned keys."
    )


def _is_valid_signature(signature: Any, payload: str, key: jwk.Key) -> bool:
    with suppress(JoseError, LookupError, TypeError, ValueError):
        protected = signature["protected"]
        if _PARTIAL_FORM_HEADER not in from_json(base64.urlsafe_b64decode(protected + "==")):
            jws.deserialize_compact(f"{protected}.{payload}.{signature['signature']}", key, registry=_REGISTRY)
            return True
    return False


def _encode_base64url(payload: bytes) -> str:
    return base64.urlsafe_b64encode(payload).rstrip(b"=").decode()


def _build_canonical_forms(card: Json) -> list[Any]:
    full_form = _remove_default_values(
        _convert_integers_to_doubles({key: value for key, value in card.items() if key != "signatures"})
    )
    v1_form = remove_legacy_fields(full_form)
    return [full_form, v1_form, _remove_empty_values(v1_form)]


def _convert_integers_to_doubles(value: Any) -> Any:
    """RFC 8785 supports only IEEE 754 doubles, and a schema may have an integer bound such as 2^63."""
    if isinstance(value, dict):
        return {key: _convert_integers_to_doubles(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_convert_integers_to_doubles(item) for item in value]
    return float(str(value)) if type(value) is int else value


def _remove_default_values(value: Any, parent_key: str = "") -> Any:
    if isinstance(value, list):
        return [_remove_default_values(item, parent_key) for item in value]
    if not isinstance(value, dict) or parent_key in ("params", "scopes", "security"):  # free-form content
        return value

    def is_default(key: str, item: Any) -> bool:
        if key in ("securitySchemes", "schemes"):  # maps; any other empty object is a message that is set
            return not item
        return item is None or (
            key not in _ALWAYS_PRESENT_FIELDS.get(parent_key, ()) and (item is False or item in ("", []))
        )

    return {key: _remove_default_values(item, key) for key, item in value.items() if not is_default(key, item)}


def _remove_empty_values(value: Any) -> Any:
    if isinstance(value, dict):
        value = {key: pruned for key, item in value.items() if (pruned := _remove_empty_values(item)) is not None}
    elif isinstance(value, list):
        value = [pruned for pruned in map(_remove_empty_values, value) if pruned is not None]
    return None if value in ("", [], {}) else value


def _iterate_urls(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _iterate_urls(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from _iterate_urls(item, key)
    elif value and isinstance(value, str) and key.lower().endswith("url"):
        yield value
