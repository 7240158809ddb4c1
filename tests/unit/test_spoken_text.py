import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from voxmesh.errors import StartupError
from voxmesh.reading.clauses import MAX_CLAUSE_CHARACTERS, MAX_WORD_CHARACTERS, ClauseCutter, ClauseLengths
from voxmesh.reading.lexicon import load_lexicon
from voxmesh.reading.scripts import script_runs
from voxmesh.reading.spoken import TextNormalizer
from voxmesh_services.cli.say import _read_text


def clauses_of(*texts, lengths=ClauseLengths()):  # noqa: B008
    cutter = ClauseCutter(lengths)
    return [clause for text in texts for clause in cutter.push(text)] + cutter.flush()


def read(text, normalizer=TextNormalizer(takes_phonemes=True), lengths=ClauseLengths()):  # noqa: B008
    clauses = clauses_of(text, lengths=lengths)
    return [item for pair in zip(clauses, ["", *clauses], strict=False) for item in normalizer.normalize(*pair)]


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
        ("| a | b |\n|---|---|\n| 1 | 2 |\n", ["a, b.", "1, 2."]),
        ("Run it:\n```python\nprint(x). # a\n```\nThen `ls`.", ["Run it:", "Then ls."]),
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
    "Peter I think, and Charles I.": "Peter I think, and Charles the 1st.",
    "€1.234,56 or 3,50 €": "1,234 euros and 56 cents or 3 euros and 50 cents",
    "3,497; $5.3 billion; -1; 40–60°C": "3,497; 5.3 billion dollars; minus 1; 40 to 60 degrees Celsius",
}


@pytest.mark.parametrize("text", READINGS)
def test_numbers_and_names_are_read_as_a_person_reads_them_wherever_a_cut_falls(text):
    for num_words in range(9):
        said = " ".join(read("um " * num_words + text))
        assert said.removeprefix("um " * num_words) == READINGS[text]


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
]
TEXTS = st.lists(st.sampled_from([*PIECES, "x" * 70, "|"]), max_size=120).map("".join)


@given(TEXTS, st.lists(st.integers(0, 400), max_size=20))
def test_cuts_depend_on_the_text_alone_lose_nothing_and_are_bounded(text, cuts):
    cuts.sort()
    whole = clauses_of(text)
    assert clauses_of(*text) == whole
    assert clauses_of(*(text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))) == whole
    assert "".join("".join(whole).split()) == "".join(text.split())
    assert all(len(clause) <= MAX_CLAUSE_CHARACTERS + MAX_WORD_CHARACTERS for clause in whole)


@given(TEXTS | st.text("0123456789 -/:.,$€+#()AIM"))
def test_any_text_is_read_and_no_markup_is_left(text):
    assert not re.search(r"[][<>`*\n]", "".join(item for item in read(text) if isinstance(item, str)))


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
    cutter = ClauseCutter(markdown=False)
    normalizer = TextNormalizer(markdown=False)
    clauses = cutter.push("---\ntitle: one\n---\n<b>two <!-- three --> [four](five)\n```\nsix\n```") + cutter.flush()
    said = " ".join(str(item) for clause in clauses for item in normalizer.normalize(clause))
    assert re.findall("[a-z]+", said) == ["title", "one", "b", "two", "three", "four", "five", "six"]
