"""Suspends a task until the people whom its policy requires have approved its arguments."""

import asyncio
import logging
from datetime import datetime
from typing import NamedTuple

from depute.engine.context import DecisionRequest, ExecutionContext, WaitCondition, build_wait
from depute.engine.invocation import SkillInvocation
from depute.engine.log.events import ApprovalDecided, TaskOutcome
from depute.engine.operations.approval_decisions import (
    build_records,
    check_approver,
    is_repeated_request,
    list_approvers,
    list_current_decisions,
    list_valid_approvals,
)
from depute.engine.operations.approval_edits import accepts_edits, edit_invocation
from depute.protocol.approvals import ApprovalProgress, ApprovalRules, ArgumentEdit
from depute.protocol.base import compute_digest
from depute.protocol.delegation import Approval, Wait
from depute.protocol.errors import InvalidParams, ProtocolError, TooLarge, Unavailable, UnsupportedOperation
from depute.protocol.models import TaskState, generate_id
from depute.skills.argument_edits import EDIT_REJECTED

logger = logging.getLogger("depute.tasks")

MAX_DECISIONS = 100
"""After this many, a task takes no more edits, and no further comment from a person who has approved."""


class _Requirement(NamedTuple):
    rules: ApprovalRules
    is_required: bool
    """False if an edit or a deploy has made the approval unnecessary. Any one approval then ends the wait."""


async def wait_for_approval(context: ExecutionContext, approval: Approval | None) -> None:
    """Return immediately if the call needs no approval, or `approval` covers its arguments. A denial ends the task."""
    invocation, header, projection = context.invocation, context.header, context.projection
    pending = next((wait for wait in projection.waits.values() if is_own_approval(wait, header.id)), None)
    has_policy, metadata = invocation.skill.approval.has_policy, projection.last_status.metadata
    has_decisions = projection.decisions or projection.has_voided_approval
    has_waited = bool(approval or pending or has_decisions or header.inherited_edits)
    if projection.has_started and not has_waited:
        return
    # The digests differ if a deploy has added a parameter with a default.
    is_approved = approval is not None and approval.digest == compute_digest(_get_reviewed_data(context))
    if is_approved and (projection.has_started or not has_policy):
        return
    try:
        if not (has_waited or await _is_required(context, invocation)):
            return
        requirement = await _evaluate_policy(context, invocation)
    except Exception as error:
        if not (has_policy and (has_waited or (metadata and metadata.blocked))):
            raise
        # A faulty deploy must neither run nor fail the tasks that were waiting.
        context.block(f"{_report_policy_error(context, error)} Deploy a policy that works, or cancel the task.")
        await asyncio.Event().wait()
    if not (approval or pending):
        header.approval_covers_defaults = True
    await _ApprovalGate(context, requirement).wait(pending, approval)


def is_own_approval(wait: Wait, task_id: str) -> bool:
    """Whether `wait` is an approval of the task `task_id` itself, rather than of a descendant or an external agent."""
    return wait.kind == "approval" and wait.task_id == task_id and wait.digest is not None


def _get_reviewed_data(context: ExecutionContext) -> object:
    invocation = context.invocation
    return invocation.shown_data if context.header.approval_covers_defaults else invocation.get_sent_data()


async def _is_required(context: ExecutionContext, invocation: SkillInvocation) -> bool:
    is_forced = invocation.get_forced_approval_reason(context.taint_labels) is not None
    return is_forced or await invocation.skill.approval.is_required(invocation.arguments)


async def _evaluate_policy(context: ExecutionContext, invocation: SkillInvocation) -> _Requirement:
    option = invocation.skill.approval
    rules = await option.evaluate_rules(invocation.arguments)
    if context.resources.settings.separate_approver:
        rules.allow_requester = False
    return _Requirement(rules, not option.has_policy or await _is_required(context, invocation))


def _report_policy_error(context: ExecutionContext, error: Exception) -> str:
    """Log `error`, which may hold a secret, and return a sentence for callers."""
    header, reference = context.header, generate_id()[:8]
    logger.error(
        "The approval policy of %s failed in task %s (reference %s)", header.skill, header.id, reference, exc_info=error
    )
    return f"The approval policy of {header.skill} failed. The agent's log has more under the reference {reference}."


class _ApprovalGate:
    """Collects the decisions of one task. It keeps no state that the log and the policy do not determine."""

    def __init__(self, context: ExecutionContext, requirement: _Requirement) -> None:
        self._context, self._requirement = context, requirement
        self._digest = compute_digest(_get_reviewed_data(context))
        self._opened_at = self._get_opening_time()
        self._condition = WaitCondition([], self._apply_decision, self._opened_at)
        self._lock = asyncio.Lock()
        """A policy's functions may be async, and each decision must see the result of the previous one."""
        self._approved = asyncio.Event()

    async def wait(self, pending: Wait | None, approval: Approval | None) -> None:
        """Return once the requirement is met. `pending` and `approval` are those of the stored status."""
        context = self._context
        if not self._is_satisfied():
            is_first = not (approval or context.projection.decisions)
            self._show_wait(pending.id if pending else context.header.id if is_first else self._derive_wait_id())
            try:
                await context.suspend(self._condition, self._approved.wait())
            finally:
                del self._condition  # a reference cycle, which would keep an evicted task's arguments in memory
        elif not approval:  # a deploy has relaxed the policy
            context.resolve_approval(pending.id if pending else "", self._build_approval())
        await context.writer.persist()

    def _get_opening_time(self) -> datetime:
        context, projection = self._context, self._context.projection
        opened_at = projection.resolved_arguments.at if projection.resolved_arguments else context.header.created
        if projection.review:
            return max(opened_at, projection.review.at)
        if context.invocation.options.start_at:  # a deploy may require the approval long after the task was created
            return projection.last_status.status.timestamp or opened_at
        return opened_at

    def _list_valid_approvals(self) -> list[ApprovalDecided]:
        projection, (rules, is_required) = self._context.projection, self._requirement
        decisions = projection.decisions[projection.voided_decision_count :]
        if not is_required:
            return [decision for decision in list_current_decisions(decisions, self._digest) if decision.is_granted]
        return list_valid_approvals(decisions, self._digest, rules, self._context.header.person)

    def _is_satisfied(self) -> bool:
        rules, is_required = self._requirement
        return len(list_approvers(self._list_valid_approvals())) >= ((rules.min_approvers or 1) if is_required else 1)

    def _derive_wait_id(self) -> str:
        """Each decision gives the wait a new id, because clients and ancestors hide the ids that they saw resolved."""
        return compute_digest([self._context.header.id, self._digest, len(self._context.projection.decisions)])

    def _show_wait(self, wait_id: str) -> None:
        context, (rules, is_required) = self._context, self._requirement
        header, invocation, decisions = context.header, context.invocation, context.projection.decisions
        forced_reason = invocation.get_forced_approval_reason(context.taint_labels)
        cause = f", as {forced_reason}" if forced_reason else ""
        wait = build_wait(
            header, wait_id, "approval", f"{header.skill} needs a person's approval{cause} (task {header.id})."
        )
        if context.projection.review:
            wait.text += " The task was restored from a backup, and may have had its effect since."
        wait.arguments, wait.digest = _get_reviewed_data(context), self._digest
        if invocation.skill.approval.has_policy:
            valid = self._list_valid_approvals()
            wait.policy = policy = ApprovalProgress(
                **dict(rules), approved_by=list_approvers(valid), decisions=build_records(decisions, valid)
            )
            policy.min_approvers = rules.min_approvers if is_required else 1
            policy.editable = rules.editable if accepts_edits(context) else None
            wait.text += f" Policy: {policy.describe()}. {policy.describe_progress()}."
        header.approver_scopes = rules.scopes
        self._condition.waits = [wait]

    def _build_approval(self) -> Approval:
        decisions = self._context.projection.decisions
        last, is_edited = decisions[-1], self._context.header.inherited_edits or any(item.edits for item in decisions)
        return Approval(
            granted=last.is_granted,
            by=last.by,
            at=last.at,
            digest=self._digest,
            decisions=build_records(decisions, self._list_valid_approvals()),
            edited_arguments=self._context.invocation.shown_data if is_edited and last.is_granted else None,
        )

    async def _apply_decision(self, _: Wait, request: DecisionRequest) -> None:
        context, header = self._context, self._context.header
        async with self._lock:
            self._check_is_pending()
            check_approver(request, self._requirement.rules, header, context.resources.settings)
            if self._is_repeated(request):
                return
            if request.decision.digest != self._digest:
                violation = "It does not match this task's arguments"
                if any(decision.edits for decision in context.projection.decisions):
                    violation += ", which an approver has edited. Review them again"
                raise InvalidParams.from_violations("Nothing was decided", {"digest": violation})
            invocation, edits, requirement = await self._evaluate_edits(request)
            self._check_is_pending()
            self._check_decision_count(request, edits)
            # From here on nothing is awaited, so that one commit holds the decision and all its consequences.
            if edits:
                context.invocation, self._requirement, header.approval_covers_defaults = invocation, requirement, True
                self._digest = compute_digest(invocation.shown_data)
            self._record_decision(request, edits)

    def _check_is_pending(self) -> None:
        if self._context.is_stopping or self._approved.is_set():
            raise Unavailable("The task has changed while the decision was checked. Try again in a moment.")

    def _is_repeated(self, request: DecisionRequest) -> bool:
        """A retry changes nothing, unless a deploy has voided the approval, and its sender now qualifies."""
        return is_repeated_request(self._list_valid_approvals(), self._digest, request)

    def _check_decision_count(self, request: DecisionRequest, edits: list[ArgumentEdit]) -> None:
        is_repeated_approval = request.is_granted and request.caller.name in list_approvers(
            self._list_valid_approvals()
        )
        if len(self._context.projection.decisions) >= MAX_DECISIONS and (edits or is_repeated_approval):
            raise TooLarge(f"A task takes at most {MAX_DECISIONS} edits and comments. Approve it as is, or deny it.")

    async def _evaluate_edits(
        self, request: DecisionRequest
    ) -> tuple[SkillInvocation, list[ArgumentEdit], _Requirement]:
        context, changes = self._context, request.decision.arguments
        if not (changes and request.is_granted):
            return context.invocation, [], self._requirement
        try:
            invocation, edits = await edit_invocation(context, changes)
            return invocation, edits, await _evaluate_policy(context, invocation) if edits else self._requirement
        except ProtocolError:
            raise
        except Exception as error:
            raise UnsupportedOperation(f"{EDIT_REJECTED}. {_report_policy_error(context, error)}") from None

    def _record_decision(self, request: DecisionRequest, edits: list[ArgumentEdit]) -> None:
        context, caller, [wait] = self._context, request.caller, self._condition.waits
        context.append(
            ApprovalDecided(
                is_granted=request.is_granted,
                by=caller.name,
                at=context.resources.clock.now(),
                digest=self._digest,
                request_digest=request.digest,
                is_approver=caller.approver,
                scopes=sorted(caller.scopes) or None,
                comment=request.comment,
                edits=edits or None,
                edited_arguments=context.invocation.shown_data if edits else None,
            )
        )
        if edits:
            context.append(context.invocation.to_event(self._opened_at))  # an edit does not extend the wait's expiry
        if not request.is_granted:
            reason = f": {request.comment}" if request.comment else "."
            denial = TaskOutcome(TaskState.REJECTED, f"{caller.name} denied {context.header.skill}{reason}")
            context.resolve_approval(wait.id, self._build_approval(), denial)
        elif self._is_satisfied():
            context.resolve_approval(wait.id, self._build_approval())
            self._approved.set()
        else:
            self._show_wait(self._derive_wait_id())
            context.resolve_approval(wait.id, None)
