"""From tokens to words, segments and subtitles."""

import re

from hypothesis import given
from hypothesis import strategies as st

from voxmesh.transcripts.segments import Token, split_segment, words_of
from voxmesh.transcripts.subtitles import to_srt, to_vtt
from voxmesh.v1.types_pb2 import HeardToken, Segment

TOKEN_TEXTS = [" the", " Mr", " extraordinary", "ing", ".", ",", "?", " -", " ", "", "\n\n", "你", "。", " -->", " <b>"]
CUE = re.compile(r"(\d+)\n(\d\d:\d\d:\d\d,\d{3}) --> (\d\d:\d\d:\d\d,\d{3})\n((?:.+\n)+)\n")


def segments_of(*texts, seconds=0.3, start=0.0):
    tokens = [Token(i, text, 0, start + i * seconds, start + (i + 1) * seconds) for i, text in enumerate(texts)]
    token_messages = [HeardToken(id=token.id, text=token.text) for token in tokens]
    return list(split_segment(Segment(text="".join(texts), words=words_of(tokens), tokens=token_messages)))


@given(st.lists(st.sampled_from(TOKEN_TEXTS), max_size=80))
def test_segments_and_cues_hold_all_the_text_once_and_in_order(texts):
    text = " Well" + "".join(texts)
    segments = segments_of(" Well", *texts)
    assert "".join(segment.text for segment in segments) == text
    assert all("".join(token.text for token in segment.tokens) == segment.text for segment in segments)
    srt = to_srt(segments)
    cues = CUE.findall(srt)
    assert not CUE.sub("", srt) and [int(cue[0]) for cue in cues] == list(range(1, len(cues) + 1))
    times = [time for cue in cues for time in cue[1:3]]
    assert times == sorted(times)
    assert "".join("".join(cue[3] for cue in cues).split()) == "".join(text.replace("-->", "→").split())
    assert all(cue[3].count("\n") <= 2 for cue in cues)


def test_a_long_sentence_breaks_into_short_lines_at_its_comma():
    text = "When Mr. Smith finally reached the little station at the end of the line, the last train had gone. Oh."
    segments = segments_of(*(f" {word}" for word in text.split()), start=3599)
    assert len(segments) == 2
    assert to_srt(segments) == (
        "1\n00:59:59,000 --> 01:00:03,200\n"
        "When Mr. Smith finally reached the little\nstation at the end of the line,\n\n"
        "2\n01:00:03,200 --> 01:00:04,700\nthe last train had gone.\n\n"
        "3\n01:00:04,700 --> 01:00:05,700\nOh.\n\n"
    )


def test_vtt_keeps_text_as_text_and_needs_no_word_times():
    segment = Segment(text=" a <b> & c", start_seconds=1, end_seconds=3)
    assert to_vtt([segment]) == "WEBVTT\n\n00:00:01.000 --> 00:00:03.000\na &lt;b&gt; &amp; c\n\n"
    assert (to_vtt([]), to_srt([])) == ("WEBVTT\n\n", "")
