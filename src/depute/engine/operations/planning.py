"""`runtime.ask`: rankings and model turns, journaled so that a replay decides the same."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from depute.engine.context import ExecutionContext
from depute.engine.journal import JournaledCall, Operation, SimpleCall, run_journaled
from depute.engine.log.events import JournalEntry
from depute.engine.operations.choosing import get_requester, record_choice
from depute.engine.operations.delegate import DelegationOptions, delegate
from depute.engine.operations.input import ask_question
from depute.errors import DeputeError, ModelFailed
from depute.planning.call_failure import describe_call_failure
from depute.planning.delegator import ModelTurn, RankedSkill, find_ranked_skills
from depute.protocol.base import Json
from depute.protocol.tools import Tool
from depute.remote.results import ResultWithText, get_type_adapter
from depute.retry import call_with_retry
from depute.skills.schema import InputParser


class _ModelTurnCall(JournaledCall):
    """It is identified by the request and its occurrence. The model's input follows from the earlier entries."""

    __slots__ = ("_request_turn",)

    def __init__(self, request: str, request_turn: Callable[[], Awaitable[ModelTurn]]) -> None:
        super().__init__("model", request, None)
        self._request_turn = request_turn

    async def execute(self, operation: Operation) -> None:
        try:
            turn = await self._request_turn()
        except ModelFailed as error:
            operation.record_error(error, operation.build_step(name="failed", said=str(error)))
        else:
            operation.context.add_taint_labels(["untrusted"] if turn.untrusted else None)
            operation.record_result(turn.step, value=turn.response)
        await operation.context.writer.persist()

    def decode_result(self, entry: JournalEntry) -> ModelTurn:
        return ModelTurn(entry.step, entry.value, untrusted="untrusted" in (entry.taint_labels or ()))


class JournaledDelegator:
    """The `Delegator` of a planning loop that runs inside a skill."""

    def __init__(self, context: ExecutionContext, request: str) -> None:
        self._context = context
        self._request = request

    async def search_skills(self, query: str) -> list[RankedSkill]:
        context, adapter = self._context, get_type_adapter(list[RankedSkill])
        resources, skill = context.resources, context.invocation.skill

        async def get_tool(name: str) -> Tool:
            return (await resources.directory.find_skill(name))[1]

        async def execute(operation: Operation) -> None:
            options: Json = {"excluded_skill": skill.full_name, "only_pure": not skill.policy.has_effect}
            options["requester"] = get_requester(context)
            search = partial(find_ranked_skills, query, resources.directory.rank_skills, get_tool, **options)
            ranked_skills, step = await call_with_retry(search, resources.settings.patience)
            operation.record_result(step, value=adapter.dump_python(ranked_skills, mode="json"))

        data = await run_journaled(context, SimpleCall("search", query, None, execute))
        ranked_skills: list[RankedSkill] = adapter.validate_python(data)
        return ranked_skills

    async def record_choice(self, need: str, skill: str) -> None:
        await record_choice(self._context, need, skill, is_required=False)

    async def request_turn(self, request: Callable[[], Awaitable[ModelTurn]]) -> ModelTurn:
        turn: ModelTurn = await run_journaled(self._context, _ModelTurnCall(self._request, request))
        return turn

    async def call_skill(self, tool: Tool, arguments: Any) -> Any:
        options = DelegationOptions(self._context.resources.settings.patience, is_picked=True)
        try:
            return await delegate(self._context, tool.name, arguments, ResultWithText, options)
        except DeputeError as error:
            raise describe_call_failure(error, tool) from error

    async def ask_user(self, question: str, schema: Json) -> Any:
        return await ask_question(self._context, question, InputParser(get_type_adapter(Any), schema))

    def report_progress(self, line: str) -> None:
        self._context.report_progress(line)
