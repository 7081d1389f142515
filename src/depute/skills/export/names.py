"""Tool names that every provider accepts."""

import logging
import re
from collections.abc import Iterable

from depute.protocol.base import compute_digest
from depute.protocol.tools import TOOL_NAME_PATTERN, Tool

logger = logging.getLogger(__name__)


def tool_names(tools: Iterable[Tool]) -> dict[str, Tool]:
    """Return `tools` in order, keyed by their exported names. A tool's name does not depend on the other tools."""
    tools_by_name: dict[str, Tool] = {}
    for tool in tools:
        if tools_by_name.setdefault(_build_export_name(tool), tool) != tool:
            logger.warning("Two skills are named %r. Only the first is exported.", tool.name)
    return tools_by_name


def _build_export_name(tool: Tool) -> str:
    simple_name = f"{tool.agent}__{tool.skill}"
    if re.fullmatch(TOOL_NAME_PATTERN, simple_name) and simple_name.partition("__")[0] == tool.agent:
        return simple_name
    # This form never contains a double underscore, so it cannot collide with another tool's simple name.
    words = "_".join(re.findall(r"[A-Za-z0-9]+", f"{tool.agent[:20]} {tool.skill}"))
    prefix = words if words[:1].isalpha() else f"tool_{words}"
    return f"{prefix[:51]}-{compute_digest([tool.agent, tool.skill])[:12]}"
