"""Parses the bounds of a time range as people type them."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta

type TimeBound = datetime | date | timedelta | str

_UNITS = {
    spelling: timedelta(**{unit: 1})
    for unit, spellings in {
        "seconds": "s sec secs second seconds",
        "minutes": "m min mins minute minutes",
        "hours": "h hr hrs hour hours",
        "days": "d day days",
        "weeks": "w week weeks",
    }.items()
    for spelling in spellings.split()
}
_AMOUNT = re.compile(r"([0-9]+(?:\.[0-9]+)?) ?([a-z]+) ?")
_TIME_OF_DAY = re.compile(
    r"(?:^|[ t]|(?<=,))(?:at )?([0-9]{1,2}(?::[0-9:.]+ ?(?:[ap]m)?| ?[ap]m)) ?(z|utc|[+-][0-9:]+)?$"
)
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DATE_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_TIME_FORMATS = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I%p", "%I:%M%p", "%I:%M:%S%p")


def parse_time_bound(value: TimeBound, *, is_end: bool = False, now: datetime | None = None) -> datetime:
    """Return `value` as an aware datetime. A value without an offset is in the local time zone.

    Args:
        value: A datetime, a date, a duration before `now`, or text for one of these.
        is_end: `value` ends a range, so a date stands for the end of that day instead of its start.
        now: The current local time.

    Raises:
        ValueError: `value` is not a time. The message has examples.
    """
    try:
        parsed = _parse_text(value, now or datetime.now(UTC).astimezone()) if isinstance(value, str) else value
        if isinstance(parsed, timedelta):
            return (now.astimezone(UTC) if now else datetime.now(UTC)) - abs(parsed)
        if not isinstance(parsed, datetime):
            parsed = datetime.combine(parsed + timedelta(days=is_end), time())
        return parsed.astimezone(UTC)
    except ValueError, OverflowError, TypeError, OSError:
        raise ValueError(
            f"{value!r} is not a time; use a duration such as 90m, 2h or 3d, a day such as today, yesterday, monday or "
            "2027-01-31, or a time such as 14:30, '2027-01-31 14:30' or 2027-01-31T14:30Z"
        ) from None


def _parse_text(value: str, now: datetime) -> datetime | date | timedelta:
    text = " ".join(value.lower().split())
    if text == "now":
        return timedelta()
    duration = re.sub(r"^-|^last (?=[0-9])| ago$", "", re.sub(r"^an? ", "1 ", text))
    amounts = _AMOUNT.findall(duration)
    if amounts and not _AMOUNT.sub("", duration) and all(unit in _UNITS for _, unit in amounts):
        return sum((float(count) * _UNITS[unit] for count, unit in amounts), timedelta())
    if not (match := _TIME_OF_DAY.search(text)):
        return _parse_day(text, now.date())
    day = _parse_day(text[: match.start()] or "today", now.date())
    clock = _parse_with_formats(match[1].replace(" ", ""), _TIME_FORMATS).time()
    zone = time.fromisoformat(f"00:00{match[2].upper().replace('UTC', 'Z')}").tzinfo if match[2] else None
    return datetime.combine(day, clock, zone)


def _parse_day(text: str, today: date) -> date:
    text = " ".join(text.replace(",", " ").split())
    if text in ("today", "yesterday"):
        return today - timedelta(days=text == "yesterday")
    for index, weekday in enumerate(_WEEKDAYS):
        if text.removeprefix("last ") in (weekday, weekday[:3]):
            return today - timedelta(days=(today.weekday() - index) % 7 or 7 * text.startswith("last "))
    for year in (today.year, today.year - 1):  # without a year, the most recent such day
        with suppress(ValueError):
            if (day := _parse_with_formats(f"{text} {year}", _DATE_FORMATS).date()) <= today:
                return day
    return _parse_with_formats(text, _DATE_FORMATS).date()


def _parse_with_formats(text: str, formats: tuple[str, ...]) -> datetime:
    for pattern in formats:
        with suppress(ValueError):
            return datetime.strptime(text, pattern)  # noqa: DTZ007 (the caller adds the time zone)
    raise ValueError(text)
