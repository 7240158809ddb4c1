import io
import random
import re
import textwrap
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from voxmesh.errors import StartupError
from voxmesh.reading import blocks
from voxmesh.reading.clauses import MAX_CLAUSE_CHARACTERS, ClauseCutter, ClauseLengths
from voxmesh.reading.lexicon import load_lexicon
from voxmesh.reading.scripts import script_runs
from voxmesh.reading.spoken import TextNormalizer
from voxmesh.reading.words import MAX_WORD_CHARACTERS
from voxmesh_services.cli.say import _read_text


def clauses_of(*texts, lengths=ClauseLengths(), markdown=True):  # noqa: B008
    cutter = ClauseCutter(lengths, markdown)
    return [clause for text in texts for clause in cutter.push(text)] + cutter.flush()


def read(text, normalizer=TextNormalizer(takes_phonemes=True), lengths=ClauseLengths()):  # noqa: B008
    clauses = clauses_of(text, lengths=lengths)
    return [item for pair in zip(clauses, ["", *clauses], strict=False) for item in normalizer.normalize(*pair)]


def said(text, language="en"):
    return " ".join(item for item in read(text, TextNormalizer(language)) if isinstance(item, str))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Sure, I can. Ask me!", ["Sure,", "I can.", "Ask me!"]),
        ("Dr. Lee paid $3.50 today. Really?", ["Doctor Lee paid 3 dollars and 50 cents today.", "Really?"]),
        ("Pi is 3.14 or so.", ["Pi is 3.14 or so."]),
        ("It is a very old city that lies on a river.", ["It is a very old city", "that lies on a river."]),
        ("# Title\n\n- **One** thing\n* `two_things`\n", ["Title.", 0.4, 0.5, "One thing.", "two things."]),
        ("1. Mix\r\n2. Bake it", ["1, Mix.", "2, Bake it"]),
        ("See [the docs](https://example.com/a_b).", ["See the docs."]),
        ("Visit https://www.example.com/x?y=1 now", ["Visit example.com now"]),
        ("| a | b |\n|---|---|\n| 1 | 2 |\n", ["a, b.", "a: 1, b: 2."]),
        ("Run it:\n```python\nprint(x)\n```\nThen `ls`.", ["Run it:", "print(x)", "Then ls."]),
        ("---\ntitle: My post\ntags:\n  - a\n---\nHello.", ["Hello."]),
        ("---\nNote: this is said.", ["Note:", "this is said."]),
        ("A<!-- not. said,\nat all -->b. <!--x-->", ["A", "b."]),
        ("![Cat, asleep.](cat.png) See [this][1] &amp; me.[^2]\n[1]: http://a.b/c\n", ["See this & me."]),
        ('One <break time="700ms"/> two <break time="99s" />', ["One", 0.7, "two", 10]),
        ("Say [Nguyen](/ŋwɪn/) and [docs](/docs/).", ["Say [[ŋwɪn]] and docs."]),
        ("\U000f0000[[a]]", ["a"]),
        (
            "Extraordinarily uncharacteristic counterrevolutionaries never\nrest.",
            ["Extraordinarily uncharacteristic counterrevolutionaries never rest."],
        ),
        ("Great job 🎉👍🏽!", ["Great job!"]),
        ("Fruit (e.g. figs) vs. nuts", ["Fruit (for example figs) versus nuts"]),
        ("In 1999 it was -5°C", ["In 19 99 it was minus 5 degrees Celsius"]),
        ("Walk 1 km or 5-10 km", ["Walk 1 kilometer or 5 to 10 kilometers"]),
        ("It cost $2.5 million or £1", ["It cost 2.5 million dollars or 1 pound"]),
        ("Come at 3:05 pm on 2024-03-09", ["Come at 3 oh 5 P-M on March 9th, 20 24"]),
        ("The U.S. is big", ["The U-S is big"]),
        ("2 * 3 = 6", ["2 times 3 = 6"]),
        ("[[h@l'oU]] a\x00b", ["h@l'oU ab"]),
    ],
)
def test_text_is_cut_and_read_sensibly(text, expected):
    assert read(text) == expected


READINGS = {
    "Call 555-0134.": "Call five five five, zero one three four.",
    "Try (415) 555-2671 ext. 204": "Try four one five, five five five, two six seven one extension two zero four",
    "+44 20 7946 0958": "plus four four, two zero, seven nine four six, zero nine five eight",
    "020 7946 0958": "zero two zero, seven nine four six, zero nine five eight",
    "1-800-555-0199": "one, eight zero zero, five five five, zero one nine nine",
    "Dial 911.": "Dial nine one one.",
    "Your code is 482913.": "Your code is four eight two, nine one three.",
    "Use 73920 as your PIN.": "Use seven three nine two zero as your PIN.",
    "The card ending in 4242": "The card ending in four two four two",
    "Beverly Hills, CA 90210": "Beverly Hills, C-A, nine zero two one zero",
    "Order 2024-1187": "Order two zero two four, one one eight seven",
    "Ticket #48213 or XJ4921": "Ticket number four eight two one three or X-J, four nine two one",
    "Order 500 pens, or 500-1000": "Order 500 pens, or 500 to 1000",
    "From 1990-1995": "From 19 90 to 19 95",
    "Room 205": "Room 2 oh 5",
    "12 Elm Dr.": "12 Elm Drive.",
    "Ask Dr. Lee at 1600 N. Oak Ave. today": "Ask Doctor Lee at 16 hundred North Oak Avenue today",
    "It is on Main St. The door is red.": "It is on Main Street. The door is red.",
    "Visit St. Louis": "Visit Saint Louis",
    "12/25/2026 or 25/12/2026": "December 25th, 20 26 or December 25th, 20 26",
    "Mar. 3 to Jun. 9": "March 3rd to June 9th",
    "Mon-Fri from 3 May": "Monday to Friday from the 3rd of May",
    "9am-5pm; 24/7": "9 A-M to 5 P-M; 24 seven",
    "$5/month or $9.99/yr": "5 dollars per month or 9 dollars and 99 cents per year",
    "1:23:45": "1 hour, 23 minutes and 45 seconds",
    "Henry VIII; World War II": "Henry the 8th; World War 2",
    "John Lennon wrote a Book List": "John Lennon wrote a Book List",
    "Austin, Texas 78701": "Austin, Texas seven eight seven zero one",
    "Albany, New York 12207 is far": "Albany, New York one two two zero seven is far",
    "In Texas 25300 people voted": "In Texas 25300 people voted",
    "STOP. THEY TOLD US TO WAIT.": "STOP. THEY TOLD us TO WAIT.",
    "THE US ARMY TOLD US. DO IT now": "THE US ARMY TOLD us. DO it now",
    "the US and the IT team": "the US and the IT team",
    "To finish, press #.": "To finish, press pound.",
    "Press * or dial *67 or enter 12#": "Press star or dial star 6 7 or enter 1 2 pound",
    "Press **#** or `*` for the # of rooms": "Press pound or star for the number of rooms",
    "Press <Enter> or <Del> to go on.": "Press Enter or Del to go on.",
    "She thought <a bus must leave> <b>now</b>": "She thought a bus must leave now",
    "Enter <code> in the <table> element": "Enter code in the table element",
    "Its lanes number 4[2].": "Its lanes number 4.",
    "It has trains [1] and cars.[2][3] Yes [4, 5].": "It has trains and cars. Yes.",
    "The list is [1, 2] and a[1]": "The list is 1, 2 and a 1",
    "Take 4[2]5 or **1**2": "Take 4 5 or 1 2",
    "Wow![really] f[x](y) m[i][j]": "Wow!really f x y m i j",
    "$2x + 3 = 7$": "2 x plus 3 equals 7",
    r"So \frac{A}{2} \leq 5": "So A- over 2 less than or equal to 5",
    r"\(\sqrt{x^2} - y^{n}\)": "the square root of x squared minus y to the power of n",
    "$|x - 2| = 40.$ Next": "the absolute value of, x minus 2, equals 40. Next",
    "See report#77": "See report number 77",
    "Take 5~10 or ~5": "Take 5 to 10 or about 5",
    "$5-$10 in US$": "5 dollars to 10 dollars in US$",
    "~~$50~~ $40": "50 dollars, crossed out, 40 dollars",
    "It was ~~very cheap, and good~~ bad.": "It was very cheap, and good, crossed out, bad.",
    "\x1b[1;32mPASSED.\x1b[0m All \x1b[31mgood\x1b[0m.": "PASSED. All good.",
    "Peter I think, and Charles I.": "Peter I think, and Charles the 1st.",
    "€1.234,56 or 3,50 €": "1,234 euros and 56 cents or 3 euros and 50 cents",
    "3,497; $5.3 billion; -1; 40–60°C": "3,497; 5.3 billion dollars; minus 1; 40 to 60 degrees Celsius",
}


@pytest.mark.parametrize("text", READINGS)
def test_numbers_names_and_marks_are_read_as_a_person_reads_them_wherever_a_cut_falls(text):
    for num_words in range(9):
        assert said("um " * num_words + text).removeprefix("um " * num_words) == READINGS[text]


LONG_CODE = "".join(f"x{n} = f({n})\n" for n in range(5))
DOCUMENTS = {
    "Type <!-- to start a comment. And then go.": "Type !-- to start a comment. And then go.",
    "Type <!-- here.\n\nEnd with --> there. <!-- not this -->": "Type !-- here. End with -- there.",
    "Look:\n```\nIt never closes.\n\nThe rest.": "Look: It never closes. The rest.",
    f"```\nIt never closes.\n```js\n{LONG_CODE}```\nThe end.": "It never closes. Code block left out. The end.",
    "~~~\nOne.\nTwo.\nThree.\nFour.\nFive.\n~~~": "One. Two. Three. Four. Five.",
    "---\n\nOne paragraph.\n\n---\n\nAnother.": "One paragraph. Another.",
    "---\nnote: one\ntwo\n---\nThree.": "note: one. two. Three.",
    "\ufeff---\r\ntitle: Not this\r\n---\r\nThis.": "This.",
    "```sh\npip install voxmesh\n```": "pip install voxmesh.",
    f"```python\n{LONG_CODE}```": "Code block left out.",
    "[Note]: important\n": "Note: important.",
    "- [x] Milk\n- [ ] Eggs\n": "checked: Milk. not checked: Eggs.",
    "- ✅ Fast\n- Cheap ❌\nGreat! ✅": "yes, Fast. Cheap, no. Great!",
    "| Plan | Cost | SSO |\n|---|--:|---|\n| Free | $0 | ❌ |\n| Pro. Most pick it. | | ✅ |\n": (
        "Plan, Cost, SSO. Plan: Free, Cost: 0 dollars, SSO: no. Plan: Pro. Most pick it. SSO: yes."
    ),
    "Name | Age\n--- | ---\nAda | 36\n": "Name, Age. Name: Ada, Age: 36.",
    "$$\n\\sum_{i=1}^{n} i^2\n- 3\n$$\n": "the sum from i equals 1 to n of i squared minus 3.",
    "John Smith\n12 Long Meadow Street\nAustin\n": "John Smith. 12 Long Meadow Street. Austin.",
    "- The first item of this list\n- the second item of it\n": "The first item of this list. the second item of it.",
    "IT WAS LATE.": "it WAS LATE.",
    "*": "",
}


@pytest.mark.parametrize("text", DOCUMENTS)
def test_text_is_unspoken_only_if_it_is_certainly_markup(text):
    assert said(text) == DOCUMENTS[text]


def test_a_code_block_too_long_to_hold_is_read_and_its_closing_fence_opens_nothing(monkeypatch):
    monkeypatch.setattr(blocks, "MAX_HELD_CHARACTERS", 100)
    spoken = said(f"```\n{LONG_CODE * 3}```\nBetween.\n```\n{LONG_CODE}```\n")
    assert spoken.count("x4") == 3
    assert spoken.endswith("Between. Code block left out.")


@pytest.mark.parametrize(("first", "later"), [("", ""), ("> ", "> "), ("- ", "  ")])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_wrapped_sentence_is_one_sentence(first, later, newline):
    sentence = "We walked along the river until we met Anna Smith near the bridge in Paris, and 25 friends came home."
    for width in (40, 42, 45, 50, 72):
        lines = textwrap.wrap(sentence, width, initial_indent=first, subsequent_indent=later)
        assert said(newline.join(lines)) == sentence


@pytest.mark.parametrize(
    "start",
    ["Sure, ", "I am 25. ", "It costs $5. ", "She thought <we left. ", "one two three four five six seven eight\n"],
)
def test_the_first_clause_does_not_wait_for_the_word_after_it(start):
    assert [clause.split() for clause in ClauseCutter().push(start)] == [start.split()]


@pytest.mark.parametrize(
    ("language", "text", "expected"),
    [
        ("de", "am 3. Oktober um 14:30 Uhr", "am dritten Oktober um 14 Uhr 30"),
        ("de", "12.03.2027", "zwölfter März 2027"),
        ("de", "Montag, 3. Mai 1990, 1:00 Uhr", "Montag, dritter Mai neunzehnhundertneunzig, ein Uhr"),
        ("de", "der 2. Platz in der 1. Liga", "der zweite Platz in der ersten Liga"),
        ("de", "vom 1. bis 3.10. von 9-17 Uhr", "vom ersten bis dritten Oktober von 9 bis 17 Uhr"),
        ("de", "es sind 3. Dann mehr.", "es sind 3. Dann mehr."),
        ("de", "1.234,56 € oder 1 € oder 0,50 €", "1234 Euro 56 oder ein Euro oder 50 Cent"),
        ("fr", "le 01/03/2027 à 14h30 ou 21 h 01", "le premier mars 2027 à 14 heures 30 ou vingt-et-une heures une"),
        ("fr", "la 1re fois, le 2e, au XIXe siècle", "la première fois, le deuxième, au dix-neuvième siècle"),
        ("fr", "1\u202f234,56 € ou 0,50 €", "1234 euros 56 ou 50 centimes"),
        ("es", "el 12/03/2027 a las 14:30 h o 1:00", "el 12 de marzo de 2027 a las catorce y 30 o una"),
        ("es", "el 1.º de mayo, la 2.ª vez, el 3.er piso", "el primero de mayo, la segunda vez, el tercer piso"),
        ("es", "21 € o 1,50 €", "veintiún euros o un euro con 50"),
        ("es", "pulse # o $x^2$", "pulse almohadilla o x al cuadrado"),
    ],
)
def test_dates_times_ordinals_and_money_in_other_languages(language, text, expected):
    for num_words in range(9):
        assert said("hm " * num_words + text, language).removeprefix("hm " * num_words) == expected


# Some of these are also the names of HTML elements, LaTeX commands or YAML keys.
WORDS = ["river", "Anna", "table", "small", "title", "code", "sum", "and", "of", "LATE", "café", "we", "must"]
# No choice of these makes markup that hides words: none closes a comment or a long block, or is a link's address.
STRAY_MARKS = [
    *'*#_`~<>[]()$|\\{}^!&:"',
    *["**", "~~", "$$", "<!--", "![", "](", "][", "]:", "</", "\\(", "\\)", "[1]", "\x1b[0m", "✅"],
    *["\n", "\n\n", "\n---\n", "\n> ", "\n# ", "\n- ", "\n| ", "\n|-|-|\n", ". ", ", "],
]


def prose_with_stray_marks(rng):
    words = rng.choices(WORDS, k=rng.randint(1, 40))
    marks = [*STRAY_MARKS, *[""] * 60]
    parts = [f"{rng.choice(marks)}{word}{rng.choice(marks)} " for word in words]
    parts.insert(rng.randint(0, len(parts)), rng.choice(["", "", "\n```\n", "\n---\n"]))
    return words, re.sub(r"(</?(?:table|small|title|code)\s*)>", r"\1", "".join(parts))  # These would be real tags.


@pytest.mark.parametrize("markdown", [True, False])
def test_every_word_reaches_the_phonemizer_however_the_text_is_cut(markdown):
    rng = random.Random(0)
    normalizer = TextNormalizer(markdown=markdown)
    for _ in range(150):
        words, text = prose_with_stray_marks(rng)
        cuts = sorted(rng.choices(range(len(text)), k=rng.randint(0, 30)))
        clauses = clauses_of(*(text[a:b] for a, b in pairwise([0, *cuts, None])), markdown=markdown)
        assert clauses == clauses_of(text, markdown=markdown)
        items = [
            item for previous, clause in pairwise(["", *clauses]) for item in normalizer.normalize(clause, previous)
        ]
        spoken_words = iter(re.findall(r"[^\W\d_]+", " ".join(map(str, items))))
        assert all(word in spoken_words for word in words), text  # They are there, in their order.


PIECES = [
    "Dr.",
    "cat",
    "and",
    "3.",
    "14",
    ",",
    ". ",
    " ",
    " ",
    " ",
    "\n",
    "\n",
    "好。",
    "**",
    "🙂",
    "```",
    "<!--",
    "-->",
    "---",
    "a:",
    "[",
    "](",
    ")",
    "<break",
    ">",
    "$",
    ":",
    "/",
    "-",
    "St.",
    "٣",
    "²",
    "# ",
    "> ",
    "\n```\n",
    "|-|\n",
    "a line that is long enough to wrap",
    "\\frac",
    "{",
    "}",
    "^",
    "~~",
    "✅",
    "\x1b[1m",
    "\n\x1b[0m\n",
]
TEXTS = st.lists(st.sampled_from([*PIECES, "x" * 70, "|"]), max_size=120).map("".join)


@given(TEXTS, st.lists(st.integers(0, 400), max_size=20))
def test_cuts_depend_on_the_text_alone_lose_nothing_and_are_bounded(text, cuts):
    cuts.sort()
    whole = clauses_of(text)
    assert clauses_of(*text) == whole
    assert clauses_of(*(text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))) == whole
    assert list(map(type, clauses_of(*text))) == list(map(type, whole))
    assert "".join("".join(whole).split()) == "".join(text.split())
    assert all(len(clause) <= MAX_CLAUSE_CHARACTERS + MAX_WORD_CHARACTERS for clause in whole)


@given(TEXTS | st.text("0123456789 -/:.,$€+#()AIMehº"), st.sampled_from(["en", "de", "fr", "es", "it"]))
def test_any_text_is_read_and_no_markup_is_left(text, language):
    assert not re.search(r"[][<>`*\n]", said(text, language))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_lexicon_as_people_save_it(tmp_path, encoding):
    path = tmp_path / "words.yaml"
    path.write_bytes(
        "# ours\r\nnginx: engine x\r\nNo: /nəʊ/\r\n911: nine eleven\r\nC++: see plus plus\r\n".encode(encoding)
    )
    normalizer = TextNormalizer("en", True, load_lexicon(str(path)))
    assert read("NGINX or No or no dial 911 C++", normalizer) == [
        "engine x or [[nəʊ]] or no dial nine eleven see plus plus"
    ]
    assert read("No", TextNormalizer("en", False, normalizer.lexicon)) == ["No"]


@pytest.mark.parametrize("content", ["- a\n", "a:\n", "a: b\na: c\n", "a: [b]\n"])
def test_a_bad_lexicon_names_its_file(tmp_path, content):
    (tmp_path / "words.yaml").write_text(content)
    with pytest.raises(StartupError, match=r"--lexicon .*words\.yaml"):
        load_lexicon(str(tmp_path / "words.yaml"))


def test_text_is_split_by_its_script():
    assert list(script_runs("1. 你好, it is 2π [[θ]] мир!")) == [
        ("CJK", "1. 你好, "),
        ("LATIN", "it is 2π [[θ]] "),
        ("CYRILLIC", "мир!"),
    ]


def test_clauses_grow_with_the_speech_that_is_already_playing():
    assert [len(clause.split()) for clause in clauses_of("Sure, " + "word " * 150)] == [1, 6, 18, 48, 48, 30]


def test_the_first_clause_does_not_grow_with_the_reply():
    assert clauses_of("word " * 20)[0] == clauses_of("word " * 200)[0] == "\n" + "word " * 8


@pytest.mark.parametrize("newline", ["\r", "\r\n"])
def test_a_file_to_say_may_end_its_lines_in_any_way(newline):
    text = "# Notes\n\nIt costs little.\n"
    assert _read_text(io.BytesIO(text.replace("\n", newline).encode())) == text


def test_a_pasted_no_break_space_in_a_lexicon_is_a_space(tmp_path):
    (path := tmp_path / "lexicon.yaml").write_text("La\xa0Jolla: la\xa0hoya\n", encoding="utf-8")
    assert load_lexicon(str(path))["La Jolla"] == "la hoya"


def test_plain_text_has_no_markup():
    text = "---\ntitle: one\n---\n<b>two <!-- three --> [four](five.md)\n```six\n```"
    spoken = [
        item for clause in clauses_of(text, markdown=False) for item in TextNormalizer(markdown=False).normalize(clause)
    ]
    assert re.findall("[a-z]+", " ".join(spoken)) == ["title", "one", "b", "two", "three", "four", "five", "md", "six"]
