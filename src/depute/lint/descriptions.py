"""Checks skill ids and descriptions."""

import re
from collections.abc import Iterator

from depute.lint.findings import Finding, create_finding
from depute.protocol.tools import TOOL_NAME_PATTERN, Tool

_GENERATED_ID = re.compile(
    r"\A(?:skill|tool|function)?[_-]?\d+\Z | [0-9a-f]{8}-[0-9a-f]{4}- | (?=[a-f]{0,15}\d)[0-9a-f]{16}",
    re.IGNORECASE | re.VERBOSE,
)
_USAGE_GUIDANCE = re.compile(
    r"""(?: ^ | \b(?:and|only|always|should|can|please)\s ) (?:use|call|invoke)\b
      | \b(?:use|call|invoke)\s(?:this|it|me|when|if)\b
      | \b(?:used|useful|helpful|ideal|best|suitable|intended|designed|meant)\s(?:when|if|for|to)\b
      | \b(?:when|whenever|if)\s(?:asked|you|the\suser|a\suser|users?|someone)\b
      | ^(?:when|whenever)\b""",
    re.IGNORECASE | re.VERBOSE,
)
_NEGATIVE_GUIDANCE = re.compile(
    r"""\b(?: (?:do\snot|don['\u2019]t|never|avoid)\s(?:use|call|invoke|using|calling)
            | not\s(?:to\s)?be\s(?:used|called)
            | not\s(?:meant\s|intended\s|suitable\s)?for
            | (?:use|call)\s(?:\S+\s){0,4}instead
            | only\s(?:use|call|when|for|if)
            | (?:use|call)\s(?:this\s|it\s)?only
            | does\snot | doesn['\u2019]t | cannot )\b""",
    re.IGNORECASE | re.VERBOSE,
)
# The two patterns above match only English.
_COMMON_ENGLISH_WORDS = frozenset(
    {"the", "to", "of", "and", "for", "with", "from", "by", "is", "this", "that", "or", "it", "a"}
)
_MIN_WORD_COUNT = 3


def split_words(text: str) -> list[str]:
    """Return the case-folded words of `text`, splitting `snake_case` and `camelCase` identifiers."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", " ", text).casefold())


def get_positive_description(tool: Tool) -> str:
    """Return the description of `tool` without the sentences that say when not to use it."""
    return " ".join(
        sentence for sentence in _split_sentences(tool.description) if not _NEGATIVE_GUIDANCE.search(sentence)
    )


def check_names(tools: list[Tool]) -> Iterator[Finding]:
    """Yield the `unstable-name` and `bad-name` findings. `tools` are the skills of one card, in card order."""
    ids = {tool.skill for tool in tools}
    for position, tool in enumerate(tools, 1):
        base, _, suffix = tool.skill.rpartition("-")
        if suffix == str(position) and base in ids:  # the card reader adds this suffix to a duplicate id
            yield create_finding(
                "unstable-name", tool, f"The id duplicates `{base}`, so its suffix depends on the skill order."
            )
        elif _GENERATED_ID.search(tool.skill):
            yield create_finding(
                "unstable-name", tool, "The id looks generated, so it is not descriptive and may change."
            )
        elif not re.fullmatch(TOOL_NAME_PATTERN, tool.skill):
            yield create_finding("bad-name", tool, "Some providers reject this id as a tool name.")


def check_description(tool: Tool) -> Iterator[Finding]:
    """Yield the `thin-description`, `no-when-to-use` and `no-when-not` findings for `tool`."""
    words = split_words(tool.description)
    is_short = len(words) < _MIN_WORD_COUNT and tool.description.isascii()  # some scripts have no spaces
    if is_short or set(words) <= set(split_words(f"{tool.skill} {tool.title}")):
        yield create_finding("thin-description", tool, "The description says little or nothing beyond the name.")
    elif tool.description.isascii() or len(_COMMON_ENGLISH_WORDS.intersection(words)) > 1:
        sentences = _split_sentences(tool.description)
        if not any(map(_USAGE_GUIDANCE.search, sentences)):
            yield create_finding("no-when-to-use", tool, "The description does not say when to use it.")
        if not any(map(_NEGATIVE_GUIDANCE.search, sentences)):
            yield create_finding("no-when-not", tool, "The description does not say when not to use it.")


def _split_sentences(text: str) -> list[str]:
    return re.split(r"(?<=[.!?;]) ", " ".join(text.split()))
