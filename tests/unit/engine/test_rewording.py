"""Which changes to the source count as a rewording, for an entry with its wording and for one in format 1."""

from datetime import UTC, datetime

import pytest

from depute.engine.log.events import JournalEntry
from depute.engine.replay.rewording import QuestionText
from depute.protocol.delegation import Step
from depute.skills.call_sites import _parse_call_sites


def build_question(expressions, **values):
    """Return the first question of a function that asks `expressions`."""
    body = "".join(f"    runtime.ask_caller({expression})\n" for expression in expressions)
    return QuestionText(eval(expressions[0], values), _parse_call_sites(f"def run():\n{body}").questions)


@pytest.mark.parametrize("has_wording", [True, False])
@pytest.mark.parametrize(
    ("old", "new", "old_value", "new_value", "expected"),
    [
        (['"Go on?"'], ['"Continue?"'], None, None, True),
        (['"Which colour?"', '"Which size?"'], ['"What color?"', '"Which size?"'], None, None, True),
        (['f"Pay {x}?"'], ['f"Should we pay {x}?"'], "ada", "ada", True),
        (['f"Pay {x}?"'], ['f"Pay {x}?"'], "ada", "bob", False),
        (['f"Pay {x}?"'], ['f"Should we pay {x}?"'], "ada", "bob", False),
        (['f"Pay {x}?"'], ['f"Send {x}?"'], "10.50", "10", False),
        (['f"Pay {x}?"'], ['f"Send {x}?"'], "-10", "10", False),
        (['"Pay 50 EUR?"'], ['"Send 50 EUR?"'], None, None, True),
        (['"Pay 50 EUR?"'], ['"Pay 500 EUR?"'], None, None, False),
        (['"Ship with insurance?"'], ['"Ship without insurance?"'], None, None, False),
        (['"Do not ship?"'], ['"Ship?"'], None, None, False),
        (['"Pay " + x'], ['"Send " + x'], "ada", "ada", False),
        (['"Name?"'], ['"Age?"', '"Name?"'], None, None, False),
        (['"Name?"'], ['"Age?"', '"Your name?"'], None, None, False),
        (['"Name?"', '"City?"'], ['"Which city?"', '"Which name?"'], None, None, False),
    ],
)
def test_only_the_wording_may_differ(has_wording, old, new, old_value, new_value, expected):
    asked = build_question(old, x=old_value)
    step = Step(kind="ask", name=asked.text, started=datetime.now(UTC))
    entry = JournalEntry("key-1", step, 0, wording=asked.build_wording() if has_wording else None)
    assert build_question(new, x=new_value).matches_entry(entry, [entry]) is expected
