"""Numbers in words, for a voice that takes letters. espeak-ng spells them out for the other voices."""

import re
from functools import cache

from unicode_rbnf import FormatPurpose, RbnfEngine

from voxmesh.core.voices import base_language

NUMBER = re.compile(r"(\d+)")
ENGLISH_NUMBER = re.compile(r"((?:\d{1,3}(?:,\d{3}){1,4}(?!\d)|\d+)(?:\.\d+)?)(?:(st|nd|rd|th)\b)?")
MAX_DIGITS = 15  # a longer number is read digit by digit


@cache
def _engine(language: str) -> RbnfEngine | None:
    return RbnfEngine.for_language(language) if language in RbnfEngine.get_supported_languages() else None


def spell_numbers(text: str, language: str) -> str:
    """The digits stay in a language for which Unicode's CLDR has no rules."""
    language = base_language(language)
    if not (NUMBER.search(text) and (engine := _engine(language))):
        return text

    def digit_by_digit(digits: str) -> str:
        return " ".join(engine.format_number(int(digit)).text for digit in digits)

    def spell(match: re.Match[str]) -> str:
        whole, _, fraction = match[1].replace(",", "").partition(".")
        if len(whole) > MAX_DIGITS or whole.startswith("0"):
            words = digit_by_digit(whole)
        else:
            purpose = FormatPurpose.ORDINAL if match.lastindex == 2 else FormatPurpose.CARDINAL
            words = engine.format_number(int(whole), purpose).text
        return f" {words} point {digit_by_digit(fraction)} " if fraction else f" {words} "

    spelled = (ENGLISH_NUMBER if language == "en" else NUMBER).sub(spell, text)
    return re.sub(r" (?=[.,!?;:])", "", " ".join(spelled.split()))
