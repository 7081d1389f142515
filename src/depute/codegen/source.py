"""Writes text and JSON data as Python literals. Apart from `names`, nothing else puts a card's text into a module."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any

LINE_LENGTH = 120
INDENT = "    "


def _escape_unprintable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_literal(value: Any) -> str:
    """Return the Python literal for the JSON data `value`."""
    if isinstance(value, str):
        return '"' + _escape_unprintable(value.replace("\\", "\\\\").replace('"', '\\"')) + '"'
    if isinstance(value, list):
        return f"[{', '.join(map(format_literal, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{format_literal(key)}: {format_literal(item)}' for key, item in value.items())}}}"
    return repr(value)


def wrap_text(text: str, width: int, indent: str = "", continuation_indent: str = "") -> list[str]:
    """Return `text` as one paragraph, in lines of at most `width` characters unless a word is longer."""
    text = " ".join(text.split())
    if len(indent + text) <= width:
        return [indent + text]
    return textwrap.wrap(
        text,
        width,
        initial_indent=indent,
        subsequent_indent=continuation_indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def format_docstring(text: str, indent: str, extra_lines: Sequence[str] = ()) -> list[str]:
    """Return the lines of a docstring with `text` and then `extra_lines`, or no lines if both are empty."""
    width = LINE_LENGTH - len(indent) - len('""""""')
    lines = [wrapped for line in text.strip().splitlines() for wrapped in wrap_text(line, width)]
    lines += ["", *extra_lines] if lines and extra_lines else extra_lines
    if not lines:
        return []
    lines = [_escape_docstring_line(line) for line in lines]
    lines[0] = f'"""{lines[0]}'
    lines = [f'{lines[0]}"""'] if len(lines) == 1 else [*lines, '"""']
    return [line and indent + line for line in lines]


def _escape_docstring_line(line: str) -> str:
    line = re.sub(r'"(?=""|"?$)', r'\\"', line.replace("\\", "\\\\"))
    return _escape_unprintable(re.sub(r">(?=>>)", "> ", line))  # doctest would execute a line that begins with >>>


def format_call(opening: str, items: Sequence[str], closing: str, indent: str) -> list[str]:
    """Return `items` between `opening` and `closing`, on one line if they fit and otherwise on one line each."""
    line = f"{indent}{opening}{', '.join(items)}{closing}"
    if len(line) <= LINE_LENGTH:
        return [line]
    return [indent + opening, *(f"{indent}{INDENT}{item}," for item in items), indent + closing]
