"""Numbers for a voice that takes letters."""

import pytest

from voxmesh.reading.digits import spell_numbers


@pytest.mark.parametrize(
    ("language", "text", "spoken"),
    [
        ("en-us", "Gate 12, on the 21st.", "Gate twelve, on the twenty-first."),
        ("en", "1,200 or 0.75 of A4", "one thousand two hundred or zero point seven five of A four"),
        ("en", "007 and " + "1" * 16, "zero zero seven and" + " one" * 16),
        ("uk", "Маю 12 книг.", "Маю дванадцять книг."),
        ("xx", "Gate 12", "Gate 12"),
    ],
)
def test_digits_become_words(language, text, spoken):
    assert spell_numbers(text, language) == spoken
