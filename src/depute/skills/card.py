"""Builds the Agent Card of a set of skills."""

from collections.abc import Collection

from depute.protocol.base import Json
from depute.protocol.card import AgentCapabilities, AgentCard, AgentExtension, AgentSkill, build_interfaces
from depute.protocol.delegation import (
    DELAYED_START_PARAMETER,
    DELEGATION_URI,
    PARTITION_PARAMETER,
    RETRY_OF_PARAMETER,
    SkillMetadata,
)
from depute.protocol.tools import SCHEMAS_URI
from depute.skills.skill import Skill
from depute.skills.wait_detection import has_waiting_call

_GENERIC_MODES = ["application/json", "text/plain"]


def build_card(
    name: str, description: str, version: str, skills: Collection[Skill], url: str, *, anonymous: bool = False
) -> AgentCard:
    """Build the card of an agent served at `url`. With `anonymous`, the card does not require a bearer token."""
    schemas = [
        {"mediaType": mode, "schema": schema}
        for skill in skills
        for mode, schema in ((skill.input_mode, skill.input.schema), (skill.output_mode, skill.output.schema))
        if skill.is_typed and schema is not None
    ]
    modes = [
        {"skillId": skill.name, "canonicalInputMode": skill.input_mode}
        | ({} if skill.output.schema is None else {"canonicalOutputMode": skill.output_mode})
        for skill in skills
        if skill.is_typed
    ]
    return AgentCard(
        name=name,
        description=description,
        version=version,
        supported_interfaces=build_interfaces(url),
        capabilities=AgentCapabilities(
            streaming=True,
            push_notifications=True,
            extensions=[
                AgentExtension(uri=SCHEMAS_URI, params={"schemas": schemas, "skills": modes}),
                AgentExtension(
                    uri=DELEGATION_URI,
                    params={
                        "skills": [_build_skill_metadata(skill).to_dict() for skill in skills],
                        DELAYED_START_PARAMETER: True,
                        RETRY_OF_PARAMETER: True,
                        PARTITION_PARAMETER: True,
                    },
                ),
            ],
        ),
        security_schemes={"bearer": {"httpAuthSecurityScheme": {"scheme": "Bearer", "bearerFormat": "JWT"}}},
        security_requirements=None if anonymous else [_build_bearer_requirement(())],
        default_input_modes=_GENERIC_MODES,
        default_output_modes=_GENERIC_MODES,
        skills=[
            AgentSkill(
                id=skill.name,
                name=skill.name,
                description=skill.description,
                tags=list(skill.tags) or [name],  # A2A requires at least one tag
                examples=list(skill.examples) or None,
                input_modes=_list_input_modes(skill),
                output_modes=None if skill.output.schema is None else [skill.output_mode, *_GENERIC_MODES],
                security_requirements=[_build_bearer_requirement(skill.scopes)] if skill.scopes else None,
            )
            for skill in skills
        ],
    )


def _list_input_modes(skill: Skill) -> list[str]:
    if skill.is_typed:
        return [skill.input_mode, *_GENERIC_MODES, *(skill.input_modes if skill.file_fields else ())]
    return list(dict.fromkeys([*_GENERIC_MODES, *skill.input_modes]))


def _build_skill_metadata(skill: Skill) -> SkillMetadata:
    runtime_parameter = skill.runtime_parameter
    return SkillMetadata(
        skill_id=skill.name,
        effect=skill.effect,
        approval=skill.approval.mode,
        approval_policy=skill.approval.describe_for_card(),
        streams=skill.streams or None,
        is_effect_assumed=not skill.declares_effect or None,
        waits=bool(runtime_parameter and has_waiting_call(skill.function, runtime_parameter)) or None,
    )


def _build_bearer_requirement(scopes: Collection[str]) -> Json:
    return {"schemes": {"bearer": {"list": list(scopes)} if scopes else {}}}
