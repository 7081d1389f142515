"""Terminal output. Text from cards and tasks is untrusted: markup is not parsed, and control characters are escaped."""

import json
import re
import sys
from functools import cache
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

# C0 and C1 controls except tab and line endings, bidirectional controls, and lone surrogates.
_UNSAFE = re.compile(r"(?!\r\n)[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """Replace the control characters in `text` with JSON escapes, so that a JSON document keeps its value."""
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def collapse_whitespace(text: str) -> str:
    """Return `text` on one line, with each run of whitespace replaced by one space."""
    return " ".join(text.split())


def format_count(count: int, noun: str) -> str:
    """Return `count` and the singular or plural of `noun`, such as `1,200 tasks`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_json(value: Any, *, indent: int | None = 2) -> str:
    """Return `value` as JSON that is safe to print on a terminal."""
    return escape_controls(json.dumps(value, indent=indent, ensure_ascii=False))


def print_message(message: str = "", *, style: str | None = None, end: str = "\n") -> None:
    """Print `message` on stderr in the color `style`. It is not wrapped, so that a command in it can be copied."""
    typer.secho(escape_controls(message) + end, err=True, fg=style, nl=False)


def build_text(*spans: str | tuple[str, str]) -> Text:
    """Return escaped Rich text for a table or a tree. A span is a string, or a string and its style."""
    from rich.text import Text

    styled_spans = ((span, "") if isinstance(span, str) else span for span in spans)
    return Text.assemble(*((escape_controls(text), style) for text, style in styled_spans))


@cache
def get_console() -> Console:
    """Return the Rich console for stdout. Rich is imported lazily, since most commands do not use it."""
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False)


def print_table(table: Table) -> None:
    """Print `table` in full, even if it is wider than the terminal, because a truncated id could not be copied."""
    console = get_console()
    table.width = console.measure(table, options=console.options.update(width=10_000)).maximum
    console.print(table, crop=False)


def is_interactive() -> bool:
    """Return whether stdin and stderr are terminals, so that the command can prompt."""
    return bool(sys.stdin) and sys.stdin.isatty() and sys.stderr.isatty()
