"""German dates, times, ordinals and money. espeak-ng reads the plain numbers."""

import re

from voxmesh.reading.continental import DAY, HOUR, MINUTE, MONTH_NUMBER, Currency, date_rules, money_rules, spell
from voxmesh.reading.rules import Rule, any_of, apply_rules

MONTHS = "Januar Februar März April Mai Juni Juli August September Oktober November Dezember".split()  # noqa: SIM905
SHORT_MONTH = r"(Jan|Feb|Apr|Aug|Sept?|Okt|Nov|Dez)\."
MONTH = rf"(?:(?:{any_of(MONTHS)}|Jänner)\b|{SHORT_MONTH.replace('(', '(?:')})"
POSSESSIVE = "(?:[mdsk]?ein|ihr|unser|eur)"
# The word before an ordinal decides its ending. After "der" it is -e, or -en where a preposition comes first.
BEFORE_E = rf"d(?:er|ie|as)|ins|ans|{POSSESSIVE}e|(?:jed|dies)e[rs]?"
BEFORE_EN = rf"am|im|vom|zu[mr]|beim|de[mns]|{POSSESSIVE}e[mnrs]|(?:jed|dies)e[mn]"
PREPOSITION = "in|an|auf|aus|bei|mit|nach|seit|von|vor|zu|ab|bis|während|unter|hinter|über"
# A number with a full stop is an ordinal after one of these words, or before one of the next.
BEFORE_ORDINAL = re.compile(rf"(?i:{BEFORE_E}|{BEFORE_EN})")
BEFORE_DATE = re.compile(r"(?i:ab|bis|seit|und|oder|von|ist|als|mittwoch|\w+tag)")  # Here the next word decides.
AFTER_ORDINAL = re.compile(rf"{MONTH}|(?:und|bis|oder|Jahrhunderts?|Platz|Stock|Klasse|Mal|Auflage|Geburtstag)\b")
ABBREVIATIONS = {
    "z.B.": "zum Beispiel",
    "z. B.": "zum Beispiel",
    "d.h.": "das heißt",
    "d. h.": "das heißt",
    "bzw.": "beziehungsweise",
    "ca.": "circa",
    "Nr.": "Nummer",
    "Mio.": "Millionen",
    "Mrd.": "Milliarden",
}
EURO = Currency("Euro", "Euro", "Cent", "Cent")
DOLLAR = Currency("Dollar", "Dollar", "Cent", "Cent")
FRANC = Currency("Franken", "Franken", "Rappen", "Rappen")
CURRENCIES = {"€": EURO, "EUR": EURO, "Euro": EURO, "$": DOLLAR, "USD": DOLLAR, "Dollar": DOLLAR}
CURRENCIES |= {"CHF": FRANC, "Franken": FRANC, "£": Currency("Pfund", "Pfund", "Penny", "Pence")}
CONTEXT_CHARACTERS = 40


def _count(number: int) -> str:
    return "ein" if number == 1 else str(number)


def _money(units: int, cents: int, currency: Currency) -> str:
    if cents and not units:
        return f"{_count(cents)} {currency.cent if cents == 1 else currency.cents}"
    return f"{_count(units)} {currency.units} {cents or ''}".rstrip()


def _time(hour: str, minute: str | None) -> str:
    return f"{_count(int(hour))} Uhr {int(minute or 0) or ''}".rstrip()


def _ending(before: str) -> str:
    before = re.sub(r"\d+\.\s*(?:und|oder|bis|[-–,])\s*$", "", before)  # Two ordinals may share an article.
    if re.search(rf"(?i)\b(?:{BEFORE_EN}|(?:{PREPOSITION})(?:\s+der)?)\s+$", before):
        return "n"
    return "" if re.search(rf"(?i)\b(?:{BEFORE_E})\s+$", before) else "r"


def _read_ordinals(text: str, previous_clause: str) -> str:
    def read(match: re.Match[str]) -> str:
        before = f"{previous_clause} {text[: match.start()]}"[-CONTEXT_CHARACTERS:]
        ending = _ending(before)
        after = text[match.end() :].lstrip()
        follows_article = BEFORE_ORDINAL.fullmatch("".join(before.split()[-1:]))
        if not (follows_article or AFTER_ORDINAL.match(after) or re.match(r"[a-zäöü,–-]", after)):
            return match[0]
        if ending == "r" and re.match("Klasse|Auflage|Mal", after):
            ending = "s" if after.startswith("Mal") else ""
        return spell(match[1], "de", "ordinal") + ending + ("" if after else ".")

    return re.sub(r"(?<![\w.,:])(\d{1,3})\.(?![\d.])", read, text)


BEFORE_ORDINALS: list[Rule] = [
    (rf"(?<!\w)(?:{any_of(ABBREVIATIONS)})", lambda m: ABBREVIATIONS[m[0]]),
    *date_rules(lambda day, month, year: f"{day}. {MONTHS[month - 1]} {year}"),
    (rf"(?<![\w.]){DAY}\. {MONTH_NUMBER}\. (?=\d{{4}}\b)", lambda m: f"{m[1]}. {MONTHS[int(m[2]) - 1]} "),
    (
        rf"(?:(?<=[Aauo]m )|(?<=de[mnr] )|(?<=bis )|(?<=ab )|^ ?){DAY}\.{MONTH_NUMBER}\.(?!\d)(\s*$)?",
        lambda m: f"{m[1]}. {MONTHS[int(m[2]) - 1]}{'' if m[3] is None else '.'}",
    ),
    (rf"(?<=\d\. ){SHORT_MONTH}(?=.)", lambda m: next(month for month in MONTHS if month.startswith(m[1]))),
    (r"(?<=\d\.) ?[-–] ?(?=\d\d?\.)", " bis "),
]
AFTER_ORDINALS: list[Rule] = [
    *money_rules(CURRENCIES, _money, "Million(?:en)?|Milliarden?", str),
    (r"(?<![\d.,])1 (?=Million\b|Milliarde\b)", "eine "),
    (r"(?<=\d) ?[-–] ?(?=\d\d?(?:[:.]\d\d)? ?Uhr)|(?<=:\d\d) ?[-–] ?(?=\d\d?:)", " bis "),
    (rf"{HOUR}(?:[:.]{MINUTE})? ?Uhr\b", lambda m: _time(m[1], m[2])),
    (rf"{HOUR}:{MINUTE}", lambda m: _time(m[1], m[2])),
    (
        r"(?<![\w.,])1[1-9]\d\d(?![.,]?\d| (?:Euro|Dollar|Franken|Pfund))\b",
        lambda m: spell(m[0], "de", "numbering-year"),
    ),
    (r"(?<![\w)])(?<!\d )[-−](?=\d)", "minus "),
]


def read_german(text: str, previous_clause: str) -> str:
    return apply_rules(AFTER_ORDINALS, _read_ordinals(apply_rules(BEFORE_ORDINALS, text), previous_clause))
