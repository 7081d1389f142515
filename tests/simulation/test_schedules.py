"""Schedules on virtual time: crashes at each commit, the overlap and missed-tick policies, and deploys."""

import asyncio
import random
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import pytest

from depute import Agent, Runtime
from depute.auth.caller import Caller
from depute.engine.resources import AgentResources
from depute.engine.service import TaskService
from depute.settings import Settings
from simulation.memory_storage import Database, create_storage
from simulation.virtual_time import VirtualClock, VirtualTimeLoop

_START = datetime(2030, 1, 1, tzinfo=UTC)
_APPROVER = Caller("person", "ada", approver=True, person="ada")
_SETTINGS = Settings()


class ScheduleWorld:
    """One agent and its database. A run is recorded as its tick, in seconds since `_START`, and its task id."""

    def __init__(self, seconds=0.5, database=None, runs=()):
        self.seconds, self.database, self.runs = seconds, database or Database(), set(runs)
        self.snapshots, self.max_running_count, self._running_count = [], 0, 0
        self._random = random.Random(seconds)

    @property
    def ticks(self):
        return sorted(tick for tick, _ in self.runs)

    def draw_latency(self):
        return 0.02 * self._random.random()

    def prepare_commit(self, operation, record):
        def commit():
            self.snapshots.append((asyncio.get_running_loop().time(), self.database.copy(), set(self.runs)))
            return operation()

        return commit

    def create_agent(self, cron, duration, options):
        agent = Agent("desk", "Reports.")

        @agent.skill(effect="idempotent", approval=False)
        async def report(runtime: Runtime) -> None:
            """Use to report."""
            self.runs.add(((runtime.scheduled_time - _START).total_seconds(), runtime.task_id))
            self._running_count += 1
            self.max_running_count = max(self.max_running_count, self._running_count)
            await runtime.step(asyncio.sleep, duration)
            self._running_count -= 1

        if cron:
            agent.add_schedule(report, cron=cron, **options)
        return agent

    @asynccontextmanager
    async def serve(self, agent):
        storage = create_storage(self.database, self)
        resources = AgentResources(
            agent.name, agent.skills, None, _SETTINGS, storage, clock=VirtualClock(), schedules=agent.schedules
        )
        async with (service := TaskService(resources)).run():
            await service.start_schedules()
            yield service

    def run(self, end, cron="*/10 * * * * *", *, start=None, duration=0.1, actions=(), **options):
        """Serve from the time `start` until `end`. `actions` maps times to the approver's actions."""

        async def serve_until_end():
            async with self.serve(self.create_agent(cron, duration, options)) as service:
                for time, action in dict(actions).items():
                    await asyncio.sleep(time - loop.time())
                    await service.scheduler.apply_action(_APPROVER, "report", action)
                await asyncio.sleep(end - loop.time())

        loop, self._running_count = VirtualTimeLoop(start or self.seconds), 0
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.get_loop().run_until_complete(serve_until_end())
        self.seconds = end
        return self


@pytest.mark.parametrize("downtime", [0.5, 25])
@pytest.mark.parametrize("overlap", ["wait", "allow"])
def test_a_crash_at_each_commit_gives_one_task_for_each_tick(overlap, downtime):
    options = {"missed": "all", "overlap": overlap}
    uninterrupted = ScheduleWorld().run(25, **options)
    assert uninterrupted.ticks == [10, 20]
    # Before the first commit the schedule does not exist yet.
    snapshots = uninterrupted.snapshots[1:]
    assert len(snapshots) > 10
    for seconds, database, runs in snapshots:
        world = ScheduleWorld(seconds + downtime, database, runs).run(59, **options)
        assert world.ticks == [10, 20, 30, 40, 50], seconds
        assert len(database.records) == 5
        assert overlap == "allow" or world.max_running_count == 1


def test_no_crash_lets_a_later_tick_overlap_an_open_task():
    for seconds, database, runs in ScheduleWorld().run(15, duration=100).snapshots[1:]:
        world = ScheduleWorld(seconds + 12, database, runs).run(59, duration=100)
        assert len(world.ticks) == len(database.records) == 1, seconds


@pytest.mark.parametrize(
    ("overlap", "expected_ticks", "expected_count"),
    [("skip", [10, 40], 1), ("wait", [10, 30], 1), ("allow", [10, 20, 30, 40, 50], 3)],
)
def test_the_overlap_policy(overlap, expected_ticks, expected_count):
    world = ScheduleWorld().run(55, duration=24, overlap=overlap)
    assert (world.ticks, world.max_running_count) == (expected_ticks, expected_count)


@pytest.mark.parametrize(
    ("missed", "expected"), [("latest", [900, 1200]), ("skip", [1200]), ("all", [300, 600, 900, 1200])]
)
def test_the_missed_tick_policy(missed, expected):
    options = {"cron": "*/5 * * * *", "missed": missed, "overlap": "wait"}
    assert ScheduleWorld().run(5, **options).run(1205, start=1150, **options).ticks == expected


def test_a_pause_outlasts_a_restart_and_its_ticks_are_not_made_up():
    options = {"missed": "all", "overlap": "wait"}
    world = ScheduleWorld().run(25, actions={15: "pause"}, **options)
    assert world.run(75, start=45, actions={55: "resume"}, **options).ticks == [10, 60, 70]


def test_a_changed_cron_applies_from_the_deploy():
    assert ScheduleWorld().run(15).run(65, "*/15 * * * * *", start=35).ticks == [10, 45, 60]


def test_a_removed_schedule_stops_and_does_not_catch_up_when_it_returns():
    assert ScheduleWorld().run(15).run(45, None).run(55).ticks == [10, 50]
