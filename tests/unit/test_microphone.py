"""What happens to a caller's audio before turns are found in it, and how a reply's audio is paced."""

import asyncio

import numpy as np
import pytest
import soxr

from sounds import RATE, hiss, keypad, music, question, silence, tone
from voxmesh.media.dtmf import KEYS
from voxmesh.media.vad import FRAME_SAMPLES, Vad
from voxmesh.v1.types_pb2 import Event, Finish
from voxmesh_services.gateway.live.input_buffer import to_samples
from voxmesh_services.gateway.live.microphone import Microphone
from voxmesh_services.gateway.live.pacing import AudioPacer

ALL_KEYS = "".join(KEYS)


def pcm_of(samples, rate=RATE):
    return (soxr.resample(samples, RATE, rate).clip(-1, 1) * 32767).astype("<i2").tobytes()


def through_microphone(pcm, rate=RATE, played=b"", noise_reduction="", piece_bytes=641):
    keys = []
    microphone = Microphone(keys.append)
    microphone.configure(rate, noise_reduction)
    microphone.on_played(played, 24_000)
    pieces = [microphone.process(pcm[start : start + piece_bytes]) for start in range(0, len(pcm), piece_bytes)]
    assert sum(map(len, pieces)) + microphone.num_held_bytes == len(pcm)
    return b"".join(pieces) + microphone.flush(), "".join(keys)


def speech_seconds(pcm, rate):
    """Return the times of the frames in which the voice-activity model finds speech."""
    samples = soxr.resample(to_samples(pcm), rate, RATE)
    probs = Vad().speech_probs(samples[: len(samples) // FRAME_SAMPLES * FRAME_SAMPLES])
    return np.flatnonzero(probs > 0.5) * FRAME_SAMPLES / RATE


def placed(samples, start_seconds, seconds=4):
    return np.concatenate([silence(start_seconds), samples, silence(seconds)])[: seconds * RATE]


@pytest.mark.parametrize(("rate", "echo_db", "delay"), [(8000, -15, 0.5), (24_000, -35, 0.05), (44_100, -20, 0.2)])
def test_our_echo_is_no_speech_and_a_caller_over_it_is(rate, echo_db, delay):
    reply = np.tile(question(), 2)
    line = placed(reply, delay) * 10 ** (echo_db / 20) + hiss(4, 3e-4)
    assert len(speech_seconds(pcm_of(line, rate), rate)) > 20
    cleaned, _ = through_microphone(pcm_of(line, rate), rate, pcm_of(reply, 24_000))
    assert not len(speech_seconds(cleaned, rate))
    caller = soxr.resample(question(), RATE, int(1.2 * RATE))  # a deeper voice
    cleaned, _ = through_microphone(pcm_of(line + placed(caller, 2), rate), rate, pcm_of(reply, 24_000))
    assert 2 <= speech_seconds(cleaned, rate)[0] < 2.5


@pytest.mark.parametrize("piece_bytes", [641, 10**6])
@pytest.mark.parametrize("level", [1, 0.02])
def test_a_line_without_echo_keeps_its_samples(level, piece_bytes):
    caller = soxr.resample(question(), RATE, int(1.2 * RATE))
    pcm = pcm_of(level * placed(caller, 0.3) + hiss(4, 3e-4))
    assert through_microphone(pcm, played=pcm_of(np.tile(question(), 2), 24_000), piece_bytes=piece_bytes)[0] == pcm


def test_noise_reduction_lowers_noise_and_keeps_speech():
    pcm = pcm_of(placed(question(), 2) + hiss(4, 0.01))

    def level_db(noise_reduction, start, end):
        samples = to_samples(through_microphone(pcm, noise_reduction=noise_reduction)[0])
        return 20 * np.log10(samples[int(start * RATE) : int(end * RATE)].std())

    assert level_db("far_field", 1.5, 2) + 3 < level_db("near_field", 1.5, 2) < level_db("", 1.5, 2) - 8
    assert level_db("far_field", 2, 3.5) > level_db("", 2, 3.5) - 3


@pytest.mark.parametrize("rate", [8000, 22_050, 48_000])
@pytest.mark.parametrize(("seconds", "detuning", "level"), [(0.045, 1, 0.2), (0.1, 1.015, 0.015), (0.1, 0.985, 0.2)])
def test_each_press_of_a_key_is_found_once(rate, seconds, detuning, level):
    presses = keypad(ALL_KEYS + "55", seconds, detuning, level)
    noisy = presses + hiss(5, level / 10)[: len(presses)]
    assert through_microphone(pcm_of(noisy, rate), rate, noise_reduction="far_field")[1] == ALL_KEYS + "55"


def test_a_long_press_with_a_dropout_is_one():
    press = keypad("7", 1)
    press[8000:8160] = 0
    assert through_microphone(pcm_of(press))[1] == "7"


def test_other_sounds_are_no_keys():
    others = [question(), music(3), hiss(1), tone(0.3, 697), tone(0.3, 350) + tone(0.3, 440)]
    near_misses = [keypad(ALL_KEYS, 0.06, 1.035), keypad(ALL_KEYS, 0.015)]
    assert through_microphone(pcm_of(np.concatenate(others + near_misses)))[1] == ""


async def test_paced_audio_stops_while_it_is_held_and_loses_no_sample():
    audio = pcm_of(question())
    sent = []
    limit_seconds = 0.2
    is_held = False

    def sent_seconds():
        return sum(len(event.audio) for event in sent) / 2 / RATE

    pacer = AudioPacer(RATE, sent.append, lambda: limit_seconds - sent_seconds(), lambda: is_held, asyncio.create_task)
    pacer.put(Event(audio=audio[:20_000]))
    assert 0.19 < sent_seconds() <= 0.2
    limit_seconds, is_held = 100, True
    pacer.put(Event(audio=audio[20_000:]))
    pacer.put(Event(finish=Finish(reason="stop")))
    assert sent_seconds() <= 0.2
    is_held = False
    await pacer._task
    assert b"".join(event.audio for event in sent) == audio and sent[-1].finish.reason == "stop"
