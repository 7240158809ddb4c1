"""How Qwen3-TTS's talker cuts a text into segments."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from voxmesh.models.qwen3_tts.segments import MAX_SEGMENT_BYTES, MIN_SEGMENT_BYTES, SegmentCutter
from voxmesh.reading.spoken import TextNormalizer

WORDS = [
    "the",
    "ferry",
    "leaves,",
    "at",
    "9:30.",
    "Dr.",
    "Okafor",
    "won't",
    "wait!",
    "$4.50",
    "你好，",
    "世界。",
    "é" * 30,
]
MARKUP = ["**bold**", "\n\n", "\n- item", "`code`", "🙂", "[a link](https://example.org)", "\n```\nx = 1\n```\n"]


def cut(text, size=10**6, starts_short=False):
    cutter = SegmentCutter(TextNormalizer("en", False, None, True), starts_short)
    for start in range(0, len(text), size):
        cutter.uncut_text += text[start : start + size]
        cutter.cut_more(input_has_ended=False)
    while not cutter.has_ended:
        cutter.cut_more(input_has_ended=True)
    return list(cutter.segments)


def texts_of(words):
    return st.tuples(st.lists(st.sampled_from(words), max_size=30), st.integers(1, 12)).map(
        lambda drawn: " ".join(drawn[0] * drawn[1])
    )


@settings(max_examples=40)
@given(texts_of(WORDS), st.integers(1, 50), st.booleans())
def test_prose_is_read_as_written_in_segments_of_bounded_length(text, size, starts_short):
    segments = cut(text, size, starts_short)
    assert " ".join(segment.text for segment in segments).split() == text.split()
    assert all(segment.is_complete and len(segment.text.encode()) < 2 * MAX_SEGMENT_BYTES for segment in segments)
    assert starts_short or all(len(segment.text.encode()) >= MIN_SEGMENT_BYTES for segment in segments[:-1])


@settings(max_examples=40)
@given(texts_of(WORDS + MARKUP), st.integers(1, 50))
def test_segments_do_not_depend_on_how_the_text_arrives(text, size):
    assert [segment.text for segment in cut(text, size)] == [segment.text for segment in cut(text)]


@pytest.mark.parametrize(
    ("text", "read"),
    [
        ("It is **very** cold.", "It is very cold."),
        ("See [the map](https://example.org/map).", "See the map."),
        ("It costs $4.50 at 9:30.", "It costs $4.50 at 9:30."),
        ("你好，世界。", "你好，世界。"),
        ("... ?!", ""),
    ],
)
def test_markup_is_not_read_aloud(text, read):
    assert [segment.text.strip() for segment in cut(text)] == [read]
