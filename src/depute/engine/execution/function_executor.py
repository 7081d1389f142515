"""The `SkillExecutor` of a skill that is a Python function: sync or async, plain or a generator."""

import asyncio
import inspect
import logging
from collections.abc import AsyncIterable, Iterator
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from typing import Any

from depute.engine.context import ExecutionContext
from depute.engine.execution.artifacts import ResultWriter
from depute.engine.journal import current_execution
from depute.engine.operations.awaiting import AwaitChecker
from depute.engine.operations.threads import run_in_thread
from depute.engine.runtime import Runtime
from depute.protocol.models import Message

logger = logging.getLogger("depute.tasks")


class FunctionExecutor:
    """Executes a skill's Python function."""

    async def execute(self, context: ExecutionContext) -> Message | None:
        """Call the function with the task's arguments, and write its result to the log."""
        skill, result, await_checker = context.invocation.skill, ResultWriter(context), AwaitChecker()
        sequencer = context.sequencer if context.projection.journal else None
        try:
            with current_execution.set(context if skill.runtime_parameter else None):
                call = _call_function(context, Runtime(context, await_checker), result)
                value = await context.branches.run_branch(call)
        except Exception as error:
            if sequencer and sequencer.is_replaying and not context.is_stopping:
                logger.warning("The replay of task %s raised an exception", context.header.id, exc_info=error)
                await sequencer.wait_until_caught_up()
            raise
        if context.is_stopping and not skill.policy.has_effect:  # it outran the cancellation, but changed nothing
            raise asyncio.CancelledError
        await_checker.check_all_awaited(context.branches)
        if sequencer and not context.is_stopping:
            await sequencer.wait_until_caught_up()
        if skill.streams:
            result.finish_stream()
        else:
            await result.write_result(value)
        return result.reply


class _DiscardingWriter(ResultWriter):
    async def write_chunk(self, chunk: Any) -> None:
        pass


async def replay_function(context: ExecutionContext) -> None:
    """Call the skill's function for the compensations that it adds, and discard its result."""
    await _call_function(context, Runtime(context, AwaitChecker()), _DiscardingWriter(context))


async def _call_function(context: ExecutionContext, runtime: Runtime, result: ResultWriter) -> Any:
    """A decorator may return another kind of object than the function that it wraps, so the value decides."""
    skill = context.invocation.skill
    if skill.is_async:
        value = _apply_arguments(context, runtime)
    else:
        value = await run_in_thread(context, partial(_call_in_thread, context, runtime, result), is_skill=True)
    while inspect.isawaitable(value):
        value = await value
    if not skill.streams:
        return value
    await _write_stream(context, value, runtime, result)
    return None


async def _write_stream(context: ExecutionContext, value: Any, runtime: Runtime, result: ResultWriter) -> None:
    if isinstance(value, AsyncIterable):
        async with AsyncExitStack() as stack:
            if inspect.isasyncgen(value):
                stack.push_async_callback(value.aclose)
            async for chunk in value:
                await result.write_chunk(chunk)
    elif isinstance(value, Iterator):
        await run_in_thread(context, partial(_write_chunks, value, runtime, result), is_skill=True)
    elif value is not None:  # a decorator has collected the chunks
        for chunk in value if isinstance(value, list | tuple) else [value]:
            await result.write_chunk(chunk)


def _apply_arguments(context: ExecutionContext, runtime: Runtime) -> Any:
    skill, arguments = context.invocation.skill, context.invocation.arguments
    return skill.function(**(arguments | {skill.runtime_parameter: runtime} if skill.runtime_parameter else arguments))


def _call_in_thread(context: ExecutionContext, runtime: Runtime, result: ResultWriter) -> Any:
    skill, value = context.invocation.skill, _apply_arguments(context, runtime)
    return _write_chunks(value, runtime, result) if skill.streams and isinstance(value, Iterator) else value


def _write_chunks(chunks: Iterator[Any], runtime: Runtime, result: ResultWriter) -> None:
    with ExitStack() as stack:
        if inspect.isgenerator(chunks):
            stack.callback(chunks.close)
        for chunk in chunks:
            runtime.sync(result.write_chunk(chunk))
