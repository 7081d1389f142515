"""Prevents a task from repeating a delegation whose outcome is unknown."""

import asyncio
from dataclasses import replace

from depute.engine.cancellations import cancel_child, get_child_key, list_child_effects
from depute.engine.context import ExecutionContext
from depute.engine.log.events import JournalEntry
from depute.engine.log.reducer import get_call_path
from depute.errors import DeputeError
from depute.protocol.delegation import DELEGATION_URI, RETRY_OF_PARAMETER, get_task_info
from depute.protocol.errors import parse_response
from depute.protocol.models import Task, TaskState
from depute.remote.agent_client import AgentClient
from depute.remote.errors import OutcomeUnknown


async def resolve_earlier_calls(context: ExecutionContext, call_digest: str, equal_keys: list[str]) -> Task | None:
    """Check the task's earlier delegations with the same skill and arguments.

    Args:
        equal_keys: The journal keys of calls that are equal to this one, even if their `call_digest` differs.

    Returns:
        The child of an earlier call that completed without the skill receiving its result, which is then the result
        of this call. None if this call may be sent.

    Raises:
        OutcomeUnknown: An earlier call may have had its effect, and no person has cleared it.
    """
    resources, journal = context.resources, context.projection.journal
    for key in dict.fromkeys([*context.projection.unfinished_calls.get(call_digest, ()), *equal_keys]):
        entry = journal[key]
        if not (_is_unresolved(entry) and (child_id := entry.step.task_id)):
            continue
        child = await _end_child(context, entry, child_id)
        if journal[key].resolved:  # by a parallel branch
            continue
        info, is_completed = get_task_info(child), child.status.state is TaskState.COMPLETED
        context.add_taint_labels(info.taint_labels)
        if info.outcome_unknown and not (info.cleared_by or is_completed):
            raise OutcomeUnknown(child)
        step = entry.step.model_copy(
            update={"ended": entry.step.ended or resources.clock.now(), "state": child.status.state}
        )
        effects = list_child_effects(step, child) or None
        context.append(replace(entry, step=step, effects=effects, resolved=True, taint_labels=context.taint_labels))
        if is_completed:
            return child
    return None


async def resolve_superseded_child(context: ExecutionContext, journal_key: str, client: AgentClient) -> Task | None:
    """After a retry of the task, return the ended child that the delegation with `journal_key` had before, if any.

    Raises:
        OutcomeUnknown: The child may have had its effect, and no person has confirmed a repeat.
        DeputeError: Its agent would start from the beginning, and so repeat the effects that had completed.
    """
    projection = context.projection
    if not (entries := (projection.superseded_children or {}).get(get_call_path(journal_key))):
        return None
    entry = entries.pop(0)  # now, so that an identical parallel call takes the next one
    try:
        return await _check_superseded_child(context, entry, client)
    except BaseException:  # a repeat of the call must be refused too
        (projection.superseded_children or {}).setdefault(get_call_path(journal_key), []).insert(0, entry)
        raise


async def _check_superseded_child(context: ExecutionContext, entry: JournalEntry, client: AgentClient) -> Task:
    projection, child = context.projection, await _end_child(context, entry, entry.step.task_id or "")
    info = get_task_info(child)
    context.add_taint_labels(info.taint_labels)
    if child.status.state is TaskState.COMPLETED:
        return child
    if info.outcome_unknown and not (projection.retry and projection.retry.repeats_unknown):
        raise OutcomeUnknown(child)
    can_continue = (client.card.get_extension_params(DELEGATION_URI) or {}).get(RETRY_OF_PARAMETER) and not info.deleted
    if not can_continue and any(report.outcome == "completed" for report in info.effects or ()):
        raise DeputeError(
            f"{entry.step.name} was not called again: {client.name} cannot continue task {child.id}, and would repeat "
            "the effects that it completed. Upgrade that agent, and retry again."
        )
    return child


async def _end_child(context: ExecutionContext, entry: JournalEntry, child_id: str) -> Task:
    """Cancel the child of `entry` unless it has ended, and return it."""
    try:
        async with asyncio.timeout(context.resources.settings.patience):
            return await cancel_child(context.resources, child_id, get_child_key(context.header.id, entry.key))
    except TimeoutError, DeputeError:
        reason = "Its agent has not reported how it ended, so the call was not sent again."
        raise OutcomeUnknown.for_task(child_id, entry.step.name, reason) from None


def _is_unresolved(entry: JournalEntry) -> bool:
    if entry.resolved:
        return False
    if entry.abandoned or entry.raised or entry.undelivered:
        return True
    return bool(get_task_info(parse_response(Task, entry.value)).outcome_unknown)
