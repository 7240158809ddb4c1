"""Our reading of English numbers beside text normalisers'. The sentences and their right readings are model-labelled.

Each kind is a template with random values. A reading is right if espeak-ng gives it the phonemes of a right one.
It compares with those of `wetext` and `nemo-text-processing` that are installed.

--readmes instead counts the words of the installed packages' READMEs that a browser shows and that we do not read.
"""

import argparse
import html
import itertools
import random
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from importlib.metadata import distributions
from importlib.util import find_spec

from markdown_it import MarkdownIt
from unicode_rbnf import RbnfEngine

from harness.common import print_head, print_row
from voxmesh.reading.clauses import ClauseCutter
from voxmesh.reading.english import read_english
from voxmesh.reading.espeak import phonemize
from voxmesh.reading.spoken import TextNormalizer

SENTENCES_PER_KIND = 20
MONTHS = ["January", "March", "June", "August", "October", "December"]
RULERS = {"II": 2, "III": 3, "IV": 4, "VII": 7, "VIII": 8}
NUMBER_SPELLER = RbnfEngine.for_language("en")
rng = random.Random(0)


def say(number: int, rules: str = "spellout-cardinal") -> str:
    return NUMBER_SPELLER.format_number(number, ruleset_names=[rules]).text


def digits(count: int) -> str:
    return str(rng.randint(2, 9)) + "".join(rng.choices("0123456789", k=count - 1))


def spell(number: str) -> str:
    return " ".join(say(int(digit)) for digit in re.findall(r"\d", number))


def cases() -> Iterator[tuple[str, str, str]]:
    """Yield the kind, a sentence, and its readings, with alternatives as {one|other}."""
    small, other = rng.randint(2, 11), rng.randint(13, 28)
    month, year = rng.choice(MONTHS), rng.randint(2011, 2039)
    day = f"{month} {{the |}}{say(other, 'spellout-ordinal')}"
    for kind, sentence, number in (
        ("phones", "Please call {}.", f"{digits(3)}-{digits(4)}"),
        ("phones", "Our line is {}.", f"({digits(3)}) {digits(3)}-{digits(4)}"),
        ("codes", "Your code is {}.", digits(6)),
        ("codes", "We shipped order {}.", f"{digits(4)}-{digits(4)}"),
    ):
        yield kind, sentence.format(number), sentence.format(spell(number))
    yield "addresses", f"Go to {other} Elm Dr. today.", f"Go to {say(other)} Elm Drive today."
    yield "addresses", "It is on Oak St. The door is red.", "It is on Oak Street. The door is red."
    written = f"{[1, 3, 6, 8, 10, 12][MONTHS.index(month)]}/{other}/{year}"
    yield "dates", f"Come on {written}.", f"Come on {day} twenty {say(year % 100)}."
    yield "dates", f"Come on {month[:3]}. {other} or later.", f"Come on {day} or later."
    yield "times", f"Open {small}am-5pm.", f"Open {say(small)} A-M to five P-M."
    yield "times", f"Meet at {small}:{other}.", f"Meet at {say(small)} {say(other)}."
    yield "money", f"It is ${other}/month.", f"It is {say(other)} dollars {{a|per}} month."
    yield "money", f"It is ${small}.{other}.", f"It is {say(small)} dollars {{and |}}{say(other)} cents."
    numeral = rng.choice(list(RULERS))
    yield "Roman", f"Henry {numeral} died.", f"Henry the {say(RULERS[numeral], 'spellout-ordinal')} died."
    yield "measures", f"Heat to {small}–{other}°C.", f"Heat to {say(small)} to {say(other)} degrees Celsius."
    yield "measures", f"Walk {other} km.", f"Walk {say(other)} kilometers."


def sounds(text: str) -> str:
    """Return the phonemes word by word, without stress. "Oh" and "zero" count as the same."""
    text = re.sub(r"(?i)\b([ap])[ .-]*m\b", r"\1m", text)
    text = re.sub(r"\d+(?:st|nd|rd|th)", lambda match: say(int(match[0][:-2]), "spellout-ordinal"), text)
    text = re.sub(r"\d+", lambda match: f" {say(int(match[0]))} ", text)
    words = re.findall(r"[a-z]+|[^\sa-z.,;-]", re.sub(r"\b(oh|o)\b", "zero", text.lower()))
    return " ".join("".join(itertools.chain(*phonemize(word, "en-us"))) for word in words)


def readings(pattern: str) -> Iterator[str]:
    parts = [part.split("|") for part in re.split("[{}]", pattern)]
    return map("".join, itertools.product(*parts))


def normalizers() -> Iterator[tuple[str, Callable[[str], str]]]:
    yield "voxmesh", read_english
    if find_spec("wetext"):
        from wetext import Normalizer

        yield "wetext", Normalizer(lang="en", operator="tn").normalize
    if find_spec("nemo_text_processing"):
        from nemo_text_processing.text_normalization.normalize import Normalizer

        yield "NeMo", Normalizer(input_case="cased", lang="en").normalize


def count_words(text: str) -> Counter[str]:
    return Counter(re.findall(r"[^\W\d_]{2,}", text.lower()))


def count_lost_words() -> None:
    """Code blocks and URLs do not count. An abbreviation that is read in full counts as lost."""
    readmes = [
        text for package in distributions() if (text := (package.read_text("METADATA") or "").partition("\n\n")[2])
    ]
    shown: Counter[str] = Counter()
    lost: Counter[str] = Counter()
    normalizer = TextNormalizer()
    for readme in readmes:
        page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(readme)
        text = html.unescape(re.sub(r"(?s)<pre.*?</pre>|<!--.*?-->|<[^>]*>", " ", page))
        words = count_words(re.sub(r"https?://\S+", " ", text))
        cutter = ClauseCutter()
        pairs = itertools.pairwise(["", *cutter.push(readme), *cutter.flush()])
        spoken = " ".join(str(item) for previous, clause in pairs for item in normalizer.normalize(clause, previous))
        shown += words
        lost += words - count_words(spoken)
    print(f"{lost.total()} of {shown.total()} words in {len(readmes)} READMEs are not read as written:")
    print(dict(lost.most_common()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--readmes", action="store_true")
    if parser.parse_args().readmes:
        return count_lost_words()
    rows = [case for _ in range(SENTENCES_PER_KIND) for case in cases()]
    totals = Counter(kind for kind, _, _ in rows)
    print_head(f"Of {len(rows)} sentences", *totals, "all", "ms a sentence")
    for name, normalize in normalizers():
        right: Counter[str] = Counter()
        times = []
        for kind, sentence, pattern in rows:
            started_at = time.perf_counter()
            said = normalize(sentence)
            times.append(time.perf_counter() - started_at)
            right[kind] += sounds(said) in map(sounds, readings(pattern))
        percentages = [f"{right[kind] / total:.0%}" for kind, total in totals.items()]
        print_row(name, *percentages, f"{right.total() / len(rows):.0%}", 1000 * statistics.median(times))


if __name__ == "__main__":
    main()
