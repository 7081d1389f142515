"""Returns the current time in a time zone, and adds business days by a country's calendar."""

import re
from collections import defaultdict
from collections.abc import Mapping
from datetime import date, datetime
from difflib import get_close_matches
from functools import cache
from typing import Annotated
from zoneinfo import ZoneInfo, available_timezones

from holidays import HolidayBase, country_holidays
from holidays.registry import COUNTRIES
from pydantic import AwareDatetime, BaseModel, Field

from depute import Agent, SkillError

agent = Agent("clock", "Tells the time in any zone, and knows each country's weekends and public holidays.")

Name = Annotated[str, Field(max_length=100)]


class Moment(BaseModel):
    time: AwareDatetime = Field(description="The local time, with its offset from UTC.")
    today: date = Field(description="The local date.")
    zone: str = Field(description="The zone's IANA name.")


class BusinessDay(BaseModel):
    day: date = Field(description="The business day that the count ends on.")
    holidays: dict[date, str] = Field(description="The public holidays on the way, with their names.")


@agent.skill(effect="pure", examples=["What time is it in Tokyo?", "What is today's date in New York?"])
def now(zone: Name = "UTC") -> Moment:
    """Use to get the current time and today's date in a time zone or city. Do not use to count business days.

    Args:
        zone: An IANA zone such as Europe/Berlin, or just its city.
    """
    name = resolve_name("time zone", zone, get_zones_by_alias())
    time = datetime.now(ZoneInfo(name)).replace(microsecond=0)
    return Moment(time=time, today=time.date(), zone=name)


@agent.skill(
    effect="pure",
    tags=["calendar", "working days", "due date"],
    examples=["Which day is 5 business days after 28 March 2024 in Germany?", "Is 4 July a working day in the US?"],
)
def add_business_days(
    start: date,
    days: Annotated[int, Field(ge=-2500, le=2500)],
    country: Annotated[Name, Field(examples=["DE"])],
    region: Name | None = None,
) -> BusinessDay:
    """Use to add business days to a date, skipping a country's weekends and public holidays.

    Do not use to get today's date, or to add calendar days.

    Args:
        start: The day to count from, which is not itself counted.
        days: How many business days to go on, or back if negative. 0 gives the first business day from `start` on.
        country: An ISO 3166 code such as DE or DEU, or the country's English name.
        region: A state or province whose holidays count too, such as BY (Bavaria) or ENG (England).
    """
    calendar = get_calendar(country, region)
    validate_year(calendar, start)
    day = calendar.get_nth_working_day(start, days)
    validate_year(calendar, day)
    first_day, last_day = sorted((start, day))
    holidays = {holiday: calendar[holiday] for holiday in sorted(calendar) if first_day <= holiday <= last_day}
    return BusinessDay(day=day, holidays=holidays)


def get_calendar(country: str, region: str | None) -> HolidayBase:
    """Return the holidays of `country` and, if given, of its `region`."""
    country = resolve_name("country", country, get_countries_by_alias())
    if region:
        national_calendar = country_holidays(country)
        codes = {**{code: code for code in national_calendar.subdivisions}, **national_calendar.subdivisions_aliases}
        region = resolve_name(
            f"region of {country}", region, {normalize_name(name): {code} for name, code in codes.items()}
        )
    return country_holidays(country, subdiv=region or None, language="en_US")


def validate_year(calendar: HolidayBase, day: date) -> None:
    """Raise `SkillError` if `calendar` has no data for the year of `day`."""
    if not calendar.start_year <= day.year <= calendar.end_year:
        year_range = f"{calendar.start_year} to {calendar.end_year}"
        raise SkillError(f"The holidays of {calendar.country} are known for {year_range}, which excludes {day}.")


@cache
def get_countries_by_alias() -> Mapping[str, set[str]]:
    """Map each normalized country name and ISO 3166 code to the country's canonical name."""
    return {normalize_name(name): {names[0]} for names in COUNTRIES.values() for name in names}


@cache
def get_zones_by_alias() -> Mapping[str, set[str]]:
    """Map each normalized IANA name and city name to the matching zones."""
    names = available_timezones() - {"localtime", "Factory"}
    zones_by_city = defaultdict(set)
    for name in names:
        if not name.startswith("Etc/"):  # Etc/GMT+2 is UTC-2, the opposite of what users mean by GMT+2
            zones_by_city[normalize_name(name.rpartition("/")[2])].add(name)
    return zones_by_city | {normalize_name(name): {name} for name in names}


def normalize_name(name: str) -> str:
    """Return `name` case-folded, without whitespace, underscores and dots."""
    return re.sub(r"[\s_.]", "", name).casefold()


def resolve_name(kind: str, alias: str, names_by_alias: Mapping[str, set[str]]) -> str:
    """Return the one canonical name for `alias`, or raise `SkillError` with suggestions. `kind` labels the error."""
    matches = sorted(names_by_alias.get(normalize_name(alias), ()))
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise SkillError(f"The {kind} {alias!r} is ambiguous. Did you mean {' or '.join(matches)}?")
    similar_aliases = get_close_matches(normalize_name(alias), names_by_alias)
    suggestions = dict.fromkeys(name for key in similar_aliases for name in sorted(names_by_alias[key]))
    hint = f"Did you mean {' or '.join(suggestions)}?" if suggestions else "Pass its standard name or code."
    raise SkillError(f"Unknown {kind} {alias!r}. {hint}")
