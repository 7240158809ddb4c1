"""What a voice cannot read, and a transcript without it."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from voxmesh.reading.clauses import ClauseCutter
from voxmesh.reading.scripts import main_script, script_runs, script_shares
from voxmesh.stages.talker.skipped_text import utterance_without_scripts, whole_utterance
from voxmesh.v1.types_pb2 import Trail
from voxmesh_services.gateway.routing.spoken_transcript import SpokenTranscript

WORDS = st.sampled_from(["one", "Two.", "three,", "four\n", "привет", "Мир.", "你好。"])


@pytest.mark.parametrize("text", ["π is 3.14", "(Δx)", "5 μm", "10 kΩ.", "[[θɪŋ]]", "café Ａ"])
def test_symbols_are_read_by_any_voice(text):
    assert list(script_runs(text)) == [("LATIN", text)] and set(script_shares(text)) <= {"LATIN"}


def test_the_main_script_leaves_out_links():
    assert main_script("See https://ru.wikipedia.org/wiki/Длинное_название_статьи") == "LATIN"
    assert main_script("Ο σκύλος") == "GREEK" and main_script("请打开 PDF") == "CJK"


@settings(max_examples=60)
@given(st.lists(WORDS, max_size=20).map(" ".join), st.integers(1, 9), st.booleans())
def test_a_transcript_has_the_spoken_words_however_the_text_and_the_utterances_arrive(text, size, talker_is_ahead):
    def report(clauses):
        for clause in clauses:
            scripts = set(script_shares(clause)) - {"LATIN"}
            trail.utterances.append(utterance_without_scripts(clause, scripts) if scripts else whole_utterance(clause))

    trail, cutter = Trail(), ClauseCutter()
    transcript = SpokenTranscript(trail, "en-us")
    if talker_is_ahead:
        report(cutter.push(text) + cutter.flush())
    sent = ""
    for start in range(0, len(text), size):
        sent += transcript.push(text[start : start + size])
        if not talker_is_ahead:
            report(cutter.push(text[start : start + size]))
    report(cutter.flush())
    sent += transcript.push("")
    assert re.findall(r"\w+", sent) == re.findall("[A-Za-z]+", text)


def test_plain_prose_is_not_held_back():
    assert SpokenTranscript(Trail(), "en-us").push("It is a well-known café") == "It is a well-known café"
