"""`runtime.now` and `runtime.uuid4`: nondeterministic values that a replay receives again."""

import uuid
from collections.abc import Callable
from datetime import datetime

from depute.engine.context import ExecutionContext
from depute.engine.journal import JournaledCall, Operation, run_journaled
from depute.engine.log.events import JournalEntry


class _ValueCall(JournaledCall):
    __slots__ = ("_generate", "_parse")
    step_operation = "value"

    def __init__(self, name: str, generate: Callable[[], object], parse: Callable[[str], object]) -> None:
        super().__init__("step", name, self.step_operation)
        self._generate, self._parse = generate, parse

    async def execute(self, operation: Operation) -> None:
        operation.record_result(value=str(self._generate()))
        if operation.context.header.policy.has_effect:  # the skill may use the value in an effect outside a step
            await operation.context.writer.persist()

    def decode_result(self, entry: JournalEntry) -> object:
        return self._parse(entry.value)


async def read_clock(context: ExecutionContext) -> datetime:
    """Return the journaled current time, in UTC."""
    time: datetime = await run_journaled(
        context, _ValueCall("now", context.resources.clock.now, datetime.fromisoformat)
    )
    return time


async def generate_uuid(context: ExecutionContext) -> uuid.UUID:
    """Return a journaled random UUID."""
    value: uuid.UUID = await run_journaled(context, _ValueCall("uuid4", uuid.uuid4, uuid.UUID))
    return value
