"""`run_journaled`: match a runtime call with the journal, execute it if it is new, and record its result."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import replace
from typing import Any, NoReturn

from depute.engine.context import ExecutionContext, WaitCondition
from depute.engine.log.events import JournalEntry
from depute.engine.replay.branches import Activity, Branch, GroupState, TaskEvicted, current_branch, return_to_driver
from depute.engine.replay.results import decode_error, encode_error
from depute.engine.replay.sequencer import CallIdentity, JournalSequencer, JournalSlot
from depute.protocol.base import compute_digest
from depute.protocol.delegation import EffectReport, Step, StepKind, StepOperation
from depute.protocol.errors import LimitReached
from depute.storage.interfaces import ConditionalWrite

_UNDECODED = object()

_enclosing_step: ContextVar[Operation | None] = ContextVar("enclosing_step", default=None)

current_execution: ContextVar[ExecutionContext | None] = ContextVar("current_execution", default=None)
"""Set while the function of a skill that has a runtime runs."""


class JournaledCall(ABC):
    """A runtime call.

    Args:
        name: The function, the `agent.skill`, the question or the need.
    """

    __slots__ = ("arguments", "kind", "name")
    step_operation: StepOperation | None = None
    """The `operation` of the call's trace record."""

    def __init__(self, kind: StepKind, name: str, arguments: Any) -> None:
        self.kind, self.name, self.arguments = kind, name, arguments

    @abstractmethod
    async def execute(self, operation: Operation) -> None:
        """Execute `operation` and record its result. An exception that this raises is journaled as the result."""

    def get_identity(self, branch_path: str) -> CallIdentity:
        """Return the identity by which a call in the branch `branch_path` is matched with a journal entry."""
        return CallIdentity(self.compute_call_digest(), branch_path)

    def compute_call_digest(self) -> str:
        """Hash the call's kind, target and arguments."""
        return compute_digest([self.kind, self.name, self.arguments])

    @abstractmethod
    def decode_result(self, entry: JournalEntry) -> Any:
        """Return the value of `entry`. If this raises, the entry does not fit the code and the task is blocked."""

    def get_local_classes(self) -> Iterable[type]:
        """Return classes that cannot be imported but may be needed to decode the result."""
        return ()

    def list_interrupted_effects(self, context: ExecutionContext) -> list[EffectReport] | None:
        """Return what to report if the call was interrupted before it had an entry."""
        return None

    def prepare_replay(self, slot: JournalSlot) -> None:  # noqa: B027 (optional)
        """Called when the call has been matched with the recorded result in `slot`."""

    def annotate_entry(self, operation: Operation, entry: JournalEntry) -> None:  # noqa: B027 (optional)
        """Called with each new `entry` of the call, before it is appended to the log."""

    def handle_result_delivery(self, operation: Operation) -> None:  # noqa: B027 (optional)
        """Called in delivery order, just before the skill receives the result or the cancellation."""


class SimpleCall(JournaledCall):
    """A call whose result is JSON data, and which `function` executes."""

    __slots__ = ("_function",)

    def __init__(
        self, kind: StepKind, name: str, arguments: Any, function: Callable[[Operation], Awaitable[None]]
    ) -> None:
        super().__init__(kind, name, arguments)
        self._function = function

    async def execute(self, operation: Operation) -> None:
        await self._function(operation)

    def decode_result(self, entry: JournalEntry) -> Any:
        return deepcopy(entry.value)  # the skill may change it before the entry is stored


class Operation:
    """One call of `run_journaled`."""

    __slots__ = (
        "_step_sequencer",
        "branch",
        "call",
        "context",
        "decoded",
        "identity",
        "key",
        "sequencer",
        "slot",
        "started",
    )

    def __init__(
        self,
        context: ExecutionContext,
        call: JournaledCall,
        branch: Branch,
        identity: CallIdentity,
        sequencer: JournalSequencer,
        slot: JournalSlot,
    ) -> None:
        self.context, self.call, self.branch, self.identity = context, call, branch, identity
        self.sequencer, self.slot = sequencer, slot
        self.key = slot.key
        """The journal key of the call."""
        self.started = slot.entry.step.started if slot.entry else context.resources.clock.now()
        self.decoded: Any = _UNDECODED
        """The result or the exception, once it is known."""
        self._step_sequencer: JournalSequencer | None = None

    @property
    def entry(self) -> JournalEntry | None:
        """The call's latest journal entry, or None if it has none yet."""
        return self.slot.entry

    @property
    def has_nested_calls(self) -> bool:
        """Whether the step has made runtime calls or timers of its own."""
        return self._step_sequencer is not None

    def build_step(self, *, has_ended: bool = True, **fields: Any) -> Step:
        """Return the call's trace record. `fields` override its defaults, and `has_ended` sets its end time."""
        ended = self.context.resources.clock.now() if has_ended else None
        call, entry = self.call, self.slot.entry
        defaults: dict[str, Any] = {"kind": call.kind, "name": call.name, "started": self.started, "ended": ended}
        if call.step_operation:
            defaults["operation"] = call.step_operation
        if entry and entry.step.due_at:
            defaults["due_at"] = entry.step.due_at
        return Step(**defaults | fields)

    def record_timers(self) -> None:
        """Append the timers that have expired in this call's scope. That must precede any entry or effect."""
        if unrecorded := self.sequencer.take_unrecorded_timers():
            (key, expiries), now = unrecorded, self.context.resources.clock.now()
            step = Step(kind="step", name="timers", started=now, ended=now)
            self.context.append(JournalEntry(key, step, round(self.context.working_seconds, 3), timers=expiries))

    def record_start(self, **step_fields: Any) -> None:
        """Append an entry without a result. If the process stops, a replay executes the call again with it."""
        self.record_timers()
        fields = {"has_parallel_branch": self.branch.has_parallel_branch}
        self.slot.entry = self._build_entry(self.build_step(has_ended=False, **step_fields), fields)
        self.context.append(self.slot.entry)

    def record_result(self, step: Step | None = None, **fields: Any) -> None:
        """Append the entry with the result. `fields` are those of `JournalEntry`."""
        self.record_timers()
        self.slot.entry = self._build_entry(step or self.build_step(), fields)
        self.context.append(self.slot.entry)
        self.sequencer.enqueue(self.slot)

    def record_error(self, error: BaseException, step: Step | None = None, **fields: Any) -> None:
        """Journal `error` as the call's result, with the trace record `step`."""
        value, _, self.decoded = encode_error(error)
        if step is None:
            step = self.build_step(error=type(error).__name__)  # its message may hold a secret
        limit_reached = str(error) if isinstance(error, LimitReached) else None
        self.record_result(step, value=value, raised=True, limit_reached=limit_reached, **fields)

    async def record_result_with_write(self, write: ConditionalWrite, value: Any) -> bool:
        """Commit `write` and the entry in one transaction. Returns False, with neither stored, on a conflict."""
        await self.context.writer.wait_for_pending_write()
        self.record_timers()
        entry = self._build_entry(self.build_step(), {"value": value})
        is_applied = self.context.writer.append_with_write(entry, write)
        self.sequencer.enqueue(self.slot)
        if await is_applied:
            self.slot.entry = entry
            return True
        self.sequencer.withdraw(self.slot)
        return False

    async def suspend[T](self, condition: WaitCondition, until: Awaitable[T]) -> T:
        """Suspend the calling branch on `condition`, and return the result of `until`."""
        previous, self.branch.activity = self.branch.activity, Activity.SUSPENDED
        self.context.release_inherited_waits(self.key)
        try:
            return await self.context.suspend(condition, until)
        finally:
            self.branch.activity = previous

    def set_activity(self, activity: Activity) -> None:
        """Set the calling branch's `activity`, and notify the task of the change."""
        self.branch.activity = activity
        self.context.handle_activity_change()

    def enter_step_scope(self) -> _StepScope:
        """Run skill code inside this call. Its own runtime calls and branches are numbered under this call's key."""
        return _StepScope(self)

    def get_step_sequencer(self) -> JournalSequencer:
        """Return the sequencer of the runtime calls that are nested in this step."""
        self._step_sequencer = self._step_sequencer or self.sequencer.create_step_sequencer(self.key)
        return self._step_sequencer

    async def check_step_replayed(self) -> None:
        """Block the task if an interrupted step ran again without repeating the runtime calls that it had made."""
        if self._step_sequencer or self.sequencer.has_entries_under(self.key):
            await self.get_step_sequencer().wait_until_caught_up()

    def _build_entry(self, step: Step, fields: Mapping[str, Any]) -> JournalEntry:
        context, identity = self.context, self.identity
        entry = JournalEntry(
            self.key,
            step,
            round(context.working_seconds, 3),
            taint_labels=context.taint_labels,
            branch=identity.branch,
            captured=dict(identity.captured) if identity.captured else None,
            **fields,
        )
        self.call.annotate_entry(self, entry)
        return entry


class _StepScope:
    __slots__ = ("_operation", "_outer_numbering", "_tokens")

    def __init__(self, operation: Operation) -> None:
        self._operation = operation

    def __enter__(self) -> None:
        branch = self._operation.branch
        self._outer_numbering = branch.path, branch.spawn_counts
        branch.path, branch.spawn_counts, branch.activity = "", None, Activity.STEP
        self._tokens = current_branch.set(branch), _enclosing_step.set(self._operation)

    def __exit__(self, *_: object) -> None:
        branch, (branch_token, step_token) = self._operation.branch, self._tokens
        _enclosing_step.reset(step_token)
        current_branch.reset(branch_token)
        (branch.path, branch.spawn_counts), branch.activity = self._outer_numbering, Activity.ENGINE


async def run_journaled(context: ExecutionContext, call: JournaledCall) -> Any:
    """Return or raise the result of `call`, executing it only if no earlier run has recorded one."""
    group, task = context.branches, asyncio.current_task()
    branch = current_branch.get()
    is_untracked = branch is None or branch.group is not group or branch.task is not task
    if branch is None or is_untracked:  # a proxy, or an asyncio task that was not created by the loop's factory
        branch = group.add_branch()
        branch.task = task
    previous_activity, branch.activity = branch.activity, Activity.ENGINE
    try:
        if context.is_stopping:
            raise asyncio.CancelledError
        with current_branch.set(None):
            return await _run_operation(context, call, branch)
    finally:
        branch.activity = previous_activity
        if is_untracked:
            group.remove_branch(branch)
        context.handle_activity_change()
        if group.state is GroupState.FROZEN:
            await return_to_driver()
            raise asyncio.CancelledError
        if group.state is GroupState.EVICTED:
            raise TaskEvicted


def find_timer_owner(branch: Branch) -> JournalSequencer | None:
    """Return the sequencer for a timer that `branch` creates, or None if its expiry cannot affect a replay."""
    context = current_execution.get()
    if context is None or context.is_stopping or not (branch.is_in_skill_code and branch.group is context.branches):
        return None
    return _get_current_sequencer(context)


def _get_current_sequencer(context: ExecutionContext) -> JournalSequencer:
    step = _enclosing_step.get()
    return step.get_step_sequencer() if step and step.context is context else context.sequencer


async def _run_operation(context: ExecutionContext, call: JournaledCall, branch: Branch) -> Any:
    sequencer = _get_current_sequencer(context)
    identity = call.get_identity(branch.path)
    slot, is_canceled = sequencer.match_call(identity), False
    if not isinstance(slot, JournalSlot):
        slot, is_canceled = await _wait_for_release(context, slot)
    operation = Operation(context, call, branch, identity, sequencer, slot)
    if slot.is_recorded:
        call.prepare_replay(slot)
    try:
        if is_canceled:
            if slot.entry is None:  # the earlier run may have been executing it
                operation.record_result(abandoned=True, effects=call.list_interrupted_effects(context))
            raise asyncio.CancelledError
        if not slot.is_recorded:
            await _execute_operation(operation)
        elif slot.entry and slot.entry.abandoned:  # the timeout or failure that canceled it recurs in the replay
            await asyncio.Future()
        else:
            await _decode_entry(operation)
        if context.is_stopping:
            raise asyncio.CancelledError
        await (_wait_for_recorded_turn(operation) if slot.is_recorded else sequencer.wait_for_turn(slot))
    except asyncio.CancelledError:
        if not context.is_stopping:
            await _abandon_operation(operation)
        elif not slot.is_recorded:
            _record_undelivered_effects(operation)
        raise
    finally:
        sequencer.withdraw(slot)
    call.handle_result_delivery(operation)
    if slot.entry and slot.entry.raised:
        raise operation.decoded
    return operation.decoded


async def _wait_for_recorded_turn(operation: Operation) -> None:
    """Defer a cancellation if the branch has later entries, as when an interrupted step is canceled in its replay."""
    sequencer, task = operation.sequencer, asyncio.current_task()
    while True:
        try:
            return await sequencer.wait_for_turn(operation.slot)
        except asyncio.CancelledError:
            if operation.context.is_stopping or not (task and sequencer.has_unmatched_entry(operation.identity.branch)):
                raise
            task.uncancel()
            sequencer.call_after_replay(task.cancel)


def _record_undelivered_effects(operation: Operation) -> None:
    """The task stopped between a call's success and the delivery of its result, so only the report can tell of it."""
    entry, context = operation.entry, operation.context
    if entry and entry.is_settled and not (entry.raised or entry.abandoned):
        own_effects = operation.call.list_interrupted_effects(context) or ()
        if effects := entry.effects or [report.model_copy(update={"outcome": "completed"}) for report in own_effects]:
            context.append(replace(entry, effects=effects, undelivered=True))


async def _wait_for_release(context: ExecutionContext, held: asyncio.Future[JournalSlot]) -> tuple[JournalSlot, bool]:
    """Return a held call's slot, and whether the skill canceled the call meanwhile, which is journaled too."""
    try:
        return await asyncio.shield(held), False
    except asyncio.CancelledError:
        if context.is_stopping:
            held.cancel()
            raise
    return await held, True


async def _execute_operation(operation: Operation) -> None:
    context, call = operation.context, operation.call
    if context.resources.is_dry_run:
        await asyncio.Future()
    if operation.slot.entry is None:
        await context.acquire_permit()
    operation.record_timers()
    try:
        await call.execute(operation)
    except Exception as error:
        # If an earlier entry names a child, that stays open until the task's end cancels it.
        open_step = operation.entry.step if operation.entry and operation.entry.open_child_id else None
        operation.sequencer.withdraw(operation.slot)
        operation.record_error(error, open_step)
    finally:
        context.release_inherited_waits(operation.key)
    if operation.decoded is _UNDECODED:
        await _decode_entry(operation)
    if not context.is_stopping:
        await context.acquire_permit()


async def _decode_entry(operation: Operation) -> None:
    call, entry = operation.call, operation.entry
    if entry is None:
        raise RuntimeError(f"the {call.kind} {call.name} did not record a result")
    try:
        operation.decoded = decode_error(entry, call.get_local_classes()) if entry.raised else call.decode_result(entry)
    except Exception:  # a stored class or type no longer exists, or no longer accepts the value
        await _block_on_undecodable_entry(operation, entry)


async def _block_on_undecodable_entry(operation: Operation, entry: JournalEntry) -> NoReturn:
    operation.sequencer.report_undecodable(entry)
    await asyncio.Future()
    raise asyncio.CancelledError


async def _abandon_operation(operation: Operation) -> None:
    """The skill canceled the call. That has a position in the order of results, as a result does."""
    slot, sequencer = operation.slot, operation.sequencer
    if not (slot.entry and slot.entry.abandoned):
        sequencer.withdraw(slot)
        if slot.entry is None or not (slot.entry.is_settled or slot.entry.open_child_id):
            operation.record_result(abandoned=True)
        else:
            if slot.is_recorded:  # the earlier run stopped before it could record this cancellation
                await sequencer.wait_until_caught_up()
            operation.record_timers()
            operation.context.append(entry := replace(slot.entry, abandoned=True))
            operation.slot.entry, slot = entry, JournalSlot(slot.key)
            sequencer.enqueue(slot)
    try:
        await sequencer.wait_for_turn(slot)
    finally:
        sequencer.withdraw(slot)
    operation.call.handle_result_delivery(operation)
