"""Checks that each skill's effect is declared and consistent with its name and its waits."""

from collections.abc import Iterator

from depute.lint.descriptions import split_words
from depute.lint.findings import Finding, create_finding
from depute.protocol.card import AgentCard
from depute.protocol.delegation import DELEGATION_URI, SkillMetadata
from depute.protocol.tools import Tool

# Verbs such as add, create, remove and set are excluded: `add_days` and `remove_duplicates` are pure.
_MUTATING_VERBS = frozenset(
    {"delete", "destroy", "erase", "purge", "wipe", "revoke", "terminate", "uninstall", "unsubscribe"}
    | {"send", "submit", "publish", "deploy", "save", "cancel", "approve", "buy", "sell", "withdraw"}
)
_VERB_OR_NOUN_WORDS = frozenset({"pay", "refund", "transfer", "charge", "purchase", "book", "reserve", "upload"})
_READ_ONLY_WORDS = frozenset(
    {"get", "list", "find", "search", "lookup", "read", "show", "check", "is", "can", "has", "should", "to"}
    | {"preview", "estimate", "calculate", "quote", "simulate", "validate", "dry", "recommend", "recommendations"}
)
_ATTRIBUTE_NOUNS = frozenset(
    {"status", "history", "details", "info", "summary", "count", "total", "rate", "rates", "fee", "fees", "price"}
    | {"policy", "limit", "options", "date", "period", "reviews", "title", "author", "tool"}
)


def check_effects(card: AgentCard, tools: list[Tool]) -> Iterator[Finding]:
    """Yield the `no-effect`, `misleading-effect` and `not-durable` findings for the `tools` of `card`."""
    entries = (card.get_extension_params(DELEGATION_URI) or {}).get("skills") or []
    metadata_by_skill = {metadata.skill_id: metadata for metadata in map(SkillMetadata.model_validate, entries)}
    if not metadata_by_skill:
        yield create_finding("no-effect", card.name, "No skill declares `effect`, so all default to consequential.")
        return
    for tool in tools:
        metadata = metadata_by_skill.get(tool.skill)
        if metadata is None or metadata.is_effect_assumed:
            yield create_finding(
                "no-effect", tool, "The skill does not declare `effect`, so it defaults to consequential."
            )
        if tool.effect == "pure" and (verb := _find_mutating_verb(tool.skill)):
            message = f"The skill is pure, so it never requires approval, but its name contains the verb `{verb}`."
            yield create_finding("misleading-effect", tool, message)
        if tool.effect == "consequential" and metadata and metadata.waits:
            message = 'The skill delegates, sleeps or waits for input, so a restart would fail it as "outcome unknown".'
            yield create_finding("not-durable", tool, message)


def _find_mutating_verb(name: str) -> str | None:
    words = split_words(name)
    if not words or not _READ_ONLY_WORDS.isdisjoint(words[:1] + words[-2:]):
        return None
    if (
        words[0] in _MUTATING_VERBS
        or words[0] == "update"
        or (words[0] in _VERB_OR_NOUN_WORDS and words[-1] not in _ATTRIBUTE_NOUNS)
    ):
        return words[0]
    return next((word for word in words[1:2] + words[-1:] if word in _MUTATING_VERBS), None)
