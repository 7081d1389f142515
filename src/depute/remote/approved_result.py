"""`WithApproval`: a result together with the approval under which its skill ran."""

from dataclasses import dataclass
from typing import Any

from depute.protocol.delegation import Approval


@dataclass(frozen=True, slots=True)
class WithApproval[T]:
    """Pass `returns=WithApproval[T]` to `delegate`, `call` or `start` to learn whether an approver edited the call.

    Args:
        value: The result, validated as `T`.
        approval: The decisions, with their comments and edits. None if the call needed no approval.
    """

    value: T
    approval: Approval | None

    @property
    def edited_arguments(self) -> dict[str, Any] | None:
        """All the arguments that the skill ran with, as JSON data, or None if it ran with those that were sent."""
        return self.approval.edited_arguments if self.approval else None
