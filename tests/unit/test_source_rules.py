"""The product does not depend on frames, bytecode or the order of event loop iterations."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text()
    for directory in ("src", "broker")
    for path in (ROOT / directory).rglob("*.py")
}


@pytest.mark.parametrize(
    ("pattern", "expected_files"),
    [
        (r"\b((cr|gi|ag|tb)_frame|(cr|ag)_await|f_(back|locals|globals|code))\b", []),
        (r"\bco_(code|names|consts)\b", []),
        (r"task\._callbacks|\._fut_waiter", []),
        (r"vars\(self\)|self\.__dict__", []),
        (r"sleep\(0\)", ["src/depute/concurrency.py"]),
    ],
)
def test_construct_appears_only_in_the_expected_files(pattern, expected_files):
    assert [name for name, source in SOURCES.items() if re.search(pattern, source)] == expected_files
