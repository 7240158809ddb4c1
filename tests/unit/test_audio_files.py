"""Files as people have them, and the windows of speech in them."""

import io
import tracemalloc

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import encode_audio
from sounds import RATE, hiss, music, question, silence, tone
from voxmesh.errors import InvalidInput, TooLarge
from voxmesh.media.audio import AudioFile, decode_audio
from voxmesh.transcripts.speech_windows import FileWindows, speech_windows
from voxmesh.v1.types_pb2 import Segment, Word


@pytest.mark.parametrize("names", [("mp3", "libmp3lame"), ("adts", "aac")], ids=lambda names: names[0])
@pytest.mark.parametrize("second", [{"to_rate": 48000}, {"to_rate": 24000, "channels": 2}], ids=["alike", "unlike"])
def test_two_files_joined_end_to_end_are_one(names, second):
    file = encode_audio(tone(2), RATE, *names, to_rate=48000) + encode_audio(tone(3, 880), RATE, *names, **second)
    samples = decode_audio(file, RATE)
    assert len(samples) / RATE == pytest.approx(5, abs=0.3)
    assert np.abs(np.fft.rfft(samples[-2 * RATE : -RATE])).argmax() == 880


@pytest.mark.parametrize("container", ["mpeg", "mpegts", "mp2"])
def test_mpeg_files(container):
    samples = decode_audio(encode_audio(tone(2), RATE, container, "mp2", to_rate=44100), RATE)
    assert len(samples) / RATE == pytest.approx(2, abs=0.1)


def test_decoding_adds_no_sample_and_refuses_nan():
    samples = hiss(2.3456)
    np.testing.assert_array_equal(decode_audio(encode_audio(samples, RATE, codec="pcm_f32le"), RATE), samples)
    samples[7] = np.nan
    with pytest.raises(InvalidInput, match="NaN"):
        decode_audio(encode_audio(samples, RATE, codec="pcm_f32le"), RATE)


def test_a_long_six_channel_file_is_read_in_little_memory_and_a_longer_one_is_refused_unread():
    file = io.BytesIO()
    with av.open(file, "w", format="flac") as output:
        stream = output.add_stream("flac", 48000, layout="5.1")
        for _ in range(60):
            frame = av.AudioFrame.from_ndarray(np.zeros((6, 48000), np.float32), "fltp", "5.1")
            frame.sample_rate = 48000
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    tracemalloc.start()
    with AudioFile(file, 60) as audio:
        assert sum(map(len, audio.blocks(RATE))) == 60 * RATE
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 4 * 2**20
    with pytest.raises(TooLarge, match="50 seconds"):
        AudioFile(file, 50)


@pytest.mark.parametrize("sound", [silence, hiss, tone, music])
def test_no_window_where_nobody_speaks(sound):
    assert not list(speech_windows([sound(8)], RATE, 30))


def frame_positions(windows):
    return [window.frame_positions.tolist() for window in windows]


@settings(max_examples=8)
@given(st.lists(st.integers(0, 12 * RATE), max_size=6))
def test_windows_ignore_how_the_samples_arrive(cuts):
    samples = np.concatenate([silence(3), question(), silence(4), question() / 200, question()])
    whole = list(speech_windows([samples], RATE, 5))
    in_blocks = list(speech_windows(np.split(samples, sorted(cuts)), RATE, 5))
    assert len(whole) > 1 and frame_positions(in_blocks) == frame_positions(whole)


def test_a_file_gives_the_windows_of_its_samples():
    samples = np.concatenate([silence(3), question(), silence(4), question(), question()])
    file = FileWindows(io.BytesIO(encode_audio(samples, RATE, codec="pcm_f32le")), 60, RATE, 5, skip_vad=False)
    expected = frame_positions(speech_windows([samples], RATE, 5))
    assert len(expected) > 1 and frame_positions(file.windows) == expected
    assert file.total_seconds == pytest.approx(len(samples) / RATE)


@given(st.integers(1, 9 * RATE), st.sampled_from([8000, 16000, 22050]))
@settings(max_examples=25)
def test_without_vad_the_windows_fit_and_hold_every_sample_once(length, rate):
    samples = hiss(9)[:length]
    windows = [window.samples for window in speech_windows([samples], rate, 2, skip_vad=True)]
    assert max(map(len, windows)) <= 2 * rate
    np.testing.assert_array_equal(np.concatenate(windows), samples)


def test_silence_is_shortened_and_a_word_that_spans_it_is_placed_on_its_speech():
    seconds = len(question()) / RATE
    [window] = speech_windows([silence(60), question()[: RATE // 2], silence(60), question()], RATE, 30)
    assert len(window.samples) / RATE < seconds + 3.2
    segment = Segment(words=[Word(start_seconds=1, end_seconds=99)])
    window.place(segment)
    assert (segment.start_seconds, segment.end_seconds) == pytest.approx((120.5, 120.5 + seconds), abs=0.25)
