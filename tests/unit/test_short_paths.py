"""The gateway's short ways with frequent messages give what the long ways give."""

import json

import numpy as np
import pytest

from voxmesh.core.chunk import Chunk
from voxmesh.errors import InvalidInput
from voxmesh.media.audio import PcmStream
from voxmesh.transport.call import _joined_text
from voxmesh.v1.types_pb2 import Options, Trail
from voxmesh_services.gateway.api.fetch import decode_base64
from voxmesh_services.gateway.api.realtime.requests import ClientEvent, appended_audio
from voxmesh_services.gateway.live.microphone import Microphone
from voxmesh_services.gateway.routing.progress import Progress

APPEND = {"type": "input_audio_buffer.append", "audio": "AAAA"}


@pytest.mark.parametrize("event", [APPEND, APPEND | {"event_id": "e"}])
def test_a_plain_append_is_read_as_the_model_reads_it(event):
    assert appended_audio(json.dumps(event)) == ClientEvent.parse(json.dumps(event)).audio == "AAAA"


@pytest.mark.parametrize("change", [{"audio": 1}, {"audio": None}, {"event_id": 1}, {"gain": 2}, {"type": "other"}])
def test_any_other_event_is_left_to_the_model(change):
    assert appended_audio(json.dumps(APPEND | change)) is None
    assert appended_audio("[]") is None and appended_audio(b"{\xff") is None


def test_base64_may_be_wrapped_in_lines_but_hold_nothing_else():
    assert decode_base64("audio", "aGVs\r\nbG8=") == decode_base64("audio", "aGVsbG8=") == b"hello"
    for text in ("aGVs*bG8=", "aGVsbG8", "aGVsbG8é"):
        with pytest.raises(InvalidInput):
            decode_base64("audio", text)


def test_gathered_pieces_give_the_frames_of_appended_ones():
    rng = np.random.default_rng(0)
    short_way, long_way, num_gathered = Microphone(), Microphone(), 0
    for size in rng.choice([960, 960, 960, 961, 4000], 200):
        pcm = rng.bytes(size)
        frames = long_way.append(pcm, 80)
        if short_way.gather(pcm, 80):
            num_gathered += 1
            assert not len(frames)
        else:
            np.testing.assert_array_equal(short_way.append(pcm, 80), frames)
    assert num_gathered > 20
    assert (short_way.num_bytes, short_way.pcm(0, 1e6)) == (long_way.num_bytes, long_way.pcm(0, 1e6))


def test_a_quiet_room_is_not_resampled_and_the_sound_after_it_keeps_its_place():
    rng = np.random.default_rng(0)
    pcm = np.concatenate([rng.normal(0, 10, 48_000), rng.normal(0, 3000, 9600)]).astype("<i2").tobytes()
    skipping, plain = Microphone(), Microphone()
    skipping.room.learn(rng.normal(0, 10 / 32768, 16_000), is_silent=True)
    heard, expected = (
        np.concatenate([microphone.append(pcm[start : start + 960], 80) for start in range(0, len(pcm), 960)])
        for microphone in (skipping, plain)
    )
    assert expected[:31_000].any() and not heard[:31_000].any()
    assert len(heard) == len(expected)
    np.testing.assert_allclose(heard[32_010:], expected[32_010:], atol=1e-5)


def test_a_replay_whose_text_comes_joined_gives_only_what_is_new():
    first, second = (Chunk("text", text, [token], trail=Trail(tokens=[token])) for text, token in (("a", 1), ("b", 2)))
    progress = Progress(Options(), PcmStream())
    assert [event.text for event in progress.events("thinker", first)] == ["a"]
    progress.restart()
    [event] = progress.events("thinker", _joined_text(first, second))
    assert (event.text, event.tokens, progress.trail.tokens) == ("b", [2], [1, 2])
