"""Runs all lint checks."""

from collections.abc import Iterable, Iterator

from depute.lint.compatibility import find_breaking_changes
from depute.lint.descriptions import check_description, check_names
from depute.lint.effects import check_effects
from depute.lint.findings import Finding, build_ignore_filter, create_finding
from depute.lint.providers import check_export, check_tool_count
from depute.lint.schemas import check_schemas
from depute.lint.similarity import check_similarity
from depute.protocol.base import Json
from depute.protocol.card import AgentCard
from depute.protocol.card_reader import parse_card
from depute.protocol.tools import Tool, extract_tools


def lint(
    cards: Iterable[Json | AgentCard], *, against: Iterable[Json | AgentCard] = (), ignore: Iterable[str] = ()
) -> list[Finding]:
    """Check `cards`, and return the findings sorted by agent and skill.

    Args:
        cards: The cards of agents that are deployed together, as models or parsed JSON.
        against: Earlier versions of the cards. Changes that would break their callers are also reported.
        ignore: Codes to suppress, each as `CODE` or `CODE:AGENT.SKILL`.

    Raises:
        UnknownCode: `ignore` names a code that does not exist.
        DeputeError: A card is invalid.
    """
    is_ignored = build_ignore_filter(ignore)
    current_cards = _parse_cards(cards)
    findings = [*_check_cards(current_cards), *find_breaking_changes(_parse_cards(against), current_cards)]
    reported = [finding for finding in findings if not is_ignored(finding)]
    return sorted(reported, key=lambda finding: (finding.agent or "", finding.skill or ""))


def _parse_cards(cards: Iterable[Json | AgentCard]) -> list[AgentCard]:
    return [card if isinstance(card, AgentCard) else parse_card(card) for card in cards]


def _check_cards(cards: list[AgentCard]) -> Iterator[Finding]:
    tools_by_agent: dict[str, list[Tool]] = {}
    for card in cards:
        if card.name in tools_by_agent:
            yield create_finding("duplicate-agent", card.name, "Two agents have this name. Only the first was checked.")
            continue
        tools = tools_by_agent[card.name] = extract_tools(card)
        yield from check_names(tools)
        yield from check_effects(card, tools)
        yield from check_schemas(card, tools)
    all_tools = [tool for tools in tools_by_agent.values() for tool in tools]
    for tool in all_tools:
        yield from check_description(tool)
        yield from check_export(tool)
    yield from check_tool_count(all_tools)
    yield from check_similarity(all_tools)
