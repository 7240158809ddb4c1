"""Files as people have them, and the windows of speech in them."""

import io
import tracemalloc

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import encode_audio
from media_files import damaged, media_file
from sounds import RATE, hiss, music, question, silence, tone
from voxmesh.errors import InvalidInput, TooLarge
from voxmesh.media.audio import AudioFile, decode_audio
from voxmesh.transcripts.speech_windows import FileWindows, channel_windows, speech_windows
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


def loud_seconds(samples):
    """When each sound starts and ends."""
    is_loud = np.abs(samples[: len(samples) // 160 * 160]).reshape(-1, 160).max(1) > 0.1
    return (np.flatnonzero(np.diff(is_loud, prepend=False, append=False)) / 100).tolist()


@pytest.mark.parametrize("container", ["matroska", "mp4", "mpegts"])
def test_a_late_start_and_a_gap_keep_the_containers_times(container):
    second = np.concatenate([silence(0.3), tone(1), silence(0.3)])
    file = media_file({5: second, 15.2: second}, container=container, video_seconds=18)
    assert loud_seconds(decode_audio(file, RATE)) == pytest.approx([5.3, 6.3, 15.5, 16.5], abs=0.1)


def test_a_gap_takes_no_memory_and_counts_towards_the_limit():
    file = media_file({0: tone(1), 1000: tone(1)})
    tracemalloc.start()
    with AudioFile(io.BytesIO(file), 1100) as audio:
        assert sum(map(len, audio.blocks(RATE))) / RATE == pytest.approx(1001, abs=0.2)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 2**20
    with pytest.raises(TooLarge, match="600 seconds"), AudioFile(io.BytesIO(file), 600) as audio:
        list(audio.blocks(RATE))
    assert audio.decoded_seconds < 2


def test_a_broadcast_whose_clock_jumps_has_no_gap():
    file = media_file({0: tone(1), 50_000: tone(1)}, container="mpegts")
    assert len(decode_audio(file + file, RATE)) / RATE == pytest.approx(4, abs=0.4)


@pytest.mark.parametrize("container", ["matroska", "mp4"])
def test_the_default_track_is_heard_unless_another_is_chosen(container):
    file = io.BytesIO(media_file(tone(2, 300), tone(2, 500), container=container, default=1))
    for track, hertz in [(0, 500), (1, 300), (2, 500)]:
        with AudioFile(file, 60, track) as audio:
            assert np.abs(np.fft.rfft(next(audio.blocks(RATE))[:RATE])).argmax() == hertz
    with pytest.raises(InvalidInput, match="no sound track 3"):
        AudioFile(file, 60, 3)


@pytest.mark.parametrize("container", ["matroska", "ipod"])
@pytest.mark.parametrize("end_seconds", [2.1, 8])
def test_damaged_packets_become_silence_and_are_reported(container, end_seconds):
    file = media_file(hiss(10), container=container)
    with AudioFile(io.BytesIO(damaged(file, 2, end_seconds)), 60) as audio:
        samples = np.concatenate(list(audio.blocks(RATE)))
    assert audio.unreadable == [pytest.approx((2, end_seconds), abs=0.15)]
    np.testing.assert_allclose(samples[-RATE:], decode_audio(file, RATE)[-RATE:], atol=0.05)
    with pytest.raises(InvalidInput, match="cannot decode"):
        decode_audio(damaged(file, -1, 11), RATE)


@pytest.mark.parametrize("names", [("flac", "flac"), ("ogg", "libopus")], ids=lambda names: names[0])
def test_damage_that_the_demuxer_skips_is_reported(names):
    file = bytearray(encode_audio(hiss(6), RATE, *names))
    file[len(file) // 2 : len(file) // 2 + 50] = bytes(50)
    with AudioFile(io.BytesIO(file), 60) as audio:
        assert sum(map(len, audio.blocks(RATE))) / RATE == pytest.approx(6, abs=0.05)
    assert audio.unreadable == [pytest.approx((3, 3), abs=1.1)]


def test_raw_aac_is_read_past_a_damaged_header():
    samples = np.tile(question(), 2)
    file = encode_audio(samples, RATE, "adts", "aac", to_rate=48000, channels=2)
    with av.open(io.BytesIO(file)) as container:
        starts = [bytes(packet)[:150] for packet in container.demux() if packet.size > 20]
    for seed in range(20):
        rng = np.random.default_rng(seed)
        start = starts[rng.integers(len(starts))]
        assert len(decode_audio(file.replace(start, rng.bytes(len(start))), RATE)) > len(samples) - RATE // 2


@pytest.mark.parametrize("container", ["matroska", "mp4"])
def test_sound_alone_counts_from_its_own_start(container):
    assert len(decode_audio(media_file({5: tone(3)}, container=container), RATE)) / RATE == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize("names", [("mp3", "libmp3lame"), ("ogg", "libopus")], ids=lambda names: names[0])
def test_a_join_is_not_reported_as_damage(names):
    with AudioFile(io.BytesIO(2 * encode_audio(tone(1), RATE, *names)), 60) as audio:
        assert sum(map(len, audio.blocks(RATE))) > 1.9 * RATE and not audio.unreadable


def test_surround_sound_favours_the_centre_at_least_as_ffmpeg_does():
    hertz = [200, 300, 1000, 50, 400, 500]
    channels = np.stack([tone(1, frequency) for frequency in hertz])
    file = media_file(channels, container="flac", codec="flac", layout="5.1")
    with av.open(io.BytesIO(file)) as container:
        resampler = av.AudioResampler("flt", "mono")
        frames = [mixed for frame in container.decode(audio=0) for mixed in resampler.resample(frame)]
    theirs = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    ours, theirs = (np.abs(np.fft.rfft(mix))[hertz] for mix in (decode_audio(file, RATE), theirs))
    assert (ours / ours[2] <= theirs / theirs[2] + 1e-3).all() and ours[0] > ours[2] / 4


def test_opposite_phase_does_not_cancel():
    file = media_file(np.stack([question(), -question()]), container="wav", codec="pcm_f32le")
    np.testing.assert_array_equal(decode_audio(file, RATE), question())


def in_a_room(samples, seed):
    response = np.random.default_rng(seed).standard_normal(RATE // 4) * np.exp(-np.arange(RATE // 4) / 600) / 20
    response[40 * seed] = 1
    return np.fft.irfft(np.fft.rfft(samples, 2 * len(samples)) * np.fft.rfft(response, 2 * len(samples)))[
        : len(samples)
    ]


ONE_VOICE = {
    "the same": lambda voice: [voice, voice],
    "opposite phase": lambda voice: [voice, -voice],
    "panned": lambda voice: [voice / 10, voice],
    "one side": lambda voice: [0 * voice, voice],
    "two microphones": lambda voice: [in_a_room(voice, 1), in_a_room(voice, 4) / 2],
    "amid stereo music": lambda voice: voice + music(20)[: 2 * len(voice)].reshape(2, -1) / 2,
}


@pytest.mark.parametrize("name", ONE_VOICE)
def test_one_voice_on_two_channels_is_heard_once(name):
    channels = np.array(ONE_VOICE[name](np.tile(question(), 3)), np.float32)
    [window] = channel_windows([channels], RATE, 30)
    assert window.is_speech.mean() > 0.5


def call(seconds, gain=1):
    """Each party speaks every 5 s, and the second begins before the first has ended."""
    channels = np.zeros((2, seconds * RATE), np.float32)
    for start in range(0, (seconds - 4) * RATE, 5 * RATE):
        channels[0, start:][: len(question())] = question()
        channels[1, start + RATE :][: len(question())] = gain * question()
    return channels


@pytest.mark.parametrize("gain", [1, 1 / 8])
def test_each_party_of_a_call_gives_the_windows_that_it_gives_alone(gain):
    channels = call(50, gain)
    windows = list(channel_windows(np.array_split(channels, 25, 1), RATE, 10))
    for channel, samples in enumerate(channels, 1):
        ours = [window.samples for window in windows if window.channel == channel]
        for window, alone in zip(ours, speech_windows([samples], RATE, 10), strict=True):
            np.testing.assert_array_equal(window, alone.samples)
    for index, window in enumerate(windows):
        assert all(later.start_seconds >= window.settled_seconds for later in windows[index + 1 :])


def test_crosstalk_is_not_heard_as_the_other_party():
    channels = np.zeros((2, 10 * RATE), np.float32)
    channels[0, : len(question())] = channels[1, 5 * RATE :][: len(question())] = question()
    first, second = channel_windows([channels + channels[::-1] / 20], RATE, 30)
    assert (first.channel, second.channel) == (1, 2) and first.end_seconds < 4 < second.start_seconds


def test_a_party_that_falls_silent_does_not_hold_up_the_stream():
    def blocks():
        yield call(5)
        for _ in range(100):
            yield np.stack([silence(2), hiss(2, 1e-4)])
        raise AssertionError("the window was held for 200 s")

    assert next(channel_windows(blocks(), RATE, 30)).start_seconds < 2
