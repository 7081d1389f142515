"""Renders an agent card as a table of tools."""

from collections.abc import Iterator

from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from depute.protocol.directory import DirectoryEntry
from depute.protocol.tools import Tool, extract_tools
from depute_cli.schema import MAX_DISPLAY_DEPTH, SchemaView, format_type
from depute_cli.terminal import build_text, collapse_whitespace, format_json, get_console

_APPROVAL_LABELS = {"always": "needs approval", "depends": "may need approval", "never": "no approval", None: ""}


def print_card(entry: DirectoryEntry) -> None:
    """Print the agent's name and each skill's effect, description, parameters and result type."""
    console, card = get_console(), entry.card
    name, state = collapse_whitespace(entry.name), "" if entry.up else " (down)"
    console.print(build_text((name, "bold"), (state, "red"), "  ", collapse_whitespace(card.description), "\n"))
    for tool in extract_tools(card, entry.name):
        console.print(build_text("  ", (collapse_whitespace(tool.name), "bold cyan"), "  ", format_effect(tool)))
        console.print(Padding(build_text(collapse_whitespace(tool.description)), (0, 0, 0, 4), expand=False))
        if tool.approval_policy:
            policy = build_text(("approval  ", "yellow"), collapse_whitespace(tool.approval_policy.describe()))
            console.print(Padding(policy, (0, 0, 0, 4), expand=False))
        table = Table.grid(padding=(0, 2))
        for _ in range(3):
            # Without `min_width`, an empty column takes one character from the adjacent column.
            table.add_column(overflow="fold", min_width=1)
        for row in _iter_field_rows(SchemaView(tool.input_schema), 0):
            table.add_row(*row)
        if tool.output_schema is not None:
            result_schema, verb = SchemaView(tool.output_schema), "streams" if tool.streams else "returns"
            table.add_row(build_text((verb, "green")), build_text(format_type(result_schema)))
            for row in _iter_field_rows(result_schema, 1):
                table.add_row(*row)
        console.print(Padding(table, (0, 0, 0, 4), expand=False))
        console.print()


def format_effect(tool: Tool) -> tuple[str, str]:
    """Return the label for the tool's effect and approval requirement, and the label's style."""
    if tool.effect == "pure":
        return "pure", "green"
    return ", ".join(filter(None, [tool.effect, _APPROVAL_LABELS[tool.approval]])), "yellow"


def _iter_field_rows(
    schema: SchemaView, depth: int, ancestor_ids: frozenset[int] = frozenset()
) -> Iterator[tuple[Text, Text, Text]]:
    schema = schema.get_item() if "array" in schema.types else schema
    model_ids = {id(properties) for properties in schema.get_keyword_values("properties")}
    if schema.is_file or depth > MAX_DISPLAY_DEPTH or model_ids & ancestor_ids:  # a model can be recursive
        return
    for name in schema.field_names:
        field = schema.get_field(name)
        defaults = [
            f"Default: {format_json(value, indent=None)}."
            for value in field.get_keyword_values("default")
            if value is not None
        ]
        descriptions = field.get_keyword_values("description", str)
        optional_marker = "" if name in schema.required_names else "?"
        yield (
            build_text("  " * depth, collapse_whitespace(name), (optional_marker, "dim")),
            build_text(format_type(field)),
            build_text((collapse_whitespace(" ".join(descriptions[:1] + defaults[:1])), "dim")),
        )
        yield from _iter_field_rows(field, depth + 1, ancestor_ids | model_ids)
