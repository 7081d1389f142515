"""Splits text into search terms, so that SQLite, PostgreSQL and an agent's scan all find the same tasks.

A term contains only letters, digits, emoji and the markers below. No user's text reaches a query language.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

# `normalize_text` replaces both markers with a space, so user text cannot contain them.
_ID_MARKER = "§"
_DECIMAL_POINT = "·"
_MAX_TERM_LENGTH = 64
_MIN_PREFIX_LENGTH = 3

# Scripts that do not separate words: Thai, Lao, Myanmar, Khmer, kana and Han. Emoji are treated alike.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2600-\u27bf\u3005\u3040-\u30ff\u3400-\u9fff\U0001f000-\U0003ffff"
_TOKEN = re.compile(
    rf"([{_UNSPACED}]+)|(?<![0-9]\.)([0-9]+)\.([0-9]+)(?![0-9a-z]|\.[0-9])|([^\x00-/:-`{{-\x7f{_UNSPACED}]+)"
)
_NON_ASCII_CHARACTER = re.compile(r"[^\x00-\x7f]")
_GROUPED_NUMBER = re.compile(r"(?<![0-9,])[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])")
_ID_PREFIX = re.compile(r"[0-9a-f]{6,32}")
_DIGIT_RUN = re.compile(r"[0-9]{3,}")
_MAX_CODE_LENGTH = 20
"""The digits in a word up to this length, such as INV2041, are a term of their own."""


class Term(NamedTuple):
    """Matches a task that has the term `text` or, with `is_prefix`, one that begins with it."""

    text: str
    is_prefix: bool = False


type TermQuery = list[list[Term]]
"""A task matches if it matches at least one term of each list."""


def normalize_text(text: str) -> str:
    """Remove differences of case, accents and width from `text`, and replace non-ASCII punctuation with spaces."""
    if text.isascii():
        return text.lower()
    decomposed = unicodedata.normalize("NFKD", text).casefold()
    return _NON_ASCII_CHARACTER.sub(lambda match: _normalize_character(match[0]), decomposed)


@lru_cache(maxsize=16384)
def _normalize_character(character: str) -> str:
    if unicodedata.combining(character) or "\ufe00" <= character <= "\ufe0f":
        return ""
    if character.isdecimal():
        return str(unicodedata.decimal(character))
    category = unicodedata.category(character)
    is_emoji = category == "So" and re.match(f"[{_UNSPACED}]", character)
    return character if category[0] in "LMN" or is_emoji else " "


def _iter_tokens(text: str) -> Iterator[tuple[str, str]]:
    """Yield a run of an unspaced script or else a word, as a pair of which the other element is empty."""
    normalized = _GROUPED_NUMBER.sub(lambda match: match[0].replace(",", ""), normalize_text(text))
    for run, whole, fraction, word in _TOKEN.findall(normalized):
        if whole:  # 12.50 equals 12.5, and 12.0 equals 12
            word = f"{whole}{_DECIMAL_POINT}{fraction}".rstrip("0").rstrip(_DECIMAL_POINT)
        yield run, word[:_MAX_TERM_LENGTH]


def _list_bigrams(run: str) -> list[str]:
    return [run[index : index + 2] for index in range(len(run) - 1)]


def extract_terms(task_id: str, *texts: str | None) -> set[str]:
    """Return the terms by which the task `task_id` with `texts` is found."""
    agent, _, id_hash = task_id.rpartition(".")
    terms = {_ID_MARKER + id_hash} if _ID_PREFIX.fullmatch(id_hash) else set()
    for run, word in _iter_tokens(" ".join([agent if terms else task_id, *filter(None, texts)])):
        if run:
            terms.update(run, _list_bigrams(run))
        elif word.isalpha() or word.isdigit() or len(word) > _MAX_CODE_LENGTH:
            terms.add(word)
        else:
            whole, point, _ = word.partition(_DECIMAL_POINT)
            terms.update([word, whole] if point else [word, *_DIGIT_RUN.findall(word)])
    return terms


def parse_search_text(text: str) -> TermQuery:
    """Return the query for `text`. A number must match exactly, and a word may be the beginning of a longer one."""
    query: TermQuery = []
    for run, word in dict.fromkeys(_iter_tokens(text)):
        if run:
            query += ([Term(gram)] for gram in _list_bigrams(run) or [run])
        else:
            is_number = word.replace(_DECIMAL_POINT, "").isdigit()
            query.append([Term(word, is_prefix=not is_number and len(word) >= _MIN_PREFIX_LENGTH)])
            if _ID_PREFIX.fullmatch(word):
                query[-1].append(Term(_ID_MARKER + word, is_prefix=True))
    # Text without a term, such as "***", matches nothing. No task has the bare marker.
    return query or ([[Term(_ID_MARKER)]] if text.strip() else [])


def matches_terms(query: TermQuery, terms: set[str]) -> bool:
    """Return whether a task with `terms` matches `query`."""
    return all(
        any(
            text in terms or (is_prefix and any(term.startswith(text) for term in terms))
            for text, is_prefix in alternatives
        )
        for alternatives in query
    )


class DocumentPrefilter:
    """Rules out stored JSON that cannot match the search `text`, at a fraction of the cost of decoding it."""

    def __init__(self, text: str) -> None:
        words = (terms[0].text for terms in parse_search_text(text))
        self._substrings = [word.partition(_DECIMAL_POINT)[0] for word in words if word != _ID_MARKER]

    def may_match(self, document: bytes) -> bool:
        """Return False only if no string or number in `document` has the terms of the search text."""
        if not self._substrings:
            return True
        text = normalize_text(document.decode(errors="replace")).replace(",", "")
        return all(substring in text for substring in self._substrings)
