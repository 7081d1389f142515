"""Random sends, answers, approval decisions, cancellations and restarts against a real server."""

import shutil
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, initialize, invariant, multiple, precondition, rule

from depute import Agent, Runtime
from depute.protocol.base import compute_digest
from depute.protocol.delegation import get_waits
from depute.protocol.models import TERMINAL_STATES, Task, TaskState
from support.messages import build_send_params
from support.servers import serve_agent
from support.waiting import wait_until

pytestmark = pytest.mark.both_stores

agent = Agent("bank", "Pays.")
effects = Counter()
NON_BLOCKING = {"returnImmediately": True}


def record_effect(name: str) -> None:
    effects[name] += 1


agent.skill(record_effect, name="pay", description="Gated, and never run again.")


@agent.skill(effect="idempotent")
async def order(name: str, runtime: Runtime) -> None:
    """Requires approval, and has its effect between two questions."""
    await runtime.ask_caller("Which size?")
    await runtime.step(record_effect, name)
    await runtime.ask_caller("Anything else?")


@agent.skill(effect="pure")
async def chat(name: str, runtime: Runtime) -> str:
    """Only asks."""
    return await runtime.ask_caller("Yes?")


@dataclass
class SentTask:
    name: str
    skill: str
    params: dict = field(repr=False)
    id: str = field(repr=False)
    approved: bool = False
    terminal_snapshot: tuple | None = None
    """The status and the count of effects when the task was first seen to have ended."""


class TaskStateMachine(RuleBasedStateMachine):
    tasks = Bundle("tasks")

    def __init__(self):
        super().__init__()
        effects.clear()
        self.sent, self.data, self.running = [], Path(tempfile.mkdtemp()), ExitStack()
        self.server, self.restart_count = self.running.enter_context(serve_agent(agent, self.data)), 0

    @precondition(lambda self: self.restart_count < 4)  # a restart is much slower than other rules
    @rule(_=tasks)
    def restart(self, _):
        self.restart_count += 1
        self.running.close()
        self.server = self.running.enter_context(serve_agent(agent, self.data))

    @initialize(target=tasks)
    def send_one_of_each(self):
        partly_run = self.send("order")  # random rules rarely restart a task after its effect
        for resolve_wait in (self.approve, self.answer):
            wait_until(lambda: get_waits(self.get_task(partly_run)))
            resolve_wait(partly_run)
        return multiple(partly_run, *map(self.send, agent.skills))

    @rule(target=tasks, skill=st.sampled_from(["pay", "order", "chat"]))
    def send(self, skill):
        name = f"{skill} {len(self.sent)}"
        params = build_send_params(skill, {"name": name}, configuration=NON_BLOCKING)
        self.sent.append(
            SentTask(name, skill, params, self.server.call_rpc("SendMessage", params)["result"]["task"]["id"])
        )
        return self.sent[-1]

    @rule(sent=tasks)
    def resend(self, sent):
        assert self.server.call_rpc("SendMessage", sent.params)["result"]["task"]["id"] == sent.id

    @rule(sent=tasks)
    def answer(self, sent):
        self.assert_no_internal_error(
            self.server.call_rpc(
                "SendMessage", build_send_params("", "yes", taskId=sent.id, configuration=NON_BLOCKING)
            )
        )

    @rule(sent=tasks, decision=st.sampled_from(["approve", "deny"]), is_forged=st.booleans())
    def decide(self, sent, decision, is_forged=False):
        digest = compute_digest({"name": "another" if is_forged else sent.name})
        response = self.server.post({"digest": digest}, path=f"/tasks/{sent.id}:{decision}")
        assert response.status_code in ((400, 503) if is_forged else (200, 400, 503)), response.text
        if response.status_code == 200 and decision == "approve":
            sent.approved = True
        elif response.status_code == 200:
            assert not sent.approved and self.get_task(sent).status.state is TaskState.REJECTED

    @rule(sent=tasks)
    def approve(self, sent):
        self.decide(sent, "approve")

    @rule(sent=tasks)
    def cancel(self, sent):
        self.assert_no_internal_error(self.server.call_rpc("CancelTask", {"id": sent.id}))
        assert self.get_task(sent).status.state in TERMINAL_STATES

    @invariant()
    def check_terminal_states_and_effects(self):
        for sent in self.sent:
            status = self.get_task(sent).status
            assert effects[sent.name] <= sent.approved
            if status.state in TERMINAL_STATES:
                sent.terminal_snapshot = sent.terminal_snapshot or (status, effects[sent.name])
                assert status.state is not TaskState.FAILED, status.text
            assert sent.terminal_snapshot in (None, (status, effects[sent.name]))
            if status.state is TaskState.COMPLETED:
                assert effects[sent.name] == (sent.skill != "chat")

    def teardown(self):
        try:
            for sent in self.sent:
                wait_until(lambda sent=sent: self.resolve_waits(sent), 10)
            self.check_terminal_states_and_effects()
        finally:
            self.running.close()
            shutil.rmtree(self.data)

    def resolve_waits(self, sent):
        task = self.get_task(sent)
        for wait in get_waits(task):
            (self.approve if wait.kind == "approval" else self.answer)(sent)
        return task.status.state in TERMINAL_STATES

    def get_task(self, sent):
        return Task.model_validate(self.server.call_rpc("GetTask", {"id": sent.id})["result"])

    def assert_no_internal_error(self, response):
        assert "internal" not in response.get("error", {}).get("message", ""), response


TestTasks = TaskStateMachine.TestCase
TestTasks.settings = settings(max_examples=10, stateful_step_count=30, suppress_health_check=list(HealthCheck))
