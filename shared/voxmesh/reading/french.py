"""French dates, times, ordinals and money. espeak-ng reads the plain numbers."""

import re

from voxmesh.reading.continental import HOUR, MINUTE, Currency, date_rules, money_rules, spell
from voxmesh.reading.rules import Rule, any_of, roman_value

MONTHS = "janvier février mars avril mai juin juillet août septembre octobre novembre décembre".split()  # noqa: SIM905
EURO = Currency("euro", "euros", "centime", "centimes")
DOLLAR = Currency("dollar", "dollars", "cent", "cents")
CURRENCIES = {"€": EURO, "EUR": EURO, "euro": EURO, "euros": EURO, "$": DOLLAR, "USD": DOLLAR, "dollars": DOLLAR}
CURRENCIES["£"] = Currency("livre", "livres", "penny", "pence", is_feminine=True)
CURRENCIES["CHF"] = Currency("franc", "francs", "centime", "centimes")


def _feminine(number: int) -> str:
    return spell(number, "fr", "cardinal-feminine") if number % 10 == 1 and number < 100 else str(number)


def _money(units: int, cents: int, currency: Currency) -> str:
    if cents and not units:
        return f"{cents} {currency.cent if cents == 1 else currency.cents}"
    number = _feminine(units) if currency.is_feminine else units
    unit = currency.unit if units < 2 else currency.units
    return f"{number} {_of(unit) if units and not units % 1_000_000 else unit} {cents or ''}".rstrip()


def _of(units: str) -> str:
    return f"d'{units}" if units.startswith("e") else f"de {units}"


def _time(match: re.Match[str]) -> str:
    hour = int(match[1])
    minute = int(match[2] or 0)
    return f"{_feminine(hour)} {'heure' if hour < 2 else 'heures'} {_feminine(minute) if minute else ''}".rstrip()


def _ordinal(number: int | str, suffix: str) -> str:
    return spell(number, "fr", "ordinal-feminine" if suffix.startswith(("re", "ère", "ʳ")) else "ordinal-masculine")


RULES: list[Rule] = [
    *date_rules(lambda day, month, year: f"{day} {MONTHS[month - 1]} {year}"),
    (r"(?<=\d )(janv|févr|avr|juil|sept|oct|nov|déc)\.(?=.)", lambda m: next(n for n in MONTHS if n.startswith(m[1]))),
    (rf"(?<![\d.,])\b0?1(?= (?:{any_of(MONTHS)})\b)", "premier"),
    (r"\b2nd(e?)s?\b", r"second\1"),
    (r"(?<![\d.,])\b(\d{1,4})(er|ère|re|i?[èe]me|e|ᵉʳ|ʳᵉ|ᵉ)s?\b", lambda m: _ordinal(m[1], m[2])),
    (
        r"\b(I(?=er\b)|[IVX]{2,6}|[VX](?=\S+ (?:siècle|République|arrondissement)))(er|ème|e|ᵉ)\b",
        lambda m: _ordinal(roman_value(m[1]), m[2]),
    ),
    *money_rules(CURRENCIES, _money, "millions?|milliards?", _of),
    (r"(?:(?<=\dh)|(?<=\d h)|(?<=[h:]\d\d)) ?[-–] ?(?=\d\d? ?[h:])", " à "),
    (rf"{HOUR} ?h(?: ?{MINUTE})?(?![\w'’])", _time),
    (rf"{HOUR}:{MINUTE}(?: ?h\b| heures\b)?", _time),
    (r"(?<![\d.,])\b([2-5]?1)(?= (?:heure|minute|seconde)s?\b)", lambda m: _feminine(int(m[1]))),
    (r"\bM\.(?= [A-ZÉ])", "Monsieur"),
    (r"(?<![\w)])(?<!\d )[-−](?=\d)", "moins "),
]
