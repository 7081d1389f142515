"""Runs the compensations of a task that has stopped without completing, newest first."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial

from depute.engine.execution.child_cancellation import cancel_open_children
from depute.engine.execution.function_executor import replay_function
from depute.engine.execution.outcomes import build_error_outcome
from depute.engine.execution.scoped_context import CompensationContext, ReplayOnlyContext, ScopedContext
from depute.engine.execution.state import ExecutionState
from depute.engine.execution.stored_invocation import restore_invocation
from depute.engine.invocation import SkillInvocation
from depute.engine.log.events import MAX_ATTEMPTS, Compensation, Lifecycle, TaskOutcome
from depute.engine.messages import parse_call_options
from depute.engine.operations.compensation import compensation_context
from depute.engine.operations.delegate import DelegationOptions, delegate
from depute.engine.operations.step import use_key_scope
from depute.engine.replay.compensations import CompensationAction
from depute.errors import DeputeError
from depute.protocol.delegation import CompensationOutcome
from depute.protocol.models import TaskState
from depute.skills.skill import Skill, SkillOptions

_MIN_DEADLINE_SECONDS = 60.0
_REPLAY_IDLE_TIMEOUT = 60.0
"""How long the replay may run skill code without a runtime call before it is given up."""
_FAILED = TaskOutcome(TaskState.FAILED)


class CompensationRunner:
    """Logs the outcome of each compensation, so that a restart continues with the first that has none.

    Args:
        is_resumed: An earlier run logged the task's outcome, and may have started to compensate.
    """

    def __init__(self, execution: ExecutionState, *, is_resumed: bool) -> None:
        self._execution, self._is_resumed = execution, is_resumed
        self._contexts: list[ScopedContext] = []
        self._recovered_actions: dict[str, CompensationAction] = {}
        self._invocation, self._replay_obstacle = _prepare_replay(execution)

    async def run_compensations(self) -> None:
        """Return once every compensation has an outcome. Raises CancelledError if the task leaves this process."""
        execution, settings, skill = self._execution, self._execution.resources.settings, self._invocation.skill
        execution.append(Lifecycle.ATTEMPT_STARTED)
        execution.status.publish_compensating("The task has stopped, and runs its compensations.")
        await execution.writer.persist()
        await self._recover_actions()
        seconds = max(settings.deadline, settings.resolve_deadline(skill.deadline), _MIN_DEADLINE_SECONDS)
        context = self._create_context()
        while pending := self._list_pending():  # an abandoned function may add more meanwhile
            execution.budget.replace_limit(len(pending) + settings.resolve_max_delegations(skill.max_delegations))
            replaced_keys = {item.replaces for item in execution.projection.compensations.values()}
            for compensation in reversed(pending):
                context = self._create_context() if context.is_stopping else context
                outcome, reason = await self._run_compensation(context, compensation, replaced_keys, seconds)
                execution.append(replace(compensation, outcome=outcome, reason=reason))
        await cancel_open_children(context.as_execution(), _FAILED, of_compensations=True)

    def close(self, *, is_detached: bool) -> None:
        """Called when the task has ended or, with `is_detached`, has left this process."""
        for context in self._contexts:
            context.close(is_detached=is_detached)

    def _create_context(self) -> CompensationContext:
        self._contexts.append(context := CompensationContext(self._execution, self._invocation))
        return context

    def _list_pending(self) -> list[Compensation]:
        return [item for item in self._execution.projection.compensations.values() if item.outcome is None]

    async def _recover_actions(self) -> None:
        """Replay the function up to where it stopped, unless its run in this process has come that far."""
        execution, pending = self._execution, self._list_pending()
        if self._is_resumed:
            is_needed = any(item.needs_replay for item in pending)
        else:  # the earlier run may have had no time to store a compensation
            actions = execution.compensations.actions
            is_incomplete = execution.was_stopped_in_replay or execution.sequencer.is_replaying
            is_needed = is_incomplete or any(item.key not in actions for item in pending)
        if self._replay_obstacle or not is_needed:
            return
        self._contexts.append(context := ReplayOnlyContext(execution, self._invocation))
        self._recovered_actions = actions = context.compensations.actions
        task = context.start_code(partial(replay_function, context.as_execution()))
        with suppress(TimeoutError):
            while not (task.done() or context.stop_reason):
                await asyncio.wait_for(context.changed.wait(), _REPLAY_IDLE_TIMEOUT)
                context.changed.clear()
                if not context.sequencer.is_replaying:
                    await context.branches.wait_until_idle()
                    if context.is_parked or all(item.key in actions for item in pending):
                        break
        await context.stop_code(task)
        self._replay_obstacle = context.stop_reason

    async def _run_compensation(
        self, context: CompensationContext, compensation: Compensation, replaced_keys: set[str | None], seconds: float
    ) -> tuple[CompensationOutcome, str | None]:
        execution, key = self._execution, compensation.key
        action = self._recovered_actions.get(key) or execution.compensations.actions.get(key)
        if action is None and key in replaced_keys:
            return "not_run", "A replay added it with other arguments, and only that one was run."
        if action is None and compensation.arguments is None:
            reason = self._replay_obstacle or "The replay of the skill did not add it again."
            return "unknown" if self._is_resumed else "not_run", f"Its function was lost in a restart. {reason}"
        if action is None:
            options = DelegationOptions(execution.resources.settings.patience)
            action = partial(delegate, context.as_execution(), compensation.name, compensation.arguments, None, options)
        context.enter_scope(key)
        timer = execution.status.timer
        timer.set_limit("its deadline", seconds, start=timer.elapsed_seconds)
        timer.set_callback(lambda limit: context.block(f"It ran past {limit}."))
        with compensation_context.set(context.as_execution()), use_key_scope(f"{execution.header.id} {key}"):
            task = context.start_code(action)
        while not (task.done() or context.stop_reason):
            await context.changed.wait()
            context.changed.clear()
        timer.set_callback(None)
        if context.stop_reason:
            await context.stop_code(task)
            await cancel_open_children(context.as_execution(), _FAILED, of_compensations=True)
            return "unknown", context.stop_reason
        if (error := task.result()) is None:
            return "completed", None
        failure = build_error_outcome(error, replace(execution.header, skill=compensation.name), streams=False)
        return "unknown" if failure.is_unknown else "failed", (failure.text or "").encode(errors="replace").decode()


def _prepare_replay(execution: ExecutionState) -> tuple[SkillInvocation, str | None]:
    """Return the task's call with fresh arguments, and why its function cannot be replayed, if it cannot."""
    header, projection = execution.header, execution.projection
    if skill := execution.resources.get_skill(header.skill):
        with suppress(DeputeError):
            invocation, _ = restore_invocation(projection, skill)
            if not (header.policy.is_replayable and skill.policy.is_replayable):
                return invocation, f"{header.skill} is consequential, so it is not replayed."
            if (attempt_count := projection.attempts_without_progress) >= MAX_ATTEMPTS:
                return invocation, f"The agent died {attempt_count} times in a row while it ran this task."
            return invocation, None
    # A compensating skill needs only the name and the options of the call.
    agent, _, name = (header.skill or "").partition(".")
    options = SkillOptions(name=name, description="Stands for a skill that has changed.")
    request = projection.messages[0]
    invocation = SkillInvocation(Skill(agent, lambda: None, options), {}, request, parse_call_options(request.metadata))
    return invocation, f"{header.skill} was removed, or no longer accepts the task's arguments."
