"""Verifies tokens from an OpenID Connect provider. The server fetches the JWKS, so verification does no I/O."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from joserfc import jwk, jws, jwt
from joserfc.errors import JoseError

from depute.auth.caller import OIDC_PREFIX, Caller, VerifiedToken
from depute.auth.card_signature import ASYMMETRIC_ALGORITHMS
from depute.auth.signing import get_revocation_subject, read_key_id, read_unverified_claims
from depute.protocol.base import Json
from depute.protocol.card import AgentCard
from depute.protocol.errors import Unauthenticated, Unavailable
from depute.settings import Settings

_MIN_REFRESH_INTERVAL_SECONDS = 10.0
"""Rate-limits the JWKS refreshes that an unknown key id triggers, since any client can send one."""
_MAX_CLOCK_SKEW_SECONDS = 60.0
_REGISTRY = jws.JWSRegistry(algorithms=ASYMMETRIC_ALGORITHMS, strict_check_header=False)
_REGISTRY.max_header_length = 16 * 1024


def get_discovery_url(issuer_url: str) -> str:
    """Return the URL of the discovery document of the provider at `issuer_url`."""
    return f"{issuer_url.rstrip('/')}/.well-known/openid-configuration"


class OidcProvider:
    """The keys of the provider at `issuer_url`, and the mapping of its claims that `settings` configures."""

    def __init__(self, issuer_url: str, settings: Settings) -> None:
        self.issuer_url = issuer_url
        """Once the discovery document has been read, its spelling of the issuer, which clients compare exactly."""
        self.mcp_resource: str | None = None
        """The URL of this server's MCP endpoint. A token for that audience is accepted, but never as an approver's."""
        self.refresh_requested = asyncio.Event()
        """Set when a token names an unknown key, and cleared after the JWKS has been fetched."""
        self.on_keys_changed: Callable[[], None] = lambda: None
        self._settings = settings
        self._keys: list[jwk.Key] = []
        self._next_refresh_at = 0.0

    def set_keys(self, jwks: list[Json]) -> None:
        """Replace the keys with the asymmetric signature keys in `jwks`. Unsupported keys are skipped."""
        self._keys = []
        for key in jwks:
            with suppress(JoseError, LookupError, TypeError, ValueError):
                if key["kty"] != "oct" and key.get("use", "sig") == "sig":
                    self._keys.append(jwk.import_key(key))
        self.on_keys_changed()

    def matches_issuer(self, issuer_url: Any) -> bool:
        """Return whether `issuer_url` identifies this provider, ignoring trailing slashes."""
        return isinstance(issuer_url, str) and issuer_url.rstrip("/") == self.issuer_url.rstrip("/")

    def matches_token_issuer(self, token: str) -> bool:
        """Return whether the unverified `iss` claim of `token` identifies this provider."""
        return self.matches_issuer(read_unverified_claims(token).get("iss"))

    def verify_token(self, token: str) -> VerifiedToken:
        """Verify the signature and claims of `token`. Expiry and revocation are left to `Verifier`.

        Raises:
            Unauthenticated: The signature or a claim is invalid.
            Unavailable: The JWKS is being fetched.
        """
        settings, claims = self._settings, self._verify_signature(token)
        audiences = _get_claim_values(claims.get("aud"))
        has_main_audience = settings.oidc_audience in audiences
        if not (has_main_audience or self.mcp_resource in audiences):
            raise Unauthenticated(
                f"The OIDC token's aud claim does not include the audience {settings.oidc_audience!r}. "
                "Request a token for that audience."
            )
        timestamps = issued_at, not_before, expires_at = claims.get("iat", 0), claims.get("nbf", 0), claims.get("exp")
        if not all(isinstance(timestamp, int | float) for timestamp in timestamps) or expires_at is None:
            raise Unauthenticated("The OIDC token must have an exp claim, and iat, nbf and exp must be numbers.")
        if max(issued_at, not_before) > time.time() + _MAX_CLOCK_SKEW_SECONDS:
            raise Unauthenticated(
                f"The OIDC token is not valid yet (iat={issued_at}, nbf={not_before}). "
                "Synchronize the clocks of the provider and the server."
            )
        name = _get_claim(claims, settings.oidc_name_claim)
        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise Unauthenticated(
                f"The OIDC token has no printable name in the claim {settings.oidc_name_claim!r}. "
                "Set --oidc-name-claim to the claim that identifies a user."
            )
        if settings.oidc_name_claim == "email" and claims.get("email_verified") not in (True, "true"):
            raise Unauthenticated(
                "The OIDC token's email_verified claim is not true. Verify the email address with the provider."
            )
        approver_claim = settings.oidc_approver_claim
        roles = _get_claim_values(_get_claim(claims, approver_claim)) if approver_claim and has_main_audience else []
        scopes_claim = _get_claim(claims, settings.oidc_scopes_claim or ("scope" if "scope" in claims else "scp"))
        scopes = frozenset(scopes_claim.split() if isinstance(scopes_claim, str) else _get_claim_values(scopes_claim))
        caller = Caller("person", OIDC_PREFIX + name, settings.oidc_approver_value in roles, scopes, OIDC_PREFIX + name)
        return VerifiedToken(caller, issued_at, expires_at, (get_revocation_subject(token),))

    def _verify_signature(self, token: str) -> Json:
        key_id = read_key_id(token)
        candidate_keys = [key for key in self._keys if key_id in (None, key.kid)]
        for key in candidate_keys:
            with suppress(JoseError, TypeError, ValueError):
                return jwt.decode(token, key, registry=_REGISTRY).claims
        # The provider may have rotated its key. One that has a single key may omit `kid`.
        if not candidate_keys or key_id is None:
            if time.monotonic() >= self._next_refresh_at:
                self._next_refresh_at = time.monotonic() + _MIN_REFRESH_INTERVAL_SECONDS
                self.refresh_requested.set()
            if self.refresh_requested.is_set() or not self._keys:
                raise Unavailable(f"The JWKS of the OIDC provider {self.issuer_url} is being fetched. Retry shortly.")
        raise Unauthenticated(f"The token is not signed by a key of {self.issuer_url}. Request a new token there.")


def _get_claim(claims: Json, path: str) -> Any:
    """Return the claim at the dotted `path`, or None. A claim's name may itself contain dots, as a URL does."""
    if path in claims:
        return claims[path]
    parent_names = [name for name, value in claims.items() if isinstance(value, dict) and path.startswith(f"{name}.")]
    values = (_get_claim(claims[name], path.removeprefix(f"{name}.")) for name in parent_names)
    return next((value for value in values if value is not None), None)


def _get_claim_values(claim: Any) -> list[str]:
    """Return the strings in a scalar or list claim, with the boolean true as "true"."""
    values = claim if isinstance(claim, list) else [claim]
    return ["true" if value is True else value for value in values if value is True or isinstance(value, str)]


def add_oidc_security_scheme(card: AgentCard, settings: Settings) -> AgentCard:
    """Return `card` with an OIDC alternative to each bearer requirement, if `settings.oidc_issuer` is set."""
    if not settings.oidc_issuer:
        return card

    def add_alternatives(requirements: list[Json] | None) -> list[Json] | None:
        scheme_maps = [requirement.get("schemes", ()) for requirement in requirements or ()]
        alternatives = [{"schemes": {"oidc": schemes["bearer"]}} for schemes in scheme_maps if "bearer" in schemes]
        return requirements and [*requirements, *alternatives]

    scheme = {"openIdConnectSecurityScheme": {"openIdConnectUrl": get_discovery_url(settings.oidc_issuer)}}
    return card.model_copy(
        update={
            "security_schemes": {**(card.security_schemes or {}), "oidc": scheme},
            "security_requirements": add_alternatives(card.security_requirements),
            "skills": [
                skill.model_copy(update={"security_requirements": add_alternatives(skill.security_requirements)})
                for skill in card.skills
            ],
        }
    )
