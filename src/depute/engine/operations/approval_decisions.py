"""Evaluates the recorded approval decisions of a task against the rules of its policy."""

from collections.abc import Sequence

from depute.auth.approvers import check_may_decide, get_person_key, is_requester, may_decide
from depute.auth.caller import Caller
from depute.engine.context import DecisionRequest
from depute.engine.log.events import ApprovalDecided, TaskHeader
from depute.protocol.approvals import ApprovalRules, ArgumentEdit, DecisionRecord
from depute.protocol.errors import Forbidden
from depute.settings import Settings


def list_current_decisions(decisions: Sequence[ApprovalDecided], digest: str) -> list[ApprovalDecided]:
    """Return the decisions on the arguments with `digest`. One from before the last edit never counts again."""
    start = max((index for index, decision in enumerate(decisions) if decision.edits), default=0)
    return [decision for decision in decisions[start:] if decision.digest == digest]


def list_valid_approvals(
    decisions: Sequence[ApprovalDecided], digest: str, rules: ApprovalRules, person: str | None
) -> list[ApprovalDecided]:
    """Return the current approvals by people whom `rules` accept. `person` is the requester."""
    return [
        decision
        for decision in list_current_decisions(decisions, digest)
        if decision.is_granted
        and may_decide(
            Caller("person", decision.by, decision.is_approver, frozenset(decision.scopes or ())), rules.scopes
        )
        and (rules.allow_requester or not is_requester(decision.by, person))
    ]


def list_approvers(approvals: Sequence[ApprovalDecided]) -> list[str]:
    """Return one name for each person who gave one of `approvals`."""
    return list({get_person_key(approval.by): approval.by for approval in approvals}.values())


def list_edits(header: TaskHeader, decisions: Sequence[ApprovalDecided]) -> list[ArgumentEdit]:
    """Return every edit of the caller's arguments, oldest first, including those before a retry."""
    return [*(header.inherited_edits or ()), *(edit for decision in decisions for edit in decision.edits or ())]


def is_repeated_request(decisions: Sequence[ApprovalDecided], digest: str, request: DecisionRequest) -> bool:
    """Whether `request` is a retry of a decision on the current arguments, which have `digest`."""
    return any(
        (get_person_key(decision.by), decision.request_digest) == (get_person_key(request.caller.name), request.digest)
        for decision in list_current_decisions(decisions, digest)
    )


def check_approver(request: DecisionRequest, rules: ApprovalRules, header: TaskHeader, settings: Settings) -> None:
    """Raise Forbidden unless `rules` allow the sender of `request` to make that decision."""
    check_may_decide(request.caller, rules.scopes)
    if rules.allow_requester or not request.is_granted:
        return
    name, option = request.caller.name, "separate_approver" if settings.separate_approver else "allow_requester=False"
    if is_requester(name, header.person):
        raise Forbidden(f"{name} requested this task, so another user must approve it ({option}).")
    if header.chain and not header.person and not settings.anonymous:
        raise Forbidden(f"The delegating agent did not identify the requester, so {option} cannot be enforced.")


def build_records(decisions: Sequence[ApprovalDecided], valid: Sequence[ApprovalDecided]) -> list[DecisionRecord]:
    """Return `decisions` as callers see them. An approval that is not among `valid` is voided."""
    return [
        DecisionRecord(
            granted=decision.is_granted,
            by=decision.by,
            at=decision.at,
            comment=decision.comment,
            edits=decision.edits,
            voided=(decision.is_granted and decision not in valid) or None,
        )
        for decision in decisions
    ]
