"""A step can return an `Answer`, so journals contain its module path and its keys."""

from dataclasses import replace
from datetime import UTC, datetime

from depute import Answer, SkillResult
from depute.engine.log.events import JournalEntry
from depute.engine.replay.results import decode_value, encode_value
from depute.planning.delegator import Usage
from depute.protocol.delegation import Step

ANSWER = Answer("answered", "42", Usage(1, 2, 3), ["untrusted"], [("person", "add")])
STORED_VALUE = {
    "outcome": "answered",
    "value": "42",
    "usage": {"turns": 1, "input_tokens": 2, "output_tokens": 3},
    "marks": ["untrusted"],
    "said": [["person", "add"]],
}


def get_answer():
    return ANSWER


def test_an_answer_is_stored_under_the_released_keys():
    assert encode_value(get_answer, ANSWER).value == STORED_VALUE


def test_an_answer_with_skill_results_round_trips():
    answer = replace(ANSWER, results=[SkillResult("office.add", {"a": 1}, {"sum": 1}, "A note.")])
    step = Step(kind="step", name="get_answer", started=datetime.now(UTC))
    stored_value = encode_value(get_answer, answer).value
    entry = JournalEntry("key", step, 0.0, value=stored_value, value_type="depute.planning.delegator:Answer")
    assert decode_value(get_answer, entry, ()) == answer


def test_an_answer_stored_under_the_released_module_path_is_read():
    step = Step(kind="step", name="get_answer", started=datetime.now(UTC))
    entry = JournalEntry("key", step, 0.0, value=STORED_VALUE, value_type="depute.decide.delegator:Answer")
    assert decode_value(get_answer, entry, ()) == ANSWER
