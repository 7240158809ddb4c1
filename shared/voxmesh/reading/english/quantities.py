"""Money, measures, ranges and years."""

import re

from voxmesh.reading.english.numerals import in_pairs
from voxmesh.reading.rules import Rule, any_of

CURRENCIES = {  # Each has the singular and plural of its unit, and then of its hundredth.
    "$": ("dollar", "dollars", "cent", "cents"),
    "€": ("euro", "euros", "cent", "cents"),
    "£": ("pound", "pounds", "penny", "pence"),
    "₹": ("rupee", "rupees", "paisa", "paise"),
    "¥": ("yen", "yen", "sen", "sen"),
}
SCALES = {"k": " thousand", "m": " million", "b": " billion", "bn": " billion"}
UNITS = {
    "km/h": "kilometers per hour",
    "mph": "miles per hour",
    "km": "kilometers",
    "cm": "centimeters",
    "mm": "millimeters",
    "kg": "kilograms",
    "mg": "milligrams",
    "ml": "milliliters",
    "lb": "pounds",
    "lbs": "pounds",
    "oz": "ounces",
    "ft": "feet",
    "mi": "miles",
    "min": "minutes",
    "hr": "hours",
    "hrs": "hours",
    "kWh": "kilowatt hours",
    "MHz": "megahertz",
    "GHz": "gigahertz",
    "Mbps": "megabits per second",
    "KB": "kilobytes",
    "TB": "terabytes",
    "ms": "milliseconds",
    "MB": "megabytes",
    "GB": "gigabytes",
    "°C": "degrees Celsius",
    "°F": "degrees Fahrenheit",
}
PERIODS = {"mo": "month", "yr": "year", "wk": "week", "hr": "hour", "h": "hour", "min": "minute", "s": "second"}
PERIODS |= {"kg": "kilogram", "lb": "pound", "GB": "gigabyte"}
FRACTIONS = {"1/2": "one half", "1/3": "one third", "2/3": "two thirds", "1/4": "one quarter", "3/4": "three quarters"}
CURRENCY = f"[{''.join(CURRENCIES)}]"
AMOUNT = r"\d+(?:,\d{3})*(?:\.\d+)?"
SCALE = r"(?: (?:thousand|[mb]illion|trillion)|[kKmMbB]|bn)\b"


def _money(match: re.Match[str]) -> str:
    unit, units, cent, cents = CURRENCIES[match[1]]
    whole, _, fraction = match[2].partition(".")
    scale = match[3] or ""
    if scale or len(fraction) not in (0, 2):
        return f"{match[2]}{SCALES.get(scale.lower(), scale)} {units}"
    hundredths = int(fraction or 0)
    parts = []
    if whole != "0" or not hundredths:
        parts.append(f"{whole} {unit if whole == '1' else units}")
    if hundredths:
        parts.append(f"{hundredths} {cent if hundredths == 1 else cents}")
    return " and ".join(parts)


def _unit(match: re.Match[str]) -> str:
    words = UNITS[match[2]]
    if match[1] == "1":
        words = re.sub(r"s\b", "", words.replace("feet", "foot"), count=1)
    return f"{match[1]} {words}"


def _with_decimal_point(match: re.Match[str]) -> str:
    return match[0].translate(str.maketrans(".,", ",."))


RULES: list[Rule] = [
    (r"(?<=\d) ?[*×] ?(?=\d)", " times "),
    (rf"(?<=\d) ?~ ?(?={CURRENCY}?\d)(?<!\d ~)", " to "),
    (rf"~(?={CURRENCY}?\d)", "about "),
    (r"(\w?)#(?=\d)", lambda m: f"{m[1]} number ".lstrip()),
    # These two rules read a decimal comma, which most of Europe writes.
    (r"\b\d{1,3}(?:(?:\.\d{3})+,\d\d?|(?:\.\d{3}){2,})\b", _with_decimal_point),
    (r"(?<=€)\d+,\d\d\b|(?<![\d.,])\d+,\d\d(?= ?€)", _with_decimal_point),
    (r"\b\d+(?:\.\d+){2}\b", lambda m: m[0].replace(".", " point ")),
    (rf"(?<!{CURRENCY})\b({AMOUNT}) ?({CURRENCY})(?! ?\d)", r"\2\1"),
    (rf"({CURRENCY})({AMOUNT})[-–]({AMOUNT})", r"\2 to \1\3"),
    (rf"(?<=[\dkKM%])[-–](?={CURRENCY}?\d)", " to "),
    (rf"(?<![\w)])[-−](?={CURRENCY}?\d)|(?<=\d )[-−](?= \d)", "minus "),
    (rf"(?<![\d.,])(?<!{CURRENCY})\b(?:1[5-9]\d\d|20[1-9]\d)(?=s?\b)(?![.,]\d)", lambda m: in_pairs(m[0])),
    (rf"(\d[\d.,]*) ?({any_of(UNITS)})\b", _unit),
    (r"(\d[kKM%]?|\d [a-z]+)/([A-Za-z]+)\b", lambda m: f"{m[1]} per {PERIODS.get(m[2], m[2])}"),
    (rf"({CURRENCY})({AMOUNT})({SCALE})?(?=(\w?))", lambda m: _money(m) + (" " if m[4] else "")),
    (rf"(?<=\d) (?=(?:{any_of(FRACTIONS)})(?![\d/]))", " and "),
    (rf"(?<![\d/])(?:{any_of(FRACTIONS)})(?![\d/])", lambda m: FRACTIONS[m[0]]),
    (r"(?<![\d/])(\d+(?:\.\d)?)/(5|10|100)(?![\d/])", r"\1 out of \2"),
]
