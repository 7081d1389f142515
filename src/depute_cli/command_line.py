"""Splits a command line into arguments, keeping the backslashes of Windows paths."""

import os
import re
import shlex
from pathlib import Path

_POSIX_WORD = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\\.|[^ \t\r\n"'\\])+""", re.DOTALL)
_WINDOWS_QUOTED = re.compile(r""" "([^"]*)" | (?<![^\s="])'([^']*)' """, re.VERBOSE)
"""A single quote inside a word is an apostrophe, which Windows paths may contain."""
_WINDOWS_WORD = re.compile(rf"""(?:{_WINDOWS_QUOTED.pattern} | (?<=[^\s="])' | [^\s"'])+""", re.VERBOSE)
_WINDOWS_PATH = re.compile(r"""(?:[\w-]+=)?"?(?:[A-Za-z]:\\(?!\\)|\\\\[\w.?$-]+\\(?!\\)|\.\.?\\\w)""")
"""The start of a drive, UNC or dot-relative path whose backslashes are not escaped, alone or as an option's value."""


def split_command_line(command_line: str, *, is_windows: bool = os.name == "nt") -> list[str]:
    """Return the program and the arguments in `command_line`. The path of an existing file needs no quotes.

    POSIX quoting rules apply, except that a backslash is literal in a Windows path, and everywhere if `is_windows`.

    Raises:
        ValueError: A quote is not closed, or the last character is an escape. The message omits `command_line`.
    """
    if Path(command_line).is_file():
        return [command_line]
    arguments: list[str] = []
    remainder = command_line
    while remainder := remainder.lstrip():
        is_literal = is_windows or _WINDOWS_PATH.match(remainder)
        match = (_WINDOWS_WORD if is_literal else _POSIX_WORD).match(remainder)
        if match is None or remainder[match.end() : match.end() + 1].strip():
            raise ValueError(f"word {len(arguments) + 1} has an unclosed quote or ends with a backslash")
        arguments += [_WINDOWS_QUOTED.sub(r"\1\2", match[0])] if is_literal else shlex.split(match[0])
        remainder = remainder[match.end() :]
    return arguments
