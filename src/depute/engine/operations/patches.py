"""`runtime.is_patched`: one decision for each task and patch id.

Its entry has no position in the order of results, so code that adds or removes the call still fits the journal.
"""

from depute.engine.context import ExecutionContext
from depute.engine.log.events import JournalEntry
from depute.errors import DeputeError
from depute.protocol.base import compute_digest
from depute.protocol.delegation import Step
from depute.skills.call_sites import find_templates


def resolve_patch(context: ExecutionContext, patch_id: str) -> bool:
    """Return the task's journaled decision for `patch_id`, making it first if there is none."""
    if not (isinstance(patch_id, str) and patch_id):
        raise DeputeError(f"patch_id={patch_id!r} is invalid. Pass a non-empty string that names the change.")
    key = compute_digest(["patch", patch_id])
    if entry := context.projection.journal.get(key):
        return bool(entry.value)
    is_patched, now = not _may_have_passed(context, patch_id), context.resources.clock.now()
    step = Step(kind="step", operation="patch", name=patch_id, started=now, ended=now)
    step.said = "New code" if is_patched else "Old code"
    context.append(JournalEntry(key, step, round(context.working_seconds, 3), value=is_patched))
    return is_patched


def _may_have_passed(context: ExecutionContext, patch_id: str) -> bool:
    """Whether a run under code without the patch may have reached the caller's position."""
    sequencer, sites = context.sequencer, context.resources.call_sites[context.invocation.skill.name]
    if not (templates := find_templates(sites.patch_ids, patch_id)):
        return sequencer.is_replaying
    if templates[0].digest in (context.header.patch_digests or ()):  # every run has had the patch
        return False
    # The step in which the earlier run was interrupted has no entry, and follows the last result of that run.
    return sequencer.is_replaying or (context.projection.run_count > 1 and not sequencer.has_new_result)
