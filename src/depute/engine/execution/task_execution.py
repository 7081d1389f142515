"""`TaskExecution`: takes an open task through its phases, as its only writer."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from depute.engine.context import DecisionRequest, WaitCondition
from depute.engine.execution.base import ExecutionBase
from depute.engine.execution.child_cancellation import cancel_open_children
from depute.engine.execution.compensation import CompensationRunner
from depute.engine.execution.finalization import (
    build_failure_outcome,
    cancel_function,
    is_replay_incomplete,
    list_operation_tasks,
    resolve_own_effect,
    stop_after_timeout,
)
from depute.engine.execution.function_executor import FunctionExecutor
from depute.engine.execution.outcomes import CANCELED, build_final_status, to_outcome
from depute.engine.execution.phase import ACTIVE_PHASES, TRANSITIONS, Phase
from depute.engine.execution.progress import ProgressCounter
from depute.engine.execution.proxy import ProxySkill
from depute.engine.execution.restart import plan_skill_retry, wait_for_retry_time
from depute.engine.execution.suspension import schedule_review, suspend_task
from depute.engine.invocation import SkillInvocation
from depute.engine.log.events import JournalEntry, Lifecycle, MessageReceived, TaskOutcome
from depute.engine.log.task_log import TaskLog
from depute.engine.log.writer import LogWriter, Suspension
from depute.engine.operations.approval import wait_for_approval
from depute.engine.operations.timer import wait_for_start_time
from depute.engine.permits import ConcurrencyPermit
from depute.engine.replay.branches import GroupState
from depute.engine.replay.sequencer import JournalSequencer, ReplayContext
from depute.engine.resources import AgentResources
from depute.protocol.delegation import Approval, Blocked, Wait
from depute.protocol.errors import Unavailable
from depute.protocol.models import Part, TaskState
from depute.telemetry import spans, tracing
from depute.telemetry.context import create_task_context
from depute.thread_pool import FairPermit

logger = logging.getLogger("depute.tasks")

type InvocationSource = SkillInvocation | Callable[[TaskExecution], Awaitable[SkillInvocation]]

_FIRST_SAVE_SECONDS = 0.02
"""A pure skill that ends within this time is stored once, at its end."""
_DELEGATING_SAVE_SECONDS = 0.2
"""The time that a pure skill gets in addition if it awaits children, and its caller only awaits the result."""
RESUME_TIMEOUT = 5.0
"""How long an answer, an approval or a signal waits for a replay to reach its wait."""
_FUNCTION_EXECUTOR = FunctionExecutor()


class TaskExecution(ExecutionBase):
    """An open task in this process's memory. `ExecutionContext` and `ExecutionState` document the shared members."""

    __slots__ = (
        "_compensation_runner",
        "_first_save",
        "_loop",
        "_mismatches",
        "_on_closed",
        "_operations_ended",
        "_progress_counter",
        "_sequencer",
        "_span",
        "_task",
        "_thread_permit",
        "invocation",
        "is_restarting",
        "is_review_scheduled",
        "permit",
        "pin_count",
        "stop_cause",
        "was_evicted",
        "was_stopped_in_replay",
    )
    invocation: SkillInvocation

    def __init__(
        self,
        resources: AgentResources,
        log: TaskLog,
        on_closed: Callable[[TaskExecution], None],
        stored_suspension: Suspension | None = None,
    ) -> None:
        notice_jobs = resources.storage.jobs if resources.settings.notify else None
        super().__init__(resources, LogWriter(log, resources.storage.tasks, self, stored_suspension, notice_jobs))
        self._on_closed = on_closed
        self._loop = asyncio.get_running_loop()
        self._span = (
            spans.start_execution(resources.name, log.header, bool(log.stored_count)) if tracing.is_enabled else None
        )
        self._task: asyncio.Task[None] | None = None
        self._first_save: asyncio.TimerHandle | None = None
        self._sequencer: JournalSequencer | None = None
        self._compensation_runner: CompensationRunner | None = None
        self._progress_counter: ProgressCounter | None = None
        self.permit: ConcurrencyPermit | None = None
        self._thread_permit: FairPermit | None = None
        self.stop_cause: TaskOutcome | None = None
        self._operations_ended: asyncio.Future[TaskOutcome | None] | None = None
        self._mismatches: dict[object, JournalEntry] | None = None
        self.pin_count = 0
        self.is_review_scheduled = self.is_restarting = self.was_stopped_in_replay = False
        self.was_evicted = stored_suspension is not None

    # Commands from the registry and from callers

    def start(self, source: InvocationSource, *, is_blocking: bool = False) -> None:
        """Run the task. It runs up to its first await before this returns, and a quick skill ends by then.

        Args:
            is_blocking: The caller gets no response until the task settles.
        """
        self._set_deadline(self.resources.settings.deadline)
        self._start_task(self._run_task(source))
        if not self.writer.is_sealed:
            self.timer.set_callback(self._handle_timeout)
            if not (self.writer.log.stored_count or self.writer.is_saving):
                self._first_save = self._loop.call_later(_FIRST_SAVE_SECONDS, self._save_first_time, is_blocking)

    def cancel(self) -> None:
        """Log the cancellation request and stop the task, unless it is already stopping."""
        if not self.is_stopping:
            self.append(Lifecycle.CANCEL_REQUESTED)
            self.request_stop(CANCELED)

    def terminate(self, outcome: TaskOutcome) -> None:
        """End the task without waiting for its function."""
        if self.phase is Phase.FINALIZING:
            self._end_wait_for_operations(outcome)
        elif self.phase in ACTIVE_PHASES or self.phase is Phase.STOPPING:
            self.stop_cause = self.stop_cause or outcome
            cancel_function(self._task, self.branches)
            self._start_task(self._finalize_task(outcome, wait_for_operations=False))

    def block(self, reason: str, entry: str | None = None) -> None:
        """Keep the task open without progress, because the code does not fit what is stored."""
        logger.warning("Task %s is blocked: %s", self.header.id, reason)
        if self.phase is not Phase.BLOCKED:
            self._set_phase(Phase.BLOCKED)
        self.append(Lifecycle.ATTEMPTS_RESET)
        is_restored = self.projection.quarantine is not None or None
        self.status.set_blocked(Blocked(task_id=self.header.id, reason=reason, entry=entry, is_restored=is_restored))
        self.handle_activity_change()

    def restart(self, state: GroupState) -> Coroutine[Any, Any, None]:
        """Store the events so far, and leave the task to a new execution. `state` says how the function stops."""
        self._set_phase(Phase.FINALIZING)
        self.writer.is_sealed = self.is_restarting = True
        return self._detach_when_saved(state)

    async def _detach_when_saved(self, state: GroupState) -> None:
        await self.writer.persist()
        self.branches.state = state
        self.writer.close(Unavailable("The task is being restarted. Try again in a moment."), is_failure=False)

    async def respond(self, wait: Wait, response: MessageReceived | DecisionRequest) -> None:
        """Pass `response` to the operation that opened `wait`. An answer resolves it, and a decision may."""
        condition = await self.status.find_condition(wait, RESUME_TIMEOUT)
        if (
            (self.is_stopping and not self.status.is_compensating)
            or condition is None
            or condition.handle_response is None
        ):
            raise Unavailable("The task is being resumed after a restart. Try again in a moment.")
        await condition.handle_response(wait, response)
        if isinstance(response, MessageReceived):
            self.status.resolve_wait(wait.id)

    @contextmanager
    def prevent_eviction(self) -> Iterator[None]:
        """Keep the task in memory inside the `with` block."""
        self.pin_count += 1
        try:
            yield
        finally:
            self.pin_count -= 1
            self.handle_activity_change()

    # ExecutionContext

    @property
    def sequencer(self) -> JournalSequencer:
        if self._sequencer is None:
            has_branch_paths = self.header.version > 1
            context = ReplayContext(
                self.projection.journal, self.branches, self.resources.clock, has_branch_paths, self._handle_mismatch
            )
            self._sequencer = context.create_root_sequencer()
        return self._sequencer

    def count_map_items(self, *, total: int = 0, done: int = 0, failed: int = 0) -> None:
        self._progress_counter = self._progress_counter or ProgressCounter(self)
        self._progress_counter.add_counts(total, done, failed)

    def resolve_approval(self, wait_id: str, approval: Approval | None, denial: TaskOutcome | None = None) -> None:
        self.status.approval = approval
        if denial:
            self.terminate(denial)
        self.status.resolve_wait(wait_id)

    def report_progress(self, parts: list[Part] | str) -> None:
        if not (self.is_stopping or (self._sequencer and self._sequencer.is_replaying)):
            self.status.publish_progress(parts)

    def suspend[T](self, condition: WaitCondition, until: Awaitable[T]) -> Coroutine[Any, Any, T]:
        return suspend_task(self, condition, until)

    def release_inherited_waits(self, journal_key: str) -> None:
        self.status.mark_resumed(journal_key)
        if self.status.sleep:
            schedule_review(self)

    async def acquire_permit(self) -> None:
        if self.status.sleep:  # another branch has started to work
            schedule_review(self)
        if self.permit:
            # After a wait for a person, the time in the queue still counts as waiting.
            with self.status.pause_timer(not self.permit.is_held):
                await self.permit.acquire()

    def handle_activity_change(self) -> None:
        if self._operations_ended and not list_operation_tasks(self.branches):
            self._end_wait_for_operations(None)
        if self.permit or self.status.conditions:
            schedule_review(self)

    # WriterListener

    def handle_unstorable_event(self) -> None:
        """Cancel the function and fail the task, because one of its events cannot be serialized."""
        text = "The skill produced a value that cannot be stored. See the agent's log for details."
        cancel_function(self._task, self.branches)
        self._write_outcome(TaskOutcome(TaskState.FAILED, text, is_unknown=self.header.policy.has_effect))

    def handle_log_closed(self) -> None:
        """Release the task's resources once its log has ended or been detached from this process."""
        self.cancel_first_save()
        if self._compensation_runner:
            self._compensation_runner.close(is_detached=self.writer.closed_reason is not None)
        if self.writer.closed_reason:
            self._set_phase(Phase.DETACHED)
            self._release_resources()
            is_evicted = self.branches.state is GroupState.EVICTED
            self.branches.stop(GroupState.EVICTED if is_evicted else GroupState.FROZEN)
            if self._task:
                self._task.cancel()
                self._task = None  # the traceback of its cancellation refers back to this object
        else:
            self.branches.state = GroupState.CLOSED
            self.resources.meter.record_task_end(
                self.header.skill, self.writer.log.stored_state, self.timer.elapsed_seconds
            )
        if self._span:
            metadata = self.projection.last_status.metadata
            is_unknown = bool(metadata and metadata.outcome_unknown)
            spans.end_execution(self._span, self.header.skill, self.writer.log.stored_state, is_unknown)
        self._sequencer = self._budget = self.branches.on_branch_exit = None  # they refer back to this object
        self._compensations = self._compensation_runner = self._progress_counter = None
        self._on_closed(self)

    # Running

    def _set_phase(self, phase: Phase) -> None:
        if phase not in TRANSITIONS[self.phase]:
            raise RuntimeError(f"task {self.header.id} cannot transition from {self.phase.name} to {phase.name}")
        self.phase = phase

    def _start_task(self, coroutine: Awaitable[None]) -> None:
        context = create_task_context(self.header, self._span)
        task: asyncio.Task[None] = asyncio.Task(coroutine, loop=self._loop, context=context, eager_start=True)  # type: ignore[arg-type]
        self._task = None if task.done() else task

    async def _run_task(self, source: InvocationSource) -> None:
        streams = False
        try:
            self.invocation = source if isinstance(source, SkillInvocation) else await source(self)
            streams = (skill := self.invocation.skill).streams
            await self._prepare_run()
            result = await (skill.executor if isinstance(skill, ProxySkill) else _FUNCTION_EXECUTOR).execute(self)
            outcome = to_outcome(result)
        except KeyboardInterrupt, GeneratorExit:
            raise
        except BaseException as error:
            if self.phase not in ACTIVE_PHASES and self.phase is not Phase.STOPPING:
                return
            if retry := plan_skill_retry(self, error):
                self.append(retry)
                await self.restart(GroupState.EVICTED)
                return
            outcome = build_failure_outcome(self, error, streams=streams)
        if self.phase in ACTIVE_PHASES or self.phase is Phase.STOPPING:
            await self._finalize_task(outcome, wait_for_operations=True)

    async def _prepare_run(self) -> None:
        skill = self.invocation.skill
        if skill.deadline:
            self._set_deadline(self.resources.settings.resolve_deadline(skill.deadline))
        if (options := self.invocation.options).taint_labels:
            self.add_taint_labels(options.taint_labels)
        if self.projection.waits or self.invocation.may_need_approval(self.status.taint_labels):
            await wait_for_approval(self, self.status.approval)
        if start_at := options.start_at:
            await wait_for_start_time(self, start_at)
        if self.projection.retry:
            await wait_for_retry_time(self, self.projection.retry)
        if limiter := self.resources.limiters.get(skill.name):
            may_preempt = any(link.holds_permit for link in self.header.chain or ())
            self.permit = limiter.create_permit(may_preempt=may_preempt)
            was_suspended = self.projection.has_started and (self.projection.waits or self.projection.sleep)
            if not was_suspended:  # a replay up to a wait needs no permit
                self._advance_to(Phase.QUEUED)
                await self.permit.acquire()
        elif not (skill.is_async or self.has_function_run):
            self._thread_permit = FairPermit(self.resources.sync_task_scheduler, self.header.owner)
            if not self._thread_permit.is_granted:
                self._advance_to(Phase.QUEUED)
                await self._thread_permit.wait_until_granted()
        if not (skill.policy.is_replayable or self.resources.accepts_new_task(is_delegated=bool(self.header.chain))):
            self._advance_to(Phase.DEFERRED)
            await asyncio.Future()
        self._advance_to(Phase.RUNNING)
        self.status.publish_started()
        self.writer.append(Lifecycle.ATTEMPT_STARTED, save=False)
        if skill.policy.has_effect or self.writer.log.stored_count:
            await self.writer.persist()
        self.has_function_run = True
        if skill.timeout:
            self.timer.add_limit("its timeout", skill.timeout, start=self.timer.elapsed_seconds)
        if skill.taint_labels:
            self.add_taint_labels(skill.taint_labels)
        if self.permit or skill.evictable:
            self.branches.on_branch_exit = self.handle_activity_change

    def _set_deadline(self, seconds: float) -> None:
        self.timer.set_limit("the deadline", min(self.header.deadline or seconds, seconds))

    def _advance_to(self, phase: Phase) -> None:
        if self.is_stopping:
            raise asyncio.CancelledError
        self._set_phase(phase)

    def _handle_mismatch(self, source: object, entry: JournalEntry | None) -> None:
        self._mismatches = mismatches = self._mismatches or {}
        if self.is_stopping:
            return
        if entry:
            mismatches[source] = entry
            description = f"{entry.step.kind} `{entry.step.name}`"
            self.block(
                f"The journal no longer fits the code: the skill did not repeat the {description} with the same "
                "inputs and result type. Either the code has changed, or it reads the clock or other changing "
                "values outside `runtime.step`, or it iterates over a set. Deploy code that fits, or cancel the task.",
                description,
            )
        elif mismatches.pop(source, None) and not mismatches:
            self._set_phase(Phase.RUNNING)
            self.status.set_blocked(None)

    def _save_first_time(self, may_postpone: bool) -> None:
        if may_postpone and self.projection.open_child_ids:
            self._first_save = self._loop.call_later(_DELEGATING_SAVE_SECONDS, self._save_first_time, False)
        else:
            self._first_save = None
            self.writer.schedule_save()

    def cancel_first_save(self) -> None:
        """Cancel the timer that stores a task which has not been saved yet."""
        if self._first_save:
            self._first_save.cancel()
            self._first_save = None

    # Ending

    def request_stop(self, cause: TaskOutcome) -> None:
        """Cancel the function. If it returns nevertheless, its own outcome stands."""
        if self._task is None and self.phase is Phase.BLOCKED:
            self.terminate(cause)
        elif not self.is_stopping:
            self.stop_cause, self.was_stopped_in_replay = cause, is_replay_incomplete(self)
            self._set_phase(Phase.STOPPING)
            self._loop.call_soon(self._cancel_if_stopping)  # the caller may be the function's own asyncio task

    def _cancel_if_stopping(self) -> None:
        if self.phase is Phase.STOPPING:
            cancel_function(self._task, self.branches)

    def _handle_timeout(self, limit: str) -> None:
        stop_after_timeout(self, limit)

    async def _finalize_task(self, outcome: TaskOutcome, *, wait_for_operations: bool) -> None:
        self._set_phase(Phase.FINALIZING)
        if self.permit:
            self.permit.release()
        if wait_for_operations and self.branches.branches and list_operation_tasks(self.branches):
            self._operations_ended = self._loop.create_future()
            cancel_function(self._task, self.branches)
            outcome = await self._operations_ended or outcome
        outcome = resolve_own_effect(self, outcome)
        projection = self.projection
        is_resumed = projection.outcome is not None
        if projection.journal and projection.open_child_ids:
            # Only the task's owner may cancel its children, and a commit proves that this process still is.
            self.append(outcome)
            await self.writer.persist()
            outcome = await cancel_open_children(self, outcome)
        # After a restore, the journal may not show what there is to undo.
        needs_undo = outcome.state is not TaskState.COMPLETED or projection.limit_reached
        if projection.compensations and needs_undo and not projection.quarantine:
            self.append(outcome)
            self._compensation_runner = CompensationRunner(self, is_resumed=is_resumed)
            await self._compensation_runner.run_compensations()
        self._write_outcome(outcome)

    def _end_wait_for_operations(self, outcome: TaskOutcome | None) -> None:
        if self._operations_ended and not self._operations_ended.done():
            self._operations_ended.set_result(outcome)

    def _write_outcome(self, outcome: TaskOutcome) -> None:
        spent_count = self.budget.spent_count if self.projection.journal else 0
        outcome, metadata = build_final_status(self.header, self.projection, outcome, spent_count)
        self.phase = Phase.ENDED
        self._release_resources()
        if outcome.reply:
            self.append(Lifecycle.REPLIED)
        self.status.publish_terminal(outcome.state, outcome.reply or outcome.text, metadata)

    def _release_resources(self) -> None:
        self.timer.set_callback(None)
        if self._thread_permit:
            self._thread_permit.release()
        if self.permit:
            self.permit.release()
