"""The `currency` agent's download of newer rates, from a local server."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime
from decimal import Decimal
from io import BytesIO
from types import SimpleNamespace
from zipfile import ZIP_DEFLATED, ZipFile
from zoneinfo import ZoneInfo

import pytest
from starlette.responses import Response

from depute import SkillError
from support.external_agents import run_fake_agent
from support.paths import ROOT
from support.ports import reserve_port

INSTALLED_RATES = "Date,USD,\n2025-04-15,1.10,\n"
THURSDAY, TUESDAY = date(2025, 4, 17), date(2025, 4, 22)  # before and after Easter


def build_archive(*rows, history="2025-04-16,1.20,\n2025-04-15,1.10,"):
    with ZipFile(buffer := BytesIO(), "w", ZIP_DEFLATED) as archive:
        archive.writestr("eurofxref-hist.csv", "\n".join(["Date,USD,", *rows, history]))
    return buffer.getvalue()


ARCHIVE = build_archive("2025-04-17,1.25,")


@pytest.fixture(scope="module")
def http_server():
    with run_fake_agent() as server:
        yield server


@pytest.fixture
def ecb(http_server):
    http_server.requests.clear()
    http_server.script["/rates.zip"] = Response(ARCHIVE)
    return http_server


@pytest.fixture
def load_agent(monkeypatch, tmp_path, ecb):
    """A function that loads the agent as a new process would, on the Tuesday after Easter at `hour` in Frankfurt."""

    def load_agent(hour=9, **variables):
        (tmp_path / "rates.csv").write_text(INSTALLED_RATES)
        defaults = {"CURRENCY_RATES": tmp_path / "rates.csv", "CURRENCY_RATES_URL": f"{ecb.url}/rates.zip"}
        for name, value in (defaults | {"DEPUTE_DATA": tmp_path / "data", "no_proxy": "*"} | variables).items():
            monkeypatch.setenv(name, str(value))
        function = runpy.run_path(str(ROOT / "agents" / "currency.py"))["agent"].skills["convert"].function
        now = datetime(2025, 4, 22, hour, tzinfo=ZoneInfo("Europe/Berlin"))
        function.__globals__["get_frankfurt_time"] = lambda: now
        progress = []

        def convert(on):
            result = function(Decimal(100), "EUR", "USD", SimpleNamespace(write=progress.append), on)
            return str(result.amount), result.rate_date

        return SimpleNamespace(convert=convert, progress=progress, globals=function.__globals__)

    return load_agent


def test_concurrent_calls_share_one_download_and_a_restart_reads_the_cache(load_agent, ecb):
    agent = load_agent()
    assert (agent.convert(date(2025, 4, 15)), ecb.requests) == (("110.00", date(2025, 4, 15)), [])
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(agent.convert, [THURSDAY] * 8)) == {("125.00", THURSDAY)}
    assert load_agent().convert(THURSDAY) == ("125.00", THURSDAY)
    assert len(ecb.requests) == 1


def test_holidays_and_weekends_use_the_last_business_day_without_another_download(load_agent, ecb):
    for day in (18, 19, 20, 21):
        assert load_agent().convert(date(2025, 4, day)) == ("125.00", THURSDAY)
    assert len(ecb.requests) == 1


def test_today_uses_the_rate_in_force_until_its_own_is_due(load_agent, ecb):
    agent = load_agent(hour=15)
    assert [agent.convert(day) for day in (TUESDAY, date(2025, 4, 23))] == [("125.00", THURSDAY)] * 2
    assert "Using the rate of 2025-04-17" in agent.progress[0]


def test_today_has_no_rate_while_its_publication_is_late(load_agent, ecb):
    agent = load_agent(hour=16)
    agent.globals["DOWNLOAD_INTERVAL_SECONDS"] = 0
    with pytest.raises(SkillError, match=r"no rate for 2025-04-22 yet.*16:00"):
        agent.convert(TUESDAY)
    ecb.script["/rates.zip"] = Response(build_archive("2025-04-22,1.30,", "2025-04-17,1.25,"))
    assert agent.convert(TUESDAY) == ("130.00", TUESDAY)


@pytest.mark.parametrize("day", [date(2025, 4, 23), date(2025, 4, 26), date.max])
def test_future_date_fails_without_a_download(load_agent, ecb, day):
    with pytest.raises(SkillError, match=f"no rate for {day} yet"):
        load_agent().convert(day)
    assert ecb.requests == []


def test_call_without_a_date_downloads_only_after_a_publication(load_agent, ecb):
    assert [load_agent(hour=15).convert(None) for _ in range(2)] == [("125.00", THURSDAY)] * 2
    assert len(ecb.requests) == 1
    ecb.script["/rates.zip"] = Response(status_code=503)
    agent = load_agent(hour=16)
    assert agent.convert(None) == ("125.00", THURSDAY)
    assert "Using the rate of 2025-04-17" in agent.progress[0]


@pytest.mark.parametrize(
    ("response", "expected_cause"),
    [
        (Response(status_code=503), "HTTP 503"),
        (Response(b"<html>Sign in</html>"), "not a ZIP archive"),
        (Response(ARCHIVE[:-30]), "not a ZIP archive"),
        (Response(ARCHIVE[:55] + b"\0\0" + ARCHIVE[57:]), "not a ZIP archive"),
        (Response(build_archive("2025-04-17,many,")), "not a ZIP archive"),
        (Response(build_archive("2025-04-17,0,")), "rate 0 for USD"),
        (Response(build_archive("2025-04-17,NaN,")), "rate NaN for USD"),
        (Response(build_archive("2099-04-17,1.25,")), "not the ECB's history"),
        (Response(build_archive(history="2025-04-17,1.25,")), "not the ECB's history"),
    ],
)
def test_failed_download_is_reported_and_neither_repeated_nor_cached(
    load_agent, ecb, tmp_path, response, expected_cause
):
    ecb.script["/rates.zip"], agent = response, load_agent()
    agent.globals["DOWNLOAD_INTERVAL_SECONDS"] = 3600
    for _ in range(3):
        with pytest.raises(SkillError, match=f"rates end on 2025-04-15.*CURRENCY_RATES.*{expected_cause}"):
            agent.convert(THURSDAY)
    assert (len(ecb.requests), (tmp_path / "data").exists()) == (1, False)
    assert agent.convert(date(2025, 4, 15))[0] == "110.00"


@pytest.mark.parametrize("url", ["http://127.0.0.1:{port}/rates.zip", "rates.zip"])
def test_unreachable_url_is_reported(load_agent, url):
    with pytest.raises(SkillError, match=r"rates end on 2025-04-15.*CURRENCY_RATES_URL failed"):
        load_agent(CURRENCY_RATES_URL=url.format(port=reserve_port())).convert(THURSDAY)


def test_corrupt_cache_is_replaced(load_agent, tmp_path):
    (cache_path := tmp_path / "data" / "currency" / "eurofxref-hist.zip").parent.mkdir(parents=True)
    cache_path.write_bytes(ARCHIVE[:40])
    assert load_agent().convert(THURSDAY) == ("125.00", THURSDAY)
    assert [path.read_bytes() for path in cache_path.parent.iterdir()] == [ARCHIVE]


def test_rates_stay_in_memory_if_the_cache_cannot_be_written(load_agent, ecb, tmp_path):
    (tmp_path / "data").touch()  # unlike file permissions, this fails for root too
    agent = load_agent()
    assert [agent.convert(THURSDAY) for _ in range(2)] == [("125.00", THURSDAY)] * 2
    assert len(ecb.requests) == 1


@pytest.mark.parametrize("url", ["off", ""])
def test_downloads_are_disabled_by_off_or_by_a_custom_file(load_agent, url):
    assert load_agent(CURRENCY_RATES_URL=url).globals["rate_store"].url is None
