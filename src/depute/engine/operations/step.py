"""`runtime.step`, and the idempotency keys of a task and its steps."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from depute.engine.context import ExecutionContext
from depute.engine.journal import JournaledCall, Operation, run_journaled
from depute.engine.log.events import JournalEntry
from depute.engine.operations.attempts import NO_OPTIONS, Attempt, CallTimeout, OperationOptions, run_attempts
from depute.engine.operations.files import store_contents
from depute.engine.operations.shared_keys import KeyMatcher, SharedKeyGuard, identify_receiver, uses_names
from depute.engine.operations.threads import run_in_thread
from depute.engine.replay.captured_values import CapturedValues, PinnedDigests
from depute.engine.replay.parallel_changes import ParallelChangeTracker
from depute.engine.replay.results import EncodedResult, decode_value, encode_value, get_function_name
from depute.engine.replay.sequencer import FUNCTION_DIGEST_NAMES, CallIdentity, JournalSlot
from depute.errors import DeputeError
from depute.protocol.base import compute_digest, hash_text
from depute.protocol.delegation import EffectReport
from depute.protocol.files import get_local_content, list_large_files
from depute.remote.errors import OutcomeUnknown
from depute.telemetry import tracing

_current_step_key: ContextVar[str] = ContextVar("current_step_key", default="")
"""The idempotency key of the running step. It is empty outside a step."""


def is_inside_step() -> bool:
    """Whether the caller runs in a step or in a compensation."""
    return bool(_current_step_key.get())


def use_key_scope(scope: str) -> AbstractContextManager[object]:
    """Inside the `with` block, steps derive their idempotency keys from `scope` instead of from the task's key."""
    return _current_step_key.set(hash_text(f"idempotency-key {scope}"))


class _FailedAttempt(NamedTuple):
    key: str
    captured: Mapping[str, str] | None
    error: BaseException | None


_CONCURRENCY_NAMES = {
    "to_thread",
    "run_in_executor",
    "run_sync",
    "create_task",
    "ensure_future",
    "gather",
    "start_soon",
}
"""A step that uses one of these may change its data while it is suspended."""
_SHARED_CHANGE_REASON = (
    "was interrupted, and the journal entry of a parallel step may hold its change to data that they share. Running "
    "it again could apply that change twice. Cancel the task, and make the steps return their values instead of "
    "changing shared data."
)
_STALE_ITERATOR_REASON = (
    "uses an iterator that an earlier step received before the restart. The replay has not advanced it, so the step "
    "would process the same items again. Cancel the task, and call `next` outside the step."
)


class StepRunner:
    """Runs the steps of one task. Keys depend only on the task's id and journal, so a replay derives the same ones."""

    def __init__(self, context: ExecutionContext) -> None:
        self.context = context
        self.shared_objects = context.resources.shared_objects[context.invocation.skill.name]
        self.is_format_1 = context.header.version == 1 and context.projection.outcome is None
        origin_id = context.header.origin_id or context.header.id
        self.task_key = origin_id if self.is_format_1 else hash_text(f"idempotency-key {origin_id}")
        self.named_functions: dict[str, list[str | None]] = {}
        """The digests of the function that each step name has stood for in this run."""
        self.key_guard = SharedKeyGuard()
        self.parallel_changes = ParallelChangeTracker(context.projection.journal.values())
        self.failed_attempts: dict[str, list[_FailedAttempt]] = {}
        """By call digest. A retry takes the key of one, so that the service still deduplicates it."""
        self.stale_iterators: dict[int, object] = {}
        """By id, the iterators that a replayed step had received, and so may have advanced in the earlier run."""
        self.pinned_digests: dict[str, PinnedDigests] = {}
        """By the idempotency key of the scope."""

    def get_idempotency_key(self) -> str:
        """Return the running step's key, or the task's outside a step. A format 1 task has one key, its id."""
        if self.is_format_1:
            return self.task_key
        self.key_guard.exposed_keys.add(key := _current_step_key.get() or self.task_key)
        return key

    def run_step(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: OperationOptions = NO_OPTIONS,
    ) -> Awaitable[Any]:
        """Run `function(*args, **kwargs)` as a step, or return its journaled result in a replay."""
        return run_attempts(self.context, options, partial(self._run_attempt, function, args, kwargs))

    async def _run_attempt(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], attempt: Attempt
    ) -> Any:
        call, context = _StepCall(self, function, args, kwargs, attempt), self.context
        # The step in which an earlier run was interrupted has no entry, and follows the last result of that run.
        may_have_run = context.projection.run_count > 1 and not context.sequencer.has_new_result
        try:
            return await run_journaled(context, call)
        except asyncio.CancelledError:
            if may_have_run and call.is_queued and context.is_stopping and not context.sequencer.is_replaying:
                context.count_running_step(1)
            raise
        finally:
            call.release_pins()

    def take_failed_attempt(self, identity: CallIdentity) -> _FailedAttempt | None:
        """Remove and return the failed attempt that matches `identity`, or return None."""
        attempts = self.failed_attempts.get(identity.digest, [])
        for index, attempt in enumerate(attempts):
            if identity.agrees_with(attempt.captured):
                return attempts.pop(index)
        return None


class _StepCall(JournaledCall):
    __slots__ = (
        "_args",
        "_attempt",
        "_captured",
        "_function",
        "_guarded",
        "_kwargs",
        "_retried",
        "_runner",
        "_scope_key",
        "is_queued",
    )

    def __init__(
        self,
        runner: StepRunner,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        attempt: Attempt,
    ) -> None:
        bound = [function.args, function.keywords] if isinstance(function, partial) else None
        shared = runner.shared_objects
        name, self._attempt = attempt.options.name or get_function_name(function), attempt
        super().__init__("step", name, shared.replace_resources([args, kwargs, bound]))
        self._runner, self._function, self._args, self._kwargs = runner, function, args, kwargs
        self._scope_key = _current_step_key.get() or runner.task_key
        self.is_queued = False
        """It has no entry, and waits for the end of the replay or for a concurrency permit."""
        self._retried: _FailedAttempt | None = None
        self._guarded: CallIdentity | None = None
        self._captured = CapturedValues(
            function,
            {str(index): value for index, value in enumerate(args)} | kwargs,
            shared,
            runner.pinned_digests.setdefault(self._scope_key, {}),
            KeyMatcher(keys) if (keys := runner.key_guard.exposed_keys & {runner.task_key, self._scope_key}) else (),
        )

    def release_pins(self) -> None:
        self._captured.release_pins()
        if not self._runner.pinned_digests.get(self._scope_key):
            self._runner.pinned_digests.pop(self._scope_key, None)

    def get_identity(self, branch_path: str) -> CallIdentity:
        runner, captured, self.is_queued = self._runner, self._captured, True
        key_suffix = "" if runner.is_format_1 else captured.key_suffix
        identity = CallIdentity(self.compute_call_digest(), branch_path, captured.digests, key_suffix)
        if self._attempt.options.name:
            identity = self._replace_function_by_name(identity)
        if captured.found_strings and runner.context.header.policy.has_effect:
            self._check_shared_keys(identity)
        if key := self._attempt.previous_id:  # even if the previous attempt has changed the arguments
            self._retried = _FailedAttempt(key, None, None)
        elif runner.failed_attempts:
            self._retried = runner.take_failed_attempt(identity)
        return identity

    def _replace_function_by_name(self, identity: CallIdentity) -> CallIdentity:
        """The name stands for the function alone. An entry that was recorded without the name still fits."""
        digests = self._captured.digests
        unnamed_digest = compute_digest([self.kind, get_function_name(self._function), self.arguments])
        unnamed = CallIdentity(unnamed_digest, identity.branch, dict(digests))
        function_digests = [digests.pop(name, None) for name in sorted(FUNCTION_DIGEST_NAMES)]
        if self._runner.named_functions.setdefault(self.name, function_digests) != function_digests:
            raise DeputeError(
                f"Step `{get_function_name(self._function)}` was not run: name={self.name!r} already identifies "
                "another function in this task. Give each function its own name."
            )

        def accepts_entry(entry: JournalEntry) -> bool:
            return entry.call_digest == unnamed.digest and unnamed.agrees_with(entry.captured)

        return replace(identity, is_named=True, accepts_entry=accepts_entry)

    def annotate_entry(self, operation: Operation, entry: JournalEntry) -> None:
        if self._attempt.options.retry:
            # The next attempt would send the delegations inside this one again, as new tasks.
            journal, prefix = operation.context.projection.journal, f"{entry.key}/"
            is_repeatable = entry.raised and not (
                operation.has_nested_calls
                and any(other.effects for key, other in journal.items() if key.startswith(prefix))
            )
            error = operation.decoded if entry.raised else None
            self._attempt.annotate_entry(operation.context, entry, error, is_repeatable=is_repeatable)

    def _check_shared_keys(self, identity: CallIdentity) -> None:
        runner, guard = self._runner, self._runner.key_guard
        keys = guard.select_keys(self._function, self._captured.found_strings)
        receiver = identify_receiver(self._function, [*self._args, *self._kwargs.values()], self.name, identity)
        for key in keys:
            guard.check_other_arguments(key, receiver, self.name, identity)
        # The retry of an enclosing step repeats its nested calls on purpose.
        if keys and self._scope_key == runner.task_key and not uses_names(self._function, {"idempotency_key"}):
            self._guarded = replace(identity, captured=dict(identity.captured or {}))
            guard.check_identical_call(self.name, self._guarded, runner.context.sequencer.last_delivered_key)

    def decode_result(self, entry: JournalEntry) -> Any:
        return decode_value(self._function, entry, self._captured.classes)

    def get_local_classes(self) -> Iterable[type]:
        return self._captured.classes

    def list_interrupted_effects(self, context: ExecutionContext) -> list[EffectReport] | None:
        header = context.header
        if not header.policy.has_effect:
            return None
        return [EffectReport(task_id=header.id, skill=header.skill or "", outcome="unknown")]

    def prepare_replay(self, slot: JournalSlot) -> None:
        self._runner.stale_iterators |= {id(item): item for item in self._captured.iterators}
        self.is_queued = False
        if slot.entry and slot.entry.mutations:
            slot.restore = partial(self._captured.apply_mutations, slot.entry.mutations)

    def handle_result_delivery(self, operation: Operation) -> None:
        if (entry := operation.slot.entry) is None:
            return
        operation.slot.apply_mutations()
        if entry.raised or entry.abandoned:
            attempt = _FailedAttempt(
                self._get_key(operation), entry.captured, None if entry.abandoned else operation.decoded
            )
            self._attempt.id, self._attempt.retry_at = attempt.key, entry.retry_at
            if entry.abandoned or not entry.retry_at:
                self._runner.failed_attempts.setdefault(operation.identity.digest, []).append(attempt)
        elif self._guarded:
            self._runner.key_guard.record_success(self._function, self._guarded, operation.key)

    async def execute(self, operation: Operation) -> None:
        context, self.is_queued = operation.context, False
        has_effect = context.header.policy.has_effect
        # The results from which the skill computed this call must not change in a replay.
        if has_effect and context.writer.unsaved_count:
            try:
                await context.writer.persist()
            except asyncio.CancelledError:
                if context.is_stopping and context.projection.run_count > 1:  # an earlier run may have been in it
                    context.count_running_step(1)
                raise
        context.count_running_step(1)
        try:
            if operation.key in self._runner.parallel_changes.unrepeatable_keys:
                await self._block_task(context, _SHARED_CHANGE_REASON)
            if any(id(item) in self._runner.stale_iterators for item in self._captured.iterators):
                await self._block_task(context, _STALE_ITERATOR_REASON)
            result = await self._run_function(operation)
            if isinstance(result, BaseException):  # a retry of the task tells its siblings by their earlier start
                await context.branches.wait_until_idle()
            if (fields := self._collect_mutations(operation)) and not context.branches.is_sequential:
                fields = await self._collect_mutations_when_idle(operation)
            if fields:
                fields |= self._list_included_steps(operation, fields)
        except asyncio.CancelledError:
            if not context.is_stopping:
                effects, fields = self.list_interrupted_effects(context), self._collect_mutations(operation)
                fields |= self._list_included_steps(operation, fields)
                operation.record_result(None, abandoned=True, effects=effects, **fields)
                context.count_running_step(-1)
            raise
        finally:
            self._runner.parallel_changes.remove_writer(operation.key)
        if isinstance(result, BaseException):
            effects = self.list_interrupted_effects(context) if _is_self_reported_unknown(result) else None
            operation.record_error(result, None, effects=effects, **fields)
        else:
            data, value_type, operation.decoded = result
            operation.record_result(value=data, value_type=value_type, **fields)
        context.count_running_step(-1)
        await context.writer.persist()

    async def _block_task(self, context: ExecutionContext, reason: str) -> None:
        context.block(f"The step `{self.name}` {reason}", f"step `{self.name}`")
        await asyncio.Future()

    def _list_included_steps(self, operation: Operation, fields: Mapping[str, Any]) -> dict[str, Any]:
        if not fields.get("mutations"):
            return {}
        return {"includes_steps": self._runner.parallel_changes.take_included_steps(operation.key, self._captured)}

    async def _run_function(self, operation: Operation) -> EncodedResult | BaseException:
        """Return the encoded value or the exception of the step. Only an interruption is raised."""
        if self._retried and (earlier_error := self._retried.error) and _is_self_reported_unknown(earlier_error):
            return earlier_error  # a retry could repeat the effect
        timeout = asyncio.timeout(seconds) if (seconds := self._attempt.options.timeout) else None
        try:
            if timeout:
                async with timeout:
                    value = await self._call_function(operation)
            else:
                value = await self._call_function(operation)
            await operation.check_step_replayed()
            if files := list_large_files(value):
                await store_contents(operation.context, filter(None, map(get_local_content, files)))
            return encode_value(self._function, value)
        except (Exception, asyncio.CancelledError) as error:
            is_canceled = operation.context.is_stopping or _is_current_task_canceled()
            if isinstance(error, asyncio.CancelledError) and is_canceled:
                raise
            if timeout and timeout.expired():
                text = f"The step `{self.name}` did not end within timeout={seconds:g} s"
                return OutcomeUnknown(text) if operation.context.header.policy.has_effect else CallTimeout(f"{text}.")
            return error

    def _collect_mutations(self, operation: Operation) -> dict[str, Any]:
        """Return the entry's fields for the step's changes to its captured values."""
        mutations = self._captured.collect_mutations()
        return {"mutations": mutations, "mutations_after": operation.sequencer.last_delivered_key} if mutations else {}

    async def _collect_mutations_when_idle(self, operation: Operation) -> dict[str, Any]:
        """Other branches may change the same values, so read them between two deliveries, where a replay can stop."""
        last_key = asyncio.get_running_loop().create_future()
        # Being first, this coroutine resumes before the branch that receives the next result.
        operation.context.branches.call_when_idle(
            lambda: None if last_key.done() else last_key.set_result(operation.sequencer.last_delivered_key),
            is_first=True,
        )
        return {"mutations_after": await last_key, "mutations": self._captured.collect_mutations()}

    async def _call_function(self, operation: Operation) -> Any:
        context, tracker, captured = operation.context, self._runner.parallel_changes, self._captured
        call = partial(self._function, *self._args, **self._kwargs)
        is_async = self._runner.shared_objects.is_coroutine_function(self._function)
        is_watched = bool(captured.container_ids) and not context.branches.is_sequential
        if is_watched and (not is_async or uses_names(self._function, _CONCURRENCY_NAMES, default=True)):
            tracker.add_writer(operation.key, captured)  # a thread's changes cannot be told from those of others
            is_watched = False
        try:
            with (
                operation.enter_step_scope(),
                _current_step_key.set(self._get_key(operation)),
                tracing.open_span(f"step {self.name}"),
            ):
                value = call() if is_async else await run_in_thread(context, call)
                if is_watched:
                    return await tracker.watch_awaitable(operation.key, captured, value)
                return await value if inspect.isawaitable(value) else value
        except SystemExit as error:  # in an asyncio task of its own it would stop the event loop
            raise RuntimeError("the step tried to exit the process") from error

    def _get_key(self, operation: Operation) -> str:
        # It derives from the enclosing step's key, so a retry of that step repeats the keys of its nested steps.
        return (
            self._retried.key if self._retried else hash_text(f"{self._scope_key} {operation.key.rpartition('/')[2]}")
        )


def _is_self_reported_unknown(error: BaseException) -> bool:
    return isinstance(error, OutcomeUnknown) and error.is_self_reported


def _is_current_task_canceled() -> bool:
    """False if a CancelledError came from the step's own code, such as from awaiting a canceled future."""
    return (task := asyncio.current_task()) is not None and task.cancelling() > 0
