"""Finds or creates the task that a first message belongs to."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from depute.auth.caller import Caller
from depute.byte_budget import build_unsent_response_error, get_current_request
from depute.concurrency import yield_to_event_loop
from depute.engine.budget import check_ancestry
from depute.engine.execution.outcomes import CANCELED
from depute.engine.execution.task_execution import TaskExecution
from depute.engine.invocation import SkillInvocation, check_access
from depute.engine.jobs.push import PushNotifier
from depute.engine.log.events import (
    TASK_VERSION,
    ActionRequested,
    MessageReceived,
    StatusChanged,
    TaskEvent,
    TaskHeader,
)
from depute.engine.log.task_log import TaskLog
from depute.engine.media_types import check_media_types
from depute.engine.messages import get_named_skill, has_data, parse_call, parse_call_options
from depute.engine.registry import TaskReference, TaskRegistry
from depute.engine.resolution.dialog import resolve_invocation
from depute.engine.resources import AgentResources
from depute.engine.task_retry import EndedTask
from depute.offloading import MIN_OFFLOADED_BYTES, run_offloaded
from depute.protocol.base import compute_digest, compute_digest_in_slices
from depute.protocol.delegation import CallOptions, derive_task_id
from depute.protocol.errors import InvalidParams, Overloaded, Unavailable
from depute.protocol.models import TERMINAL_STATES, Message, TaskState, TaskStatus, generate_id
from depute.protocol.requests import SendMessageConfiguration
from depute.skills.skill import Skill
from depute.storage.interfaces import TaskOwnershipConflict
from depute.telemetry import tracing
from depute.times import InvalidTime, validate_time

_INITIAL_EVENT_COUNT = 2  # the request and the first status


class AdmissionController:
    """Validates a first message, deduplicates it by its idempotency key, and enforces the limits on open tasks."""

    def __init__(self, resources: AgentResources, registry: TaskRegistry, push: PushNotifier) -> None:
        self._resources = resources
        self._registry = registry
        self._push = push
        self._max_open_per_caller, self._max_evicted_per_caller = resources.settings.resolve_caller_task_limits()

    async def admit(
        self, caller: Caller, message: Message, configuration: SendMessageConfiguration, *, is_blocking: bool = False
    ) -> tuple[TaskReference, int]:
        """Return the stored task that `message` starts or repeats, and for a new one the index of its first update.

        Args:
            is_blocking: The caller gets no response until the task settles.
        """
        header, invocation = await self._validate_message(caller, message, configuration)
        webhook = configuration.task_push_notification_config
        # The config is stored first, so that no crash leaves a task without its webhook.
        start_delivery = await self._push.prepare_config(header.id, webhook, _INITIAL_EVENT_COUNT) if webhook else None

        previous = None
        if invocation and (retry_of := invocation.options.retry_of) and header.chain:
            previous = await self._find_retried_task(retry_of, header, message)

        def start(execution: TaskExecution) -> None:
            if previous:
                self._continue_task(previous, caller.name, execution)
                return
            if invocation and (invocation.default_paths or invocation.skill.validate_keywords):
                execution.writer.append(invocation.to_event(header.created), save=False)
            execution.start(invocation or resolve_invocation, is_blocking=is_blocking)
            if configuration.return_immediately:
                execution.writer.schedule_save()

        try:
            task, is_new = await self._find_or_create(header, message, invocation, start)
        finally:
            if start_delivery:
                start_delivery()
        if is_new and (request := get_current_request()):
            request.move_to_task_budget()
        if task.log.header.fingerprint not in (None, header.fingerprint):
            violation = f"It was used before with another skill, other arguments or another context (task {header.id})"
            raise InvalidParams.from_violations("Nothing was run", {"key": violation})
        if task.execution and not is_new:
            await task.execution.writer.flush()
        return task, _INITIAL_EVENT_COUNT if is_new else 0

    async def admit_retry(self, caller: Caller, previous: EndedTask) -> TaskReference:
        """Return the one task that continues `previous`, creating it for the same owner if it does not exist."""
        resources, old_header = self._resources, previous.header
        task_id = derive_task_id(resources.name, "retry", old_header.id)  # no caller has this id
        assertion = caller.assertion if caller.person == old_header.person else None
        header = replace(old_header, id=task_id, created=resources.clock.now(), assertion=assertion)
        previous.link_header(header)
        await self._resources.files.copy_files(previous.header.id, header.id)
        message = previous.projection.messages[0].model_copy(update={"task_id": task_id})
        request = ActionRequested("retry", caller.id, header.created, old_header.id)
        start = partial(self._continue_task, previous, caller.name, request=request)
        task, _ = await self._find_or_create(header, message, None, start)
        return task

    async def _find_retried_task(self, task_id: str, header: TaskHeader, message: Message) -> EndedTask | None:
        """Return the task `task_id` if the delegation with `header` continues it, and link the two."""
        task = await self._registry.lookup(task_id)
        if task is None or task.log.is_tombstone or task.log.stored_state not in TERMINAL_STATES:
            return None
        if not (previous := EndedTask(task.log)).can_continue_as(header):
            return None
        previous.link_header(header)
        await self._resources.files.copy_files(previous.header.id, header.id)
        message.message_id = previous.projection.messages[0].message_id  # `runtime.call_id`
        return previous

    def _continue_task(
        self, previous: EndedTask, retried_by: str, execution: TaskExecution, request: ActionRequested | None = None
    ) -> None:
        previous.copy_journal(execution, retried_by)
        if request:  # in the first save, so that no retry runs without its audit record
            execution.writer.append(request)
        self._registry.resume_execution(execution)
        execution.writer.schedule_save()

    async def create_cancellation_tombstone(self, caller: Caller, task_id: str) -> tuple[TaskReference, bool]:
        """Return the task, and whether it is new. If its call has not arrived, that will find it canceled."""
        header = TaskHeader(task_id, task_id, caller.id, self._resources.clock.now())
        return await self._find_or_create(header, None, None, lambda execution: execution.terminate(CANCELED))

    async def _validate_message(
        self, caller: Caller, message: Message, configuration: SendMessageConfiguration
    ) -> tuple[TaskHeader, SkillInvocation | None]:
        """There is no invocation yet if the message does not specify a skill and valid arguments."""
        resources, invocation, started_at = self._resources, None, time.perf_counter()
        options = parse_call_options(message.metadata)
        try:
            call = parse_call(resources.skills, message)
        except InvalidParams:
            check_media_types(message, None)  # data of another type is expected to fit no schema
            raise
        skill = call[0] if call else get_named_skill(resources.skills, message)
        check_media_types(message, skill)
        content = [call[0].name, call[1]] if call else [(message.metadata or {}).get("skillId"), message.parts]
        is_large = (request := get_current_request()) and request.byte_count > MIN_OFFLOADED_BYTES
        if is_large:
            fingerprint = await run_offloaded(partial(compute_digest_in_slices, [*content, options.context]))
        else:
            fingerprint = compute_digest([*content, options.context])
            await yield_to_event_loop(started_at)
        task_id = derive_task_id(
            resources.name, caller.id, options.key or self._derive_key(message, skill, fingerprint)
        )
        if options.start_at:
            try:
                validate_time("startAt", options.start_at, resources.clock.now())
            except InvalidTime as error:
                raise InvalidParams.from_violations("Nothing was run", {"startAt": str(error)}) from None
        header = self._build_header(task_id, fingerprint, caller, message, options, configuration)
        message.task_id, message.context_id = header.id, header.context_id
        if skill:
            check_access(skill, caller.scopes, options)
        if call:
            if is_large:
                invocation = await run_offloaded(partial(SkillInvocation, *call, message, options))
            else:
                started_at = time.perf_counter()
                invocation = SkillInvocation(*call, message, options)
                await yield_to_event_loop(started_at)
            header.skill, header.effect = invocation.skill.full_name, invocation.skill.effect
            if invocation.skill.takes_files:
                await invocation.validate_files(resources, task_id)
            if not invocation.skill.runtime_parameter:
                header.assertion = None
        else:
            header.scopes = sorted(caller.scopes)
        if skill and (sites := resources.call_sites.get(skill.name)) and sites.patch_ids:
            header.patch_digests = sorted({template.digest for template in sites.patch_ids})
        if header.chain:
            check_ancestry(header, resources.settings)
        return header, invocation

    def _derive_key(self, message: Message, skill: Skill | None, fingerprint: str) -> str:
        """For a caller that gives no idempotency key. The same message id with other content is another request."""
        # While the skill is unresolved, the message is new only if it would be for every skill.
        if skill.deduplicate if skill else any(other.deduplicate for other in self._resources.skills.values()):
            return f"{message.message_id}\0{message.context_id}\0{fingerprint}"
        return generate_id()

    def _build_header(
        self,
        task_id: str,
        fingerprint: str,
        caller: Caller,
        message: Message,
        options: CallOptions,
        configuration: SendMessageConfiguration,
    ) -> TaskHeader:
        accepted = configuration.accepted_output_modes
        accepts_json = not accepted or any("json" in mode or mode.startswith("*") for mode in accepted)
        return TaskHeader(
            id=task_id,
            # It increases with time, which keeps its index cheap to write.
            context_id=message.context_id or f"{time.time_ns() // 1000:014x}{task_id[-18:]}",
            owner=caller.id,
            created=self._resources.clock.now(),
            fingerprint=fingerprint,
            person=caller.person,
            assertion=caller.assertion,
            chain=options.chain if caller.kind == "agent" else None,
            deadline=options.deadline,
            budget=options.budget,
            trace=tracing.get_trace_headers() if tracing.is_enabled else None,
            needs_text_result=not (accepts_json and has_data(message)),
            version=TASK_VERSION,
        )

    def _check_capacity(self, owner: str) -> None:
        resources, registry = self._resources, self._registry
        name, settings = resources.name, resources.settings
        if (count := len(registry.executions)) >= (limit := settings.max_open_tasks):
            raise Overloaded(f"Agent {name} has {count} open tasks in memory (max_open_tasks={limit}). Retry later.")
        if (count := registry.evicted_count) >= (limit := settings.max_evicted_tasks):
            raise Overloaded(f"Agent {name} has {count} evicted tasks (max_evicted_tasks={limit}). Retry later.")
        if registry.resident_counts.get(owner, 0) >= (limit := self._max_open_per_caller):
            raise Overloaded(f"A caller may have {limit} open tasks at {name} (max_open_per_caller). Retry later.")
        if registry.evicted_counts.get(owner, 0) >= (limit := self._max_evicted_per_caller):
            raise Overloaded(
                f"A caller may have {limit} evicted tasks at {name} (max_evicted_per_caller). Retry later."
            )

    async def _find_or_create(
        self,
        header: TaskHeader,
        message: Message | None,
        invocation: SkillInvocation | None,
        start: Callable[[TaskExecution], None],
    ) -> tuple[TaskReference, bool]:
        """Return the task with the header's id once it is durable, and whether this call created it."""
        while True:
            try:
                task = await self._registry.lookup(header.id)
            except Overloaded as cause:  # the task exists, so the error must not say that nothing was run
                raise build_unsent_response_error(cause) from None
            is_new = task is None
            if task is None:
                task = self._create_task(header, message, invocation, start)
            try:
                while task.execution and not task.log.stored_count:
                    await task.execution.writer.wait_for_save()
            except TaskOwnershipConflict:  # another replica received the same message at the same time
                continue
            return task, is_new

    def _create_task(
        self,
        header: TaskHeader,
        message: Message | None,
        invocation: SkillInvocation | None,
        start: Callable[[TaskExecution], None],
    ) -> TaskReference:
        if not self._resources.accepts_new_task(is_delegated=bool(header.chain)):
            raise Unavailable(f"{self._resources.name} is stopping. Try again in a moment.")
        events: list[TaskEvent] = []
        if message:  # a cancellation is never rejected for load
            self._check_capacity(header.owner)
            if request := get_current_request():
                self._registry.reservations[header.id] = request.reserve_task_bytes().add_holder()
            events.append(MessageReceived(message))
        is_queued = (
            invocation is None
            or invocation.skill.concurrency
            or invocation.options.start_at
            or invocation.may_need_approval(invocation.options.taint_labels)
        )
        status = TaskStatus(state=TaskState.SUBMITTED if is_queued else TaskState.WORKING, timestamp=header.created)
        log = TaskLog(header, [*events, StatusChanged(status)])
        start(execution := self._registry.add_execution(log))
        return TaskReference(log, execution)
