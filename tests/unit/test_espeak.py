"""espeak-ng in its child process: text that overflows its buffers, and a child that crashes, hangs or is orphaned."""

import random
import subprocess
import sys

import psutil
import pytest

from helpers import is_alive, wait_for
from voxmesh.errors import InvalidInput
from voxmesh.reading import espeak
from voxmesh.reading.espeak import phonemize
from voxmesh.reading.spoken import TextNormalizer
from voxmesh.stages.talker.word_times import is_phoneme

# This stands in for piper-tts in the child, since no text is known that still makes espeak-ng crash or hang.
FAULTY_PHONEMIZER = """
import os

class EspeakPhonemizer:
    def phonemize(self, language, text, vowel_clusters):
        if text == "crash":
            os.abort()
        while text == "hang":
            pass
        return [list(text)]
"""
SLOW_PHONEMIZER = """
import time

def compute(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass

class EspeakPhonemizer:
    def __init__(self):
        compute(0.3)

    def phonemize(self, language, text, vowel_clusters):
        compute(0.6)
        return [list(text)]
"""


def count_phonemes(text, language="en-us"):
    return sum(is_phoneme(symbol) for sentence in phonemize(text, language) for symbol in sentence)


@pytest.fixture
def children(monkeypatch):
    """The processes that the test has started, none of which has served another test."""
    started = []
    start_child = espeak._start_child
    monkeypatch.setattr(espeak, "_espeak", espeak.EspeakProcess())
    monkeypatch.setattr(espeak, "_start_child", lambda: started.append(start_child()) or started[-1])
    yield started
    for child in started:
        if child.returncode is None:
            child.communicate()


@pytest.fixture
def faulty_piper(tmp_path):
    (tmp_path / "piper").mkdir()
    (tmp_path / "piper/__init__.py").touch()
    (tmp_path / "piper/phonemize_espeak.py").write_text(FAULTY_PHONEMIZER)
    return tmp_path


@pytest.mark.parametrize("unit", ["é.", "w . ", "ệ.", "ŧ", "W", "bcd", "©", "777777777 ", "WWW "])
def test_text_that_would_overflow_espeak_is_spoken_whole(children, unit):
    assert count_phonemes(unit * 100) == 25 * count_phonemes(unit * 4) > 0
    assert len(children) == 1


def test_every_digit_of_a_long_number_is_spoken():
    ipa = "".join(symbol for sentence in phonemize("7." * 100, "en-us") for symbol in sentence)
    assert ipa.count("ɛvən") == 100


def test_a_word_with_hundreds_of_suffixes_does_not_crash(children):
    assert count_phonemes("'s" * 200) >= 200
    assert len(children) == 1


def test_ordinary_text_is_not_cut():
    text = "The U.S.S.R. paid 1,234,567.89 for antidisestablishmentarianism, e.g. at 9 a.m. on 192.168.100.254"
    assert phonemize(text, "en-us") == espeak._espeak.phonemize(text, "en-us", ())


def test_random_repeated_text_crashes_no_voice(children):
    rng = random.Random(0)
    alphabet = "....,-' 07aWéệŧßжяλकाン中한©%½ﷺ𐐨"
    for _ in range(100):
        language = rng.choice(["en-us", "de", "fr", "ru", "hi", "vi"])
        text = "".join(rng.choices(alphabet, k=rng.randint(1, 4))) * rng.choice([1, 20, 100])
        for part in TextNormalizer(language).normalize(text):
            phonemize(part, language)
    assert len(children) == 1


@pytest.mark.parametrize("fault", ["crash", "hang"])
def test_a_crash_or_a_hang_fails_only_its_text(children, faulty_piper, monkeypatch, fault):
    monkeypatch.delitem(sys.modules, "piper", raising=False)
    monkeypatch.syspath_prepend(faulty_piper)
    with pytest.raises(InvalidInput, match=f"failed to pronounce '{fault}'"):
        phonemize(fault, "en-us")
    assert phonemize("ok", "en-us") == [["o", "k"]]
    assert [child.returncode is None for child in children] == [False, True]


def test_a_slow_machine_is_not_taken_for_a_hang(children, faulty_piper, monkeypatch):
    (faulty_piper / "piper/phonemize_espeak.py").write_text(SLOW_PHONEMIZER)
    monkeypatch.delitem(sys.modules, "piper", raising=False)
    monkeypatch.syspath_prepend(faulty_piper)
    assert phonemize("ok", "en-us") == [["o", "k"]]


def test_a_child_that_ends_between_texts_fails_none(children):
    expected = phonemize("Hello.", "en-us")
    children[0].kill()
    children[0].wait()
    assert phonemize("Hello.", "en-us") == expected


@pytest.mark.parametrize("text", ["ok", "hang"])
def test_an_idle_or_hung_child_ends_after_its_parent_is_killed(faulty_piper, text):
    code = f"""if True:
        import sys
        from voxmesh.reading import espeak
        sys.path.insert(0, {str(faulty_piper)!r})
        child = espeak._start_child()
        child.stdin.write(b'["en-us", "{text}", []]\\n')
        child.stdin.flush()
        print(child.pid, flush=True)
        input()
    """
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    wait_for(lambda: not is_alive(child))
