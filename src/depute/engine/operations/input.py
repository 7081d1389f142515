"""`runtime.ask_caller`: a question to the person at the root of the tree."""

import asyncio
from collections.abc import Awaitable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

from depute.engine.context import ExecutionContext, WaitCondition, build_wait
from depute.engine.journal import JournaledCall, Operation, run_journaled
from depute.engine.log.events import JournalEntry, MessageReceived
from depute.engine.messages import parse_answer
from depute.engine.operations.timer import WaitTimeout, start_timer, wait_for_response
from depute.engine.replay.rewording import QuestionText
from depute.engine.replay.sequencer import CallIdentity
from depute.protocol.base import compute_digest
from depute.protocol.delegation import Wait
from depute.protocol.errors import UnsupportedOperation
from depute.skills.schema import InputParser
from depute.times import format_time


class _QuestionCall(JournaledCall):
    __slots__ = ("_answer_type", "_context", "_timeout")

    def __init__(
        self, context: ExecutionContext, question: str, answer_type: InputParser, timeout: timedelta | None
    ) -> None:
        super().__init__("ask", question, None)
        self._context, self._answer_type, self._timeout = context, answer_type, timeout

    def get_identity(self, branch_path: str) -> CallIdentity:
        identity, context = super().get_identity(branch_path), self._context
        if not context.projection.journal:
            return identity
        return replace(identity, accepts_entry=self._matches_entry)

    def annotate_entry(self, operation: Operation, entry: JournalEntry) -> None:
        entry.wording = self._parse_text().build_wording()

    def _matches_entry(self, entry: JournalEntry) -> bool:
        return self._parse_text().matches_entry(entry, self._context.projection.journal.values())

    def _parse_text(self) -> QuestionText:
        sites = self._context.resources.call_sites.get(self._context.invocation.skill.name)
        return QuestionText(self.name, sites.questions if sites and isinstance(self.name, str) else ())

    async def execute(self, operation: Operation) -> None:
        context, answered = operation.context, asyncio.get_running_loop().create_future()
        due_at = start_timer(operation, self._timeout)
        wait = build_wait(
            context.header, compute_digest([context.header.id, operation.key])[:12], "question", self.name
        )
        wait.answer_schema, wait.due_at = self._answer_type.schema, due_at
        handle_answer = partial(self._accept_answer, operation, answered)
        condition = WaitCondition([wait], handle_answer, operation.started, due_at=due_at)
        if not await wait_for_response(operation, condition, answered):
            operation.record_error(WaitTimeout(f"The question was not answered within its timeout: {self.name}"))
        await context.writer.persist()

    async def _accept_answer(
        self, operation: Operation, answered: asyncio.Future[bool], _: Wait, event: MessageReceived
    ) -> None:
        due_at = operation.entry.step.due_at if operation.entry else None
        if due_at and due_at <= operation.context.resources.clock.now():
            raise UnsupportedOperation(f"The question timed out at {format_time(due_at)}.")
        if answered.done():
            raise UnsupportedOperation("The question has been answered already.")
        answer = parse_answer(self._answer_type, event.message)
        self._answer_type.parse(answer, "Bad answer")
        operation.context.append(event)
        operation.record_result(value=answer)
        answered.set_result(True)

    def decode_result(self, entry: JournalEntry) -> Any:
        return self._answer_type.parse(entry.value, "The stored answer does not fit")


def ask_question(
    context: ExecutionContext, question: str, answer_type: InputParser, timeout: timedelta | None = None
) -> Awaitable[Any]:
    """Suspend the task until `question` gets an answer that `answer_type` accepts, and journal that answer."""
    return run_journaled(context, _QuestionCall(context, question, answer_type, timeout))
