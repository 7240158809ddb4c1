"""English as a person reads it. espeak-ng reads plain numbers and ordinals; these rules handle what it would mangle."""

from voxmesh.reading.english import capitals, dates, identifiers, names, quantities
from voxmesh.reading.rules import apply_rules


def read_english(text: str, previous_clause: str = "", day_first: bool = False) -> str:
    """`previous_clause` may say what kind of number this clause holds.

    The order of the rule sets matters, since each rewrites its digits so that the later ones do not match them.
    """
    text = capitals.read_capitals(text, previous_clause)
    text = dates.read_dates(text, day_first)
    text = apply_rules(names.RULES, text)
    text = identifiers.read_identifiers(text, previous_clause)
    return apply_rules(dates.TIME_RULES + quantities.RULES, text)
