"""Rebuilds a task's call from its log."""

from depute.engine.invocation import SkillInvocation
from depute.engine.log.reducer import TaskProjection
from depute.engine.messages import parse_call, parse_call_options
from depute.skills.skill import Skill


def restore_invocation(projection: TaskProjection, skill: Skill) -> tuple[SkillInvocation, bool]:
    """Return the call, and whether its data differs from the stored data because the skill's defaults have changed.

    Raises:
        DeputeError: `skill` no longer accepts the stored arguments.
    """
    request, resolved = projection.messages[0], projection.resolved_arguments
    options = parse_call_options(request.metadata)
    if resolved:
        data, paths = resolved.data, resolved.default_paths or ()
        invocation = SkillInvocation(
            skill, data, request, options, is_inferred=resolved.is_inferred, default_paths=paths
        )
    else:
        _, data = parse_call({skill.name: skill}, request) or (skill, None)
        invocation = SkillInvocation(skill, data, request, options)
    return invocation, invocation.data != data
