"""A clause as it should be read aloud. espeak-ng reads plain numbers; this handles what it would mangle."""

import re
import unicodedata
from collections.abc import Callable

import emoji

Rule = tuple[str, str | Callable[[re.Match[str]], str]]

CURRENCIES = {"$": ("dollar", "cent", "cents"), "€": ("euro", "cent", "cents"), "£": ("pound", "penny", "pence")}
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
    "ms": "milliseconds",
    "MB": "megabytes",
    "GB": "gigabytes",
    "°C": "degrees Celsius",
    "°F": "degrees Fahrenheit",
}
ABBREVIATIONS = {
    "e.g.": "for example",
    "i.e.": "that is",
    "etc.": "et cetera.",
    "vs.": "versus",
    "approx.": "approximately",
    "Mr.": "Mister",
    "Mrs.": "Missus",
    "Ms.": "Miz",
    "Dr.": "Doctor",
    "Prof.": "Professor",
    "Mt.": "Mount",
    "Jr.": "Junior",
    "Sr.": "Senior",
    "Ave.": "Avenue",
    "Inc.": "Incorporated",
    "Ltd.": "Limited",
}
MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
FRACTIONS = {"1/2": "one half", "1/3": "one third", "2/3": "two thirds", "1/4": "one quarter", "3/4": "three quarters"}


def _any_of(words: dict[str, str]) -> str:
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True)))


def _money(match: re.Match[str]) -> str:
    (unit, cent, cents) = CURRENCIES[match[1]]
    whole = match[2]
    fraction = match[3] or ""
    scale = match[4] or ""
    if scale or len(fraction) not in (0, 3):
        scale = {"k": " thousand", "m": " million", "b": " billion"}.get(scale.lower(), scale)
        return f"{whole}{fraction}{scale} {unit}s"
    small = int(fraction[1:] or 0)
    parts = [f"{whole} {unit}{'s' * (whole != '1')}"] if whole != "0" or not small else []
    return " and ".join(parts + ([f"{small} {cent if small == 1 else cents}"] if small else []))


def _unit(match: re.Match[str]) -> str:
    words = UNITS[match[2]]
    return f"{match[1]} " + (re.sub(r"s\b", "", words, count=1) if match[1] == "1" else words)


def _year(match: re.Match[str]) -> str:
    century = match[1]
    rest = match[2]
    return f"{century} " + ("hundred" if rest == "00" else f"oh {rest[1]}" if rest[0] == "0" else rest)


def _time(match: re.Match[str]) -> str:
    hour = int(match[1])
    minutes = match[2]
    half = match[3] or ""
    if minutes == "00":
        return f"{hour}{half}" if half else f"{hour} o'clock"
    return f"{hour} {'oh ' + minutes[1] if minutes[0] == '0' else minutes}{half}"


MARKUP: list[Rule] = [
    (r"^\n\s*(```|~~~).*", ""),  # a code fence; the code inside is read
    (r"^\n[\s|:=*_-]*$", ""),  # a rule, or the line under a table's head
    (r"^\n\s*(?:(?:#{1,6}|>+|[-*+•])\s+)+(?:\[[ xX]\]\s)?", ""),
    (r"^\n\s*(\d{1,3})[.)]\s", r"\1, "),
    (r"\]\([^)\s]*\)?", ""),  # a link's target
    (r"https?://(?:www\.)?([\w.-]*\w)(?:[^\s]*[\w/])?", r"\1"),
    (r"</?[a-z]+\s?/?>", " "),
    (r"^\s*\||\|\s*$", ""),
    (r"\s*\|", ","),
    (r"(?<=\w)_+(?=\w)", " "),
    (r"(?<!\S)[:;]-?[()DP](?!\S)", ""),
]
ENGLISH: list[Rule] = [
    (r"(?<=\d) ?[*×] ?(?=\d)", " times "),
    (r"~(?=[\d$€£])", "about "),
    (r"#(?=\d)|\bNo\. ?(?=\d)", "number "),
    (r"\b(\d{4})-(0[1-9]|1[0-2])-([0-3]\d)\b", lambda m: f"{MONTHS[int(m[2]) - 1]} {int(m[3])}, {m[1]}"),
    (r"(?:\(\d{3}\) ?|\b\d{3}-)\d{3}-\d{4}\b", lambda m: ", ".join(map(" ".join, re.findall(r"\d+", m[0])))),
    (r"(?<=\d)[-–](?=[$€£]?\d)", " to "),
    (r"(?<![\w)])[-−](?=[$€£]?\d)|(?<=\d )[-−](?= \d)", "minus "),
    (r"(?<![\d.,$€£])\b(1[5-9]|20(?=[1-9]))(\d\d)(?=s?\b)(?![.,]\d)", _year),
    (r"([$€£])(\d+(?:,\d{3})*)(\.\d+)?( (?:thousand|[mb]illion|trillion)\b|[kKmMbB]\b)?", _money),
    (r"(?<=\d) ?([aApP])\.?[mM]\b(?:\.(?=[ ,]*[a-z,]))?", lambda m: f" {m[1].upper()}-M"),
    (r"\b([01]?\d|2[0-3]):([0-5]\d)\b( [AP]-M)?", _time),
    (rf"(\d[\d.,]*) ?({_any_of(UNITS)})\b", _unit),
    (rf"(?<![\d/])(?:{_any_of(FRACTIONS)})(?![\d/])", lambda m: FRACTIONS[m[0]]),
    (rf"(?<!\w)(?:{_any_of(ABBREVIATIONS)})", lambda m: ABBREVIATIONS[m[0]]),
    (r"\bSt\.(?= [A-Z])", "Saint"),
    (r"\bSt\.", "Street"),
    (r"\b(Jan|Feb|Apr|Aug|Sep|Oct|Nov|Dec)t?\.", lambda m: next(n for n in MONTHS if n.startswith(m[1]))),
    (r"\b(?:[A-Z]\.)+(?= )", lambda m: "-".join(m[0][::2])),  # initials end no sentence
    (r" < ", " less than "),
    (r" > ", " greater than "),
]
LEFTOVERS: list[Rule] = [
    (r"[*_`~\[\]]|(?<!\w)#", ""),
    (r"[<>{}\\]", " "),
    (r"\s*[—–]\s*| - ", ", "),
    (r"(?<=\w)\s*\n$", "."),  # a heading or a list item ends like a sentence
    (r"\s+(?=[.,!?](?!\d))", ""),
    (r"\s+", " "),
]


def spoken(clause: str, english: bool = True) -> str:
    text = emoji.replace_emoji(clause, " ")
    text = "".join(c for c in text if c.isspace() or not unicodedata.category(c).startswith("C"))
    for pattern, replacement in MARKUP + ENGLISH * english + LEFTOVERS:
        text = re.sub(pattern, replacement, text)
    return text.strip()
