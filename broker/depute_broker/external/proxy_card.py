"""Derives a proxy's name, skills and card from an external agent's."""

import re
from collections.abc import Callable
from typing import NamedTuple

from depute.broker_api import Agent, Skill, SkillOptions
from depute.errors import DefinitionError
from depute.protocol.card import AgentCard
from depute.protocol.card_reader import make_unique_name
from depute.protocol.delegation import DELEGATION_URI
from depute.protocol.names import MAX_NAME_LENGTH
from depute.protocol.tools import SCHEMAS_URI, Tool


class ProxyDefinition(NamedTuple):
    skills: dict[str, Skill]
    card: AgentCard


def define_proxy(
    name: str,
    description: str,
    version: str,
    external_tools: list[Tool],
    create_skill: Callable[[Tool, SkillOptions], Skill],
    *,
    requires_approval: bool,
) -> ProxyDefinition:
    """Return the proxy for `external_tools`.

    Args:
        create_skill: Returns the skill that forwards calls to a tool.
        requires_approval: Whether skills that are not pure require approval.
    """
    agent = Agent(name, description, version=version or "0")
    tools = _assign_skill_names(external_tools)
    for skill, tool in tools.items():
        options = SkillOptions(
            name=skill,
            description=tool.description,
            args_schema=tool.input_schema,
            effect=tool.effect,
            approval=requires_approval and tool.effect != "pure",
            examples=tool.examples,
            tags=tool.tags,
            untrusted=True,
        )
        try:
            agent.skills[skill] = create_skill(tool, options)
        except DefinitionError:  # the schema is invalid, so only the external agent validates the arguments
            agent.skills[skill] = create_skill(tool, options | {"args_schema": {"type": "object"}})

    # A proxy skill has no return annotation, so output schemas are copied from the external card.
    card = agent.card()
    schema_params, delegation_params = (
        card.get_extension_params(SCHEMAS_URI) or {},
        card.get_extension_params(DELEGATION_URI) or {},
    )
    for modes, skill_params in zip(schema_params["skills"], delegation_params["skills"], strict=True):
        tool, mode = tools[modes["skillId"]], agent.skills[modes["skillId"]].output_mode
        if tool.output_schema is not None:
            schema_params["schemas"].append({"mediaType": mode, "schema": tool.output_schema})
            modes["canonicalOutputMode"] = mode
        if tool.streams:
            skill_params["streams"] = True
    for card_skill in card.skills:
        card_skill.name = tools[card_skill.id].title
    return ProxyDefinition(agent.skills, card)


def _assign_skill_names(tools: list[Tool]) -> dict[str, Tool]:
    tools_by_name: dict[str, Tool] = {}
    used_names: set[str] = set()  # lowercase, because media types are case-insensitive
    for tool in tools:
        sanitized = re.sub(r"[^A-Za-z0-9_-]+", "_", tool.skill).strip("_-")[: MAX_NAME_LENGTH - 6]
        sanitized = sanitized if sanitized[:1].isalpha() else f"skill_{sanitized}".rstrip("_")
        used_names.add(unique_name := make_unique_name(sanitized.lower(), used_names))
        tools_by_name[sanitized + unique_name[len(sanitized) :]] = tool
    return tools_by_name
