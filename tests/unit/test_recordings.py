"""The gateway's part in a transcript: languages, the merging of channels, and a thinker that meets its token limit."""

import io
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest

from helpers import encode_audio
from media_files import media_file
from sounds import RATE, hiss, question
from voxmesh.transcripts.speakers import ChannelMerger
from voxmesh.transcripts.subtitles import to_srt
from voxmesh.v1.types_pb2 import Capabilities, Event, Finish, Hearing, Options, Segment
from voxmesh_services.gateway.routing import recording, transcriber


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.setattr(recording, "RequestContext", lambda *_: MagicMock(expires_at=None))
    backend = MagicMock()
    backend.replicas.describe.return_value.limits = {"sample_rate": RATE}
    backend.replicas.count.return_value = 1
    return backend


async def test_no_window_is_held_to_the_language_of_the_first_and_a_short_one_is_given_a_hint(backend):
    asked = []

    async def transcribe_window(context, window, options):
        asked.append((options.language, options.hearing.previous_language, list(options.hearing.languages)))
        return Event(heard="bonjour", language="fr") if len(asked) == 1 else Event(heard="hello", language="en")

    samples = hiss(62)
    samples[28 * RATE : 29 * RATE] = samples[56 * RATE : 57 * RATE] = 0
    options = Options(hearing=Hearing(skip_vad=True, timestamps="segment", languages=["en", "fr"]))
    file = io.BytesIO(encode_audio(samples, RATE))
    whole = await recording.Recording(backend, options, Capabilities(), transcribe_window).whole(file)
    assert asked == [("", previous, ["en", "fr"]) for previous in ("", "", "en")]
    assert [segment.language for segment in whole.segments] == ["fr", "en", "en"] and whole.language == "en"


@pytest.mark.parametrize(
    ("limit_seconds", "num_pieces", "is_cut_short"), [(30, 1, False), (15, 2, False), (1, 4, True)]
)
async def test_a_window_that_meets_the_token_limit_is_heard_in_halves(
    backend, monkeypatch, limit_seconds, num_pieces, is_cut_short
):
    """The stand-in for the thinker writes the number of samples that it is given."""

    def call(context, options, num_samples, messages):
        async def events():
            yield Event(text=str(num_samples))
            yield Event(finish=Finish(reason="length" if num_samples > limit_seconds * RATE else "stop"))

        return SimpleNamespace(events=events)

    monkeypatch.setattr(transcriber, "ChatPlan", lambda _, __, media, ___: len(media[0].tensors["samples"]))
    monkeypatch.setattr(transcriber, "ResumableCall", call)
    samples = hiss(24)
    for second in (6, 12, 18):
        samples[second * RATE :][: RATE // 2] = 0
    thinker = transcriber.ThinkerTranscriber(backend, MagicMock())
    whole = await thinker.recording(Options(hearing=Hearing(skip_vad=True))).whole(
        io.BytesIO(encode_audio(samples, RATE))
    )
    lengths = np.array(whole.text.split(), int)
    assert (len(lengths), lengths.sum()) == (num_pieces, len(samples))
    assert [piece.end_seconds for piece in whole.cut_short] == ([24] if is_cut_short else [])


async def test_without_word_times_a_call_is_merged_turn_by_turn(backend):
    async def transcribe_window(context, window, options):
        return Event(heard="words")

    channels = np.zeros((2, 20 * RATE), np.float32)
    for turn in range(4):
        channels[turn % 2, 5 * turn * RATE :][: len(question())] = question()
    file = io.BytesIO(media_file(channels, container="wav", codec="pcm_s16le"))
    options = Options(hearing=Hearing(timestamps="segment"))
    whole = await recording.Recording(backend, options, Capabilities(), transcribe_window).whole(file)
    assert [segment.channel for segment in whole.segments] == [1, 2, 1, 2]
    assert [segment.start_seconds for segment in whole.segments] == pytest.approx([0, 5, 10, 15], abs=0.4)


def said(channel, start, text):
    return Segment(channel=channel, start_seconds=start, end_seconds=start + 2, text=f" {text}")


def test_channels_are_merged_by_time_without_echoes():
    merger = ChannelMerger()
    merger.add([said(1, 0, "Can you hear me now?"), said(1, 9, "Goodbye.")])
    merger.add([said(2, 0.3, "can you hear me now"), said(2, 4, "Can you hear me now?"), said(2, 9.1, "Goodbye.")])
    assert [segment.start_seconds for segment in merger.take(5)] == [0, 4]
    assert [segment.channel for segment in merger.take()] == [1, 2]


def test_labelled_subtitles_overlap_where_the_speakers_do():
    lines = to_srt([said(1, 0, "Hello there."), said(2, 1, "Hi.")], label_speakers=True).splitlines()
    assert lines[1::4] == ["00:00:00,000 --> 00:00:02,000", "00:00:01,000 --> 00:00:03,000"]
    assert lines[2::4] == ["A: Hello there.", "B: Hi."]
