"""One simulated run: two agents, their databases, a payment provider, a user, and the invariants between them."""

import asyncio
import random
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field
from itertools import zip_longest

from depute.auth.caller import Caller
from depute.engine.log.codec import decode_events, decode_head
from depute.engine.log.events import JournalEntry
from depute.engine.resources import AgentResources
from depute.engine.service import TaskService
from depute.protocol.delegation import DELEGATION_URI, derive_task_id
from depute.protocol.errors import TaskNotCancelable, Unavailable, UnsupportedOperation
from depute.protocol.models import TERMINAL_STATES, TaskState
from depute.protocol.requests import CancelTaskRequest, GetTaskRequest, SendMessageRequest
from depute.protocol.signals import SignalRequest
from depute.settings import Settings
from depute.storage.checksums import get_checksum
from simulation.agents import child, parent
from simulation.compensations import list_compensation_faults
from simulation.memory_storage import Database, create_storage
from simulation.programs import UNANSWERED_QUESTION
from simulation.transport import InProcessDirectory
from simulation.virtual_time import VirtualClock, VirtualThreadPool, VirtualTimeLoop

_USER = Caller("person", "user")
_TASK_ID = derive_task_id(parent.name, _USER.id, "key")
_SETTINGS = Settings()
_CHILD_CARD = child.card()
_TIMEOUT_SECONDS = 300


@dataclass
class Snapshot:
    """What survives a crash."""

    seconds: float = 0.0
    databases: dict = field(default_factory=lambda: {parent.name: Database(), child.name: Database()})
    payments: dict = field(default_factory=dict)
    """The provider's label, amount and receipt, by idempotency key."""
    lost_responses: set = field(default_factory=set)
    durable_observations: dict = field(default_factory=dict)
    """By scope: what the skill had observed when it submitted its last committed save."""

    signal_names: list = field(default_factory=list)
    """The names under which the user sends signals."""

    def copy(self, seconds):
        databases = {name: database.copy() for name, database in self.databases.items()}
        return Snapshot(
            seconds,
            databases,
            dict(self.payments),
            set(self.lost_responses),
            dict(self.durable_observations),
            signal_names=list(self.signal_names),
        )


@dataclass
class Trace:
    """What one run of a scope's function has observed."""

    scope: str
    observations: list = field(default_factory=list)
    journalled_count: int = 0
    """The observations up to the last result of a runtime call. Later ones may follow from a timer alone."""
    has_ended: bool = False


class Process:
    """One lifetime of an agent."""

    def __init__(self, world, agent, directory=None):
        self.world, self.is_stopped = world, False
        self.database = world.state.databases[agent.name]
        storage = create_storage(self.database, world)
        resources = AgentResources(agent.name, agent.skills, self, _SETTINGS, storage, directory, clock=VirtualClock())
        resources.threads = resources.step_threads = VirtualThreadPool()
        self.service = TaskService(resources)

    def check_running(self, subject):
        if self.is_stopped:
            self.world.report_divergence(f"{subject} ran after the stop")

    def check_not_early(self, due_at):
        if (now := VirtualClock().now()) < due_at:
            self.world.report_divergence(f"a timer that is due at {due_at} fired early, at {now}")

    def request_payment(self, key, label, amount):
        """The provider deduplicates by `key`. All payments with the label None are identical requests."""
        payments, report_divergence = self.world.state.payments, self.world.report_divergence
        if key not in payments:
            if label and any(payment[0] == label for payment in payments.values()):
                report_divergence(f"{label} was paid twice, with different idempotency keys")
            payments[key] = label, amount, f"<receipt {label}>" if label else f"<serial {len(payments)}>"
        *request, receipt = payments[key]
        if request != [label, amount]:
            report_divergence(f"{label} with amount={amount} got the idempotency key of {request}")
        if self.database.has_journalled_result(receipt):
            report_divergence(f"the step that returned {receipt} ran again although it is journalled")
        return receipt


class World:
    """Runs `program` from `snapshot` to its end.

    Args:
        stop_index: The commit after which the parent is stopped gracefully and restarted. The child keeps running.
    """

    def __init__(self, program, timing_seed, snapshot=None, stop_index=None):
        self.program, self.stop_index = program, stop_index
        self.state = snapshot.copy(snapshot.seconds + 0.5) if snapshot else Snapshot()
        self.snapshots = []
        """The state just before each commit: the previous commit, and every effect that could follow it."""
        self.divergences, self.result, self.is_blocked = [], None, False
        self.hash_seed = timing_seed
        self._random = random.Random(timing_seed)
        self._traces, self._answers, self._signal_senders = {}, {}, {}
        self._loop = VirtualTimeLoop(self.state.seconds)
        self._interrupted = asyncio.Event()
        self._has_ended = self._is_checking = False
        self._parent = self._canceler = None

    def run(self):
        random.seed(self.hash_seed)  # the jitter of retry delays
        self._loop.set_exception_handler(self._handle_loop_error)
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_until_complete(self._run_agents())
        return self

    def get_effects(self):
        """The payments, and the values in `runtime.state` and `runtime.store` apart from the order of writes."""
        payments = sorted((label or "", amount) for label, amount, _ in self.state.payments.values())
        values = self.state.databases[parent.name].values
        return payments, {key: sorted(value.removesuffix(get_checksum(value))) for key, value in values.items()}

    def report_divergence(self, text):
        if self._is_checking:
            self.divergences.append(text)
            self._interrupted.set()

    def draw_latency(self):
        return self._random.choice((0.00002, 0.001, 0.001, 0.02)) * self._random.random()

    def draw_step_duration(self):
        return self._random.choice((0.0001, 0.01, 0.01, 0.2)) * self._random.random()

    def is_first_response(self, label):
        is_first = label not in self.state.lost_responses
        self.state.lost_responses.add(label)
        return is_first

    def start_signal_sender(self, name):
        if name not in self._signal_senders:
            self.state.signal_names = sorted({*self.state.signal_names, name})
            self._signal_senders[name] = asyncio.create_task(self._send_signals(name), context=Context())

    def start_trace(self, scope):
        self._traces[scope] = trace = Trace(scope)
        return trace

    def record_observation(self, trace, label, value, is_result):
        if trace.has_ended:
            return
        observations, durable = trace.observations, self.state.durable_observations.get(trace.scope, ())
        if len(observations) < len(durable) and durable[len(observations)] != (label, value):
            self.report_divergence(f"the replay observed {(label, value)} at index {len(observations)} of {durable}")
        if str(value).startswith("<serial") and any(value == earlier for _, earlier in observations):
            self.report_divergence(f"two calls received {value}")
        observations.append((label, value))
        if is_result:
            trace.journalled_count = len(observations)

    def end_trace(self, trace):
        trace.has_ended = True
        durable = self.state.durable_observations.get(trace.scope, ())
        if missing := [old for new, old in zip_longest(trace.observations, durable) if new is None]:
            self.report_divergence(f"the replay did not observe {missing}")

    def prepare_commit(self, operation, record):
        """Called when a write is submitted. Returns the function that commits it."""
        is_parent = record is not None and record.id == _TASK_ID
        traces = [(trace, trace.journalled_count) for trace in self._traces.values()]

        def commit():
            if len(self.snapshots) == self.stop_index:
                self._interrupted.set()
            self.snapshots.append(self.state.copy(self._loop.time()))
            result = operation()
            if is_parent and result is not False:
                durable = self.state.durable_observations
                for trace, count in traces:
                    if count > len(durable.get(trace.scope, ())):
                        durable[trace.scope] = trace.observations[:count]
                self._handle_status(record)
            return result

        return commit

    async def _run_agents(self):
        child_process = Process(self, child)
        directory = InProcessDirectory(_CHILD_CARD, child_process.service, self.draw_latency)
        self._is_checking = True
        async with child_process.service.run():
            await self._run_parent(directory)
            if self.stop_index is not None and not self.divergences:
                self.stop_index = None
                await asyncio.sleep(self._random.choice((0.05, 2.0)))
                self._interrupted.clear()
                await self._run_parent(directory)
            self._check_timer_entries()
            self._check_compensations()
            self._is_checking = False

    def _check_compensations(self):
        labels = [label or "" for label, _, _ in self.state.payments.values()]
        if self._has_ended:
            for fault in list_compensation_faults(self.program, self._parent.database.records[_TASK_ID], labels):
                self.report_divergence(fault)

    async def _cancel_task(self, process):
        await asyncio.sleep(self.program.cancel_at - self._loop.time())
        with suppress(TaskNotCancelable, Unavailable):
            await process.service.cancel_task(_USER, CancelTaskRequest(id=_TASK_ID))

    def _check_timer_entries(self):
        """Over all runs of a task, each timer has one due time and fires at most once."""
        for records in (records for database in self.state.databases.values() for records in database.records.values()):
            due_times, fired_keys = {}, set()
            for entry in (event for record in records for event in decode_events(record.entries)):
                if not (isinstance(entry, JournalEntry) and entry.step.due_at):
                    continue
                if due_times.setdefault(entry.key, entry.step.due_at) != entry.step.due_at:
                    self.report_divergence(f"the timer {entry.key} was restarted")
                if entry.is_settled and not entry.abandoned:
                    if entry.key in fired_keys:
                        self.report_divergence(f"the timer {entry.key} fired twice")
                    fired_keys.add(entry.key)

    async def _run_parent(self, directory):
        self._parent = process = Process(self, parent, directory)
        async with process.service.run():
            if records := process.database.records.get(_TASK_ID):
                self._handle_status(records[-1])
                for name in self.state.signal_names:
                    self.start_signal_sender(name)
            else:
                skill = "run_evictable" if self.program.is_evictable else "run_resident"
                await self._send_message({"data": {}}, {"skillId": skill, DELEGATION_URI: {"key": "key"}})
            if self.program.cancel_at:
                self._canceler = asyncio.create_task(self._cancel_task(process), context=Context())
            try:
                await asyncio.wait_for(self._interrupted.wait(), _TIMEOUT_SECONDS)
            except TimeoutError:
                self.report_divergence(f"the task did not end within {_TIMEOUT_SECONDS} s")
            if self.stop_index is not None:
                await process.service.drain(self._random.choice((0, 0, 0.05)), accept_delegations=False)
            elif self._has_ended:
                task = await process.service.get_task(_USER, GetTaskRequest(id=_TASK_ID))
                self.result = [part.to_dict() for artifact in task.artifacts or () for part in artifact.parts]
            if self._canceler:
                self._canceler.cancel()
            await process.service.close()
            process.is_stopped = True

    def _handle_status(self, record):
        head = decode_head(record.head)
        if head.metadata and head.metadata.blocked:
            self.is_blocked = True
            self._interrupted.set()
            if not self.program.may_block:
                self.report_divergence(f"the task is blocked at {head.metadata.blocked.entry}")
        if head.status.state in TERMINAL_STATES:
            expected_state = TaskState.FAILED if self.program.fails else TaskState.COMPLETED
            if head.status.state is not expected_state and not self.program.cancel_at:
                self.report_divergence(f"the task is {head.status.state.label}: {head.status.text}")
            self._has_ended = True
            self._interrupted.set()
        for wait in (head.metadata and head.metadata.waits) or ():
            if wait.text == UNANSWERED_QUESTION:
                continue
            if wait.id not in self._answers or self._answers[wait.id].done():
                self._answers[wait.id] = asyncio.create_task(self._answer_question(wait), context=Context())

    async def _answer_question(self, wait):
        await asyncio.sleep(self._random.choice((0.01, 0.3, 2.0)) * self._random.random())
        answer, options = {"text": f"Yes: {wait.text}"}, {DELEGATION_URI: {"answers": wait.id}}
        while not self._has_ended:
            # UnsupportedOperation: the skill has cancelled the question.
            with suppress(Unavailable), suppress(UnsupportedOperation):
                await self._send_message(answer, options, taskId=_TASK_ID, messageId=wait.id)
            await asyncio.sleep(1)
            head = decode_head(self._parent.database.records[_TASK_ID][-1].head)
            if wait not in ((head.metadata and head.metadata.waits) or ()):
                return

    async def _send_signals(self, name):
        for value in (0, 0, 1, 1):
            await asyncio.sleep(self._random.choice((0, 0.05, 2.0)) * self._random.random())
            request = SignalRequest(name=name, value=value, key=str(value))
            while not self._has_ended:
                with suppress(Unavailable, UnsupportedOperation):  # the parent is restarting, or the task is ending
                    await self._parent.service.signals.send_signal(_USER, _TASK_ID, request)
                    break
                await asyncio.sleep(1)

    async def _send_message(self, part, metadata, **fields):
        message = {"messageId": "first", "contextId": "context", "role": "ROLE_USER", "parts": [part], **fields}
        request = {"message": message | {"metadata": metadata}, "configuration": {"returnImmediately": True}}
        await self._parent.service.send_message(_USER, SendMessageRequest.model_validate(request))

    def _handle_loop_error(self, loop, context):
        if "future" not in context or context["future"] in (self._answers | self._signal_senders).values():
            self.report_divergence(f"{context['message']}: {context.get('exception')!r}")
