"""Abbreviations, streets and Roman numerals."""

import re

from voxmesh.reading.english.numerals import in_pairs, ordinal
from voxmesh.reading.rules import Rule, any_of, roman_value

# These abbreviations come before a word, so their full stop does not end a sentence.
PREFIXES = {
    "e.g.": "for example",
    "i.e.": "that is",
    "vs.": "versus",
    "approx.": "approximately",
    "Mr.": "Mister",
    "Mrs.": "Missus",
    "Ms.": "Miz",
    "Dr.": "Doctor",
    "St.": "Saint",
    "Prof.": "Professor",
    "Mt.": "Mount",
    "Capt.": "Captain",
    "Sgt.": "Sergeant",
    "Gen.": "General",
    "Rev.": "Reverend",
    "Fig.": "Figure",
    "Apt.": "Apartment",
    "Ste.": "Suite",
}
SUFFIXES = {"etc": "et cetera", "Jr": "Junior", "Sr": "Senior", "Inc": "Incorporated", "Ltd": "Limited"}
SUFFIXES |= {"Corp": "Corporation", "Dept": "Department"}
STREETS = {"St": "Street", "Dr": "Drive", "Ave": "Avenue", "Rd": "Road", "Blvd": "Boulevard", "Ln": "Lane"}
STREETS |= {"Ct": "Court", "Pl": "Place", "Hwy": "Highway", "Pkwy": "Parkway", "Sq": "Square"}
COMPASS = {"N": "North", "S": "South", "E": "East", "W": "West"}
ROMAN_NUMERAL = r"(?=[IVXL])((?:XL|L?X{0,3})(?:IX|IV|V?I{0,3}))(?<=[IVXL])\b"
NUMBERED_NOUNS = (
    "War|Part|Chapter|Volume|Book|Act|Scene|Phase|Stage|Type|Class|Level|Section|Article|Title|Episode|Bowl|Apollo"
)
RULERS = (
    "Henry|Edward|George|Charles|James|William|Richard|Elizabeth|Mary|Louis|Philip|Napoleon|Peter|Catherine|Alexander"
    "|Nicholas|Frederick|Wilhelm|Ivan|John|Paul|Pius|Leo|Benedict|Gregory|Francis|Ramesses"
)
NAME = r"(?:[A-Z][\w']*|\d+(?:st|nd|rd|th))"
FULL_STOP = r"(\.(?= *$|\s+[A-Z]))?\.?"  # An abbreviation's full stop is captured if it also ends the sentence.
STREET = rf"({any_of(STREETS)})\b{FULL_STOP}"


def _street(match: re.Match[str]) -> str:
    return f"{match[1]}{STREETS[match[2]]}{match[3] or ''}"


def _house_number(match: re.Match[str]) -> str:
    number = in_pairs(match[1]) if len(match[1]) in (3, 4) else match[1]
    return f"{number} {COMPASS[match[2]]} " if match[2] else f"{number} "


RULES: list[Rule] = [
    # St. and Dr. follow a street's name, and come before a saint's or a doctor's.
    (rf"(\b\d+ (?:[NSEW]\.? )?(?:{NAME} ){{1,3}})(?<!-M )(?<![AP]M ){STREET}", _street),
    (rf"(\b(?i:on|at|to|down|up|along|off|onto|of|and) (?!Mount |Port |Fort )(?:{NAME} ){{1,2}}){STREET}", _street),
    (rf"(\b{NAME} )(?!(?:St|Dr)\.? (?!(?:The|It|We|You|They|There|I|A)\b)[A-Z]){STREET}", _street),
    (rf"\b(\d+) (?:([NSEW])\.? )?(?=(?:{NAME} ){{1,3}}(?:{any_of(STREETS.values())})\b)", _house_number),
    (r"(?<=\w)\.(?= (?:Apt|Ste|Suite|Unit)\b)", ","),
    (r"\bNo\. ?(?=\d)", "number "),
    (rf"(?<!\w)(?:{any_of(PREFIXES)})", lambda m: PREFIXES[m[0]]),
    (rf"\b({any_of(SUFFIXES)})(?=\.){FULL_STOP}", lambda m: SUFFIXES[m[1]] + (m[2] or "")),
    (rf"\b({NUMBERED_NOUNS}) {ROMAN_NUMERAL}(?!')", lambda m: f"{m[1]} {roman_value(m[2])}"),
    (
        rf"\b({RULERS}) (?!I'|I (?!of|was|and|[a-z]+ed\b)\w|[IVXL]\. [A-Z]){ROMAN_NUMERAL}",
        lambda m: f"{m[1]} the {ordinal(roman_value(m[2]))}",
    ),
    (r"\b([A-Z][a-z]+ )(II|III|VI{1,3}|XI{1,3})\b", lambda m: f"{m[1]}{roman_value(m[2])}"),
    (r"\b(?:[A-Z]\.)+(?= )", lambda m: "-".join(m[0][::2])),  # Initials do not end a sentence.
]
