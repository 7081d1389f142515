"""Confidence, the exclusion of lookups for effects, and learning, in lexical rankings."""

import pickle

import pytest

from depute import Chooser, NoChoice, TooClose
from depute.errors import UnknownSkill
from depute.protocol.directory import RankingResponse
from depute.protocol.errors import InvalidParams
from depute.protocol.tools import Tool
from depute.ranking.selection import select_best_match


def create_tool(name, description, effect="pure", schema=None):
    return Tool(*name.split("."), description, schema or {}, effect=effect)


TOOLS = [
    create_tool("shop.get_order", "Look up an order and its status."),
    create_tool("shop.refund_policy", "The refund policy of a product."),
    create_tool("crm.contact", "Find the email address of a customer."),
    create_tool("ledger.paid_to", "Use when asked for the total paid to one payee, by payment."),
    create_tool("clock.add_business_days", "Use to add business days to a date."),
    create_tool("clock.get_sum", "Add two numbers."),
    create_tool("desk.list_tickets", "List the open tickets."),
    create_tool("text.sort_lines", "Sort lines alphabetically."),
    create_tool("art.qr", "Encode a link as a QR code."),
    create_tool("sky.current", "Rain and wind in a city."),
    create_tool("sea.marine", "Rain and wind at a port, with the swell, tides and visibility."),
]


@pytest.mark.parametrize(
    ("need", "lookup"),
    [
        ("make a payment to Ada", "ledger.paid_to"),
        ("Could you please pay the payee?", "ledger.paid_to"),
        ("cancel order 12", "shop.get_order"),
        ("I want to place an order", "shop.get_order"),
        ("look up the order and cancel it", "shop.get_order"),
        ("refund a product", "shop.refund_policy"),
        ("email the customer", "crm.contact"),
        ("close the open tickets", "desk.list_tickets"),
        ("create a ticket", "desk.list_tickets"),
        ("upgrade order 12", "shop.get_order"),
        ("urgently cancel order 12", "shop.get_order"),
        ("is it possible to cancel my order", "shop.get_order"),
        ("order 12 should be cancelled", "shop.get_order"),
        ("get Ada's order canceled", "shop.get_order"),
        ("call off the order", "shop.get_order"),
        ("order 12 pizzas", "shop.get_order"),
        ("the payee must be paid", "ledger.paid_to"),
        ("I need a refund", "shop.refund_policy"),
        ("give Ada a refund", "shop.refund_policy"),
        ("process refunds", "shop.refund_policy"),
        ("give Ada the open tickets", "desk.list_tickets"),
    ],
)
def test_a_need_for_an_effect_never_gets_a_lookup(need, lookup):
    chooser = Chooser(TOOLS)
    [match] = chooser.rank(need, limit=1)
    assert (match.name, match.fits, match.confidence) == (lookup, False, 0)
    with pytest.raises(NoChoice, match="asks for an effect") as raised:
        chooser.choose(need, min_confidence=0)
    assert raised.value.candidates == []


@pytest.mark.parametrize(
    ("need", "name"),
    [
        ("order status", "shop.get_order"),
        ("order 12 status", "shop.get_order"),
        ("order with status", "shop.get_order"),
        ("refund policy", "shop.refund_policy"),
        ("give me a refund policy", "shop.refund_policy"),
        ("get the total paid", "ledger.paid_to"),
        ("which open tickets should be closed", "desk.list_tickets"),
        ("order these text lines alphabetically", "text.sort_lines"),
        ("email address of a customer", "crm.contact"),
        ("add business days", "clock.add_business_days"),
        ("add two numbers", "clock.get_sum"),
        ("create a QR code", "art.qr"),
        ("list the open tickets, and put them in order", "desk.list_tickets"),
        ("I want to refund a product. What is the refund policy?", "shop.refund_policy"),
    ],
)
def test_a_noun_or_a_computation_is_not_an_effect(need, name):
    assert Chooser(TOOLS).choose(need).name == name


def test_a_better_skill_with_an_effect_blocks_the_lookup_in_any_language():
    lookup = create_tool("kasse.stand", "Zeigt jede Zahlung an einen Lieferanten.")
    effect = create_tool("kasse.zahlung", "Zahlung an einen Lieferanten senden.", "consequential")
    need = "Zahlung an einen Lieferanten senden"
    assert Chooser([lookup, *TOOLS]).choose(need).name == "kasse.stand"
    with pytest.raises(NoChoice, match="with enough confidence"):
        Chooser([lookup, effect, *TOOLS]).choose(need)


def test_an_external_skill_does_not_block_a_lookup():
    external = create_tool("vendor.open_tickets", "Open tickets.", "consequential")
    assert Chooser([external, *TOOLS]).choose("show open tickets").name == "desk.list_tickets"


def test_an_uncertain_choice_raises_with_its_candidates():
    chooser = Chooser(TOOLS)
    with pytest.raises(TooClose, match=r"Candidates: sky\.current \(\d+%\), sea\.marine \(\d+%\)") as raised:
        chooser.choose("rain and wind")
    best, second = pickle.loads(pickle.dumps(raised.value)).candidates
    assert (best.uncertain, best.rival) == (True, None)
    assert second.confidence < best.confidence < 0.8
    assert chooser.choose("rain and wind", min_confidence=best.confidence).name == "sky.current"


def test_copies_of_one_skill_do_not_displace_another_candidate():
    copies = [create_tool(f"sky{number}.current", "Rain and wind in a city.") for number in range(3)]
    with pytest.raises(TooClose) as raised:
        Chooser([*TOOLS, *copies]).choose("rain and wind")
    assert [match.skill for match in raised.value.candidates] == ["current", "current", "current", "marine"]


def test_a_need_that_names_one_skill_is_picked_in_a_large_network():
    tools = [create_tool(f"depot.part{number}", f"Stock of part{number}.") for number in range(200)]
    tools += [create_tool("text.count_words", "Length of a text."), create_tool("text.count_lines", "Count lines.")]
    assert Chooser(tools).choose("count the words").name == "text.count_words"
    with pytest.raises(TooClose):
        Chooser([*tools, create_tool("speech.count_words", "Length of a recording.")]).choose("count the words")


def test_confidence_depends_neither_on_the_limit_nor_on_copies():
    fillers = [create_tool(f"depot.part{number}", f"Count part{number}.") for number in range(30)]
    copy = create_tool("backup.current", "Rain and wind in a city.")
    chooser = Chooser([*TOOLS, *fillers, copy])
    matches = chooser.rank("rain in a city")
    assert [chooser.rank("rain in a city", limit=limit) for limit in (1, 5, 20)] == [matches[:n] for n in (1, 5, 20)]
    assert matches[0].confidence == matches[1].confidence >= 0.8
    assert sum(match.confidence for match in matches[1:]) <= 1


def test_a_ranking_without_confidence_selects_as_it_did_when_it_was_journaled():
    stored = {"matches": [{"agent": "a", "skill": name, "score": 0.1, "fits": True, "why": ""} for name in "bc"]}
    assert select_best_match("", RankingResponse.model_validate(stored).matches).name == "a.b"


def test_enum_values_and_nested_parameters_are_searched():
    schema = {
        "properties": {"kinds": {"items": {"anyOf": [{"enum": ["ferry", 3]}]}}, "trip": {"$ref": "#/$defs/Trip"}},
        "$defs": {"Trip": {"properties": {"cabinClass": {}}}},
    }
    [match] = Chooser([create_tool("travel.fares", "Fares.", schema=schema)]).rank("ferry cabin fares")
    assert match.why == "name: fares; parameters: ferry, cabin"


def test_a_recorded_choice_applies_to_its_need_and_to_similar_ones_until_it_is_deleted():
    chooser, similar_need = Chooser(TOOLS), "can we sail the dinghy today?"
    before = chooser.rank(similar_need)
    choice = chooser.record_choice("Can we sail the dinghy", "sea.marine")
    assert chooser.choose("can we  SAIL the dinghy").why.endswith("recorded for this need")
    assert chooser.choose(similar_need).name == "sea.marine"
    assert chooser.choose("rain in a city").name == "sky.current"
    assert (chooser.delete_choices("unknown"), chooser.delete_choices(choice.id)) == (0, 1)
    assert chooser.rank(similar_need) == before


def test_a_correction_replaces_the_earlier_choice():
    chooser = Chooser(TOOLS)
    chooser.record_choice("rain and wind", "sky.current")
    chooser.record_choice("rain and wind", chooser.rank("swell")[0])
    assert [choice.skill for choice in chooser.list_choices()] == ["sea.marine"]
    assert chooser.choose("rain and wind").name == "sea.marine"


def test_a_recorded_choice_bypasses_no_filter():
    chooser = Chooser([*TOOLS, create_tool("ledger.pay", "Pay a payee.", "idempotent")])
    chooser.record_choice("total for a payee", "ledger.pay")
    assert "ledger.pay" not in [match.name for match in chooser.rank("total for a payee", only_pure=True)]
    assert chooser.choose("total for a payee", min_confidence=0).name == "ledger.paid_to"
    chooser.update_agent("ledger", [])
    assert "ledger" not in [match.agent for match in chooser.rank("total for a payee")]


def test_a_history_is_bounded():
    chooser = Chooser(TOOLS)
    for number in range(12):
        chooser.record_choice(f"{number} {'x' * 1000}", "art.qr")
    assert [(int(choice.need[:2]), len(choice.need)) for choice in chooser.list_choices()] == [
        (number, 500) for number in range(2, 12)
    ]


def test_an_invalid_choice_is_rejected():
    with pytest.raises(UnknownSkill, match=r"sky\.current"):
        Chooser(TOOLS).record_choice("rain", "sky.curent")
    with pytest.raises(InvalidParams, match="need"):
        Chooser(TOOLS).record_choice(" ", "sky.current")
