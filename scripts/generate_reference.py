"""Write the Markdown that docs/reference/api.md and docs/reference/commands.md include."""

import re
from pathlib import Path

import typer
from typer.cli import get_docs_for_click

import depute
import depute.testing
from depute_cli.app import app

OUTPUT_DIRECTORY = Path("build/docs")

PUBLIC_NAMES = {
    "depute": depute.__all__,
    "depute.testing": depute.testing.__all__,
    "depute.server": ["mount"],
    "depute.codegen.base": ["TypedClient", "SyncTypedClient", "TypedStarter", "SyncTypedStarter", "OMITTED"],
    "depute.lint": ["lint", "Finding"],
    "depute.telemetry": ["add_task"],
    "depute.protocol.tools": ["Tool"],
    "depute.skills.export": ["export", "tool_names", "arguments_for"],
    "depute.integrations.langchain": ["network_tools", "as_agent"],
    "depute.integrations.pydantic_ai": ["NetworkToolset", "as_agent"],
}

RELATED_TYPES = [
    "depute.skills.skill.SkillOptions",
    "depute.engine.operations.memory.State",
    "depute.engine.operations.memory.Memory",
    "depute.auth.caller.Caller",
    "depute.client.sync.SyncHandle",
    "depute.remote.watchers.base.TaskUpdate",
    "depute.protocol.delegation.Wait",
    "depute.protocol.delegation.Approval",
    "depute.protocol.approvals.ApprovalProgress",
    "depute.protocol.approvals.DecisionRecord",
    "depute.protocol.choices.RecordedChoice",
    "depute.protocol.schedules.ScheduleInfo",
    "depute.protocol.directory.Choice",
]
"""Types that appear in public signatures, but that users do not import."""


def render_api_reference() -> str:
    """Return one mkdocstrings directive per public name, grouped by the module that users import it from."""
    sections = []
    for module, names in PUBLIC_NAMES.items():
        sections += [f"## `{module}`", *(f"::: {module}.{name}" for name in names)]
    sections += ["## Related types", "These types appear in the signatures above. You do not need to import them."]
    sections += [f"::: {path}" for path in RELATED_TYPES]
    return "\n\n".join(sections)


def render_command_reference() -> str:
    """Return the help of every command, without the top-level heading."""
    command = typer.main.get_command(app)
    markdown = get_docs_for_click(obj=command, ctx=typer.Context(command), name="depute")
    # Outside a code span, Markdown would parse the brackets of "[default: 1]" as a link.
    return re.sub(
        r"(`+).*?\1|\[", lambda match: match[0] if match[1] else r"\[", markdown.partition("\n")[2], flags=re.S
    )


if __name__ == "__main__":
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    (OUTPUT_DIRECTORY / "api.md").write_text(render_api_reference(), encoding="utf-8")
    (OUTPUT_DIRECTORY / "commands.md").write_text(render_command_reference(), encoding="utf-8")
