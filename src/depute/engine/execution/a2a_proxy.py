"""The `SkillExecutor` that sends a call to an external A2A agent, and copies that agent's task into its own."""

import asyncio
import math
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from pydantic_core import to_json

from depute.engine.context import ExecutionContext, WaitCondition, build_wait
from depute.engine.execution.outcomes import build_unknown_outcome
from depute.engine.execution.proxy import ProxySkill, Redactor
from depute.engine.log.events import JournalEntry, MessageReceived, TaskOutcome
from depute.engine.log.views import build_task
from depute.engine.log.writer import MAX_UNSAVED_EVENTS
from depute.errors import DeputeError, SkillError, Unreachable
from depute.protocol.base import compute_digest
from depute.protocol.delegation import (
    DELEGATION_URI,
    Blocked,
    CallOptions,
    Sleep,
    Step,
    Wait,
    get_sleep,
    get_task_info,
    get_waits,
)
from depute.protocol.errors import (
    InvalidAgentResponse,
    ProtocolError,
    TaskNotCancelable,
    Unauthenticated,
    Unavailable,
    UnsupportedOperation,
)
from depute.protocol.models import (
    SETTLED_STATES,
    TERMINAL_STATES,
    Artifact,
    Chunk,
    Message,
    Part,
    Role,
    Task,
    TaskState,
    TaskStatus,
    generate_id,
)
from depute.protocol.tools import Tool
from depute.remote.agent_client import AgentClient
from depute.remote.messages import build_call_message
from depute.remote.result_parts import get_artifact_parts
from depute.remote.watchers.base import SendStatus, TaskWatcher
from depute.remote.watchers.factory import create_task_watcher
from depute.remote.watchers.snapshot_differ import ArtifactDelta
from depute.retry import TRANSIENT_ERRORS, Backoff, RetryPolicy, call_with_retry
from depute.skills.skill import SkillOptions
from depute.telemetry import spans

SEND_JOURNAL_KEY = f"{compute_digest(['step', 'relay', None])}-1"
RETRIED_JOURNAL_KEY = f"{compute_digest(['step', 'retried', None])}-1"
"""In a retry, its entry holds the external task of the last attempt that had one."""
MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.1, 30.0
_TEXT_FALLBACK = {DELEGATION_URI: {"retells": True, "relayed": True}}


def create_a2a_proxy_skill(
    call_type: type[ProxiedCall], agent: str, client: AgentClient, redact: Redactor, tool: Tool, options: SkillOptions
) -> ProxySkill:
    """Create the skill of the local agent `agent` that forwards its calls to `tool` at the external `client`."""
    return ProxySkill(agent, options, A2aProxyExecutor(call_type, agent, client, tool, redact), is_resumable=True)


class A2aProxyExecutor:
    """Executes one skill of an external A2A agent."""

    def __init__(
        self, call_type: type[ProxiedCall], agent: str, client: AgentClient, tool: Tool, redact: Redactor
    ) -> None:
        self._call_type = call_type
        self._agent, self._client, self._tool, self._redact = agent, client, tool, redact

    async def execute(self, context: ExecutionContext) -> TaskOutcome | Message | None:
        """Send the call in a client span, and follow the external task until it ends."""
        with spans.trace_outgoing_call(self._agent, self._tool.name):
            return await self._call_type(context, self._client, self._tool, self._redact).run()


class ProxiedCall:
    """One task of a proxy, and the external task behind it."""

    _recoverable_errors: tuple[type[DeputeError], ...] = TRANSIENT_ERRORS
    """The errors after which a task that may exist is still followed."""

    def __init__(self, context: ExecutionContext, client: AgentClient, tool: Tool, redact: Redactor) -> None:
        self._context, self._client, self._tool, self._redact = context, client, tool, redact
        self._has_effect = context.header.policy.has_effect
        self._watcher = create_task_watcher(client, context.resources.settings.patience)
        self._is_send_ambiguous = False
        """An earlier process may have sent the call, or a proxy may have forwarded it."""
        self._lock = asyncio.Lock()
        """Keeps an answer and a poll of the waiting task from overlapping."""
        self._pending_delta: ArtifactDelta | None = None
        """The watcher yields a delta once, so it is kept in case a cancellation interrupts its copy."""

    @property
    def _may_have_effect(self) -> bool:
        return self._has_effect and (self._is_send_ambiguous or self._watcher.send_status is not SendStatus.NOT_SENT)

    async def run(self) -> TaskOutcome | Message | None:
        """Send the call or reattach to it, and return as `SkillExecutor.execute` does."""
        context = self._context
        # In a task of its own, because a cancellation must not interrupt the response that names the external task.
        attach = asyncio.create_task(self._send_or_reattach())
        try:
            try:
                await asyncio.wait([attach])  # `shield` would log its error, with credentials, after a cancellation
                attach.result()
                context.release_inherited_waits(SEND_JOURNAL_KEY)
                await (
                    self._cancel_external_task(attach)
                    if context.projection.is_cancel_requested
                    else self._follow_external_task()
                )
            except asyncio.CancelledError:
                if context.writer.closed_reason:  # the broker is stopping, and resumes the task at its next start
                    raise
                await self._cancel_external_task(attach)
        except DeputeError as error:
            cause = self._describe_error(error)
            if not self._may_have_effect:
                raise SkillError(f"{self._client.name} did not carry out the call: {cause}") from None
            return build_unknown_outcome(cause.rstrip(".") + ".")
        finally:
            attach.cancel()
            await asyncio.gather(attach, return_exceptions=True)
            await self._watcher.close()
        return self._build_result()

    def _describe_error(self, error: DeputeError) -> str:
        text: str = self._redact(str(error))
        if isinstance(error, Unauthenticated):  # the caller would take the text to be about its own token
            return f"The broker's credentials for {self._client.name} were rejected ({text}). Register it again."
        return text

    async def _send_or_reattach(self) -> None:
        """Send the call, unless the journal says that it may have been sent."""
        context, watcher = self._context, self._watcher
        entry = context.projection.journal.get(SEND_JOURNAL_KEY)
        self._is_send_ambiguous = entry is not None
        if entry and entry.value:
            stored_artifacts = build_task(context.writer.log, 0).artifacts or ()
            watcher.skip_artifacts([_strip_text_fallback_parts(artifact) for artifact in stored_artifacts])
            watcher.apply_snapshot(Task.model_validate(entry.value))
            if watcher.task.status.state not in TERMINAL_STATES:
                is_waiting = context.projection.waits or context.projection.sleep  # which is not working time
                policy = RetryPolicy(None, MIN_POLL_SECONDS, max_interval=2.0, retry_on=self._recoverable_errors)
                await call_with_retry(watcher.refresh, math.inf if is_waiting else context.remaining_seconds, policy)
        elif entry and not self._client.is_depute_agent:  # a Depute agent would recognize the call by its key
            raise DeputeError(f"The broker stopped while it was sending the call to {self._client.name}.")
        else:
            await self._send_call()

    async def _send_call(self) -> None:
        context, watcher = self._context, self._watcher
        header, values, clock = context.header, context.resources.storage.values, context.resources.clock
        # An agent calls on behalf of many people, who may give their conversations the same id.
        partition = context.invocation.options.partition
        conversation = [header.owner, header.person, header.context_id, *([partition] if partition else ())]
        namespace = f"conversation/{compute_digest(conversation)}"
        context_id = (await values.get(namespace, "id") or b"").decode() or None
        options = self._build_call_options() if self._client.is_depute_agent else None
        message = build_call_message(self._tool, await self._prepare_arguments(), options, context_id)
        step = Step(kind="step", name=f"send to {self._client.name}", started=clock.now())
        await self._commit_entry(step, None)
        if context.is_stopping and not self._is_send_ambiguous:
            raise DeputeError("The task ended before the call was sent.")
        await self._deliver_call(message)
        task = watcher.task
        if task.status.state not in TERMINAL_STATES:
            task = Task(id=task.id, context_id=task.context_id, status=TaskStatus(state=TaskState.WORKING))
        await self._commit_entry(step.model_copy(update={"ended": clock.now()}), self._redact(task).to_dict())
        if task.context_id and task.context_id != context_id:
            with suppress(Unavailable):
                await values.put(namespace, "id", task.context_id.encode())

    def _build_call_options(self) -> CallOptions:
        context = self._context
        return CallOptions(key=context.header.id, crossings=context.invocation.options.crossings)

    async def _prepare_arguments(self) -> Any:
        return self._context.invocation.data

    async def _prepare_artifact(self, artifact: Artifact) -> Artifact:
        return artifact

    async def _deliver_call(self, message: Message) -> None:
        try:
            await self._watcher.send(message, block=False)
        except Unavailable:
            self._is_send_ambiguous = True
            raise

    async def _commit_entry(self, step: Step, value: Any) -> None:
        context = self._context
        working_seconds = round(context.working_seconds, 3)
        context.append(JournalEntry(SEND_JOURNAL_KEY, step, working_seconds, value, taint_labels=context.taint_labels))
        await context.writer.persist()

    async def _follow_external_task(self) -> None:
        while True:
            sleep, blocked = self._get_external_sleep(), self._get_external_block()
            updates = self._copy_updates_until_changed(sleep, blocked)
            if sleep or blocked:
                condition = WaitCondition([], blocked=blocked, due_at=sleep.until if sleep else None, is_child=True)
                await self._context.suspend(condition, updates)
            else:
                await updates
            if self._watcher.task.status.state in TERMINAL_STATES:
                return
            if get_waits(self._watcher.task):
                await self._suspend_on_external_waits()

    async def _copy_updates_until_changed(self, sleep: Sleep | None, blocked: Blocked | None) -> None:
        """A task that may still have an effect or is waiting is never abandoned. Only the deadline ends the retries."""
        backoff = Backoff(math.inf)
        while True:
            try:
                return await self._copy_updates(partial(self._is_settled_or_changed, sleep, blocked))
            except self._recoverable_errors:
                if not (self._has_effect or sleep or blocked):
                    raise
            await backoff.wait()

    def _get_external_sleep(self) -> Sleep | None:
        return get_sleep(self._watcher.task) if self._client.is_depute_agent else None

    def _get_external_block(self) -> Blocked | None:
        return None

    def _is_settled_or_changed(self, sleep: Sleep | None, blocked: Blocked | None, task: Task) -> bool:
        has_changed = (self._get_external_sleep(), self._get_external_block()) != (sleep, blocked)
        return task.status.state in SETTLED_STATES or has_changed

    async def _copy_updates(self, is_done: Callable[[Task], bool]) -> None:
        if self._pending_delta:
            await self._copy_delta(self._pending_delta)
        async with aclosing(self._watcher.stream_changes(is_done)) as changes:
            async for change in changes:
                if isinstance(change, ArtifactDelta):
                    await self._copy_delta(change)
                elif change.state not in SETTLED_STATES and change.message:
                    self._context.report_progress(self._redact(change.message).parts)

    async def _copy_delta(self, delta: ArtifactDelta) -> None:
        context, self._pending_delta = self._context, delta
        artifact = self._redact(await self._prepare_artifact(delta.artifact))
        context.append(Chunk(self._add_text_fallback(artifact), delta.append, delta.last))
        self._pending_delta = None
        if context.writer.unsaved_count > MAX_UNSAVED_EVENTS:
            await context.writer.persist()

    def _add_text_fallback(self, artifact: Artifact) -> Artifact:
        """For a caller that reads only text, if the agent returned only data."""
        if not self._context.header.needs_text_result or any(part.text is not None for part in artifact.parts):
            return artifact
        texts = [to_json(part.data, indent=2).decode() + "\n" for part in artifact.parts if part.has_data]
        fallbacks = [Part(text=text, metadata=_TEXT_FALLBACK) for text in texts]
        return artifact.model_copy(update={"parts": [*artifact.parts, *fallbacks]})

    async def _suspend_on_external_waits(self) -> None:
        """Show the agent's first wait. An external authorization has no digest, so it cannot be approved."""
        context, is_over, external_wait = self._context, asyncio.Event(), get_waits(self._watcher.task)[0]
        projection = context.projection
        wait_id = compute_digest([context.header.id, len(projection.messages), external_wait.id])[:12]
        wait = build_wait(context.header, wait_id, external_wait.kind, self._redact(external_wait.text))
        wait.answer_schema = external_wait.answer_schema

        async def forward_answer(_: Wait, answer: MessageReceived) -> None:
            async with self._lock:
                if is_over.is_set():
                    raise UnsupportedOperation("The question is no longer open.")
                await self._forward_message(self._watcher, answer.message, external_wait)
                context.append(answer)
                is_over.set()

        opened_at = projection.last_status.status.timestamp if projection.waits.get(wait_id) == wait else None
        condition = WaitCondition([wait], forward_answer, opened_at or context.resources.clock.now())
        poll = asyncio.create_task(self._poll_while_waiting(external_wait, is_over, len(projection.messages)))
        try:
            await context.suspend(condition, is_over.wait())
            await context.writer.persist()
        finally:
            poll.cancel()
            [result] = await asyncio.gather(poll, return_exceptions=True)
        if isinstance(result, Exception):
            raise result

    async def _poll_while_waiting(self, external_wait: Wait, is_over: asyncio.Event, forwarded_count: int) -> None:
        context, watcher, interval = self._context, self._watcher, MIN_POLL_SECONDS
        try:
            while get_waits(watcher.task)[:1] == [external_wait]:
                is_requested = await context.wait_for_poll_request(interval)
                interval = MIN_POLL_SECONDS if is_requested else min(interval * 1.5, MAX_POLL_SECONDS)
                async with self._lock:
                    # These were sent while the agent awaits authorization.
                    for message in [] if is_over.is_set() else context.projection.messages[forwarded_count:]:
                        forwarded_count += 1
                        with suppress(DeputeError):
                            await self._forward_message(watcher, message, external_wait)
                    with suppress(*TRANSIENT_ERRORS):
                        if not is_over.is_set() and get_waits(watcher.task):
                            watcher.apply_snapshot(await self._client.get_task(watcher.task.id, 0))
        finally:
            is_over.set()

    async def _forward_message(self, sender: TaskWatcher, answer: Message, external_wait: Wait) -> None:
        """Only the parts are sent, since the other fields describe the local task."""
        task = self._watcher.task
        message_id = compute_digest([self._context.header.id, answer.message_id])
        message = Message(
            message_id=message_id, role=Role.USER, parts=answer.parts, task_id=task.id, context_id=task.context_id
        )
        if self._client.is_depute_agent and external_wait.kind == "question":
            message.metadata = {DELEGATION_URI: CallOptions(question_id=external_wait.id).to_dict()}
        try:
            await sender.send(message, block=False)
        except DeputeError as error:
            text = self._describe_error(error)
            if isinstance(error, Unreachable) and not error.sent:
                raise Unavailable(f"{text} Answer again later.") from None
            # A transient error would make the caller send the answer again, and a 401 would sign the caller out.
            keeps_type = isinstance(error, ProtocolError) and not isinstance(
                error, (Unauthenticated, *TRANSIENT_ERRORS)
            )
            raise (type(error) if keeps_type else InvalidAgentResponse)(text) from None

    async def _cancel_external_task(self, attach: asyncio.Task[None]) -> None:
        watcher, timeout = self._watcher, self._context.resources.settings.patience
        try:
            async with asyncio.timeout(timeout):
                watcher.disable_send_retries()  # a call that has not arrived is not retried
                await attach
                await watcher.close()
                if watcher.task.status.state not in TERMINAL_STATES:
                    try:
                        watcher.apply_snapshot(
                            await call_with_retry(partial(self._client.cancel_task, watcher.task.id), timeout)
                        )
                    except TaskNotCancelable:
                        await watcher.refresh()
                        if watcher.task.status.state not in TERMINAL_STATES:
                            raise
                await self._copy_updates(lambda task: task.status.state in TERMINAL_STATES)
        except TimeoutError:
            raise DeputeError(
                f"The task was canceled, but {self._client.name} did not confirm that it had stopped."
            ) from None

    def _build_result(self) -> TaskOutcome | Message | None:
        task = self._watcher.task
        status = self._redact(task.status)
        if status.state is not TaskState.COMPLETED:
            if get_task_info(task).outcome_unknown:
                return TaskOutcome(status.state, status.text, is_unknown=True, own_effect="unknown")
            raise SkillError(status.text or f"{self._client.name} gave no reason.", state=status.state.label)
        if self._context.is_stopping and not self._has_effect:
            raise asyncio.CancelledError
        if status.message and not get_artifact_parts(task):
            artifact = self._add_text_fallback(Artifact(artifact_id="result", parts=status.message.parts))
            self._context.append(Chunk(artifact, False, True))
            return None
        return (
            Message(message_id=generate_id(), role=Role.AGENT, parts=status.message.parts) if status.message else None
        )


def _strip_text_fallback_parts(artifact: Artifact) -> Artifact:
    return artifact.model_copy(update={"parts": [part for part in artifact.parts if part.metadata != _TEXT_FALLBACK]})
