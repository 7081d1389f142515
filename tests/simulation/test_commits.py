"""Which commits a delegation waits for, on virtual time."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from depute import Agent, Runtime
from depute.auth.caller import Caller
from depute.engine.resources import AgentResources
from depute.engine.service import TaskService
from depute.protocol.errors import Unavailable
from depute.protocol.requests import SendMessageRequest
from depute.settings import Settings
from simulation.memory_storage import Database, create_storage
from simulation.transport import InProcessDirectory
from simulation.virtual_time import VirtualClock, VirtualTimeLoop

parent, child = Agent("parent", "Delegates."), Agent("child", "Works.")
_USER = Caller("person", "user")


@child.skill(effect="pure")
async def work(seconds: float, runtime: Runtime) -> int:
    """Use to work for some seconds."""
    runtime.config.stored_entries.append(b"".join(save.entries for save in runtime.config.list_parent_saves()))
    await asyncio.sleep(seconds)
    return 7


async def delegate_work(seconds: float, runtime: Runtime) -> int:
    """Use to delegate work."""
    return await runtime.delegate("child.work", {"seconds": seconds})


for effect in ("pure", "idempotent", "consequential"):
    parent.skill(delegate_work, name=effect, effect=effect, approval=False)


class Environment:
    def __init__(self):
        self.databases = {parent.name: Database(), child.name: Database()}
        self.stored_entries = []
        """What the parent had stored, at each start of the child's function."""

    def draw_latency(self):
        return 0.001

    def prepare_commit(self, operation, record):
        return operation

    def list_parent_saves(self):
        return [save for saves in self.databases[parent.name].records.values() for save in saves]

    @asynccontextmanager
    async def run_agent(self, agent, directory=None, **storage_fields):
        storage = replace(create_storage(self.databases[agent.name], self), **storage_fields)
        resources = AgentResources(agent.name, agent.skills, self, Settings(), storage, directory, clock=VirtualClock())
        async with (service := TaskService(resources)).run():
            yield service

    def run_scenario(self, scenario):
        """Call `scenario` with a function that starts the parent."""

        async def run_with_child():
            async with self.run_agent(child) as service:
                directory = InProcessDirectory(child.card(), service, lambda: 0.0001)
                await scenario(lambda **storage_fields: self.run_agent(parent, directory, **storage_fields))

        asyncio.run(run_with_child(), loop_factory=lambda: VirtualTimeLoop(0))


def build_request(skill, seconds):
    message = {"messageId": "1", "role": "ROLE_USER", "parts": [{"data": {"seconds": seconds}}]}
    return SendMessageRequest.model_validate({"message": message | {"metadata": {"skillId": skill}}})


async def call_parent(service, skill, seconds):
    return (await service.send_message(_USER, build_request(skill, seconds))).task.artifacts[0].parts[0].data


def run_call(skill, seconds, **storage_fields):
    async def scenario(run_parent):
        async with run_parent(**storage_fields) as service:
            assert await call_parent(service, skill, seconds) == 7

    (environment := Environment()).run_scenario(scenario)
    return environment


@pytest.mark.parametrize(("seconds", "save_count"), [(0, 1), (0.1, 1), (1, 2)])
def test_a_pure_parent_is_saved_before_its_end_only_if_its_child_is_slow(seconds, save_count):
    environment = run_call("pure", seconds)
    assert environment.stored_entries == [b""]
    assert len(environment.list_parent_saves()) == save_count


@pytest.mark.parametrize("skill", ["idempotent", "consequential"])
def test_a_parent_with_an_effect_journals_its_delegation_before_it_is_sent(skill):
    [entries] = run_call(skill, 0).stored_entries
    assert b'"child.work"' in entries


def test_a_pure_parent_with_replicas_is_stored_before_its_child_can_request_a_grant():
    [entries] = run_call("pure", 0, permits=object()).stored_entries
    assert b'"child.work"' in entries


def test_a_stream_of_a_pure_parent_begins_while_its_child_works():
    async def scenario(run_parent):
        async with run_parent() as service:
            stream = await service.send_streaming_message(_USER, build_request("pure", 0.1))
            await stream.read_events()
            assert not stream.is_done

    Environment().run_scenario(scenario)


def test_a_pure_parent_that_crashes_before_its_first_save_finds_its_child_again():
    async def scenario(run_parent):
        async with run_parent() as service:
            call = asyncio.create_task(call_parent(service, "pure", 1))
            await asyncio.sleep(0.1)
            service.abandon_tasks()
            with pytest.raises(Unavailable):
                await call
        assert (len(environment.stored_entries), environment.list_parent_saves()) == (1, [])
        async with run_parent() as service:
            assert await call_parent(service, "pure", 1) == 7
        assert len(environment.stored_entries) == 1

    (environment := Environment()).run_scenario(scenario)
