"""Idempotency keys for tool calls whose ids, such as `call_0`, repeat in later model responses."""

import re
from dataclasses import dataclass, field
from typing import Any

from depute.protocol.base import compute_digest

SEQUENTIAL_ID = re.compile(r"(^|[_:-])\d{1,3}$")
"""Matches a call id that a server which numbers its calls repeats in later responses."""


@dataclass(slots=True)
class CallSequence:
    """The calls with one id, tool and arguments, and no known model turn. `digest` hashes what they share."""

    digest: str
    pending_keys: list[str] = field(default_factory=list)
    """The keys of the calls whose outcome the caller has not received."""
    _sources: list[tuple[Any, str]] = field(default_factory=list)
    _call_count: int = 0

    def select_key(self, source: Any) -> tuple[str, bool]:
        """Return the key for the provider's call object `source`, and whether that object was executed before.

        The keys are numbered, so a program that repeats its calls after a restart finds the same tasks.
        """
        if key := next((key for earlier, key in self._sources if earlier is source), None):
            self.pending_keys = [pending for pending in self.pending_keys if pending != key]
            return key, True
        if self.pending_keys:
            key = self.pending_keys.pop(0)
        else:
            key = compute_digest([self.digest, self._call_count]) if self._call_count else self.digest
            self._call_count += 1
        self._sources.append((source, key))
        return key, False
