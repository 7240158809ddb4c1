"""The policies of a live conversation, and its voice-activity batches."""

import asyncio
import shutil
from contextlib import closing
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from prometheus_client import REGISTRY

from helpers import TURN_MODEL
from sounds import RATE, hiss, question
from voxmesh.core.chunk import Chunk
from voxmesh.errors import NotFound, Reason
from voxmesh.media.vad import FRAME_SAMPLES, Vad
from voxmesh.stages.talker.word_times import phoneme_spans, time_words
from voxmesh.stages.thinker.media_store import MediaStore
from voxmesh.v1.live_pb2 import TurnDetection
from voxmesh.v1.types_pb2 import Media, Message, Part
from voxmesh_services.gateway.live.agreement import LocalAgreement, TimedWord, text_of, words_after
from voxmesh_services.gateway.live.endpointing import required_silence
from voxmesh_services.gateway.live.input_buffer import NoiseFloor
from voxmesh_services.gateway.live.turn_cues import audio_score, classify_overlap, words_score
from voxmesh_services.gateway.routing import detectors
from voxmesh_services.gateway.routing.detectors import TurnModel, VadBatcher


@pytest.mark.parametrize(
    ("text", "logprob", "speech_ms", "has_ended", "expected"),
    [
        ("Mm-hmm.", -0.3, 500, True, "acknowledgement"),
        ("Yeah, okay, I see.", -0.3, 1500, True, "acknowledgement"),
        ("嗯，对。", -0.3, 500, True, "acknowledgement"),
        ("", 0, 1500, True, "noise"),
        ("Boom!", -1.4, 200, True, "noise"),
        ("Stop.", -0.3, 256, False, "interruption"),
        ("Okay, wait.", -0.3, 600, False, "interruption"),
        ("No.", -0.3, 200, True, "interruption"),
        ("Tuesday.", -0.2, 450, True, "interruption"),
        ("Show.", -0.2, 416, False, "noise"),
        ("Can you", -0.3, 416, False, "interruption"),
        ("Lobster Illinois", -1.5, 1000, False, "interruption"),
        ("mm " * 200 + "but why", -0.3, 9000, False, "interruption"),
    ],
)
def test_a_sound_over_a_reply(text, logprob, speech_ms, has_ended, expected):
    assert classify_overlap(text, [logprob], speech_ms, has_ended, was_acknowledgement=False) == expected


@pytest.mark.parametrize(
    ("text", "audio_prob", "is_answer", "is_finished"),
    [
        ("Book a table for.", 0.99, False, False),
        ("My account number is...", 0.99, False, False),
        ("What is the capital of France?", 0.1, False, True),
        ("Four people.", 0.5, False, False),
        ("Four people.", 0.5, True, True),
        ("Thank you.", 0.5, False, True),
        ("book a table by the window", 0.9, False, True),
        ("book a table by the window", 0.1, False, False),
        ("", 0.9, False, True),
    ],
)
def test_words_and_sound_together_say_whether_a_turn_is_finished(text, audio_prob, is_answer, is_finished):
    assert (words_score(text, -0.1, is_answer) + audio_score(audio_prob) >= 0) == is_finished


def test_eagerness_sets_the_wait():
    def wait(eagerness, score):
        return required_silence(TurnDetection(eagerness=eagerness), score, reply_is_ready=True)

    levels = ("high", "", "low")
    assert [wait(level, -9) for level in levels] == [("waited", ms) for ms in (1500, 3000, 6000)]
    assert [wait(level, None) for level in levels] == [("silence", ms) for ms in (300, 500, 1000)]
    assert [wait(level, -0.1)[0] for level in ("high", "")] == ["finished", "waited"]
    assert [wait(level, 0.3)[0] for level in ("", "low")] == ["finished", "waited"]
    assert wait("", 0) == ("finished", 192) and 1200 < wait("", -0.01)[1] < 1500
    assert required_silence(TurnDetection(silence_duration_ms=700), None, None) == ("silence", 700)


@settings(max_examples=60)
@example([("five", 7000), ("five", 7000)], 2000)
@given(
    st.lists(st.tuples(st.sampled_from(["five", "the", "a", "lobster"]), st.sampled_from([0, 0, 0, 200, 7000]))),
    st.sampled_from([320, 640, 2000]),
)
def test_partial_passes_give_each_word_once_and_stay_short(speech, pass_ms):
    """The recogniser is right, except about the word that a pass cuts off."""
    words, end_ms = [], 300
    for text, gap_ms in speech:
        words.append(TimedWord(f" {text}", end_ms + gap_ms, end_ms + gap_ms + 300))
        end_ms = words[-1].end_ms
    agreement = LocalAgreement(0)

    def hear(until_ms):
        start_ms, context = agreement.window()
        # A lone word has 5 s of silence before it, and is confirmed 5 s after it. Each wait ends only at a pass.
        assert until_ms - start_ms < 11_000 + 2 * pass_ms
        inside = [word for word in words if word.end_ms > start_ms and word.start_ms < until_ms]
        return words_after(context, [w._replace(text=" uh") if w.end_ms > until_ms else w for w in inside])

    for now_ms in range(pass_ms, end_ms, pass_ms):
        agreement.push(hear(now_ms), now_ms)
    assert text_of(agreement.confirmed + hear(end_ms)) == text_of(words)


def test_context_that_is_heard_in_other_words_is_still_dropped():
    def untimed(text):
        return [TimedWord(f" {word}") for word in text.split()]

    assert text_of(words_after(untimed("Book a table for"), untimed("Booker table for four people"))) == " four people"
    assert text_of(words_after(untimed("five five"), untimed("five five five one"))) == " five one"


def test_words_lie_where_their_phonemes_are_though_the_phonemizer_joins_them():
    spans = phoneme_spans(" ʌvðə, ˈɛnd", [3, 1, 1, 1, 1, 9, 1, 1, 2, 2, 2])
    parts = time_words(["of", "the,", "—", "end"], [2, 2, 0, 3], spans, frame_samples=10)
    assert [(part.characters, part.samples) for part in parts if part.characters or part.samples] == [
        *[(0, 30), (2, 20), (4, 20), (1, 0), (0, 110), (3, 60)]
    ]


async def test_batched_streams_get_what_each_gets_alone():
    sounds = [np.concatenate([hiss(0.1 * index), question()])[: 30 * FRAME_SAMPLES] for index in range(5)]
    batcher = VadBatcher()

    async def listen(samples, piece_frames):
        vad = Vad()
        pieces = np.split(samples, 30 // piece_frames)
        return [prob for piece in pieces for prob in await batcher.speech_probs(vad, piece, wait_seconds=0.001)]

    for probs, samples in zip(await asyncio.gather(*map(listen, sounds, [1, 1, 2, 3, 5])), sounds, strict=True):
        assert max(probs) > 0.9
        np.testing.assert_allclose(probs, Vad().speech_probs(samples), atol=1e-4)


def test_only_the_sound_of_a_quiet_room_skips_the_model():
    def room_of(level):
        room = NoiseFloor()
        for piece in np.split(hiss(1.024, level), 32):
            room.observe(piece, is_silent=True)
        return room

    assert room_of(3e-4).is_background(hiss(0.1, 3e-4)) and room_of(0).is_background(np.zeros(512, np.float32))
    assert not room_of(3e-4).is_background(question()[: RATE // 2] * 10 ** (-47 / 20) + hiss(0.5, 3e-4))
    assert not room_of(0.02).is_background(hiss(0.1, 0.02)) and not NoiseFloor().is_background(hiss(0.1, 0))


@pytest.mark.parametrize("name", ["missing.onnx", "junk.onnx"])
async def test_a_turn_model_that_cannot_be_had_is_reported_and_tried_again(tmp_path, caplog, monkeypatch, name):
    def state():
        return model.status().state, REGISTRY.get_sample_value("voxmesh_turn_model_failed", {"stage": "gateway"})

    monkeypatch.setattr(detectors, "FIRST_RETRY_SECONDS", 0.01)
    (tmp_path / "junk.onnx").write_text("junk")
    model = TurnModel(str(tmp_path / name))
    assert state() == ("unused", 0)
    with closing(model), patch.object(model, "_load", wraps=model._load) as load:
        model.begin_loading()
        assert state() == ("loading", 0)
        while load.call_count < 3:
            await asyncio.sleep(0.01)
        assert not await model.is_ready()
        assert state() == ("failed", 1) and name in model.status().error
        assert caplog.text.count("turns end by silence") == 1 and name in caplog.text

        shutil.copy(TURN_MODEL, tmp_path / "whole").replace(tmp_path / name)
        while not await model.is_ready():
            await asyncio.sleep(0.01)
    assert state() == ("ready", 0) and not model.status().error
    assert 0 < await model.finished_prob(question(), RATE) < 1
    assert TurnModel("off").status().state == "off"


def test_the_media_store_completes_a_prompt_and_names_a_loss():
    def prompt(*media):
        parts = [Part(media=Media(kind="audio", digest=digest, is_left_out=left_out)) for digest, left_out in media]
        return Chunk("prompt", messages=[Message(role="user", parts=parts)])

    a, b, c = (Chunk(name, tensors={"embeddings": np.zeros(4000, np.uint8)}) for name in "abc")
    store = MediaStore(max_bytes=12_000)
    store.complete([prompt((b"a", False)), a])
    assert [chunk.kind for chunk in store.complete([prompt((b"b", False), (b"a", True)), b])] == ["prompt", "b", "a"]
    store.complete([prompt((b"c", False)), c])
    with pytest.raises(NotFound) as loss:
        store.complete([prompt((b"b", True))])
    assert loss.value.reason == Reason.MEDIA_LOST
