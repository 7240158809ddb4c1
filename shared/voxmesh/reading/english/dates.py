"""Dates, times of day and durations."""

import re

from voxmesh.reading.english.numerals import in_pairs, ordinal, with_unit
from voxmesh.reading.rules import Rule, apply_rules

MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
MONTH = f"({'|'.join(MONTHS)})"
SHORT_MONTH = r"(Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)"
SHORT_WEEKDAY = r"(Mon|Tues?|Wed|Thu|Thurs?|Fri|Sat|Sun)"
DAY = r"(3[01]|[12]\d|0?[1-9])(?:st|nd|rd|th)?\b(?![:.,]\d)"
NUMERIC_DATE = r"(?<![\d/.-])\b(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)\b(?![/.-]\d)"


def _full_name(short: str) -> str:
    return next(name for name in (*MONTHS, *WEEKDAYS) if name.startswith(short))


def _date(year: str, month: int, day: int) -> str:
    year = f"oh {year[1]}" if len(year) == 2 and year[0] == "0" else year
    return f"{MONTHS[month - 1]} {day}, {year}"


def read_dates(text: str, day_first: bool) -> str:
    def read_numeric_date(match: re.Match[str]) -> str:
        month = int(match[1])
        day = int(match[3])
        if month > 12 or (day <= 12 and (day_first or match[2] == ".")):
            month, day = day, month
        is_date = 1 <= month <= 12 and 1 <= day <= 31 and (match[2] == "/" or len(match[4]) == 4)
        return _date(match[4], month, day) if is_date else match[0]

    return apply_rules(RULES, re.sub(NUMERIC_DATE, read_numeric_date, text))


def _time(match: re.Match[str]) -> str:
    hour = int(match[1])
    minutes = match[2]
    am_pm = match[3] or ""
    if minutes != "00":
        return in_pairs(f"{hour}{minutes}") + am_pm
    if am_pm:
        return f"{hour}{am_pm}"
    return f"{hour} o'clock" if 1 <= hour <= 12 else f"{hour} hundred"


def _duration(match: re.Match[str]) -> str:
    parts = [
        with_unit(int(n), unit) for n, unit in zip(match.groups(), ("hour", "minute", "second"), strict=True) if int(n)
    ]
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]])) or "0 seconds"


RULES: list[Rule] = [
    (r"\b(\d{4})([-/])(0[1-9]|1[0-2])\2([0-3]\d)\b(?!-\d)", lambda m: _date(m[1], int(m[3]), int(m[4]))),
    (rf"\b{SHORT_WEEKDAY}\.? ?[-–] ?{SHORT_WEEKDAY}\b", lambda m: f"{_full_name(m[1])} to {_full_name(m[2])}"),
    (rf"\b{SHORT_WEEKDAY}\b\.?(?=,? (?:\d|{SHORT_MONTH}|May))", lambda m: _full_name(m[1])),
    (rf"\b{SHORT_MONTH}\b\.?(?= \d)", lambda m: _full_name(m[1])),
    (rf"(?:(?<=\d )|(?<=\d\w\w )){SHORT_MONTH}\b(?:\.(?=,| [a-z]))?", lambda m: _full_name(m[1])),
    (r"\b(Feb|Apr|Aug|Sept?|Oct|Nov|Dec)\.(?= [a-z])", lambda m: _full_name(m[1])),
    (rf"\b{MONTH} {DAY}[-–]{DAY}", lambda m: f"{m[1]} {m[2]} to {ordinal(int(m[3]))}"),
    (rf"(?<=\d) ?[-–] ?(?={MONTH} \d)", " to "),
    (rf"\b{MONTH} {DAY}", lambda m: f"{m[1]} {ordinal(int(m[2]))}"),
    (rf"\b([Tt]he )?(?<![:.,]){DAY} {MONTH}\b(?! \d\d?\D)", lambda m: f"the {ordinal(int(m[2]))} of {m[3]}"),
]
TIME_RULES: list[Rule] = [
    (r"\b24/7\b", "24 seven"),
    (r"(?<=\d) ?([aApP])\.?[mM]\b(?:\.(?=[ ,]*[a-z,\d–-]))?", lambda m: f" {m[1].upper()}-M"),
    (r"(?<=[AP]-M) ?[-–] ?(?=\d)", " to "),
    (r"\b(\d\d?:\d\d):(\d\d)( [AP]-M)", lambda m: f"{m[1]}{m[3]} and {with_unit(int(m[2]), 'second')}"),
    (r"\b(\d+):([0-5]\d):([0-5]\d)\b", _duration),
    (r"(?<=:\d\d) ?[-–] ?(?=\d)", " to "),
    (r"\b([01]?\d|2[0-3]):([0-5]\d)\b( [AP]-M)?", _time),
    (r"\b(\d+):(\d)\b", r"\1 to \2"),
]
