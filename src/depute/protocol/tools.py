"""Converts the skills of an Agent Card to tools."""

from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from depute.protocol.approvals import ApprovalRules
from depute.protocol.base import Json, Model
from depute.protocol.card import AgentCard, AgentSkill
from depute.protocol.delegation import DELEGATION_URI, ApprovalMode, SkillMetadata
from depute.protocol.effects import Effect
from depute.protocol.errors import InvalidAgentResponse, get_violations

SCHEMAS_URI = "https://a2a-protocol.org/extensions/media-type-schemas/v1"
INLINE_SCHEMA_MARKER = "; inline-schema="
"""Makes the media type unique for a schema that an external card declares on the skill. It is never sent."""
TOOL_NAME_PATTERN = r"[A-Za-z_][A-Za-z0-9_-]{0,63}"
"""The tool names that every model provider accepts."""

MESSAGE_SCHEMA: Json = {
    "type": "object",
    "properties": {"message": {"type": "string", "description": "The request, in plain words."}},
    "required": ["message"],
    "additionalProperties": False,
}


@dataclass(frozen=True, slots=True)
class Tool:
    """One skill of one agent, with everything that a caller needs to select and call it.

    Args:
        agent: The agent's name in the network.
        skill: The skill's id on the card.
        description: What the skill does, and when to use it.
        input_schema: The JSON Schema of the arguments.
        output_schema: The JSON Schema of the result, or of one chunk if the skill streams.
        effect: `pure`, `idempotent` or `consequential`.
        approval: Whether calls require approval, or None if the card does not declare it.
        streams: Whether the result is streamed in chunks.
        title: The skill's display name.
        examples: Example requests.
        tags: Keywords that describe the skill.
        input_mode: The media type of the arguments, or None if the skill accepts only one `message` as text.
        scopes: The scopes that a caller's token must have, for a Depute agent.
        approval_policy: Who must approve and what they may edit, if the skill has an `ApprovalPolicy`.
    """

    agent: str
    skill: str
    description: str
    input_schema: Json
    output_schema: Json | None = None
    effect: Effect = "consequential"
    approval: ApprovalMode | None = None
    streams: bool = False
    title: str = ""
    examples: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    input_mode: str | None = None
    scopes: frozenset[str] = frozenset()
    approval_policy: ApprovalRules | None = None

    @property
    def name(self) -> str:
        """The qualified name, `agent.skill`."""
        return f"{self.agent}.{self.skill}"


def is_plain_text(schema: Json) -> bool:
    """Whether chunks of `schema` are concatenated as text. Formatted strings, such as dates and decimals, are not."""
    return schema.get("type") == "string" and not schema.keys() & {"format", "enum", "const"}


class _SkillModes(Model):
    skill_id: str
    canonical_input_mode: str | None = None
    canonical_output_mode: str | None = None


class _ExtensionParams(Model):
    schemas: list[Json]
    modes: list[_SkillModes]
    metadata: list[SkillMetadata]


def _get_required_scopes(skill: AgentSkill) -> frozenset[str]:
    match skill.security_requirements:
        case [{"schemes": {"bearer": {"list": list(scopes)}}}]:
            return frozenset(map(str, scopes))
    return frozenset()


def extract_tools(card: AgentCard, agent: str | None = None) -> list[Tool]:
    """Return the skills of `card` as tools. `agent` overrides the card's name.

    Raises InvalidAgentResponse if the schema or delegation extension is malformed.
    """
    schema_params, delegation_params = (
        card.get_extension_params(SCHEMAS_URI) or {},
        card.get_extension_params(DELEGATION_URI) or {},
    )
    try:
        declared = _ExtensionParams(
            schemas=schema_params.get("schemas") or [],
            modes=schema_params.get("skills") or [],
            metadata=delegation_params.get("skills") or [],
        )
    except ValidationError as error:
        raise InvalidAgentResponse(
            f"The card of {card.name} has an invalid extension: {get_violations(error)}"
        ) from None
    schemas: dict[Any, Json] = {
        str(entry.get("mediaType")): entry["schema"]
        for entry in declared.schemas
        if isinstance(entry.get("schema"), dict)
    }
    modes_by_skill = {entry.skill_id: entry for entry in declared.modes}
    metadata_by_skill = {entry.skill_id: entry for entry in declared.metadata}
    tools = []
    for skill in card.skills:
        modes = modes_by_skill.get(skill.id) or _SkillModes(skill_id=skill.id)
        metadata = metadata_by_skill.get(skill.id) or SkillMetadata(skill_id=skill.id, effect="consequential")
        mode = modes.canonical_input_mode
        tools.append(
            Tool(
                agent=agent or card.name,
                skill=skill.id,
                description=skill.description,
                input_schema=schemas.get(modes.canonical_input_mode, MESSAGE_SCHEMA),
                output_schema=schemas.get(modes.canonical_output_mode),
                effect=metadata.effect,
                approval=metadata.approval,
                streams=bool(metadata.streams),
                title=skill.name,
                examples=tuple(skill.examples or ()),
                tags=tuple(skill.tags),
                input_mode=mode.partition(INLINE_SCHEMA_MARKER)[0] if mode and mode in schemas else None,
                scopes=_get_required_scopes(skill),
                approval_policy=metadata.approval_policy,
            )
        )
    return tools
