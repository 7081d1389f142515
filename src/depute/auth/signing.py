"""JWT signing and verification for tokens, certificates, on-behalf-of assertions, key rotations and trust bundles."""

import base64
import time
from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated

from joserfc import jws, jwt
from joserfc.errors import JoseError
from joserfc.jwk import ECKey, KeySet
from pydantic import Field
from pydantic_core import from_json

from depute.protocol.base import Json, Model, hash_text
from depute.protocol.errors import Unauthenticated
from depute.protocol.models import generate_id

ALGORITHM = "ES256"
ISSUER_AUDIENCE = "issuer"
"""The `aud` claim of a token for the broker or for a standalone agent."""

_REGISTRY = jws.JWSRegistry(algorithms=[ALGORITHM])
_REGISTRY.max_payload_length = 16 * 1024 * 1024  # a trust bundle grows with the revocation list


class JwtUse(StrEnum):
    """The purpose of a JWT. The values are the wire form of the `use` claim."""

    TOKEN = "token"
    CERTIFICATE = "certificate"
    ASSERTION = "statement"
    KEY_ROTATION = "succession"
    TRUST_BUNDLE = "bulletin"

    @property
    def label(self) -> str:
        """The name that error messages use."""
        return self.name.lower().replace("_", " ")


class Claims(Model):
    """The payload of every JWT that Depute signs."""

    use: JwtUse
    """Prevents a JWT from being substituted for one with another purpose."""
    sub: str
    iat: float
    exp: float | None = None
    jti: str | None = None
    aud: str | None = None
    approver: bool | None = None
    scopes: list[str] | None = None
    assertion: Annotated[str | None, Field(alias="statement")] = None
    certificate: str | None = None
    key: Json | None = None
    revocation_subjects: Annotated[list[str] | None, Field(alias="restsOn")] = None
    trust_state: Annotated[Json | None, Field(alias="trust")] = None


def get_agent_audience(agent_name: str) -> str:
    """Return the `aud` claim of a token for the agent `agent_name`."""
    return f"agent:{agent_name}"


def generate_key() -> Json:
    """Return a new P-256 private key as a JWK."""
    return dict(ECKey.generate_key("P-256", auto_kid=True).as_dict(private=True))


def load_key(jwk: Json) -> ECKey:
    """Parse a public or private JWK."""
    return ECKey.import_key(jwk)


def load_key_set(jwks: Iterable[Json]) -> KeySet:
    """Parse JWKs into a key set that is searched by key id."""
    return KeySet([load_key(jwk) for jwk in jwks])


def get_public_jwk(jwk: Json) -> Json:
    """Return `jwk` without its private parameters."""
    return dict(load_key(jwk).as_dict(private=False))


def get_timestamp() -> float:
    """Return the Unix time in seconds, rounded to milliseconds."""
    return round(time.time(), 3)


def create_claims(use: JwtUse, subject: str, lifetime: float | None = None) -> Claims:
    """Return claims that are issued now and expire after `lifetime` seconds, or have no `exp` for None."""
    issued_at = get_timestamp()
    return Claims(use=use, sub=subject, iat=issued_at, exp=lifetime and issued_at + lifetime, jti=generate_id()[:16])


def sign_jwt(claims: Claims, key: ECKey) -> str:
    """Return `claims` as a compact JWT that is signed with the private `key`."""
    return jwt.encode({"alg": ALGORITHM, "kid": key.kid}, claims.to_dict(), key, [ALGORITHM])


def read_unverified_claims(token: str) -> Json:
    """Return the payload without verifying it, to select the verification key. Empty if `token` is not a JWT."""
    return _decode_segment(token, 1)


def read_key_id(token: str) -> str | None:
    """Return the unverified `kid` header of `token`, if any."""
    return key_id if isinstance(key_id := _decode_segment(token, 0).get("kid"), str) else None


def read_agent_certificate(token: str) -> str | None:
    """Return the unverified certificate in an agent's token, or None for any other token."""
    claims = read_unverified_claims(token)
    return certificate if "iss" not in claims and isinstance(certificate := claims.get("certificate"), str) else None


def get_revocation_subject(token: str) -> str:
    """Return the revocation list's subject for `token`. The hash omits the signature, since ECDSA is malleable."""
    return f"token:{hash_text(token.rpartition('.')[0])}"


def _decode_segment(token: str, index: int) -> Json:
    try:
        segment = from_json(base64.urlsafe_b64decode(token.split(".", 2)[index] + "=="), allow_inf_nan=False)
    except IndexError, ValueError:
        return {}
    return segment if isinstance(segment, dict) else {}


def verify_jwt(encoded_jwt: str, expected_use: JwtUse, keys: ECKey | KeySet) -> Claims:
    """Return the claims of `encoded_jwt`. Expiry, audience and revocation are not checked.

    Raises:
        Unauthenticated: It is malformed, none of `keys` signed it, or its `use` claim is not `expected_use`.
    """
    try:
        decoded = jwt.decode(encoded_jwt, keys, registry=_REGISTRY)
        if decoded.header.get("typ") != "JWT":  # the same keys sign cards, whose content may be untrusted
            raise ValueError
        claims = Claims.model_validate(decoded.claims)
    except JoseError, ValueError, TypeError:
        raise Unauthenticated(
            f"The {expected_use.label} was not issued by this network, or its signing key is retired. "
            "Get a token with `depute token NAME`."
        ) from None
    if claims.use != expected_use:
        raise Unauthenticated(
            f"The JWT has the type {claims.use.label!r}, but {expected_use.label!r} is required. "
            "Get a token with `depute token NAME`."
        )
    return claims
