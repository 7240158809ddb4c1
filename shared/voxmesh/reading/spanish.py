"""Spanish dates, times, ordinals and money. espeak-ng reads the plain numbers."""

import re

from voxmesh.reading.continental import HOUR, MINUTE, Currency, date_rules, money_rules, spell
from voxmesh.reading.rules import Rule

MONTHS = "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre".split()  # noqa: SIM905
EURO = Currency("euro", "euros", "céntimo", "céntimos")
DOLLAR = Currency("dólar", "dólares", "centavo", "centavos")
PESO = Currency("peso", "pesos", "centavo", "centavos")
CURRENCIES = {"€": EURO, "EUR": EURO, "euro": EURO, "euros": EURO, "MXN": PESO, "peso": PESO, "pesos": PESO}
CURRENCIES |= {"$": DOLLAR, "US$": DOLLAR, "USD": DOLLAR, "dólar": DOLLAR, "dólares": DOLLAR}
CURRENCIES["£"] = Currency("libra", "libras", "penique", "peniques", is_feminine=True)
TITLES = {"Sr": "señor", "Sra": "señora", "Srta": "señorita", "Dr": "doctor", "Dra": "doctora"}
NOT_A_NOUN = r"de|del|en|y|e|o|a|al|con|por|para|que|es|fue"


def _count(number: int, is_feminine: bool = False) -> str:
    """Before a noun, "uno" becomes "un" or "una"."""
    return spell(number, "es", "cardinal-feminine" if is_feminine else "cardinal-masculine")


def _money(units: int, cents: int, currency: Currency) -> str:
    if cents and not units:
        return f"{_count(cents)} {currency.cent if cents == 1 else currency.cents}"
    of = "de " if units and not units % 1_000_000 else ""
    amount = f"{_count(units, currency.is_feminine)} {of}{currency.unit if units == 1 else currency.units}"
    return f"{amount} con {cents}" if cents else amount


def _time(match: re.Match[str]) -> str:
    hour = _count(int(match[1]), is_feminine=True)
    if minute := int(match[2]):
        return f"{hour} y {minute}"
    return f"{hour} horas" if match[3] and int(match[1]) != 1 else hour


def _ordinal(match: re.Match[str]) -> str:
    """Before a masculine noun, "primero" and "tercero" lose their last letter."""
    is_before_noun = re.match(rf" (?!(?:{NOT_A_NOUN})\b)[a-záéíóú]{{2}}", match.string[match.end() :])
    if match[2] in ("ª", "ra", "da", "ta"):
        return spell(match[1], "es", "ordinal-feminine")
    is_shortened = match[2] in ("er", "ᵉʳ") or is_before_noun
    return spell(match[1], "es", "ordinal-masculine-adjective" if is_shortened else "ordinal-masculine")


RULES: list[Rule] = [
    *date_rules(lambda day, month, year: f"{day} de {MONTHS[month - 1]} de {year}"),
    (r"(?<=\d) ?º ?(?=[CF]\b)", "°"),
    (r"(?<![\d.,])\b([1-9]\d{0,2})(?:\.(?=[ºªeᵉ°]))?(º|ª|er|ᵉʳ|(?<=\.)°|[rdt][oa])(?!\w)", _ordinal),
    (r"\$ ?(?=\d[\d.,]* (?:pesos|MXN|dólares|USD)\b)", ""),
    *money_rules(CURRENCIES, _money, "mil millones|millón|millones", "de {}".format),
    (r"(?<![\d.,])\b(\d?1)(?= mill(?:ón|ones)\b)", lambda m: _count(int(m[1]))),
    (r"(?<=:\d\d) ?[-–] ?(?=\d\d?:)", " a "),
    (rf"{HOUR}:{MINUTE}( ?(?:horas|hrs?|hs?)\b)?", _time),
    (r"(?<=\bla )1\b(?![.,]\d)", "una"),
    (r"\b([ap])\. ?m\.(\s*$)?", lambda m: f"{m[1]} eme{'' if m[2] is None else '.'}".replace("p ", "pe ")),
    (rf"\b({'|'.join(TITLES)})\.(?= \w)", lambda m: TITLES[m[1]]),
    (r"(?<![\w)])(?<!\d )[-−](?=\d)", "menos "),
]
