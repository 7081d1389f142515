"""Authenticates requests offline, against the local trust state."""

import time
from collections.abc import Container, Mapping
from dataclasses import replace
from functools import lru_cache

from depute.auth.caller import ANONYMOUS, SCHEDULE_PREFIX, Caller, VerifiedToken
from depute.auth.cross_origin import reject_cross_origin_request
from depute.auth.oidc import OidcProvider
from depute.auth.signing import (
    Claims,
    JwtUse,
    get_revocation_subject,
    load_key,
    load_key_set,
    read_agent_certificate,
    read_key_id,
    verify_jwt,
)
from depute.auth.trust_bundle import TrustSource
from depute.protocol.delegation import PERSON_HEADER
from depute.protocol.errors import Unauthenticated
from depute.settings import Settings


class Verifier:
    """Verifies the bearer tokens of users and agents.

    Args:
        trust_source: Supplies the issuer's current keys and revocation list.
        audiences: The `aud` claims that this server accepts.
        settings: Determines whether anonymous requests are accepted, and for which host names.
        oidc_provider: The OpenID Connect provider whose tokens are also accepted.
    """

    def __init__(
        self,
        trust_source: TrustSource,
        audiences: Container[str],
        settings: Settings,
        oidc_provider: OidcProvider | None = None,
    ) -> None:
        self._trust_source, self._audiences, self._settings = trust_source, audiences, settings
        self._oidc_provider = oidc_provider
        # A signature check costs as much as the rest of a request, and callers reuse their tokens.
        self._verify_cached = lru_cache(maxsize=4096)(self._verify_uncached)
        self._reload_trust_state()
        if oidc_provider:
            oidc_provider.on_keys_changed = self._reload_trust_state

    def _reload_trust_state(self) -> None:
        self._trust_state = self._trust_source.trust_state
        self._issuer_keys = load_key_set(self._trust_state.keys)
        # An assertion grants nothing, and is accepted only from an agent that a current key has certified.
        self._assertion_keys = load_key_set([*self._trust_state.keys, *(self._trust_state.retired_keys or ())])
        self._verify_cached.cache_clear()

    def authenticate_request(self, headers: Mapping[str, str]) -> Caller:
        """Return the caller that the request `headers` (with lowercase names) identify.

        Raises the errors of `verify_authorization`, or for an anonymous request those of `reject_cross_origin_request`.
        A missing token raises Unauthenticated unless `settings.anonymous` is true.
        """
        if authorization := headers.get("authorization"):
            return self.verify_authorization(authorization, headers.get(PERSON_HEADER)).caller
        if not self._settings.anonymous or PERSON_HEADER in headers:
            raise Unauthenticated("Send `Authorization: Bearer TOKEN`. Get a token with `depute token NAME`.")
        reject_cross_origin_request(headers, self._settings)
        return ANONYMOUS

    def verify_authorization(self, authorization: str, assertion: str | None = None) -> VerifiedToken:
        """Verify the value of an Authorization header and, for an agent's token, the on-behalf-of `assertion`.

        Raises:
            Unauthenticated: A credential is invalid, expired, revoked or for another audience.
            Unavailable: The keys of the OpenID Connect provider are being fetched.
        """
        if self._trust_source.trust_state is not self._trust_state:
            self._reload_trust_state()
        verified = self._verify_cached(authorization, assertion)
        if time.time() >= verified.expires_at:
            raise Unauthenticated("The token has expired. Get a new one, for example with `depute token NAME`.")
        return verified

    def _verify_uncached(self, authorization: str, assertion: str | None) -> VerifiedToken:
        scheme, _, token = authorization.strip().partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated("The Authorization header must have the form `Bearer TOKEN`.")
        token = token.strip()
        if self._oidc_provider and self._oidc_provider.matches_token_issuer(token):
            verified = self._oidc_provider.verify_token(token)
        elif certificate := read_agent_certificate(token):
            verified = self._verify_agent_token(token, certificate, assertion)
        else:
            verified = self._verify_user_token(token)
        caller, is_revoked = verified.caller, self._trust_state.is_revoked
        if is_revoked(caller.id, verified.issued_at) or any(map(is_revoked, verified.revocation_subjects)):
            hint = f"Run `depute keys rotate {caller.name}`" if caller.kind == "agent" else "Get a new token"
            raise Unauthenticated(f"The token has been revoked. {hint} to restore access.")
        return verified

    def _verify_user_token(self, token: str) -> VerifiedToken:
        claims = verify_jwt(token, JwtUse.TOKEN, self._issuer_keys)
        self._check_audience(claims.aud)
        scopes = frozenset(claims.scopes or ())
        caller = Caller("person", claims.sub, bool(claims.approver), scopes, claims.sub, claims.assertion)
        subjects = (get_revocation_subject(token), f"key:{read_key_id(token)}", *(claims.revocation_subjects or ()))
        return VerifiedToken(caller, claims.iat, claims.exp or 0.0, subjects)

    def _verify_agent_token(self, token: str, certificate: str, assertion: str | None) -> VerifiedToken:
        """An agent signs its own tokens, so its name and scopes are read only from the `certificate`."""
        certificate_claims = verify_jwt(certificate, JwtUse.CERTIFICATE, self._issuer_keys)
        claims = verify_jwt(token, JwtUse.TOKEN, agent_key := load_key(certificate_claims.key or {}))
        self._check_audience(claims.aud)
        caller = Caller("agent", certificate_claims.sub, scopes=frozenset(certificate_claims.scopes or ()))
        expires_at = claims.exp or 0.0
        if assertion is not None:
            assertion_claims = self._verify_assertion(assertion)
            caller = replace(caller, person=assertion_claims.sub, assertion=assertion)
            expires_at = min(expires_at, assertion_claims.exp or 0.0)
        subjects = (get_revocation_subject(token), f"key:{agent_key.kid}")
        return VerifiedToken(caller, certificate_claims.iat, expires_at, subjects)

    def _verify_assertion(self, assertion: str) -> Claims:
        """Raises Unauthenticated rather than dropping the person, since calls without a person share one scope."""
        key_id, is_revoked = read_key_id(read_agent_certificate(assertion) or assertion), self._trust_state.is_revoked
        is_known_key = any(key.kid == key_id for key in self._assertion_keys)
        if is_revoked(f"assertions:{key_id}") or (is_revoked(f"key:{key_id}") and not is_known_key):
            cause = f"was signed by the retired issuer key {key_id}, whose assertions are revoked"
        else:
            try:
                claims = self._verify_assertion_signature(assertion)
            except Unauthenticated:
                cause = "is not signed by an issuer key that this agent trusts"
            else:
                if time.time() < (claims.exp or 0.0):
                    return claims
                cause = "has expired"
        raise Unauthenticated(
            f"The on-behalf-of assertion (header {PERSON_HEADER}) {cause}, so the request was rejected. "
            "The person who started the task must start it again with a current token."
        )

    def _verify_assertion_signature(self, assertion: str) -> Claims:
        """The issuer asserts people. An agent asserts only its own schedules, with its certified key."""
        if (certificate := read_agent_certificate(assertion)) is None:
            return verify_jwt(assertion, JwtUse.ASSERTION, self._assertion_keys)
        agent = verify_jwt(certificate, JwtUse.CERTIFICATE, self._assertion_keys)
        claims = verify_jwt(assertion, JwtUse.ASSERTION, agent_key := load_key(agent.key or {}))
        is_revoked = self._trust_state.is_revoked(f"agent:{agent.sub}", agent.iat)
        if is_revoked or self._trust_state.is_revoked(f"key:{agent_key.kid}"):
            raise Unauthenticated(f"The key of agent {agent.sub} has been revoked.")
        if not claims.sub.startswith(f"{SCHEDULE_PREFIX}{agent.sub}."):
            raise Unauthenticated(f"Agent {agent.sub} may assert only its own schedules.")
        return claims

    def _check_audience(self, audience: str | None) -> None:
        if audience not in self._audiences:
            raise Unauthenticated(
                f"The token is for another server (aud={str(audience)[:100]!r}). "
                "Call the agent through its broker, or get a token for this server."
            )
