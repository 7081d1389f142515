"""Finds changes that would break the callers of earlier cards."""

from collections.abc import Iterator
from itertools import product

from depute.errors import suggest_names
from depute.lint.findings import Finding, create_finding
from depute.lint.schema_diff import compare_schemas
from depute.protocol.base import Json
from depute.protocol.card import AgentCard
from depute.protocol.card_reader import parse_card
from depute.protocol.tools import Tool, extract_tools
from depute.skills.export.formats import build_result_schema
from depute.skills.export.portable import make_portable

_APPROVAL_LEVELS = {None: 0, "never": 0, "depends": 1, "always": 2}

Credentials = frozenset[str]
"""A set of security schemes and scopes that together authorize a caller."""


def find_breaking_changes(old_cards: list[AgentCard], new_cards: list[AgentCard]) -> Iterator[Finding]:
    """Yield a finding for each change in `new_cards` that breaks callers of `old_cards`."""
    card_by_name = {card.name: card for card in reversed(new_cards)}
    for old in old_cards:
        if old.name in card_by_name:
            yield from _compare_cards(_normalize_card(old), _normalize_card(card_by_name[old.name]))
        else:
            yield create_finding(
                "agent-removed", old.name, f"The agent was removed. {suggest_names(old.name, card_by_name)}"
            )


def _normalize_card(card: AgentCard) -> AgentCard:
    """`read_card` drops some patterns. Both cards must pass through it, or those would be reported as changes."""
    return parse_card(card.to_dict(), f"The card of {card.name}")


def _compare_cards(old: AgentCard, new: AgentCard) -> Iterator[Finding]:
    tools = {tool.skill: tool for tool in extract_tools(new)}
    old_credentials, new_credentials = _get_credentials_by_skill(old), _get_credentials_by_skill(new)
    for before in extract_tools(old):
        if (after := tools.get(before.skill)) is None:
            yield create_finding("skill-removed", before, "The skill was removed.")
            continue
        yield from _compare_policies(before, after)
        yield from _compare_tool_schemas(before, after)
        for provided in old_credentials[before.skill]:
            if missing := min((required - provided for required in new_credentials[before.skill]), key=len):
                yield create_finding("scope-added", after, f"Callers now need {' and '.join(sorted(missing))}.")
                break


def _compare_policies(old: Tool, new: Tool) -> Iterator[Finding]:
    if old.effect == "pure" != new.effect:
        message = f"`effect` changed from pure to {new.effect}, so pure skills cannot call it and `choose` excludes it."
        yield create_finding("effect-added", new, message)
    if _APPROVAL_LEVELS[new.approval] > _APPROVAL_LEVELS[old.approval]:
        calls = "Every call now requires" if new.approval == "always" else "Some calls now require"
        yield create_finding("gate-added", new, f"{calls} approval.")


def _compare_tool_schemas(old: Tool, new: Tool) -> Iterator[Finding]:
    changes = []
    if old.input_schema != new.input_schema:
        changes += compare_schemas(
            make_portable(old.input_schema).schema, make_portable(new.input_schema).schema, is_result=False
        )
    before, after = _get_result_schema(old), _get_result_schema(new)
    if before and after is None:
        yield create_finding("result-removed", new, "The skill no longer declares an output schema.")
    elif before and after is not None and before != after:
        changes += compare_schemas(before, after, is_result=True)
    yield from (create_finding(change.code, new, change.message, change.path) for change in changes)


def _get_result_schema(tool: Tool) -> Json | None:
    """Return the schema of the complete result, or None if the skill declares no result."""
    if tool.output_schema is None or tool.output_schema.get("type") == "null":
        return None
    return build_result_schema(tool.output_schema, streams=tool.streams)


def _get_credentials_by_skill(card: AgentCard) -> dict[str, list[Credentials]]:
    """Return each skill's alternative credential sets. Each satisfies both the card's requirements and the skill's."""
    card_alternatives = _list_credential_alternatives(card.security_requirements)
    return {
        skill.id: [
            card_credentials | skill_credentials
            for card_credentials, skill_credentials in product(
                card_alternatives, _list_credential_alternatives(skill.security_requirements)
            )
        ]
        for skill in card.skills
    }


def _list_credential_alternatives(requirements: list[Json] | None) -> list[Credentials]:
    return list(
        dict.fromkeys(
            frozenset(_describe_credentials(requirement.get("schemes"))) for requirement in requirements or [{}]
        )
    )


def _describe_credentials(schemes: object) -> Iterator[str]:
    for scheme, scopes in schemes.items() if isinstance(schemes, dict) else ():
        yield f"`{scheme}` credentials"
        scope_names = scopes.get("list") if isinstance(scopes, dict) else scopes
        yield from (f"the scope `{scope}`" for scope in (scope_names if isinstance(scope_names, list) else ()))
