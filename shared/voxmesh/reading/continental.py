"""What German, French and Spanish share: numbers in words, dates in digits, and amounts of money."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

from unicode_rbnf import RbnfEngine

from voxmesh.reading.rules import Rule, any_of

DAY = r"(3[01]|[12]\d|0?[1-9])"
MONTH_NUMBER = r"(1[0-2]|0?[1-9])"
HOUR = r"(?<![\d:.,])([01]?\d|2[0-4])"
MINUTE = r"([0-5]\d)(?![\d:])"
# A point or a comma before one or two digits is the decimal mark, and before three it separates thousands.
AMOUNT = r"(\d{1,3}(?:[. ]\d{3}){1,4}|\d{1,3}(?:,\d{3})+(?=\.\d)|\d{1,12})(?:[,.](\d\d?)|,[-–])?(?![.,]?\d)"


class Currency(NamedTuple):
    unit: str
    units: str
    cent: str
    cents: str
    is_feminine: bool = False


@cache
def _engine(language: str) -> RbnfEngine:
    return RbnfEngine.for_language(language)


def spell(number: int | str, language: str, ruleset: str) -> str:
    """`ruleset` is the name of one of CLDR's, without its prefix "spellout-"."""
    return _engine(language).format_number(int(number), ruleset_names=[f"spellout-{ruleset}"]).text


def date_rules(read_date: Callable[[int, int, str], str]) -> list[Rule]:
    """`read_date` takes the day, the month and the year."""
    return [
        (
            r"(?<![\d-])(\d{4})-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])(?!-?\d)",
            lambda m: read_date(int(m[3]), int(m[2]), m[1]),
        ),
        (
            rf"(?<![\w./-]){DAY}([./-]){MONTH_NUMBER}\2(\d{{4}}|(?<=\d\d[./]\d\d[./])\d\d)(?![./-]?\d)",
            lambda m: read_date(int(m[1]), int(m[3]), m[4]),
        ),
    ]


def money_rules(
    currencies: Mapping[str, Currency],
    read_amount: Callable[[int, int, Currency], str],
    scales: str,
    before_scaled_unit: Callable[[str], str],
) -> list[Rule]:
    """`read_amount` takes the units and the cents. `scales` matches words such as "million"."""
    symbol = any_of(key for key in currencies if not key.isalpha() or key.isupper())
    name = any_of(currencies)

    def read(match: re.Match[str]) -> str:
        cents = int((match[2] or "").ljust(2, "0"))
        return read_amount(int(re.sub(r"\D", "", match[1])), cents, currencies[match[3]])

    return [
        (rf"(?<![\w])(?<!\d )({symbol}) ?(\d(?:[\d.,]*\d)?(?: (?:{scales}))?)", r"\2 \1"),
        (rf"(?<=\d )({scales}) ?({symbol})(?!\w)", lambda m: f"{m[1]} {before_scaled_unit(currencies[m[2]].units)}"),
        (rf"(?<![\w.,]){AMOUNT} ?({name})(?!\w)", read),
    ]
