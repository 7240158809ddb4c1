"""Skipped speech is heard again, and each stretch is in its own language."""

from functools import cache

import numpy as np
import piper
import pytest
import soxr

from helpers import VOICES
from sounds import QUESTION_TEXT, RATE, hiss, music, question, silence
from voxmesh.core.chunk import Chunk
from voxmesh.kernels import choose_kernels
from voxmesh.models.piper.checkpoint import locate
from voxmesh.models.whisper import languages
from voxmesh.models.whisper.languages import choose_languages
from voxmesh.models.whisper.recognizer import Whisper
from voxmesh.stages.encoder.recognizer import Transcript, WindowedListener
from voxmesh.transcripts.segments import Token
from voxmesh.v1.types_pb2 import Hearing, Options


@cache
def sentence():
    """Without noise, the voice gives the same samples each time."""
    voice = piper.PiperVoice.load(*locate(VOICES[0]))
    text = "The train to the coast leaves early in the morning."
    [chunk] = voice.synthesize(text, piper.SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return soxr.resample(chunk.audio_float_array, chunk.sample_rate, RATE) / 2


def joined(*sounds):
    return np.concatenate([part for sound in sounds for part in (sound, silence(0.4))])


def hear(recognizer, samples, **hearing):
    options = Options(hearing=Hearing(**hearing))
    tasks = recognizer.prepare(Chunk("audio_samples", tensors={"samples": samples}), options)
    while unfinished := [task for task in tasks if task.result is None]:
        for task, result in zip(unfinished, recognizer.encode([task.data for task in unfinished]), strict=True):
            task.result = result
    return recognizer.assemble("audio_samples", [task.result for task in tasks])


@pytest.fixture(scope="module")
def whisper():
    return Whisper("openai/whisper-tiny", choose_kernels("cpu", "auto"), thins_padding=True)


class Skipper(WindowedListener):
    """It gives a word for each loud quarter of a second, except in the `skipped` seconds of its first window."""

    def __init__(self, skipped):
        super().__init__("skipper", RATE, 30, ["en"], 1)
        self.skipped = skipped
        self.num_windows = 0

    def transcribe(self, windows):
        [samples] = windows
        self.num_windows += 1
        starts = [at / RATE for at in range(0, len(samples), RATE // 4) if samples[at : at + RATE // 4].std() > 0.005]
        if self.num_windows == 1:
            starts = [start for start in starts if not self.skipped[0] <= start < self.skipped[1]]
        tokens = [Token(0, " word", -0.1, start, start + 0.25) for start in starts]
        return [Transcript(" word" * len(tokens), "en", tokens)]


@pytest.mark.parametrize("skipped", [(0, 1), (1, 2), (2, 3), (0, 3)], ids=["first", "middle", "last", "all"])
def test_a_skipped_sentence_is_heard_again_at_its_own_time(skipped):
    samples = joined(*[question()] * 3)
    period = len(samples) / RATE / 3
    [segment] = hear(Skipper(np.multiply(skipped, period)), samples, timestamps="word").segments
    [expected] = hear(Skipper((0, 0)), samples, timestamps="word").segments
    counts, expected_counts = (
        np.bincount([int(word.start_seconds / period) for word in each.words], minlength=3)
        for each in (segment, expected)
    )
    assert expected_counts.min() >= 5
    np.testing.assert_allclose(counts, expected_counts, atol=1)


@pytest.mark.parametrize("sound", [silence, hiss, music])
def test_a_gap_without_speech_is_not_heard_again(sound):
    start = len(question()) / RATE
    recognizer = Skipper((start, start + 4.4))
    hear(recognizer, joined(question(), sound(4), question()), skip_vad=True)
    assert recognizer.num_windows == 1


def test_whisper_hears_a_sentence_that_its_decoder_left_out(whisper, monkeypatch):
    """The first pass is made to end after the first sentence, as Whisper's does when the speaker changes."""
    step, vocabulary, states = whisper._decoder.step, whisper._vocabulary, []

    def ending_early(feeds):
        logits = step(feeds)
        for feed, row in zip(feeds, logits, strict=True):
            states.append(feed.state)
            if feed.state is states[0] and vocabulary.tokenizer.decode(feed.tokens) == "?":
                row[vocabulary.eos] = row.max() + 10
        return logits

    monkeypatch.setattr(whisper._decoder, "step", ending_early)
    text = hear(whisper, joined(question(), sentence())).text
    assert text.startswith(QUESTION_TEXT) and "early in the morning" in text and states[-1] is not states[0]


@pytest.mark.parametrize("is_garbled", [False, True], ids=["the window is in doubt", "its text is garbled"])
def test_each_stretch_is_decoded_in_its_own_language(whisper, monkeypatch, is_garbled):
    """The voices speak only English, so the detector's answers are scripted: for the window, then for each phrase."""
    answers = iter([[1, 0] if is_garbled else [0.5, 0.5], [0.01, 0.99], [0.99, 0.01]])
    monkeypatch.setattr(languages, "GARBLED_LOGPROB", 0 if is_garbled else -np.inf)
    task, decoded_in = whisper._vocabulary.task, []
    monkeypatch.setattr(whisper._vocabulary, "language_probs", lambda *_: np.array(next(answers, [0.5, 0.5])))
    monkeypatch.setattr(whisper._vocabulary, "task", lambda code, _: decoded_in.append(code) or task("en", False))
    first, second = hear(whisper, joined(sentence(), sentence()), timestamps="word", languages=["en", "de"]).segments
    assert [first.language, second.language] == decoded_in[is_garbled:] == ["de", "en"]
    assert "early in the morning" in first.text and "early in the morning" in second.text
    assert second.start_seconds == pytest.approx(len(sentence()) / RATE + 0.4, abs=0.4)


@pytest.mark.parametrize(("allowed", "expected"), [([], {"en"}), (["de", "en"], {"en"}), (["de", "fr"], {"de", "fr"})])
def test_the_language_is_one_of_those_allowed(whisper, allowed, expected):
    assert hear(whisper, question(), languages=allowed).language in expected


def test_a_short_window_in_doubt_keeps_the_previous_language(whisper, monkeypatch):
    monkeypatch.setattr(whisper._vocabulary, "language_probs", lambda *_: np.array([0.6, 0.4]))
    assert hear(whisper, question(), languages=["de", "en"], previous_language="en").language == "en"


@pytest.mark.parametrize(
    ("phrases", "seconds", "previous", "expected"),
    [
        ([[0.99, 0, 0], [0.01, 0.98, 0], [0.1, 0, 0.5]], [5, 5, 5], None, [0, 1, 0]),
        ([[0.04, 0.14, 0.82], [0.7, 0, 0.2]], [4, 4], 0, [0, 0]),
        ([[0.001, 0.99, 0]], [1.5], 0, [0]),
        ([[0.001, 0.6, 0.39]], [20], 0, [1]),
        ([[0.2, 0.5, 0.3]], [1], None, [1]),
    ],
    ids=["sure changes", "an accent", "one word", "the previous is ruled out", "no previous"],
)
def test_only_strong_evidence_changes_the_language(phrases, seconds, previous, expected):
    assert choose_languages(np.mean(phrases, 0), np.array(phrases), seconds, previous) == expected
