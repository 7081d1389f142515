"""The validation of a schedule, and the times of its ticks."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

from depute import Agent, DefinitionError, Message


def create_agent():
    agent = Agent("desk", "Reports.")

    @agent.skill(effect="pure")
    def report(count: int = 1) -> None:
        """Use to report."""

    @agent.on_message
    def chat(message: Message) -> None: ...

    return agent


def create_schedule(cron, **options):
    (agent := create_agent()).add_schedule("report", cron=cron, **options)
    return agent.schedules["report"]


def parse_time(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def list_ticks(schedule, start, count):
    ticks = [parse_time(start)]
    for _ in range(count):
        ticks.append(schedule.compute_next_tick(ticks[-1]))
    return ticks[1:]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"cron": "61 * * * *"}, r"cron='61 \* \* \* \*' is invalid: Bad minute"),
        ({"cron": "@daily"}, "Use five fields"),
        ({"cron": 5}, "not a string"),
        ({"cron": "0 0 */31 2 MON#5"}, "matches no date"),
        ({"cron": "0 30 2 * * *", "timezone": "Europe/Berlin"}, "Omit the seconds"),
        ({"timezone": "Europe/Berln"}, "Did you mean Europe/Berlin"),
        ({"timezone": "Europe"}, "not the name of an IANA time zone"),
        ({"timezone": UTC}, "not the name of an IANA time zone"),
        ({"skill": "repot"}, "Did you mean report"),
        ({"skill": print}, "skill='print' does not identify"),
        ({"skill": "chat"}, "message handler"),
        ({"arguments": {"count": "many"}}, "Bad arguments for desk.report: count"),
        ({"arguments": {"count": float("nan")}}, "cannot be sent as JSON"),
        ({"overlap": "queue"}, "overlap='queue' is invalid"),
        ({"missed": "all"}, "Pass 'wait' or 'allow'"),
        ({"name": "a/b"}, "name='a/b' is invalid"),
        ({"name": "existing"}, "already has a schedule existing"),
    ],
)
def test_an_invalid_schedule_is_refused(options, expected):
    (agent := create_agent()).add_schedule("desk.report", cron="0 0 * * *", name="existing")
    with pytest.raises(DefinitionError, match=expected):
        agent.add_schedule(**{"skill": "report", "cron": "0 0 * * *"} | options)


def test_a_fixed_time_fires_once_on_each_day_of_a_clock_change():
    schedule = create_schedule("30 2 * * *", timezone="Europe/Berlin")
    spring = ["2030-03-30T01:30", "2030-03-31T01:00", "2030-04-01T00:30"]
    autumn = ["2030-10-26T00:30", "2030-10-27T00:30", "2030-10-28T01:30"]
    assert list_ticks(schedule, "2030-03-30", 3) == [*map(parse_time, spring)]
    assert list_ticks(schedule, "2030-10-26", 3) == [*map(parse_time, autumn)]
    # 02:10 in the second pass of the repeated hour
    assert list_ticks(schedule, "2030-10-27T01:10", 1) == [parse_time(autumn[2])]


@pytest.mark.parametrize("start", ["2030-03-30T22:00", "2030-10-26T22:00"])
def test_an_interval_stays_even_across_a_clock_change(start):
    ticks = list_ticks(create_schedule("*/20 * * * *", timezone="Europe/Berlin"), start, 20)
    assert {later - earlier for earlier, later in pairwise(ticks)} == {timedelta(minutes=20)}


@pytest.mark.parametrize(
    ("cron", "missed", "now", "expected"),
    [
        ("0 3 * * *", "latest", "2030-01-01T02:59:59", None),
        ("0 3 * * *", "latest", "2030-01-01T03:00:00", "2030-01-01T03:00"),
        ("0 3 * * *", "latest", "2030-01-05T02:59:59.9", "2030-01-04T03:00"),
        ("0 3 * * *", "all", "2030-01-05T12:00", "2030-01-01T03:00"),
        ("0 3 * * *", "skip", "2030-01-05T03:01:00", "2030-01-05T03:00"),
        ("0 3 * * *", "skip", "2030-01-05T03:01:01", None),
        ("* * * * * *", "latest", "2040-01-01T00:00:07.5", "2040-01-01T00:00:07"),
    ],
)
def test_the_missed_policy_selects_the_due_tick(cron, missed, now, expected):
    schedule = create_schedule(cron, missed=missed, overlap="allow")
    assert schedule.select_due_tick(parse_time("2030-01-01"), parse_time(now)) == (expected and parse_time(expected))
