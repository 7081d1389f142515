"""The records of the audit log, and how they are hashed."""

import hashlib
import json
from typing import Annotated, Any

from pydantic import AwareDatetime, Field

from depute.protocol.base import Model

AUDIT_PATH = "/audit"
INITIAL_HASH = "sha256:" + "0" * 64
"""The `previous_hash` of an agent's first record."""
MAX_SEQUENCE = 2**62

CHAINED_FIELDS = (
    *("agent", "sequence", "time", "action", "actor", "task_id", "skill", "requester", "outcome"),
    *("content_hash", "previous_hash"),
)
"""The fields that `AuditRecord.hash` covers, in the order in which they are hashed."""


def compute_audit_hash(value: Any) -> str:
    """Return the SHA-256 hash of `value` as ASCII JSON with sorted keys and no spaces."""
    return "sha256:" + hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


class AuditContent(Model):
    """The part of a record that holds users' data. It can be erased without breaking the chain."""

    salt: str
    """Random, so that erased content cannot be guessed from its hash."""
    arguments: Any = None
    details: Any = None

    def compute_hash(self) -> str:
        """Return the `content_hash` of the record."""
        return compute_audit_hash([self.salt, self.arguments, self.details])


class AuditRecord(Model):
    """One record in the hash chain of one agent. A field that does not apply is empty."""

    agent: str
    sequence: int
    """Counts the agent's records from 1, without gaps."""
    time: str
    action: str
    actor: str
    task_id: str = ""
    skill: str = ""
    requester: str = ""
    outcome: str = ""
    content_hash: str
    previous_hash: str
    hash: str = ""
    content: AuditContent | None = None
    """None once it has been erased."""

    def compute_hash(self) -> str:
        """Return what `hash` must be."""
        return compute_audit_hash([getattr(self, name) for name in CHAINED_FIELDS])


class AuditQuery(Model):
    """The query parameters of `GET /audit`. A request with `last` continues an earlier one, and ignores the times."""

    since: AwareDatetime | None = None
    until: AwareDatetime | None = None
    first: Annotated[int, Field(ge=1, le=MAX_SEQUENCE)] = 1
    last: Annotated[int, Field(ge=1, le=MAX_SEQUENCE)] | None = None


class AuditPage(Model):
    """Consecutive records of one agent."""

    records: list[str]
    """Each `AuditRecord` as JSON text, so that no parser on the way changes a number or limits the nesting."""
    last: int
    """The sequence number of the last record that the query selects, on any page."""
