"""Lists and changes the schedules of a network's agents."""

import asyncio
from collections.abc import Iterable

from depute.errors import DeputeError, UnknownSkill
from depute.protocol.schedules import ScheduleAction, ScheduleInfo
from depute.remote.agent_client import AgentClient
from depute.remote.directory import AgentDirectory
from depute.transport.http import NotFound

ScheduleListing = tuple[list[ScheduleInfo], dict[str, DeputeError]]
"""The schedules by name, and the error of each agent whose schedules could not be read."""


async def list_schedules(clients: Iterable[AgentClient]) -> ScheduleListing:
    """Return the schedules of the agents in `clients`. External agents have none."""
    schedules: list[ScheduleInfo] = []
    errors: dict[str, DeputeError] = {}

    async def collect_schedules(client: AgentClient) -> None:
        try:
            schedules.extend((await client.list_schedules()).schedules)
        except NotFound:
            pass  # an agent of release 0.1.0
        except DeputeError as error:
            errors[client.name] = error

    members = (client for client in clients if client.is_depute_agent and not client.endpoint.listing.is_external)
    await asyncio.gather(*map(collect_schedules, members))
    return sorted(schedules, key=lambda schedule: schedule.name), errors


async def apply_schedule_action(directory: AgentDirectory, name: str, action: ScheduleAction) -> ScheduleInfo:
    """Apply `action` to the schedule `name`, which has the form `agent.schedule`. It is sent once."""
    agent_name, _, schedule_name = name.strip().partition(".")
    if not schedule_name:
        raise UnknownSkill(f"There is no schedule {name!r}. Use the form AGENT.NAME, as `depute schedules` lists it.")
    return await (await directory.find_agent(agent_name)).post_schedule_action(schedule_name, action)
