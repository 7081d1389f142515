"""Proxies a call to a Depute agent of another network, which the broker calls with one credential for everyone."""

import math
from contextlib import suppress
from functools import partial
from typing import Any

from depute.engine.context import WaitCondition, build_wait
from depute.engine.execution.a2a_proxy import MAX_POLL_SECONDS, MIN_POLL_SECONDS, RETRIED_JOURNAL_KEY, ProxiedCall
from depute.engine.log.events import MessageReceived, TaskOutcome
from depute.engine.operations.files import fetch_result_files, send_argument_files
from depute.engine.operations.memory import get_caller_scope
from depute.errors import SkillError, Unreachable
from depute.protocol.base import compute_digest
from depute.protocol.delegation import (
    DELEGATION_URI,
    MAX_CROSSINGS,
    RETRY_OF_PARAMETER,
    Blocked,
    CallOptions,
    TaskRetryRequest,
    Wait,
    get_task_info,
    get_waits,
)
from depute.protocol.errors import AgentNotFound, Unauthenticated, Unavailable, UnsupportedOperation
from depute.protocol.models import TERMINAL_STATES, Artifact, Message, Task, TaskState
from depute.remote.watchers.factory import create_task_watcher
from depute.retry import TRANSIENT_ERRORS, Backoff


class NetworkCall(ProxiedCall):
    """Keeps the local callers apart, shows every wait of the remote task, and reports its effects exactly."""

    _recoverable_errors = (Unauthenticated, AgentNotFound, *TRANSIENT_ERRORS)
    """A new registration replaces a rejected credential, and a removed agent resumes its tasks if it returns."""

    def _build_call_options(self) -> CallOptions:
        context, header = self._context, self._context.header
        crossings = context.invocation.options.crossings or []
        crossing = compute_digest([self._client.endpoint.binding.interface.url, header.skill, header.fingerprint])
        if crossing in crossings:
            raise SkillError(f"The call is a loop: {header.skill} is already running with these arguments above it.")
        if len(crossings) >= MAX_CROSSINGS:
            raise SkillError(f"A chain of delegations may cross between networks at most {MAX_CROSSINGS} times.")
        return CallOptions(
            key=header.id,
            partition=get_caller_scope(context),
            crossings=[*crossings, crossing],
            only_pure=not self._has_effect or None,  # the imported card may be stale
            taint_labels=context.invocation.options.taint_labels,
        )

    async def _prepare_arguments(self) -> Any:
        context = self._context
        retry_timeout = math.inf if self._may_have_effect else context.resources.settings.patience
        data = context.invocation.data
        return await send_argument_files(context, self._client, context.header.id, data, (), retry_timeout)

    async def _prepare_artifact(self, artifact: Artifact) -> Artifact:
        """The remote download URLs expire, and the callers may be unable to reach them."""
        artifact = artifact.model_copy(update={"parts": [part.model_copy() for part in artifact.parts]})
        task = self._watcher.task.model_copy(update={"artifacts": [artifact]})
        await fetch_result_files(self._context, self._client, task, self._context.resources.settings.max_upload_bytes)
        return artifact

    async def _deliver_call(self, message: Message) -> None:
        """A call with an effect that may have arrived is repeated with its key, until the deadline."""
        context = self._context
        limited_backoff, unlimited_backoff = Backoff(context.resources.settings.patience), Backoff(math.inf)
        while True:
            try:
                if task := await self._continue_retried_task():
                    return self._watcher.apply_snapshot(task)
                return await self._watcher.send(message, block=False, retry_timeout=0)
            except Unauthenticated, AgentNotFound:
                if context.is_stopping or not self._may_have_effect:
                    raise
                await unlimited_backoff.wait()
            except TRANSIENT_ERRORS as error:
                # The subclasses are rejections. The base class may be a commit that the agent cannot confirm.
                self._is_send_ambiguous |= type(error) is Unavailable
                if context.is_stopping:
                    raise
                await (unlimited_backoff if self._may_have_effect else limited_backoff).wait(error)

    async def _continue_retried_task(self) -> Task | None:
        """Return the remote task that continues the failed attempt's, or None if the call starts from the beginning."""
        if (entry := self._context.projection.journal.get(RETRIED_JOURNAL_KEY)) is None or not self._has_effect:
            return None
        client = self._client
        task = await client.get_task(Task.model_validate(entry.value).id, 0)
        state, info = task.status.state, get_task_info(task)
        if state is TaskState.COMPLETED or state not in TERMINAL_STATES:  # the attempt lost contact with it
            return task
        can_continue = (client.card.get_extension_params(DELEGATION_URI) or {}).get(RETRY_OF_PARAMETER)
        if can_continue and state is TaskState.FAILED and (info.effects or not info.compensations):
            try:
                return await client.post_task_action(task.id, "retry", TaskRetryRequest())
            except Unreachable as error:
                self._is_send_ambiguous |= error.sent
                raise
        if info.effects:
            raise SkillError(f"The other network cannot continue its task {task.id}, and would repeat its effects.")
        return None

    def _get_external_block(self) -> Blocked | None:
        if (blocked := get_task_info(self._watcher.task).blocked) is None:
            return None
        reason = f"Task {blocked.task_id} of the other network is blocked: {blocked.reason}"
        return Blocked(task_id=self._context.header.id, reason=self._redact(reason))

    async def _suspend_on_external_waits(self) -> None:
        """Nothing is awaited between two conditions, so that a wait that stays open is never hidden."""
        context = self._context
        while remote_waits := get_waits(self._watcher.task):
            context.add_taint_labels(get_task_info(self._watcher.task).taint_labels)
            waits = [self._translate_wait(wait) for wait in remote_waits]
            remote_waits_by_id = {wait.id: remote for wait, remote in zip(waits, remote_waits, strict=True)}
            is_shown = waits == list(context.projection.waits.values())
            opened_at = context.projection.last_status.status.timestamp if is_shown else None
            condition = WaitCondition(
                waits, partial(self._forward_answer, remote_waits_by_id), opened_at or context.resources.clock.now()
            )
            await context.suspend(condition, self._poll_until_changed(remote_waits))

    def _translate_wait(self, remote_wait: Wait) -> Wait:
        """A remote approval loses its digest and its task id, so that no local approver can decide it."""
        header, text = self._context.header, remote_wait.text
        if remote_wait.kind == "approval":
            text = f"Waiting for the other network, whose own approvers decide: {text}"
        wait_id = compute_digest([header.id, remote_wait.task_id, remote_wait.id])[:12]
        wait = build_wait(header, wait_id, remote_wait.kind, self._redact(text))
        wait.answer_schema, wait.due_at = self._redact(remote_wait.answer_schema), remote_wait.due_at
        return wait

    async def _poll_until_changed(self, remote_waits: list[Wait]) -> None:
        watcher, interval = self._watcher, MIN_POLL_SECONDS
        while get_waits(watcher.task) == remote_waits:
            is_requested = await self._context.wait_for_poll_request(interval)
            interval = MIN_POLL_SECONDS if is_requested else min(interval * 1.5, MAX_POLL_SECONDS)
            with suppress(*self._recoverable_errors):
                watcher.apply_snapshot(await self._client.get_task(watcher.task.id, 0))

    async def _forward_answer(self, remote_waits: dict[str, Wait], wait: Wait, answer: MessageReceived) -> None:
        if wait.id not in self._context.projection.waits:
            raise UnsupportedOperation("The question is no longer open.")
        sender = create_task_watcher(self._client, self._watcher.retry_timeout)  # a poll may be in flight
        await self._forward_message(sender, answer.message, remote_waits[wait.id])
        self._context.append(answer)

    def _build_result(self) -> TaskOutcome | Message | None:
        context, task = self._context, self._watcher.task
        info = get_task_info(task)
        context.add_taint_labels(info.taint_labels)
        if task.status.state is TaskState.COMPLETED or info.outcome_unknown:
            return super()._build_result()
        # The remote agent lists every effect, so even an interrupted call has a known outcome.
        state, text = task.status.state, self._redact(task.status.text) or f"{self._client.name} gave no reason."
        if state is TaskState.CANCELED and context.is_stopping and not context.projection.is_cancel_requested:
            state, text = TaskState.FAILED, "The task ran past its deadline or its wait expired, so it was canceled."
        # With an effect listed, a caller's retry policy does not repeat the call.
        outcome = TaskOutcome(state, text, own_effect="completed" if info.effects else None)
        context.append(outcome)
        return outcome
