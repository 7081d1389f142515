"""Search terms and time bounds."""

from datetime import UTC, date, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic_core import to_json

from depute.search.terms import DocumentPrefilter, extract_terms, matches_terms, parse_search_text
from depute.search.times import parse_time_bound

TASK_ID = "claims.0123456789abcdef0123456789abcdef"
NOW = datetime.fromisoformat("2026-03-11 15:00")  # a Wednesday


@pytest.mark.parametrize(
    ("text", "search", "is_match"),
    [
        ("Taxi to Zürich", "ZURICH tax", True),
        ("Taxi to Zürich", "taxi bern", False),
        ("東京への出張費", "出張", True),
        ("東京への出張費", "京都", False),
        ("서울에서 회의", "서울", True),
        ("هزینه سفر ۱۲۰", "سفر 120", True),
        ("यात्रा खर्च", "यात्रा", True),
        ("lunch 🍕", "🍕", True),
        ("1250.5", "1,250.50", True),
        ("1250.5", "1250", True),
        ("120.0", "120", True),
        ("1200", "120", False),
        ("5 and 12", "12.5", False),
        ("INV2041", "2041", True),
        ("ada@example.com", "ada@example.com", True),
        ("", TASK_ID, True),
        ("", "01234567", True),
        ("", "012", False),
        ("anything", '"*"', False),
    ],
)
def test_search_text_matches(text, search, is_match):
    assert matches_terms(parse_search_text(search), extract_terms(TASK_ID, text)) is is_match
    assert not is_match or DocumentPrefilter(search).may_match(to_json([TASK_ID, text]))


@given(st.text(min_size=1, max_size=30))
def test_any_text_with_a_term_finds_itself(text):
    terms = extract_terms(TASK_ID, text)
    assert matches_terms(parse_search_text(text), terms) == (terms != extract_terms(TASK_ID) or not text.strip())
    assert DocumentPrefilter(text).may_match(to_json(text))
    assert not any(character in term for term in terms for character in "\"'\\ *:&|!()")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("2h", "2026-03-11 13:00"),
        ("1h30m", "2026-03-11 13:30"),
        ("90 minutes ago", "2026-03-11 13:30"),
        ("an hour ago", "2026-03-11 14:00"),
        (timedelta(minutes=5), "2026-03-11 14:55"),
        ("Yesterday", "2026-03-10 00:00"),
        ("yesterday 5pm", "2026-03-10 17:00"),
        ("monday", "2026-03-09 00:00"),
        ("last wednesday", "2026-03-04 00:00"),
        ("9:05", "2026-03-11 09:05"),
        ("Dec 24", "2025-12-24 00:00"),
        ("5 March 2026", "2026-03-05 00:00"),
        (date(2026, 3, 1), "2026-03-01 00:00"),
        ("2026-03-01 14:30", "2026-03-01 14:30"),
        ("2026-03-01T14:30:15.5Z", "2026-03-01 14:30:15.5+00:00"),
        ("2026-03-01T14:30+02:00", "2026-03-01 12:30+00:00"),
    ],
)
def test_time_bound_is_parsed(value, expected):
    assert parse_time_bound(value, now=NOW) == datetime.fromisoformat(expected).astimezone(UTC)


def test_day_that_ends_a_range_is_included():
    assert parse_time_bound("2026-03-01", is_end=True) == parse_time_bound("2026-03-02")


@pytest.mark.parametrize("value", ["soon", "5", "3/4/2026", "2026-13-01", "25:00", "2 fortnights", "9" * 30 + "d", 5])
def test_ambiguous_or_invalid_time_is_rejected(value):
    with pytest.raises(ValueError, match="is not a time; use a duration"):
        parse_time_bound(value)
