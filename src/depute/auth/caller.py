"""The authenticated principal of a request."""

from dataclasses import dataclass, field
from typing import Literal

from depute.auth.signing import read_unverified_claims

OIDC_PREFIX = "oidc:"
"""The name prefix that is reserved for users of the OpenID Connect provider."""
SCHEDULE_PREFIX = "schedule:"
"""The prefix of a schedule's id, `schedule:AGENT.NAME`, which is also the `person` of its task trees."""


@dataclass(frozen=True, slots=True)
class Caller:
    """The user, agent or schedule that sent a request, and its permissions."""

    kind: Literal["person", "agent", "schedule", "anonymous"]
    name: str
    approver: bool = False
    """Whether the caller may approve and deny calls."""
    scopes: frozenset[str] = frozenset()
    person: str | None = None
    """The user who started the root task, or the id of the schedule that did. This grants no permissions."""
    assertion: str | None = field(default=None, repr=False)
    """The on-behalf-of assertion: a JWT in which the issuer names `person`. It is forwarded with each delegation."""

    @property
    def id(self) -> str:
        """`KIND:NAME`, which identifies the owner of a task independently of any token."""
        return f"{self.kind}:{self.name}"

    def renew_assertion(self, person: str | None, stored_assertion: str | None) -> str | None:
        """Return this caller's assertion if it names `person` and is the newer one; otherwise `stored_assertion`.

        A waiting task thereby gets an assertion under the current issuer key, without trusting a retired one.
        """
        if not (stored_assertion and self.assertion and self.person == person) or self.assertion == stored_assertion:
            return stored_assertion
        return max(stored_assertion, self.assertion, key=lambda assertion: read_unverified_claims(assertion)["iat"])


@dataclass(frozen=True, slots=True, eq=False)
class VerifiedToken:
    """The result of verifying a bearer token. Times are Unix timestamps in seconds."""

    caller: Caller
    issued_at: float
    expires_at: float
    revocation_subjects: tuple[str, ...]
    """The tokens and keys whose revocation invalidates this token."""


ANONYMOUS = Caller("anonymous", "anonymous")
