"""Numbers that name something, and are read digit by digit: phones, codes, orders and postcodes."""

import re

from voxmesh.reading.english.numerals import digit_by_digit, in_groups, in_pairs
from voxmesh.reading.rules import Rule, apply_rules

START = r"(?<![\w$€£¥₹])(?<!\d[.,:-])"
END = r"\b(?![.,:-]\d| ?[%°])"
# A cue word marks the number just after it as an identifier, and also any long number in its clause or the next.
CUE = (
    r"(?i:\b(?:(?:pass|zip|post)?codes?|pin|otp|password|id|order|ticket|account|reference|ref|confirmation|tracking"
    r"|invoice|booking|reservation|serial|policy|claim|case|zip|extension|phone|cvv|dial|call|text|ending|ends)\b)"
)
FILLER = r"(?i:(?:[ :#]+(?:is|was|number|no\.|in|with|us|at|me|on))*[ :#]+)"
STRONG_CUE = r"(?i:code|pin|otp|password|cvv|extension|ending|ends)"
STATE = (
    "Alabama|Alaska|Arizona|Arkansas|California|Colorado|Connecticut|Delaware|Florida|Georgia|Hawaii|Idaho|Illinois"
    "|Indiana|Iowa|Kansas|Kentucky|Louisiana|Maine|Maryland|Massachusetts|Michigan|Minnesota|Mississippi|Missouri"
    "|Montana|Nebraska|Nevada|New Hampshire|New Jersey|New Mexico|New York|(?:North|South) (?:Carolina|Dakota)|Ohio"
    "|Oklahoma|Oregon|Pennsylvania|Rhode Island|Tennessee|Texas|Utah|Vermont|(?:West )?Virginia|Washington|Wisconsin"
    r"|Wyoming|District of Columbia|Puerto Rico|D-C|D\.C\."
)
# A number after a state's name is a ZIP code if a town comes before, or if no word follows that it could count.
ZIP_CODE = re.compile(
    rf"(?:\b[A-Z]\w+,\s+(?i:{STATE}),?\s+|\b(?i:{STATE}),?\s+(?=[\d-]+(?! [a-z]|\d)))(\d{{5}}(?:-\d{{4}})?){END}"
)
EMERGENCY = r"[2-9]11|999|112|988|000"


def _spell(text: str) -> str:
    """Spell out each run of digits or capitals, with a pause between runs."""
    runs = re.findall(r"\d+|[A-Z]+", text)
    return ", ".join(in_groups(run) if run.isdigit() else "-".join(run) for run in runs)


def _is_round(digits: str) -> bool:
    return digits.endswith("00") and not digits.startswith("0")


def _read_after_cue(match: re.Match[str]) -> str:
    """Spell out the number, unless it is a count or a year, as in "order 500 pens" or "the case in 1999"."""
    cue, number = match.groups()
    if not re.search(rf"{STRONG_CUE}|#|number", cue):
        is_year = re.fullmatch(r"(19|20)\d\d", number) and cue.endswith(" in ")
        is_short = len(number) == 3 and not re.fullmatch(EMERGENCY, number)
        if is_year or is_short or (number.isdigit() and _is_round(number)):
            return match[0]
    return cue.replace("#", " number ").replace("number  number", "number") + _spell(number)


def _read_hyphenated_pair(match: re.Match[str]) -> str:
    """Leave a rising range or a season such as 2024-25 as it is, and spell out any other pair."""
    first, second = match.groups()
    is_phone = (len(first), len(second)) == (3, 4) and not (first.endswith("0") and second.endswith("0"))
    is_season = len(first) == 4 and len(second) == 2
    is_range = not (second.startswith("0") or first.startswith("0")) and int(first) < int(second)
    return match[0] if is_season or (is_range and not is_phone) else _spell(match[0])


def _spell_unless_round(digits: str) -> str:
    return digits if _is_round(digits) else in_groups(digits)


def _read_bare_number(match: re.Match[str]) -> str:
    return _spell_unless_round(match[0])


RULES: list[Rule] = [
    (r"(?i)\b(?:ext\.?|x(?=\d{3,5}\b)(?<=\d x)) ?(?=\d)", "extension "),
    (r"(?<!\w)\+(?=(?:[ .()-]{0,2}\d){8})\d(?:[ .()-]{0,2}\d)+", lambda m: "plus " + _spell(m[0])),
    (rf"{START}(?:1[ .-])?(?:\(\d{{3}}\) ?|\d{{3}}[ .-])\d{{3}}[ .-]\d{{4}}{END}", lambda m: _spell(m[0])),
    (
        rf"{START}(?:\(?0\d{{1,4}}\)?(?: \d{{2,6}}){{2,4}}|0\d{{4}} \d{{6}}|\d{{4}}(?: \d{{4}}){{3}}){END}",
        lambda m: _spell(m[0]),
    ),
    (rf"{START}\d+(?:-\d+){{2,}}\b", lambda m: _spell(m[0])),
    (r"\b\d{1,3}(?:\.\d{1,3}){3}\b(?![.,]\d)", lambda m: " dot ".join(map(digit_by_digit, m[0].split(".")))),
    (r"\b([A-Z]{2}),? (\d{5}(?:-\d{4})?)\b(?<!000)", lambda m: _spell(m[0])),
    (rf"({CUE}{FILLER})(\d{{3,}}(?:-\d+|(?: \d{{3,4}})+)?){END}", _read_after_cue),
    (
        r"\b(?=(?:[A-Z-]*\d){3})(?=[\d-]*[A-Z])(?!\d+(?:[KMGT]B?|[AP]M|[VW])\b)[A-Z\d]+(?:-[A-Z\d]+)*\b",
        lambda m: _spell(m[0]),
    ),
    (rf"{START}(\d{{3,}})-(\d{{2,}}){END}", _read_hyphenated_pair),
    (
        rf"(?i)\b(room|flight|suite|apartment|gate|route|highway) #?([1-9]\d{{2,3}}){END}",
        lambda m: f"{m[1]} {in_pairs(m[2])}",
    ),
    (rf"{START}(?:0\d{{2,}}|\d{{7,}}){END}", _read_bare_number),
    (rf"(?<=#)\d{{4,}}{END}", _read_bare_number),
]


def _read_zip_codes(text: str, previous_clause: str) -> str:
    if not re.search(r"\d{5}", text):
        return text
    for match in ZIP_CODE.finditer(f"{previous_clause} {text}"):
        if not match[1].endswith("000") or "-" in match[1]:
            text = re.sub(rf"\b{match[1]}\b", _spell(match[1]), text)
    return text


def read_identifiers(text: str, previous_clause: str) -> str:
    text = _read_zip_codes(text, previous_clause)
    follows_cue = re.search(rf"{CUE}{FILLER}?\s*$", previous_clause)
    if follows_cue and (match := re.match(rf"\s*(?:(?:is|was|in|with|number) )*(\d{{3,}}){END}", text)):
        text = text.replace(match[1], _spell_unless_round(match[1]), 1)
    text = apply_rules(RULES, text)
    if re.search(CUE, f"{previous_clause} {text}"):
        text = re.sub(rf"{START}\d{{5,}}{END}", _read_bare_number, text)
    return text
