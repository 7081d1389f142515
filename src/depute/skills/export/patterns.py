"""Decides which regular expressions a provider accepts in a tool's schema. One that it rejects fails the request."""

import re
import string
import warnings
from dataclasses import dataclass

LOOKAROUND = re.compile(r"\(\?<?[=!]|\\[1-9k]")
"""Matches lookaround and backreferences, which the providers' regex engines do not support."""

MAX_REPETITIONS = 1000
"""llama.cpp expands each repetition to a grammar rule, and rejects 2,000 rules in one group."""

_MAX_PATTERN_LENGTH = 400
_MAX_GROUP_DEPTH = 16
_TOKEN = re.compile(
    r"(?P<open>\((?:\?:)?)|(?P<close>\))|(?P<bar>\|)|(?P<set>\[\^?(?:[^\\\[\]]|\\.)+\])"
    r"|(?P<quantifier>[*+?]|\{(?P<min>[0-9]{1,4})(?P<comma>,)?(?P<max>[0-9]{1,4})?\})\??|(?P<character>\\?.)",
    re.DOTALL,
)
_SET_ITEM = re.compile(r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\?.", re.DOTALL)
_METACHARACTERS = frozenset("^$.[](){}|*+?")
_ESCAPABLE_CHARACTERS = frozenset(string.punctuation + " ") - set('"\\')
"""A grammar matches JSON text, in which a quote or a backslash is not one character."""


def is_openai_pattern(pattern: str) -> bool:
    """Whether OpenAI accepts `pattern`. It compiles patterns with Python's `re`, which has no `\\p{L}`."""
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            re.compile(pattern)
    except re.PatternError, OverflowError, RecursionError:
        return False
    return not LOOKAROUND.search(pattern)


class _UnsupportedSyntax(Exception):
    pass


@dataclass(slots=True)
class _Group:
    """The parser's state in one pair of parentheses."""

    has_empty_alternative: bool = False
    required_term_count: int = 0
    """The terms of the current alternative that cannot match the empty string."""

    @property
    def is_nullable(self) -> bool:
        return self.has_empty_alternative or not self.required_term_count


def to_grammar_pattern(pattern: str) -> str | None:
    """Return an equivalent pattern that OpenAI accepts and llama.cpp converts correctly to a grammar, or None."""
    is_anchored = pattern.startswith("^") and pattern.endswith("$")
    if not (is_anchored and 2 < len(pattern) <= _MAX_PATTERN_LENGTH and is_openai_pattern(pattern)):
        return None
    try:
        return f"^{_convert_body(pattern[1:-1])}$"
    except _UnsupportedSyntax:
        return None


def _convert_body(body: str) -> str:
    output: list[str] = []
    groups = [_Group()]
    is_term_nullable: bool | None = None  # None if no quantifier may follow
    repetition_count = 0
    for token in _TOKEN.finditer(body):
        text = token[0]
        if token["open"] and len(groups) <= _MAX_GROUP_DEPTH:
            groups.append(_Group())
            is_term_nullable = None
        elif token["bar"] and len(groups) > 1:  # outside a group, each anchor applies to only one alternative
            groups[-1] = _Group(has_empty_alternative=groups[-1].is_nullable)
            is_term_nullable = None
        elif token["close"] and len(groups) > 1:
            is_term_nullable = groups.pop().is_nullable
            groups[-1].required_term_count += not is_term_nullable
        elif token["set"] or token["character"]:
            text = _convert_set(text) if token["set"] else _convert_character(text)
            groups[-1].required_term_count += 1
            is_term_nullable = False
        elif text := token["quantifier"] or "":  # between anchors, a lazy quantifier matches the same strings
            # The repetition of a nullable term is left recursion in a grammar.
            if is_term_nullable is None or (is_term_nullable and text != "?") or text in ("{0}", "{0,0}"):
                raise _UnsupportedSyntax
            min_count = int(token["min"] or text == "+")
            repetition_count += int(token["max"] or min_count)
            groups[-1].required_term_count -= not (min_count or is_term_nullable)
            # llama.cpp would repeat all the literal text before an escape, or the last byte of a UTF-8 sequence.
            if output[-1].startswith("\\") or (len(output[-1]) == 1 and not output[-1].isascii()):
                output[-1] = f"({output[-1]})"
            is_term_nullable = None
        else:
            raise _UnsupportedSyntax
        output.append(text)
    if repetition_count > MAX_REPETITIONS:
        raise _UnsupportedSyntax
    return "".join(output)


def _convert_character(text: str) -> str:
    """`\\w` and `\\s` are not expanded, since agents differ on whether they match non-ASCII characters."""
    if text == r"\d":
        return "[0-9]"
    if text.startswith("\\") and text[-1] in _ESCAPABLE_CHARACTERS:
        return text if text[-1] in _METACHARACTERS else text[-1]
    if text == "." or (len(text) == 1 and text.isprintable() and text not in _METACHARACTERS | set('"\\')):
        return text
    raise _UnsupportedSyntax


def _convert_set(text: str) -> str:
    prefix = "[^" if text.startswith("[^") else "["
    items = _SET_ITEM.findall(text[len(prefix) : -1])
    if not items or re.search(r"--|&&|~~", text):  # set operators in some regex engines
        raise _UnsupportedSyntax

    def convert_item(item: str) -> str:
        if item == r"\d":
            return "0-9"
        if len(item) > 2 or (len(item) == 1 and item.isprintable() and item != '"'):
            return item
        if item[-1] in _ESCAPABLE_CHARACTERS:  # a grammar has only a few of the escapes
            return rf"\x{ord(item[-1]):02X}" if item[-1] in "-^[]&~|" else item[-1]
        if prefix == "[^" and item in ('"', r"\"", r"\\", r"\n", r"\r", r"\t"):
            return item
        raise _UnsupportedSyntax

    return f"{prefix}{''.join(map(convert_item, items))}]"
