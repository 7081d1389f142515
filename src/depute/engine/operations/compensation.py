"""`runtime.add_compensation`: validates a compensation and registers it. `execution.compensation` runs it."""

import inspect
import logging
from annotationlib import Format
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

from depute.engine.context import ExecutionContext
from depute.engine.log.events import Compensation
from depute.engine.operations.step import is_inside_step
from depute.engine.operations.threads import run_in_thread
from depute.engine.replay.branches import current_branch
from depute.engine.replay.compensations import CompensationAction
from depute.engine.replay.results import get_function_name
from depute.engine.replay.shared_objects import compute_function_digest
from depute.errors import DeputeError
from depute.protocol.base import compute_digest
from depute.protocol.directory import Match
from depute.protocol.files import get_local_content, list_large_files
from depute.remote.messages import to_json_data
from depute.skills.signature import Injected

logger = logging.getLogger("depute.tasks")

compensation_context: ContextVar[ExecutionContext | None] = ContextVar("compensation_context", default=None)
"""Set while a compensation runs. The task's `Runtime` uses it, since the function's own context has stopped."""


def get_active_context(function_context: ExecutionContext) -> ExecutionContext:
    """Return the context of the task's running compensation, if the caller is in one, or else `function_context`."""
    context = compensation_context.get()
    return context if context and context.header is function_context.header else function_context


class _FunctionCall(Injected):
    """A compensation's function as a step without inputs or a result, whose idempotency key no mutation can change."""

    def __init__(self, call: partial[Any], context: ExecutionContext) -> None:
        self.func = call.func  # the name of the step
        self._call, self._context = call, context
        inspect.markcoroutinefunction(self)

    async def __call__(self) -> None:
        context, call = compensation_context.get() or self._context, self._call
        value = call() if inspect.iscoroutinefunction(call) else await run_in_thread(context, call)
        if inspect.isawaitable(value):
            await value


def add_compensation(
    context: ExecutionContext,
    target: object,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    *,
    delegate: Callable[[str, Any], Awaitable[object]],
    run_step: Callable[[Any], Awaitable[object]],
    has_options: bool,
) -> None:
    """Register a call of the skill or function `target`, which `delegate` or `run_step` will make.

    Args:
        has_options: Those two use options of `runtime.with_options`, which the log cannot hold.
    """
    header, branch = context.header, current_branch.get()
    path = branch.path if branch else ""
    if not header.policy.has_effect:
        raise DeputeError(f'{header.skill} is pure, so it has nothing to compensate. Declare effect="idempotent".')
    if is_inside_step():
        raise DeputeError(
            "`runtime.add_compensation` was called inside a step or a compensation, which a replay skips. "
            "Call it in the skill's function."
        )
    action: CompensationAction
    if isinstance(target, str | Match):
        name = target if isinstance(target, str) else target.name
        data = _parse_skill_arguments(name, [*args, *kwargs.values()], kwargs)
        compensation = Compensation(compute_digest([name, data]), name, path, data, needs_replay=has_options)
        action = partial(delegate, name, data)
    else:
        call = _bind_function(target, args, kwargs)
        inputs = context.resources.shared_objects[context.invocation.skill.name].replace_resources(
            [call.args, call.keywords]
        )
        # Closures with the same source and arguments differ by the branch that created them.
        digest = compute_digest([compute_function_digest(call.func), inputs, path])
        compensation = Compensation(digest, get_function_name(call), path, needs_replay=True)
        action = partial(run_step, _FunctionCall(call, context))
    if context.writer.is_sealed and not (context.writer.closed_reason or context.resources.is_dry_run):
        logger.warning("Task %s has ended, so its compensation %s is not run", header.id, compensation.name)
    context.compensations.add_compensation(compensation, action)


def _parse_skill_arguments(name: str, values: list[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    if len(values) <= 1 and kwargs.keys() <= {"arguments"}:
        arguments = values[0] if values else None
        if any(map(get_local_content, list_large_files(arguments))):
            raise DeputeError(
                f"The compensation {name} has a large file from `File.from_path`, which would not survive a restart. "
                "Return the file from a step, which stores it, and pass the step's value."
            )
        data = to_json_data({} if arguments is None else arguments, f"The arguments for {name}")
        if isinstance(data, dict):
            return data
    raise DeputeError(
        f"The arguments of the compensation {name} go in one dict or model: add_compensation({name!r}, {{...}})."
    )


def _bind_function(target: object, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> partial[Any]:
    if not callable(target):
        if inspect.iscoroutine(target):
            target.close()
        raise DeputeError(
            f"A compensation is a skill's name or a function, not a {type(target).__name__}. "
            "Pass the function and its arguments without calling it: add_compensation(release, reservation_id)."
        )
    call = partial(target, *args, **kwargs)
    try:
        signature = inspect.signature(call.func, follow_wrapped=False, annotation_format=Format.FORWARDREF)
    except ValueError:  # some built-in functions have no signature
        return call
    try:
        signature.bind(*call.args, **call.keywords)
    except TypeError as error:
        raise DeputeError(f"The compensation {get_function_name(call)} cannot take its arguments: {error}.") from None
    return call
