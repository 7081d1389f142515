"""`runtime.choose` and `runtime.record_choice`, journaled so that a replay selects the same skill."""

import logging
from functools import partial
from typing import Any

from depute.engine.context import ExecutionContext
from depute.engine.journal import Operation, SimpleCall, run_journaled
from depute.errors import DeputeError, ModelFailed, NoChoice
from depute.protocol.choices import RecordChoiceRequest, Requester
from depute.protocol.delegation import Candidate
from depute.protocol.directory import Choice, Match, RankingRequest, RankingResponse
from depute.protocol.errors import parse_params
from depute.ranking.selection import build_choice, is_same_skill, select_best_match
from depute.retry import call_with_retry

logger = logging.getLogger("depute.chooser")

_HAS_MODEL_KEY = "hasModel"
"""Stored with a ranking, so that adding or removing the agent's model changes no replay."""


def get_requester(context: ExecutionContext) -> Requester:
    """Return for whom the task chooses."""
    return Requester(caller=context.header.owner, person=context.header.person)


async def choose_skill(context: ExecutionContext, need: str, data: Any, min_confidence: float | None) -> Choice:
    """Select the pure skill that best matches `need` and accepts `data`. The agent's model resolves a close call."""
    resources = context.resources

    async def execute(operation: Operation) -> None:
        filters = {"arguments": data, "only_pure": True, "without": [context.header.skill]}
        query = parse_params(
            RankingRequest,
            {"text": need, "min_confidence": min_confidence, "requester": get_requester(context), **filters},
        )
        matches = await call_with_retry(partial(resources.directory.rank_skills, query), resources.settings.patience)
        candidates = [Candidate(name=match.name, score=match.score) for match in matches if match.fits]
        value = RankingResponse(matches=matches).to_dict() | ({_HAS_MODEL_KEY: True} if resources.model else {})
        operation.record_result(operation.build_step(candidates=candidates), value=value)

    ranking = await run_journaled(context, SimpleCall("choose", need, data, execute))
    try:
        return select_best_match(need, RankingResponse.model_validate(ranking).matches, with_arguments=data is not None)
    except NoChoice as error:
        if error.candidates and ranking.get(_HAS_MODEL_KEY):
            if choice := await _resolve_close_call(context, need, list(error.candidates)):
                return choice
            error.add_note("The agent's model selected none of the candidates.")
        raise


async def _resolve_close_call(context: ExecutionContext, need: str, candidates: list[Match]) -> Choice | None:
    resources, names = context.resources, [match.name for match in candidates]

    async def execute(operation: Operation) -> None:
        step, name = operation.build_step(name="failed", said="The agent no longer has a model."), None
        if resources.model:
            from depute.planning.close_call import select_with_model

            lookups = (partial(resources.directory.find_skill, name) for name in names)
            tools = [(await call_with_retry(lookup, resources.settings.patience))[1] for lookup in lookups]
            try:
                step, name = await select_with_model(resources.model, need, tools)
            except ModelFailed as error:
                step = operation.build_step(name="failed", said=str(error))
        operation.record_result(step, value=name)
        await context.writer.persist()

    if (name := await run_journaled(context, SimpleCall("model", need, names, execute))) is None:
        return None
    match = candidates[names.index(name)]
    changes = {"fits": True, "rival": None, "uncertain": False, "why": f"{match.why}; selected by the model"}
    # The model rejected the other candidates, so only a copy of its skill may replace it.
    copies = [other for other in candidates if other is not match and is_same_skill(other, match)]
    # In a tie, different skills with one id have the same confidence too, so `is_same_skill` is unreliable.
    is_tie = any(candidate.rival for candidate in candidates)
    return build_choice(match.model_copy(update=changes), [] if is_tie else copies)


async def record_choice(context: ExecutionContext, need: str, skill: str, *, is_required: bool = True) -> None:
    """Record at the broker that `skill` is right for `need`, for this agent and the task's requester.

    Args:
        is_required: If false, make one attempt, and only log its failure.
    """
    resources = context.resources

    async def execute(operation: Operation) -> None:
        try:
            request = parse_params(
                RecordChoiceRequest, {"need": need, "skill": skill, "requester": get_requester(context)}
            )
            # Anonymous callers cannot be told apart, and the broker's store is no place for sensitive text.
            if not context.header.owner.startswith("anonymous:") and "sensitive" not in (context.taint_labels or ()):
                send = partial(resources.directory.record_choice, request)
                await (call_with_retry(send, resources.settings.patience) if is_required else send())
        except DeputeError as error:
            if is_required:
                raise
            logger.warning("The choice of %s was not recorded: %s", skill, error)
        operation.record_result()

    await run_journaled(context, SimpleCall("step", "record_choice", [need, skill], execute))
