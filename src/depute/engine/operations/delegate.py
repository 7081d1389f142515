"""`runtime.delegate`: one delegation, from the journal entry that precedes it to the child's result."""

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from depute.engine.cancellations import abandon_child, enqueue_cancellation, get_child_key, list_child_effects
from depute.engine.context import ExecutionContext
from depute.engine.journal import JournaledCall, Operation, run_journaled
from depute.engine.log.events import JournalEntry
from depute.engine.operations.attempts import NO_OPTIONS, Attempt, CallTimeout, OperationOptions, run_attempts
from depute.engine.operations.child_monitor import ChildMonitor
from depute.engine.operations.files import fetch_result_files, send_argument_files
from depute.engine.operations.repeats import resolve_earlier_calls, resolve_superseded_child
from depute.engine.replay.branches import Activity
from depute.engine.replay.unfinished_calls import UnfinishedCalls
from depute.errors import DeputeError, Unreachable
from depute.protocol.delegation import Ancestor, CallOptions, StepOperation, derive_task_id, get_task_info
from depute.protocol.effects import get_effect_policy
from depute.protocol.errors import Forbidden, LimitReached, ProtocolError, Unauthenticated, parse_response
from depute.protocol.files import address_large_files
from depute.protocol.local_content import LocalContent
from depute.protocol.models import Message, Task, TaskState
from depute.protocol.tools import Tool
from depute.remote.agent_client import AgentClient
from depute.remote.errors import OutcomeUnknown, TaskError
from depute.remote.file_transfer import MAX_INLINE_ARGUMENT_BYTES, has_references
from depute.remote.messages import build_data_message, to_json_data
from depute.remote.results import get_result_shape, get_task_result
from depute.retry import TRANSIENT_ERRORS, call_with_retry
from depute.telemetry import spans

delegation_operation: ContextVar[StepOperation | None] = ContextVar("delegation_operation", default=None)
"""The `operation` in the trace records of the current branch's delegations."""
_MIN_RESUMED_TIMEOUT = 2.0
"""Seconds in which a replay reads a child that may have ended while the parent was not running."""


class DelegationOptions(NamedTuple):
    """The options of one delegation."""

    retry_timeout: float
    """For how many seconds to retry an agent that has not accepted the call."""
    only_pure: bool = False
    is_picked: bool = False
    """A model or a ranking picked the skill, and not the caller's code."""
    operation: OperationOptions = NO_OPTIONS
    contents: Sequence[LocalContent] = ()
    """The large files in the arguments that are not in the task's blobs."""


def delegate(
    context: ExecutionContext, name: str, arguments: Any, returns: Any, options: DelegationOptions
) -> Awaitable[Any]:
    """Return the result of the skill `name` as the type `returns`, or raise the child's TaskError."""
    # A format 1 journal identifies a call by its files' inline content.
    max_inline_bytes = float("inf") if context.header.version == 1 else MAX_INLINE_ARGUMENT_BYTES
    arguments, contents = address_large_files({} if arguments is None else arguments, max_inline_bytes)
    data = to_json_data(arguments, f"The arguments for {name}")
    options = options._replace(contents=contents) if contents else options
    return run_attempts(context, options.operation, partial(_run_attempt, context, name, data, returns, options))


async def _run_attempt(
    context: ExecutionContext, name: str, data: Any, returns: Any, options: DelegationOptions, attempt: Attempt
) -> Any:
    child, shape = await run_journaled(context, _DelegationCall(name, data, options, attempt))
    return get_task_result(child, shape, returns)


class _DelegationCall(JournaledCall):
    __slots__ = ("_attempt", "_options", "_retry_of", "step_operation")

    def __init__(self, name: str, data: Any, options: DelegationOptions, attempt: Attempt) -> None:
        super().__init__("delegate", name, data)
        self.step_operation = delegation_operation.get()
        self._options, self._attempt, self._retry_of = options, attempt, attempt.previous_id

    def annotate_entry(self, operation: Operation, entry: JournalEntry) -> None:
        entry.retry_of = self._retry_of
        if self._attempt.options.retry is None:
            return
        error = operation.decoded if entry.raised else None
        if entry.step.state not in (None, TaskState.COMPLETED):
            try:
                get_task_result(operation.decoded[0])
            except TaskError as task_error:
                error = task_error
        # A shortened retry timeout means that another candidate of a choice is tried next.
        has_fallback = self._options.retry_timeout < operation.context.resources.settings.patience
        is_repeatable = not (has_fallback and isinstance(error, TRANSIENT_ERRORS))
        self._attempt.annotate_entry(operation.context, entry, error, is_repeatable=is_repeatable)

    def decode_result(self, entry: JournalEntry) -> tuple[Task, str | None]:
        return parse_response(Task, entry.value), entry.value_type

    def handle_result_delivery(self, operation: Operation) -> None:
        entry, context = operation.entry, operation.context
        if entry and entry.retry_at:
            self._attempt.id, self._attempt.retry_at = entry.step.state and entry.step.task_id, entry.retry_at
        if entry and entry.key in context.projection.unfinished_calls.get(entry.call_digest, ()):
            context.unfinished_calls = context.unfinished_calls or UnfinishedCalls()
            context.unfinished_calls.add_call(entry, self.arguments)
        has_timed_out = entry and entry.raised and self._attempt.options.timeout
        # The earlier run may have stopped before it stored the cancellation.
        if (
            operation.slot.is_recorded
            and entry
            and (entry.abandoned or has_timed_out)
            and (child_id := entry.open_child_id)
        ):
            context.resources.start_background_task(_cancel_abandoned_child(context, child_id, operation.key))

    async def execute(self, operation: Operation) -> None:
        context = operation.context
        if operation.entry:
            self._retry_of = operation.entry.retry_of
        client, tool = await self._find_skill(operation)
        if operation.entry is None:
            _check_may_delegate(context, self.name)
            unfinished = context.unfinished_calls
            equal_keys = unfinished.find_equal_calls(tool, self.arguments) if unfinished else []
            child = await resolve_earlier_calls(context, operation.identity.digest, equal_keys)
            if child is None and (child := await resolve_superseded_child(context, operation.key, client)):
                self._retry_of = child.id
            if child and child.status.state is TaskState.COMPLETED:
                await fetch_result_files(context, client, child)
                step = operation.build_step(state=child.status.state)
                effects = None
                if child.id == self._retry_of:  # the superseded entry may not list them
                    effects = list_child_effects(operation.build_step(task_id=child.id, effect=tool.effect), child)
                operation.record_result(
                    step, value=child.to_dict(), value_type=get_result_shape(tool), effects=effects or None
                )
                return
            await context.budget.spend_one(context.branches)
        with spans.trace_outgoing_call(tool.agent, tool.name):
            await self._run_child(operation, client, tool)

    async def _find_skill(self, operation: Operation) -> tuple[AgentClient, Tool]:
        context, entry = operation.context, operation.entry
        # After a restart the child may be running, so only the deadline ends the search for its agent.
        timeout = float("inf") if entry else context.resources.settings.patience
        try:
            client, tool = await call_with_retry(partial(context.resources.directory.find_skill, self.name), timeout)
        except DeputeError as error:
            if entry and entry.step.task_id and get_effect_policy(entry.step.effect).has_effect:
                raise OutcomeUnknown.for_task(entry.step.task_id, self.name, str(error)) from error
            raise
        if self._requires_pure(context) and get_effect_policy(tool.effect).has_effect:
            subject = (
                "A choice by need" if context.header.policy.has_effect else f"{context.header.skill} is pure, so it"
            )
            raise Forbidden(f"{subject} may only lead to pure skills, and {self.name} is {tool.effect}.")
        return client, tool

    def _requires_pure(self, context: ExecutionContext) -> bool:
        return self._options.only_pure or not context.header.policy.has_effect

    async def _run_child(self, operation: Operation, client: AgentClient, tool: Tool) -> None:
        context, is_resumed = operation.context, operation.entry is not None
        resources, child_key = context.resources, get_child_key(context.header.id, operation.key)
        child_id = derive_task_id(tool.agent, f"agent:{resources.name}", child_key)
        data = self.arguments
        if has_references(data):
            retry_timeout = float("inf") if is_resumed else self._options.retry_timeout
            data = await send_argument_files(context, client, child_key, data, self._options.contents, retry_timeout)
        grant = context.projection.grants.get(child_id, 0) if is_resumed else context.budget.grant_initial(child_id)
        message = self._build_message(context, tool, data, child_key, grant)
        monitor = ChildMonitor(operation, client, tool, child_id, self._options.retry_timeout, is_resumed=is_resumed)
        timeout = self._create_timeout(operation)
        context.branches.timer_count += bool(timeout)  # an eviction would lose it
        try:
            if not is_resumed:
                operation.record_start(name=tool.name, task_id=child_id, effect=tool.effect)
                if _needs_write_ahead(context):
                    await context.writer.persist()
            operation.set_activity(Activity.AWAITING_CHILD)
            async with timeout or nullcontext():
                await monitor.send_call(message)
                del message, data  # the wait may take days
                child = await monitor.wait_until_ended()
            info = get_task_info(child)
            await fetch_result_files(context, client, child)
        except TimeoutError:
            if not (timeout and timeout.expired()):
                raise
            self._record_timeout(operation, tool, child_id)
            return
        except (Unreachable, ProtocolError) as error:
            if monitor.may_exist and get_effect_policy(tool.effect).has_effect:
                # The entry keeps the child open, until a repeat of the call or the task's end resolves it.
                unknown = OutcomeUnknown.for_task(child_id, tool.name, f"Its response was lost: {error}")
                operation.record_error(unknown, operation.entry.step if operation.entry else None)
            else:
                if not monitor.may_exist:
                    context.budget.reclaim_grant(child_id, 0)
                elif isinstance(error, TRANSIENT_ERRORS):
                    await enqueue_cancellation(resources, child_id, child_key)
                operation.record_error(error, operation.build_step(name=tool.name, effect=tool.effect))
            await context.writer.persist()
            return
        except asyncio.CancelledError:
            if not context.is_stopping:  # the skill canceled the call, so the child's result would be discarded
                resources.start_background_task(_cancel_abandoned_child(context, child_id, operation.key))
            raise
        finally:
            operation.branch.activity = Activity.ENGINE
            context.branches.timer_count -= bool(timeout)
        context.add_taint_labels(info.taint_labels)
        context.budget.reclaim_grant(child_id, info.spent_count or 0)
        step = operation.build_step(name=tool.name, task_id=child_id, effect=tool.effect, state=child.status.state)
        operation.decoded = child, (shape := get_result_shape(tool))
        # The commit is not awaited: a replay that lacks this entry reads the same result from the child.
        operation.record_result(
            step,
            value=child.to_dict(),
            value_type=shape,
            effects=list_child_effects(step, child, info) or None,
            compensations=info.compensations,
            limit_reached=info.limit_reached,
        )

    def _create_timeout(self, operation: Operation) -> asyncio.Timeout | None:
        """The timeout runs from the call's journaled start, so a restart does not extend it."""
        if (seconds := self._attempt.options.timeout) is None:
            return None
        elapsed = (operation.context.resources.clock.now() - operation.started).total_seconds()
        return asyncio.timeout(max(seconds - elapsed, min(seconds, _MIN_RESUMED_TIMEOUT)))

    def _record_timeout(self, operation: Operation, tool: Tool, child_id: str) -> None:
        """The entry keeps the child open, until a repeat of the call or the task's end resolves it."""
        context, text = operation.context, f"did not end within timeout={self._attempt.options.timeout:g} s."
        error: Exception = CallTimeout(f"{tool.name} {text}")
        if get_effect_policy(tool.effect).has_effect:
            error = OutcomeUnknown.for_task(child_id, tool.name, f"It {text}")
        operation.record_error(
            error, operation.build_step(has_ended=False, name=tool.name, task_id=child_id, effect=tool.effect)
        )
        context.resources.start_background_task(_cancel_abandoned_child(context, child_id, operation.key))

    def _build_message(self, context: ExecutionContext, tool: Tool, data: Any, child_key: str, grant: int) -> Message:
        header, skill = context.header, context.invocation.skill
        is_limited = bool(skill.concurrency) or None
        link = Ancestor(
            task_id=header.id,
            skill=skill.full_name,
            digest=header.fingerprint or "",
            holds_permit=is_limited,
            max_delegations=skill.max_delegations and context.budget.limit,
        )
        options = CallOptions(
            key=child_key,
            chain=[*(header.chain or ()), link],
            deadline=max(context.remaining_seconds, 0.001),
            context=context.invocation.options.context,
            only_pure=self._requires_pure(context) or None,
            is_picked=self._options.is_picked or None,
            budget=grant,
            retry_of=self._retry_of,
            taint_labels=context.taint_labels,
            partition=context.invocation.options.partition,
            crossings=context.invocation.options.crossings,
        )
        return build_data_message(tool, data, options, header.context_id)


def _needs_write_ahead(context: ExecutionContext) -> bool:
    """The child of a pure task is pure, and a replay derives its id again, so its entry need not be durable first.

    With replicas the task itself must be stored, since any of them may receive the child's request for a budget grant.
    """
    has_replicas = context.resources.storage.permits is not None
    return context.header.policy.has_effect or (has_replicas and not context.writer.log.stored_count)


async def _cancel_abandoned_child(context: ExecutionContext, child_id: str, journal_key: str) -> None:
    await context.writer.persist()  # or a replay would await the child, and find it canceled
    await abandon_child(context.resources, child_id, get_child_key(context.header.id, journal_key))


def _check_may_delegate(context: ExecutionContext, name: str) -> None:
    # The task will fail, and must not act on partial results. Once its outcome is logged, only compensations call.
    if (limit := context.projection.limit_reached) and context.projection.outcome is None:
        raise LimitReached(limit)
    header = context.header
    if header.person and not header.assertion and not header.is_scheduled_tick:
        raise Unauthenticated(
            f"{name} was not called: task {header.id} has no on-behalf-of assertion for {header.person}. "
            "Start the task again through the broker."
        )
