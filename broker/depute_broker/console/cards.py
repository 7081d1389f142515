"""The console's JSON representation of agents and skills."""

import asyncio
from dataclasses import asdict
from typing import get_args

from depute.broker_api import Format, export, lint
from depute.protocol.base import Json
from depute.protocol.tools import Tool
from depute_broker.directory.registry import AgentRegistry


def describe_agents(registry: AgentRegistry) -> Json:
    """Return a summary of each agent, and the directory revision."""
    agents = [
        {
            "name": name,
            "description": agent.registration.card.description,
            "up": agent.is_up,
            "cardHash": agent.card_hash,
            "outside": agent.registration.is_external,
            "skills": [{"skill": tool.skill, "effect": tool.effect} for tool in agent.tools],
        }
        for name, agent in sorted(registry.agents.items())
    ]
    return {"revision": registry.revision, "agents": agents}


async def describe_skills(registry: AgentRegistry, name: str) -> Json:
    """Return the skills of agent `name`, with their export formats and lint findings. Raises `AgentNotFound`."""
    agent = registry[name]
    findings = await asyncio.to_thread(lint, [agent.registration.card])
    skills = [
        _describe_tool(tool)
        | {"formats": {format: export([tool], format) for format in get_args(Format)}}
        | {"findings": [finding for finding in findings if finding.skill in (None, tool.skill)]}
        for tool in agent.tools
    ]
    return {"skills": skills}


def describe_pure_skills(registry: AgentRegistry) -> Json:
    """Return the pure skills of the agents that are up."""
    tools = [tool for agent in registry.agents.values() if agent.is_up for tool in agent.tools]
    return {"skills": [_describe_tool(tool) for tool in tools if tool.effect == "pure"]}


def _describe_tool(tool: Tool) -> Json:
    return {"name": tool.name, **asdict(tool)}
