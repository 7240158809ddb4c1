import random

import pytest

from voxmesh.text.clauses import MAX_CLAUSE_CHARACTERS, MAX_WORD_CHARACTERS, ClauseCutter
from voxmesh.text.spoken import spoken


def clauses_of(*pieces):
    cutter = ClauseCutter()
    return [clause for piece in pieces for clause in cutter.push(piece)] + cutter.flush()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Sure, I can. Ask me!", ["Sure,", "I can.", "Ask me!"]),
        ("Dr. Lee paid $3.50 today. Really?", ["Doctor Lee paid 3 dollars and 50 cents today.", "Really?"]),
        ("Pi is 3.14 or so.", ["Pi is 3.14 or so."]),
        ("It is a very old city that lies on a river.", ["It is a very old city", "that lies on a river."]),
        ("# Title\n\n- **One** thing\n* `two_things`\n", ["Title.", "One thing.", "two things."]),
        ("1. Mix\r\n2. Bake it", ["1, Mix.", "2, Bake it"]),
        ("See [the docs](https://example.com/a_b).", ["See the docs."]),
        ("Visit https://www.example.com/x?y=1 now", ["Visit example.com now"]),
        ("| a | b |\n|---|---|\n| 1 | 2 |\n", ["a, b", "1, 2"]),
        ("```python\nprint(x)\n```\n", ["print(x)"]),
        ("Great job 🎉👍🏽!", ["Great job!"]),
        ("Fruit (e.g. figs) vs. nuts", ["Fruit (for example figs) versus nuts"]),
        ("In 1999 it was -5°C", ["In 19 99 it was minus 5 degrees Celsius"]),
        ("Walk 1 km or 5-10 km", ["Walk 1 kilometer or 5 to 10 kilometers"]),
        ("It cost $2.5 million or £1", ["It cost 2.5 million dollars or 1 pound"]),
        ("Come at 3:05 pm on 2024-03-09", ["Come at 3 oh 5 P-M on March 9, 20 24"]),
        ("Call 555-123-4567", ["Call 5 5 5, 1 2 3, 4 5 6 7"]),
        ("The U.S. is big", ["The U-S is big"]),
        ("2 * 3 = 6", ["2 times 3 = 6"]),
        ("[[h@l'oU]] a\x00b", ["h@l'oU ab"]),
    ],
)
def test_text_is_cut_and_read_sensibly(text, expected):
    assert [said for said in map(spoken, clauses_of(text)) if said] == expected


def test_cuts_depend_on_the_text_alone_lose_nothing_and_are_bounded():
    rng = random.Random(0)
    words = ["Dr.", "cat", "and", "3.", "14", ",", ". ", " ", " ", " ", "\n", "好。", "**", "x" * 70, "🙂"]
    for _ in range(300):
        text = "".join(rng.choices(words, k=rng.randint(1, 120)))
        cuts = sorted(rng.choices(range(len(text)), k=20))
        whole = clauses_of(text)
        assert clauses_of(*text) == whole
        assert clauses_of(*(text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))) == whole
        assert "".join("".join(whole).split()) == "".join(text.split())
        assert all(len(clause) <= MAX_CLAUSE_CHARACTERS + MAX_WORD_CHARACTERS for clause in whole)


def test_clauses_grow_with_the_speech_that_is_already_playing():
    assert [len(clause.split()) for clause in clauses_of("Sure, " + "word " * 150)] == [1, 6, 18, 48, 48, 30]


def test_the_first_clause_does_not_grow_with_the_reply():
    assert clauses_of("word " * 20)[0] == clauses_of("word " * 200)[0] == "\n" + "word " * 8
