"""Finds skills that the chooser would confuse with each other.

Ranking is lexical only, so findings do not depend on a model. Only the order is used, since scores are uncalibrated.
"""

from collections.abc import Iterator
from textwrap import shorten

from depute.lint.descriptions import get_positive_description, split_words
from depute.lint.findings import Finding, create_finding
from depute.protocol.tools import Tool
from depute.ranking.chooser import Chooser

_MIN_JACCARD_SIMILARITY = 0.6
"""The word overlap required of two confusable descriptions, since a short one can be outranked by chance."""
_MAX_QUERY_CHARACTERS = 2000
_MAX_EXAMPLES = 10


def check_similarity(tools: list[Tool]) -> Iterator[Finding]:
    """Yield the `confusable` and `misrouted-example` findings for `tools`."""
    # Copies of one skill on several agents provide failover, so they are not reported.
    unique_tools = {(tool.skill, *split_words(tool.description)): tool for tool in reversed(tools)}
    tool_by_name = {(tool.agent, tool.skill): tool for tool in reversed(unique_tools.values())}
    if len(tool_by_name) < 2:
        return
    chooser = Chooser(tool_by_name.values(), embeddings="off")

    def find_higher_ranked_tool(tool: Tool, query: str) -> Tool | None:
        [first] = chooser.rank(query[:_MAX_QUERY_CHARACTERS], limit=1)
        chosen = tool_by_name[first.agent, first.skill]
        return chosen if first.fits and chosen is not tool else None

    for tool in tool_by_name.values():
        if (other_tool := find_higher_ranked_tool(tool, get_positive_description(tool))) and _has_similar_description(
            tool, other_tool
        ):
            yield create_finding(
                "confusable", tool, f"For this skill's own description, the chooser picks {other_tool.name}."
            )
            continue
        for example in tool.examples[:_MAX_EXAMPLES]:
            if other_tool := find_higher_ranked_tool(tool, example):
                excerpt = shorten(example, 80, placeholder="...")
                yield create_finding(
                    "misrouted-example", tool, f'For its example "{excerpt}", the chooser picks {other_tool.name}.'
                )


def _has_similar_description(first_tool: Tool, second_tool: Tool) -> bool:
    first, second = (set(split_words(get_positive_description(tool))) for tool in (first_tool, second_tool))
    return len(first & second) >= _MIN_JACCARD_SIMILARITY * len(first | second)
