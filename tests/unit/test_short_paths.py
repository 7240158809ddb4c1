"""The gateway's fast paths for frequent messages give what the general paths give."""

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
from voxmesh_services.gateway.live.input_buffer import InputBuffer
from voxmesh_services.gateway.routing.progress import CallProgress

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


def test_deferred_chunks_give_the_frames_of_appended_ones():
    rng = np.random.default_rng(0)
    fast_path, slow_path, num_deferred = InputBuffer(), InputBuffer(), 0
    for size in rng.choice([960, 960, 960, 962, 4000], 200):  # `Microphone` holds back an odd byte
        pcm = rng.bytes(size)
        frames = slow_path.append(pcm, 80)
        if fast_path.try_defer(pcm, 80):
            num_deferred += 1
            assert not len(frames)
        else:
            np.testing.assert_array_equal(fast_path.append(pcm, 80), frames)
    assert num_deferred > 20
    assert (fast_path.num_bytes, fast_path.pcm(0, 1e6)) == (slow_path.num_bytes, slow_path.pcm(0, 1e6))


def test_a_quiet_room_is_not_resampled_and_the_sound_after_it_keeps_its_place():
    rng = np.random.default_rng(0)
    pcm = np.concatenate([rng.normal(0, 10, 48_000), rng.normal(0, 3000, 9600)]).astype("<i2").tobytes()
    skipping, plain = InputBuffer(), InputBuffer()
    skipping.noise_floor.observe(rng.normal(0, 10 / 32768, 16_000), is_silent=True)
    heard, expected = (
        np.concatenate([buffer.append(pcm[start : start + 960], 80) for start in range(0, len(pcm), 960)])
        for buffer in (skipping, plain)
    )
    assert expected[:31_000].any() and not heard[:31_000].any()
    assert len(heard) == len(expected)
    np.testing.assert_allclose(heard[32_010:], expected[32_010:], atol=1e-5)


def test_a_replay_whose_text_comes_joined_gives_only_what_is_new():
    first, second = (Chunk("text", text, [token], trail=Trail(tokens=[token])) for text, token in (("a", 1), ("b", 2)))
    progress = CallProgress(Options(), PcmStream())
    assert [event.text for event in progress.events("thinker", first)] == ["a"]
    progress.begin_attempt()
    [event] = progress.events("thinker", _joined_text(first, second))
    assert (event.text, event.tokens, progress.trail.tokens) == ("b", [2], [1, 2])
