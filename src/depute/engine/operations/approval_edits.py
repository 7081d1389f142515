"""Builds the invocation that results from an approver's edits."""

from collections.abc import Iterator
from typing import Any

from depute.engine.context import ExecutionContext
from depute.engine.invocation import SkillInvocation
from depute.engine.operations.approval_decisions import list_edits
from depute.protocol.approvals import ArgumentEdit
from depute.protocol.base import Json
from depute.protocol.errors import InvalidParams
from depute.skills.argument_edits import EDIT_REJECTED, find_rule_violation, merge_edits


def accepts_edits(context: ExecutionContext) -> bool:
    """False after a start and for a retry with a journal, since the journal depends on the arguments."""
    return not (context.projection.has_started or context.projection.journal)


async def edit_invocation(context: ExecutionContext, changes: Json) -> tuple[SkillInvocation, list[ArgumentEdit]]:
    """Return the task's invocation with `changes`, and the edits. With no edits, it is the current invocation.

    Raises:
        InvalidParams: A field is not editable, or its value violates the schema or the field's rule.
    """
    current, skill = context.invocation, context.invocation.skill
    rules = skill.approval.edit_rules if accepts_edits(context) else {}
    data, edits = merge_edits(current.shown_data if skill.is_typed else {}, changes, rules)
    if not edits:
        return current, []
    edited = _rebuild_invocation(current, data, edits)
    if edited.arguments == current.arguments:  # such as "5.00" for "5"
        return current, []
    # The caller's own values count too, so that a series of small edits cannot exceed a rule's limit.
    baselines = [current, *_restore_original(current, list_edits(context.header, context.projection.decisions))]
    violations: dict[str, str] = {}
    for edit in edits:
        new = skill.get_argument(edited.arguments, edit.field)
        for baseline in baselines:
            old = skill.get_argument(baseline.arguments, edit.field)
            if violation := find_rule_violation(rules[edit.field], old, new):
                violations.setdefault(edit.field, violation)
    if violations:
        raise InvalidParams.from_violations(EDIT_REJECTED, violations)
    await edited.validate_files(context.resources, context.header.id)
    return edited, edits


def _rebuild_invocation(current: SkillInvocation, data: Json, edits: list[ArgumentEdit]) -> SkillInvocation:
    """The defaults that no edit touches keep their values, so a generated id stays the same."""
    edited_paths = [tuple(edit.field.split(".")) for edit in edits]
    default_paths = [
        path
        for path in current.default_paths
        if not any(tuple(path[: len(edited)]) == edited[: len(path)] for edited in edited_paths)
    ]
    return SkillInvocation(
        current.skill,
        data,
        current.request,
        current.options,
        is_inferred=current.is_inferred,
        default_paths=default_paths,
    )


def _restore_original(current: SkillInvocation, edits: list[ArgumentEdit]) -> Iterator[SkillInvocation]:
    """Yield the invocation before `edits`, if there are any."""
    if edits:
        data = current.shown_data
        for edit in reversed(edits):
            data = _replace_value(data, edit.field.split("."), edit.old)
        yield _rebuild_invocation(current, data, edits)


def _replace_value(data: Any, path: list[str], value: Any) -> Any:
    return data | {path[0]: _replace_value(data.get(path[0]), path[1:], value)} if path else value
