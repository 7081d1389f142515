"""The first phase of a task whose message did not specify a skill and valid arguments."""

import asyncio
import logging
from contextlib import suppress

from depute.engine.context import ExecutionContext, WaitCondition, build_wait
from depute.engine.invocation import SkillInvocation, check_access
from depute.engine.log.events import ArgumentsInferred, MessageReceived
from depute.engine.messages import get_named_skill, parse_call_options
from depute.engine.resolution.argument_resolver import ArgumentResolver
from depute.errors import ModelFailed, SkillError
from depute.protocol.base import compute_digest
from depute.protocol.delegation import CallOptions, Wait
from depute.protocol.errors import Forbidden, UnsupportedOperation
from depute.skills.skill import MessageHandler, Skill

logger = logging.getLogger("depute.tasks")


async def resolve_invocation(context: ExecutionContext) -> SkillInvocation:
    """Ask the caller until the skill and its arguments are known. Recovery processes the stored messages again."""
    header, resources, messages = context.header, context.resources, context.projection.messages
    options = parse_call_options(messages[0].metadata)
    if not (skills := _get_accessible_skills(context, options)):
        raise SkillError(f"No skill of {resources.name} is available to this caller.", state="rejected")
    resolver = ArgumentResolver(skills)
    for index in range(len(messages)):
        await _process_message(context, resolver, index)
    answered = asyncio.Event()

    async def accept_answer(_: Wait, answer: MessageReceived) -> None:
        if answered.is_set():
            raise UnsupportedOperation("The question has been answered already.")
        get_named_skill(skills, answer.message)  # an unknown name is rejected before anything changes
        context.append(answer)
        answered.set()

    opened_at = context.projection.last_status.status.timestamp
    while (question := resolver.question) or resolver.skill is None:
        answered.clear()
        wait = build_wait(header, compute_digest([header.id, len(messages)])[:12], "question", question or "")
        await context.suspend(WaitCondition([wait], accept_answer, opened_at or resources.clock.now()), answered.wait())
        await context.writer.persist()
        await _process_message(context, resolver, len(messages) - 1)
        opened_at = None
    is_inferred = resolver.is_skill_inferred or resolver.are_arguments_inferred
    invocation = SkillInvocation(resolver.skill, resolver.data, messages[0], options, is_inferred=is_inferred)
    await invocation.validate_files(resources, header.id)
    header.skill, header.effect = invocation.skill.full_name, invocation.skill.effect
    context.append(invocation.to_event(resources.clock.now()))
    return invocation


async def _process_message(context: ExecutionContext, resolver: ArgumentResolver, index: int) -> None:
    """The agent's language model, if it has one, interprets text. That is stored, so recovery does not ask again."""
    messages, model = context.projection.messages, context.resources.model
    message, inference = messages[index], context.projection.inferences.get(index)
    # An earlier message without an inference was processed without one, and the caller has answered the result.
    is_newest = index == len(messages) - 1
    if inference is None and is_newest and model and (candidates := resolver.list_model_candidates(message)):
        from depute.planning.extraction import extract_skill_call

        texts = [earlier.text for earlier in messages if earlier.text]
        try:
            inference = ArgumentsInferred(index, *await extract_skill_call(model, candidates, texts))
        except ModelFailed as error:
            logger.warning("Task %s continues without its model. %s", context.header.id, error)
        else:
            context.append(inference)
            await context.writer.persist()
    if inference:
        resolver.add_inference(message, inference.skill, inference.data)
    else:
        resolver.add_message(message)


def _get_accessible_skills(context: ExecutionContext, options: CallOptions) -> dict[str, Skill]:
    skills = {}
    for name, skill in context.resources.skills.items():
        with suppress(Forbidden):
            check_access(skill, context.header.scopes or (), options)
            if not isinstance(skill, MessageHandler):
                skills[name] = skill
    return skills
