"""English as a person reads it. espeak-ng reads plain numbers and ordinals; these rules handle what it would mangle."""

from voxmesh.reading.english import dates, identifiers, names, quantities
from voxmesh.reading.rules import apply_rules


def read_english(text: str, before: str = "", day_first: bool = False) -> str:
    """`before` is the clause before, which may say what a number is. The order matters: each takes its digits away."""
    text = dates.read_dates(text, day_first)
    text = apply_rules(names.RULES, text)
    text = identifiers.read_identifiers(text, before)
    return apply_rules(dates.TIME_RULES + quantities.RULES, text)
