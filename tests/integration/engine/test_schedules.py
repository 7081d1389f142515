"""Schedules on real servers: their identity, their approvals, `depute schedules`, and replicas."""

import json
from contextlib import ExitStack
from datetime import timedelta
from itertools import pairwise

import pytest

from depute import Agent, NeedsPerson, Runtime, SkillError, TaskFailed
from depute.auth.agent_identity import AgentIdentity
from depute.auth.signing import get_agent_audience
from depute.errors import SetupError
from depute.protocol.delegation import PERSON_HEADER, get_task_info
from depute.protocol.errors import Forbidden
from support.cli import run_cli
from support.servers import HTTP, serve_agent, serve_network
from support.waiting import wait_until

pytestmark = pytest.mark.both_stores

EVERY_SECOND, YEARLY = "* * * * * *", "0 0 1 1 *"


async def increment_count(runtime):
    await runtime.store.put("counts", "calls", count := await runtime.store.get("counts", "calls", 0) + 1)
    return count


def create_agents():
    desk, bank = Agent("desk", "Reports."), Agent("bank", "Pays.")

    @desk.skill(effect="idempotent", approval=False, scopes=["reports"])
    def report(runtime: Runtime) -> list:
        """Use to report."""
        own = [runtime.caller.id, runtime.sync(increment_count(runtime))]
        return [*own, *runtime.sync(runtime.delegate("bank.forward"))]

    @bank.skill(effect="idempotent", approval=False)
    async def forward(runtime: Runtime) -> list:
        """Use to forward a payment."""
        return await runtime.delegate("bank.pay")

    @bank.skill(effect="idempotent")
    async def pay(runtime: Runtime) -> list:
        """Use to pay."""
        return [runtime.caller.person, await increment_count(runtime), runtime.scheduled_time]

    desk.add_schedule(report, cron=EVERY_SECOND, name="first")
    desk.add_schedule(report, cron=EVERY_SECOND, name="second")
    return desk, bank


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_network(create_agents(), tmp_path_factory.mktemp("data"), separate_approver=True) as server:
        yield server


def wait_for_approval_request(handle):
    with pytest.raises(NeedsPerson):
        handle.wait(timeout=20)
    return handle


def test_each_schedule_has_its_own_identity_throughout_its_tree(server, connect):
    network = connect(server)
    wait_until(lambda: all(schedule.skipped_count for schedule in network.schedules()[0]))
    for name in ("desk.first", "desk.second"):
        handle = wait_for_approval_request(network.attach(network.pause_schedule(name).last_task_id))
        handle.approve()
        assert handle.wait(timeout=20) == [f"schedule:{name}", 1, f"schedule:{name}", 1, None]
        assert get_task_info(handle.task).caller == f"schedule:{name}"

    with pytest.raises(Forbidden, match="scope reports"):
        network.trigger_schedule("desk.first")
    requester = connect(server, server.issue_token("ada", approver=True, scopes=["reports"]))
    handle = wait_for_approval_request(requester.trigger_schedule("desk.first"))
    with pytest.raises(Forbidden, match="another user must approve"):
        handle.approve()
    (handle := network.attach(handle.id)).approve()
    assert handle.wait(timeout=20) == ["schedule:desk.first", 2, "ada", 1, None]


def test_only_an_approver_may_use_schedules(server, connect):
    network = connect(server, server.issue_token("bob"))
    schedules, errors = network.schedules()
    assert (schedules, {name: type(error) for name, error in errors.items()}) == ([], {"desk": Forbidden})
    for operation in (network.pause_schedule, network.resume_schedule, network.trigger_schedule):
        with pytest.raises(Forbidden, match="Only an approver"):
            operation("desk.first")
    with pytest.raises(SetupError, match="reserved"):
        server.issue_token("schedule:desk.first")


@pytest.mark.parametrize(
    ("subject", "expected_status"), [("schedule:bank.own", 200), ("schedule:desk.first", 401), ("ada", 401)]
)
def test_an_agent_may_assert_only_its_own_schedules(server, subject, expected_status):
    identity = AgentIdentity(server.data, "bank")
    headers = {
        "authorization": f"Bearer {identity.get_token(get_agent_audience('desk'))}",
        PERSON_HEADER: identity.get_schedule_assertion(subject),
    }
    assert HTTP.get(f"{server.url}/agents/desk/unknown-outcomes", headers=headers).status_code == expected_status


def test_an_approver_can_retry_a_failed_tick_that_has_delegated(tmp_path, connect):
    agent, repaired = Agent("desk", "Reports."), []

    @agent.skill(effect="pure")
    def get_person(runtime: Runtime) -> str:
        """Use to read the person."""
        return runtime.caller.person

    @agent.skill(effect="pure")
    async def report(runtime: Runtime) -> list[str]:
        """Use to report."""
        first = await runtime.delegate("desk.get_person")
        if not repaired:
            raise SkillError("The printer is offline.")
        return [first, await runtime.delegate("desk.get_person")]

    agent.add_schedule(report, cron=EVERY_SECOND)
    with serve_network([agent], tmp_path) as server:
        network = connect(server)
        wait_until(lambda: network.schedules()[0][0].last_task_id)
        handle = network.attach(network.pause_schedule("desk.report").last_task_id)
        with pytest.raises(TaskFailed, match="offline"):
            handle.wait(timeout=20)
        repaired.append(True)
        assert handle.retry().wait(timeout=20) == ["schedule:desk.report"] * 2


def test_the_command_operates_a_standalone_agent(tmp_path):
    agent = Agent("desk", "Pays.")

    @agent.skill
    def pay(amount: int, runtime: Runtime) -> str:
        """Use to pay."""
        return f"{amount} in {runtime.scheduled_time.tzinfo}"

    agent.add_schedule(pay, cron=YEARLY, timezone="Asia/Tokyo", arguments={"amount": 5})

    def run(*arguments, **options):
        return run_cli(*arguments, data=tmp_path, **options)

    with serve_agent(agent, tmp_path):
        assert "-01-01 00:00:00+09:00" in run("schedules").stdout
        run("schedules", "pause", "desk.pay")
        task_id = run("schedules", "trigger", "desk.pay").stdout.strip()
        assert run("schedules").stdout.split()[-4:] == ["paused", "by", "local", task_id]
        assert "is still open" in run("schedules", "trigger", "desk.pay", status=1).stderr
        assert "Did you mean pay?" in run("schedules", "pause", "desk.pai", status=None).stderr
        assert run("approve", task_id).stdout.strip() == "5 in Asia/Tokyo"
        assert "nextTick" in json.loads(run("schedules", "resume", "desk.pay", "--json").stdout)


@pytest.mark.system
def test_replicas_start_one_task_for_each_tick_across_a_takeover(postgres, tmp_path, connect):
    url, ticks, agent = postgres.create_database(), [], Agent("desk", "Reports.")

    @agent.skill(effect="idempotent", approval=False)
    async def report(runtime: Runtime) -> None:
        """Use to report."""
        ticks.append(runtime.scheduled_time)

    agent.add_schedule(report, cron=EVERY_SECOND, overlap="allow", missed="all")
    with serve_agent(agent, tmp_path / "first", database=url) as server, ExitStack() as second_replica:
        second_replica.enter_context(serve_agent(agent, tmp_path / "second", database=url))
        wait_until(lambda: len(ticks) >= 2)
        second_replica.close()  # it started last, so it has been firing the ticks
        tick_count = len(ticks)
        wait_until(lambda: len(ticks) >= tick_count + 2)
        assert connect(server).pause_schedule("desk.report").paused_by
    assert {later - earlier for earlier, later in pairwise(sorted(ticks))} == {timedelta(seconds=1)}
