"""The delegation extension's records of approval policies, decisions and answers."""

from typing import Any

from pydantic import AwareDatetime, Field

from depute.protocol.base import Model

_EDIT_VERBS = {"decrease": "decrease", "increase": "increase", "any": "edit"}


class ApprovalRules(Model):
    """A skill's approval policy on its card, or that policy evaluated for one call."""

    scopes: list[str] | None = None
    """An approver must hold all of them. With none, an approver's token is required instead."""
    min_approvers: int | None = None
    allow_requester: bool | None = None
    editable: dict[str, str] | None = None
    """The rule of each editable field, by its dotted path: `any`, `decrease`, `increase` or `custom`."""
    depends_on: dict[str, list[str]] | None = None
    """On a card: the parameters of each of `when`, `scopes` and `minApprovers` that is a function."""

    def describe(self) -> str:
        """Return the rules as one sentence without its full stop."""
        inputs = {key: ", ".join(names) or "the arguments" for key, names in (self.depends_on or {}).items()}
        count = self.min_approvers or 1
        text = f"{count} approver{'s' * (count > 1)}"
        if "minApprovers" in inputs:
            text = f"1 or more approvers (depending on {inputs['minApprovers']})"
        if "scopes" in inputs:
            text += f" with scopes that depend on {inputs['scopes']}"
        elif self.scopes:
            text += f" with {describe_scopes(self.scopes)}"
        clauses = [text]
        if "when" in inputs:
            clauses.insert(0, f"required depending on {inputs['when']}")
        if self.allow_requester is False:
            clauses.append("not the requester")
        for field, rule in (self.editable or {}).items():
            clauses.append(
                f"may {_EDIT_VERBS[rule]} {field}" if rule in _EDIT_VERBS else f"may edit {field} within limits"
            )
        return "; ".join(clauses)


class ArgumentEdit(Model):
    """One argument that an approver has changed. The values are JSON data."""

    field: str
    """The dotted path."""
    old: Any = None
    new: Any = None


class DecisionRecord(Model):
    """One person's approval or denial."""

    granted: bool
    by: str
    at: AwareDatetime
    comment: str | None = None
    edits: list[ArgumentEdit] | None = None
    voided: bool | None = None
    """The approval does not count, because the arguments or the policy have changed since."""


class ApprovalProgress(ApprovalRules):
    """The rules of a pending approval, and how far they are met."""

    approved_by: list[str] = Field(default=[])
    """The people whose approval counts."""
    decisions: list[DecisionRecord] = Field(default=[])
    """Oldest first, including the voided ones."""

    def describe_progress(self) -> str:
        """Return who has approved and how many more must, as one sentence without its full stop."""
        count = max((self.min_approvers or 1) - len(self.approved_by), 0)
        approvals = f"approval{'s' * (count != 1)}"
        if not self.approved_by:
            return f"{count} {approvals} needed"
        return f"{count} more {approvals} needed; approved so far by {', '.join(self.approved_by)}"


class AnswerRecord(Model):
    """Who answered a question. `by` and `via` are caller ids, such as `person:ada`."""

    question_id: str
    message_id: str
    by: str
    at: AwareDatetime
    via: str | None = None
    """The agent that forwarded the answer, and that reported `by`."""


def describe_scopes(scopes: list[str]) -> str:
    """Return a phrase such as `the scope finance`."""
    return f"the scope{'s' * (len(scopes) > 1)} {' and '.join(scopes)}"
