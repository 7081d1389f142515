"""The example agents with default settings, in one running network. Rates are the ECB's published ones."""

import asyncio
import json
import uuid
from datetime import UTC, datetime, timedelta
from mailbox import Maildir

import pytest
from currency_converter import CurrencyConverter

from depute import InvalidParams, NeedsPerson, TaskFailed, TaskRejected
from depute.protocol.delegation import get_task_info
from depute_cli.loading import load_directory
from support.fixtures import create_network_fixture
from support.paths import ROOT

pytestmark = pytest.mark.anyio


server = create_network_fixture(lambda: load_directory(ROOT / "agents"))


@pytest.fixture
async def network(server):
    async with server.create_network() as network:
        yield network


@pytest.fixture
def claim():
    """The sample claim, with a unique id, claimant and email address."""
    name = uuid.uuid4().hex
    sample = json.loads((ROOT / "agents" / "claim.json").read_bytes())
    return sample | {"claim_id": name, "claimant": name, "email": f"{name}@example.com"}


@pytest.fixture
def order(claim):
    names = {"claim_id": claim["claim_id"], "payee": claim["claimant"]}
    return names | {"amount": "12.5", "currency": "EUR", "pay_on": "2024-04-05"}


async def call_with_approval(network, skill, arguments):
    handle = await network.start(skill, arguments)
    await handle.approve()
    return await handle.wait(timeout=30)


def get_mails_to(server, address):
    directory = server.data / "mailer" / "Maildir"
    return [mail for mail in Maildir(directory) if mail["To"] == address] if directory.exists() else []


@pytest.mark.parametrize(
    ("amount", "source", "target", "on", "expected", "rate_date"),
    [
        ("100", "EUR", "USD", "2024-03-28", "108.11 USD", "2024-03-28"),
        ("100", "EUR", "USD", "2024-04-01", "108.11 USD", "2024-03-28"),  # Easter Monday
        ("100", " eur", "usd ", "2024-03-17", "108.92 USD", "2024-03-15"),  # a Sunday
        ("100", "£", "yen", "2024-03-28", "19115 JPY", "2024-03-28"),
        ("150", "€", "USD", "2024-03-28", "162.17 USD", "2024-03-28"),  # 162.165 rounds up
        ("-150", "EUR", "USD", "2024-03-28", "-162.17 USD", "2024-03-28"),
        ("1", "EUR", "BGN", "2020-01-02", "1.96 BGN", "2020-01-02"),  # since withdrawn
        ("999999999999999.99", "EUR", "USD", "2024-03-28", "1081099999999999.99 USD", "2024-03-28"),
        ("7", "EUR", "EUR", "2999-01-01", "7.00 EUR", None),
    ],
)
async def test_currency_conversion_uses_the_latest_rate_on_or_before_the_date(
    network, amount, source, target, on, expected, rate_date
):
    money = await network.call("currency.convert", {"amount": amount, "source": source, "target": target, "on": on})
    assert (f"{money['amount']} {money['currency']}", money["rate_date"]) == (expected, rate_date)


async def test_the_latest_rate_is_the_default_and_is_not_used_for_a_later_business_day(network):
    latest_rate_date, arguments = (
        CurrencyConverter().bounds["USD"].last_date,
        {"amount": 1, "source": "USD", "target": "EUR"},
    )
    assert (await network.call("currency.convert", arguments))["rate_date"] == str(latest_rate_date)
    next_business_day = latest_rate_date + timedelta(days=3 if latest_rate_date.weekday() == 4 else 1)
    with pytest.raises(TaskFailed, match=f"end on {latest_rate_date}.*CURRENCY_RATES"):
        await network.call("currency.convert", arguments | {"on": next_business_day})


@pytest.mark.parametrize(
    ("source", "on", "message"),
    [
        ("RUB", "2022-03-02", "did not quote RUB on 2022-03-02.*end on 2022-03-01"),
        ("HRK", None, "did not quote HRK"),
        ("INR", "2005-06-01", "rates begin on 2009-01-02"),
        ("ISK", "2012-06-01", "did not quote ISK on 2012-06-01"),  # suspended from 2008 to 2018
        ("USD", "0001-01-01", "begin on 1999-01-04"),
        ("$", None, r"no rate for '\$'.*AUD.*USD"),
    ],
)
async def test_a_missing_rate_fails_the_conversion(network, source, on, message):
    with pytest.raises(TaskFailed, match=message):
        await network.call("currency.convert", {"amount": 1, "source": source, "target": "EUR", "on": on})


@pytest.mark.parametrize(
    ("zone_input", "zone", "hours"),
    [
        ("Asia/Tokyo", "Asia/Tokyo", 9),
        (" kathmandu ", "Asia/Kathmandu", 5.75),
        ("la paz", "America/La_Paz", -4),
        ("utc", "UTC", 0),
    ],
)
async def test_clock_now_normalizes_the_time_zone_name(network, zone_input, zone, hours):
    before = datetime.now(UTC).replace(microsecond=0)
    result = await network.call("clock.now", {"zone": zone_input})
    time = datetime.fromisoformat(result["time"])
    assert (result["zone"], time.utcoffset(), result["today"]) == (zone, timedelta(hours=hours), str(time.date()))
    assert before <= time <= datetime.now(UTC)


@pytest.mark.parametrize(
    ("start", "days", "country", "region", "expected"),
    [
        ("2024-03-28", 1, "DE", None, "2024-04-02"),  # Easter
        ("2024-04-02", -1, " germany ", None, "2024-03-28"),
        ("2024-03-28", 1, "U.S.A.", None, "2024-03-29"),
        ("2024-03-28", 1, "uk", "England", "2024-04-02"),
        ("2024-03-28", 1, "United Kingdom", "sct", "2024-04-01"),
        ("2024-03-14", 1, "sa", None, "2024-03-17"),  # the weekend is Friday and Saturday
        ("2024-02-02", 1, "CHN", None, "2024-02-04"),  # a Sunday worked for the Spring Festival
        ("2024-12-30", 2, "FR", None, "2025-01-02"),
        ("2024-07-04", 0, "US", None, "2024-07-05"),
    ],
)
async def test_business_days_use_the_calendar_of_the_country(network, start, days, country, region, expected):
    arguments = {"start": start, "days": days, "country": country, "region": region}
    assert (await network.call("clock.add_business_days", arguments))["day"] == expected


async def test_skipped_holidays_are_listed_in_the_result(network):
    result = await network.call("clock.add_business_days", {"start": "2024-03-28", "days": 1, "country": "DE"})
    assert result["holidays"] == {"2024-03-29": "Good Friday", "2024-04-01": "Easter Monday"}


@pytest.mark.parametrize(
    ("skill", "arguments", "message"),
    [
        ("now", {"zone": "Europe/Berln"}, "Did you mean Europe/Berlin"),
        ("now", {"zone": "Eastern"}, "Canada/Eastern or US/Eastern"),
        ("now", {"zone": "GMT+2"}, "Unknown time zone"),
        ("add_business_days", {"country": "Germny"}, "Did you mean Germany"),
        ("add_business_days", {"region": "Bayrn"}, "Did you mean BY"),
        ("add_business_days", {"start": "9999-12-31"}, "are known for"),
        ("add_business_days", {"start": "2100-12-31"}, "are known for"),
    ],
)
async def test_the_clock_reports_an_unknown_zone_country_region_or_year(network, skill, arguments, message):
    default_arguments = {} if skill == "now" else {"start": "2024-01-02", "days": 1, "country": "DE"}
    with pytest.raises(TaskFailed, match=message):
        await network.call(f"clock.{skill}", default_arguments | arguments)


async def test_library_search_returns_passages_verbatim(network):
    [passage] = await network.call("library.search", {"query": "How much may hotels cost?", "limit": 1})
    assert (passage["document"], passage["heading"]) == ("travel.md", "Hotels")
    assert passage["text"] in (ROOT / "agents" / "policy" / "travel.md").read_text().splitlines()


@pytest.mark.parametrize("query", ["submarine", "the of", "?"])
async def test_a_search_without_matches_returns_an_empty_list(network, query):
    assert await network.call("library.search", {"query": query}) == []


async def test_concurrent_payments_of_one_claim_are_deduplicated(network, order):
    payments = await asyncio.gather(*(call_with_approval(network, "ledger.pay", order) for _ in range(8)))
    assert sorted(payment["already_paid"] for payment in payments) == [False] + [True] * 7
    assert await network.call("ledger.paid_to", {"payee": order["payee"]}) == "12.50"


async def test_the_scheduled_report_sums_the_payments_of_the_previous_day(network, order):
    today = datetime.now(UTC).date()
    for day_count, amount in ((-1, "100"), (-1, "20"), (0, "7")):
        details = {"claim_id": uuid.uuid4().hex, "amount": amount, "pay_on": today + timedelta(days=day_count)}
        await call_with_approval(network, "ledger.pay", order | details | {"currency": "ISK"})
    report = await (await network.trigger_schedule("ledger.daily_report")).wait()
    assert report["ISK"] == ("120" if datetime.now(UTC).date() == today else "7")


async def test_payment_deduplication_normalizes_fields_and_keeps_the_original_date(network, order):
    first = await call_with_approval(network, "ledger.pay", order)
    unnormalized_fields = {"claim_id": f" {order['claim_id'].upper()} ", "amount": "12.500", "currency": "eur "}
    second = await call_with_approval(network, "ledger.pay", order | unnormalized_fields | {"pay_on": "2024-05-06"})
    assert second == first | {"already_paid": True}


@pytest.mark.parametrize(
    ("field", "value"), [("payee", "Bob"), ("amount", "13"), ("currency", "USD"), ("memo", "Taxi")]
)
async def test_a_duplicate_claim_id_with_different_fields_fails(network, order, field, value):
    await call_with_approval(network, "ledger.pay", order)
    with pytest.raises(TaskFailed, match=f"paid already, with another {field}"):
        await call_with_approval(network, "ledger.pay", order | {field: value})
    assert await network.call("ledger.paid_to", {"payee": order["payee"]}) == "12.50"


async def test_an_amount_with_too_many_decimals_fails_instead_of_rounding(network, order):
    with pytest.raises(TaskFailed, match="JPY has 0 decimals"):
        await call_with_approval(network, "ledger.pay", order | {"currency": "JPY"})


@pytest.mark.parametrize(("field", "value"), [("amount", "-1"), ("amount", "NaN"), ("currency", "EUX"), ("payee", " ")])
async def test_an_invalid_payment_is_rejected_before_approval(network, order, field, value):
    with pytest.raises(InvalidParams, match=field):
        await network.call("ledger.pay", order | {field: value})


@pytest.mark.parametrize(
    "to",
    [
        "ada@example.org",
        "ada@notexample.com",
        "ada@example.com.example.org",
        "ada@mail.example.com",
        "ada@\N{CYRILLIC SMALL LETTER IE}xample.com",
        "ada%example.org@example.com",
        "example.org!ada@example.com",
        '"ada@example.com" <eve@example.org>',
    ],
)
async def test_mail_to_a_possibly_external_address_requires_approval(network, to):
    with pytest.raises(NeedsPerson) as raised:
        await network.call("mailer.send", {"to": to, "subject": "Hello", "body": "Hello"})
    assert [wait.kind for wait in raised.value.waits] == ["approval"]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("to", "eve@example.org, ada@example.com"),
        ("to", "eve@example.org;ada@example.com"),
        ("to", "ada@example.com\r\nBcc: eve@example.org"),
        ("to", '"eve@example.org"@example.com'),
        ("to", "=?utf-8?q?eve=40example.org=2C?=@example.com"),
        ("subject", "Hello\nBcc: eve@example.org"),
        ("subject", "Hello\N{LINE SEPARATOR}Bcc: eve@example.org"),
        ("subject", "=?utf-8?q?Hello=0ABcc:_eve@example.org?="),
    ],
)
async def test_mail_header_injection_is_rejected(network, field, value):
    with pytest.raises(InvalidParams, match=f"{field}:"):
        await network.call("mailer.send", {"to": "ada@example.com", "subject": "Hello", "body": "Hello", field: value})


async def test_internal_mail_is_delivered_to_the_maildir_without_approval(server, network):
    result = await network.call("mailer.send", {"to": " Grace <grace@EXAMPLE.com>", "subject": "Hi", "body": "Grüße"})
    [mail] = get_mails_to(server, "grace@example.com")
    assert result == {"message_id": mail["Message-ID"].strip(), "via": "maildir"}
    assert mail.get_payload(decode=True).decode() == "Grüße\n"


async def test_the_sample_claim_requires_one_approval_and_uses_all_six_agents(server, network, claim):
    handle = await network.start("expenses.reimburse", claim)
    progress = [update.text async for update in handle.stream()]
    [approval] = handle.waits
    assert (approval.skill, approval.arguments["amount"]) == ("ledger.pay", "408.79")
    assert await network.call("ledger.paid_to", {"payee": claim["claimant"]}) == "0.00"
    assert "Taxi from the airport: 68.40 GBP is 80.08 EUR" in progress

    await handle.approve()
    result = await handle.wait(timeout=30)
    assert (result["total"], result["already_paid"], result["mailed"]) == ("408.79", False, True)
    assert [(line["amount"], line["rate_date"], line["policy"][:8]) for line in result["lines"]] == [
        ("198.28", "2024-03-12", "A hotel "),  # 32000 / 161.39
        ("130.43", "2024-03-14", "A dinner"),  # 142.50 / 1.0925
        ("80.08", "2024-03-15", "A taxi i"),  # 68.40 / 0.8541, the Friday before
    ]
    business_day_arguments = {"start": get_task_info(handle.task).created.date(), "days": 5, "country": "DE"}
    assert result["pay_on"] == (await network.call("clock.add_business_days", business_day_arguments))["day"]
    [mail] = get_mails_to(server, claim["email"])
    assert f"408.79 EUR on {result['pay_on']}" in mail.get_payload()

    steps = get_task_info(await handle.refresh()).steps
    selected_skills = {step.candidates[0].name for step in steps if step.kind == "choose"}
    assert selected_skills == {"currency.convert", "library.search", "clock.now", "clock.add_business_days"}
    assert {step.name for step in steps if step.kind == "delegate"} == selected_skills | {"ledger.pay", "mailer.send"}


async def test_a_resubmitted_claim_reports_already_paid_and_neither_pays_nor_mails(server, network, claim):
    first = await call_with_approval(network, "expenses.reimburse", claim)
    second = await call_with_approval(network, "expenses.reimburse", claim)
    assert second == first | {"already_paid": True, "mailed": False}
    assert await network.call("ledger.paid_to", {"payee": claim["claimant"]}) == "408.79"
    assert len(get_mails_to(server, claim["email"])) == 1


async def test_a_denied_claim_neither_pays_nor_mails(server, network, claim):
    handle = await network.start("expenses.reimburse", claim)
    await handle.deny(reason="No receipts")
    with pytest.raises((TaskRejected, TaskFailed), match="No receipts"):
        await handle.wait(timeout=30)
    assert await network.call("ledger.paid_to", {"payee": claim["claimant"]}) == "0.00"
    assert not get_mails_to(server, claim["email"])


async def test_the_payment_is_reported_when_the_mail_is_denied(server, network, claim):
    handle = await network.start("expenses.reimburse", claim | {"email": "ada@example.org"})
    await handle.approve()
    await handle.deny(reason="Private address")
    result = await handle.wait(timeout=30)
    assert (result["total"], result["mailed"]) == ("408.79", False)
    assert "Private address" in result["mail_problem"]
    assert not get_mails_to(server, "ada@example.org")


async def test_a_claim_with_an_invalid_item_fails_before_approval(network, claim):
    claim["items"][1]["currency"] = "XYZ"
    with pytest.raises(TaskFailed, match="no rate for 'XYZ'"):
        await network.call("expenses.reimburse", claim)
