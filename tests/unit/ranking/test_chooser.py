import subprocess
import sys

import pytest

from depute.errors import DeputeError, NoChoice
from depute.protocol.card import AgentCard
from depute.protocol.tools import Tool
from depute.ranking.chooser import Chooser
from depute.ranking.selection import select_best_match


def create_tool(name, description, parameters=None, **options):
    properties = {key: {"description": text} for key, text in (parameters or {}).items()}
    return Tool(*name.split("."), description, {"type": "object", "properties": properties}, **options)


CONVERT_TOOL = create_tool(
    "currency.convert", "Use to convert money between currencies.", {"amount": "The sum."}, effect="pure"
)
OFFICE_TOOLS = [
    CONVERT_TOOL,
    create_tool("clock.now", "Use when asked for the time in a zone.", effect="pure"),
    create_tool(
        "clock.addBusinessDays", "Work out a due date.", {"holiday_calendar": "A country's code."}, effect="pure"
    ),
    create_tool(
        "library.search", "Find passages in documents.", examples=("What is the hotel allowance?",), tags=("policy",)
    ),
    create_tool("ledger.paid_to", "The total paid to one payee. Do not use to make a payment.", effect="pure"),
    create_tool("ledger.pay", "Use to make a payment to one payee."),
]
FILLER_TOOLS = [
    create_tool(f"depot{n}.count_part{n}", f"Count the stock of part{n} and the money it cost.") for n in range(1000)
]
CARD = {
    "name": "weather",
    "description": "Forecasts.",
    "version": "1",
    "supportedInterfaces": [],
    "capabilities": {},
    "defaultInputModes": ["text/plain"],
    "defaultOutputModes": ["text/plain"],
    "skills": [{"id": "forecast", "name": "Forecast", "description": "Rain or sun tomorrow.", "tags": []}],
}


def get_fitting_names(tools, query, **options):
    return [match.name for match in Chooser(tools).rank(query, **options) if match.fits]


@pytest.mark.parametrize(
    ("query", "name", "why"),
    [
        ("converting money", "currency.convert", "name: converting; description: money"),
        ("What time is it in Tokyo?", "clock.now", "description: time"),
        ("business day holidays", "clock.addBusinessDays", "name: business, day; parameters: holidays"),
        ("hotel allowances", "library.search", "examples: hotel, allowances"),
        ("policy", "library.search", "description: policy"),
    ],
)
def test_every_field_is_searched_and_the_match_is_explained(query, name, why):
    choice = select_best_match(query, Chooser(OFFICE_TOOLS).rank(query))
    assert (choice.name, choice.why) == (name, why)


@pytest.mark.parametrize("query", ["pay someone", "pay a person", "Pay somebody something"])
def test_placeholder_words_do_not_prevent_a_fit(query):
    assert get_fitting_names(OFFICE_TOOLS, query) == ["ledger.pay"]


def test_cards_can_be_json_models_or_tools():
    for card in CARD, AgentCard.model_validate(CARD):
        assert get_fitting_names([card, CONVERT_TOOL], "will it rain tomorrow") == ["weather.forecast"]
    with pytest.raises(DeputeError, match="skills"):
        Chooser([{**CARD, "skills": 3}])


@pytest.mark.parametrize("tools", [[CONVERT_TOOL], OFFICE_TOOLS, OFFICE_TOOLS + FILLER_TOOLS], ids=len)
def test_fit_does_not_depend_on_index_size(tools):
    assert get_fitting_names(tools, "convert money between currencies") == ["currency.convert"]
    assert get_fitting_names(tools, "Convert 100 USD to EUR") == ["currency.convert"]
    for unrelated_query in "convert this video to a gif", "CONVERT THIS VIDEO", "a poem on money", "the sum amount":
        assert get_fitting_names(tools, unrelated_query) == []


@pytest.mark.parametrize(
    "negative_guidance",
    [
        "Do not use to book flights.",
        "Don\u2019t use this for travel, e.g. to book\n    flights.",
        "Never use books.flights with it!",
        "Not for booking flights.",
    ],
)
def test_negative_guidance_is_not_indexed_but_later_sentences_are(negative_guidance):
    chooser = Chooser([create_tool("inn.reserve", f"Hotel rooms. {negative_guidance} Includes breakfast.")])
    assert chooser.rank("book flights")[0].score == 0
    assert chooser.rank("room with breakfast")[0].why == "description: room, breakfast"


def test_where_applies_before_the_limit():
    chooser = Chooser(OFFICE_TOOLS)
    assert [match.name for match in chooser.rank("make a payment to a payee", limit=1)] == ["ledger.pay"]
    pure_matches = chooser.rank(
        "make a payment to a payee", limit=1, where=lambda candidate: candidate.effect == "pure"
    )
    assert [(match.name, match.fits) for match in pure_matches] == [("ledger.paid_to", False)]


@pytest.mark.parametrize("query", ["", "  \n", "is it the", "Привет, мир", "天気", "🙂", "42", "\ud800"])
@pytest.mark.parametrize("tools", [[], [create_tool("a.b", "")], OFFICE_TOOLS], ids=len)
def test_a_query_with_no_matching_term_has_no_fit(tools, query):
    matches = Chooser(tools).rank(query)
    assert [(match.score, match.fits) for match in matches] == [(0, False)] * len(tools)
    with pytest.raises(NoChoice):
        select_best_match(query, matches)


@pytest.mark.parametrize(
    ("description", "query"),
    [("Прогноз погоды на завтра", "прогноз погоды"), ("查询天气预报", "明天的天气预报"), ("मौसम की जानकारी", "मौसम")],
)
def test_non_latin_scripts_match_lexically(description, query):
    assert get_fitting_names([*OFFICE_TOOLS, create_tool("sky.look", description)], query) == ["sky.look"]


def test_runners_up_are_the_other_fits_and_ties_are_sorted_by_name():
    rival_copy = create_tool("rival.convert", CONVERT_TOOL.description)
    bank_copy = create_tool("bank.convert", CONVERT_TOOL.description)
    choice = select_best_match("", Chooser([rival_copy, bank_copy, *OFFICE_TOOLS[1:]]).rank("convert money"))
    assert (choice.name, [match.name for match in choice.runners_up]) == ("bank.convert", ["rival.convert"])


def test_no_choice_error_includes_the_query_and_the_nearest_skills():
    with pytest.raises(NoChoice, match=r"'convert a video'.*currency\.convert \(name: convert\)"):
        select_best_match("convert a video", Chooser(OFFICE_TOOLS).rank("convert a video"))


def test_importing_the_chooser_does_not_load_numpy():
    code = "import sys, depute.ranking.chooser; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
