"""Skills that an external agent or an MCP server executes."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Protocol

from depute.engine.context import ExecutionContext, SkillExecutor
from depute.engine.execution.outcomes import build_unknown_outcome
from depute.engine.log.events import TaskOutcome
from depute.engine.operations.input import ask_question
from depute.errors import DeputeError, SkillError, Unreachable
from depute.protocol.base import Json
from depute.protocol.models import Artifact, Chunk, Part
from depute.remote.results import get_type_adapter
from depute.skills.schema import InputParser
from depute.skills.skill import Skill, SkillOptions

type Redactor = Callable[[Any], Any]
"""Removes an external service's credentials from a text or a model, since the service may echo them."""


async def _accept_any_arguments(**_: Any) -> Artifact:
    """Gives a proxy skill its signature."""
    raise TypeError("a proxy skill is run by its executor")


class ProxySkill(Skill):
    """A skill whose `executor` replaces the call of a function.

    Args:
        is_resumable: After a restart, the executor finds out itself how far the call had come, whatever its effect.
    """

    is_external = True

    def __init__(self, agent: str, options: SkillOptions, executor: SkillExecutor, *, is_resumable: bool) -> None:
        super().__init__(agent, _accept_any_arguments, options)
        self.executor = executor
        self.is_resumable = is_resumable


class McpToolCaller(Protocol):
    """Calls one tool of an MCP server."""

    async def __call__(
        self,
        arguments: Any,
        report_progress: Callable[[str], None],
        ask: Callable[[str, Json], Coroutine[Any, Any, Json]],
        /,
    ) -> Sequence[Part]: ...


class McpProxyExecutor:
    """Calls one tool of an MCP server. Its elicitations become questions of the task."""

    def __init__(self, call_tool: McpToolCaller, redact: Redactor) -> None:
        self._call_tool = call_tool
        self._redact = redact

    async def execute(self, context: ExecutionContext) -> TaskOutcome | None:
        """Call the MCP tool, and forward its progress and questions with secrets redacted."""
        redact, has_effect = self._redact, context.header.policy.has_effect

        async def ask(question: str, schema: Json) -> Json:
            return dict(
                await ask_question(context, redact(question), InputParser(get_type_adapter(Any), redact(schema)))
            )

        try:
            parts = await self._call_tool(
                context.invocation.data, lambda text: context.report_progress(redact(text)), ask
            )
        except DeputeError as error:
            if isinstance(error, Unreachable) and error.sent and has_effect:
                return build_unknown_outcome(redact(str(error)))
            raise SkillError(redact(str(error))) from None
        if context.is_stopping and not has_effect:
            raise asyncio.CancelledError
        if parts:
            context.append(Chunk(redact(Artifact(artifact_id="result", parts=list(parts))), False, True))
        return None
