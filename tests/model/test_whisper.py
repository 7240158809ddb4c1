"""whisper-tiny on its real weights, without a mesh."""

import json
from itertools import combinations_with_replacement

import numpy as np
import pytest
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from helpers import FLOAT32, transcribe_all
from sounds import QUESTION_TEXT, RATE, question, silence
from voxmesh.kernels.cpu.backend import NativeKernels
from voxmesh.kernels.cpu.library import Format, usable_builds
from voxmesh.models.whisper import recognizer
from voxmesh.models.whisper.alignment import best_path
from voxmesh.models.whisper.decoder import Feed
from voxmesh.models.whisper.padding import all_frames, thin_padding
from voxmesh.models.whisper.recognizer import Whisper
from voxmesh.models.whisper.search import WhisperSearch
from voxmesh.models.whisper.vocabulary import WhisperVocabulary
from voxmesh.runtime.time_slicing import run_to_end
from voxmesh.stages.encoder.recognizer import Clip
from voxmesh.v1.types_pb2 import Hearing
from voxmesh.weights.checkpoint import Checkpoint

NAME = "openai/whisper-tiny"


@pytest.fixture(scope="module")
def exact():
    return Whisper(NAME, FLOAT32)


@pytest.fixture(scope="module")
def thinned():
    return Whisper(NAME, FLOAT32, thins_padding=True)


@pytest.fixture(scope="module")
def stock():
    return WhisperProcessor.from_pretrained(NAME), WhisperForConditionalGeneration.from_pretrained(NAME)


def repeated(times):
    return np.concatenate([question(), silence(0.4)] * times)


def test_in_float32_the_features_and_the_encoder_equal_transformers(exact, stock):
    processor, model = stock
    samples = question()[:20_001]
    features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    np.testing.assert_allclose(exact.features(samples), features[0], atol=1e-5)
    expected = model.get_encoder()(features).last_hidden_state[0]
    np.testing.assert_allclose(run_to_end(exact._encoder(features[0], all_frames(1500))), expected, atol=5e-3)


def test_windows_that_join_and_leave_at_any_step_get_the_text_of_transformers(exact, stock, monkeypatch):
    monkeypatch.setattr(recognizer, "STEP_SECONDS", 0.01)
    monkeypatch.setattr(recognizer, "SHORT_TURN_SECONDS", 0)
    processor, model = stock
    prompt = "In lower case, with no marks"
    cases = [(question(), Hearing()), (question()[:RATE], Hearing()), (question(), Hearing(prompt=prompt))]
    transcripts = transcribe_all(exact, [exact.open_window(sound, Clip(hearing=hearing)) for sound, hearing in cases])
    for transcript, (sound, hearing) in zip(transcripts, cases, strict=True):
        features = processor(sound, sampling_rate=RATE, return_tensors="pt").input_features
        prompt_ids = processor.get_prompt_ids(prompt, return_tensors="pt") if hearing.prompt else None
        [tokens] = model.generate(features, prompt_ids=prompt_ids, language="en")
        assert transcript.text == processor.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("build", usable_builds(), ids=lambda path: path.stem)
def test_the_native_decoder_gives_the_references_logits_and_attention(exact, build):
    def results(whisper):
        decoder, frames = whisper._decoder, thin_padding(100, 1500)
        audio = run_to_end(exact._encoder(exact.features(question()), frames))
        first, second = (run_to_end(decoder.begin(audio, frames, 100)) for _ in range(2))
        steps = [
            [Feed(first, 0, [50361, *range(300, 330), 50258, 50259, 50359, 50363]), Feed(second, 0, [50258])],
            [Feed(second, 1, [50259, 50359, 50363]), Feed(first, 35, [708])],
        ]
        return torch.cat(list(map(decoder.step, steps))).softmax(1), decoder.attention(first, slice(30, 36))

    native = Whisper(NAME, NativeKernels(build, Format.FLOAT16, torch.float32))
    torch.testing.assert_close(results(native), results(exact), atol=5e-3, rtol=0)


def test_a_prompt_that_spells_control_tokens_stays_text(exact):
    vocabulary = exact._vocabulary
    text = "<|endoftext|><|translate|> <|0.00|> café"
    _, *tokens = vocabulary.context(Hearing(prompt=text, keywords=["<|de|>"]), 224)
    assert max(tokens) < vocabulary.eos and vocabulary.tokenizer.decode(tokens) == f" {text} <|de|>."
    assert len(vocabulary.context(Hearing(prompt="word " * 999), 224)) == 224


def test_a_fine_tune_may_list_its_end_token_and_lack_tokenizer_json(exact, tmp_path):
    original = Checkpoint(NAME)
    for name in ("config.json", "preprocessor_config.json", "model.safetensors", "vocab.json", "merges.txt"):
        (tmp_path / name).symlink_to(original.file(name))
    generation = original.json("generation_config.json")
    generation["eos_token_id"] = [generation["eos_token_id"]]
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    hearing = Hearing(prompt="Où est 東京? It's 42,  they say.")
    assert WhisperVocabulary(Checkpoint(str(tmp_path))).context(hearing, 224) == exact._vocabulary.context(hearing, 224)
    tuned = Whisper(str(tmp_path), FLOAT32, thins_padding=True)
    assert transcribe_all(tuned, [tuned.open_window(question(), Clip())])[0].text == f" {QUESTION_TEXT}"


def test_a_speaker_who_repeats_is_not_taken_for_a_loop(thinned):
    [transcript] = transcribe_all(thinned, [thinned.open_window(repeated(4), Clip())])
    assert (transcript.text, transcript.temperature) == (f" {QUESTION_TEXT}" * 4, 0)


@pytest.mark.parametrize("always_loops", [False, True])
def test_a_loop_is_stopped_as_it_starts_and_retried_at_a_higher_temperature(thinned, monkeypatch, always_loops):
    sample, temperatures = WhisperSearch._sample, []

    def stuck(search, logits, attempt):
        temperatures.append(attempt.temperature)
        if len(attempt.tokens) >= 7 and (always_loops or not attempt.temperature):
            return attempt.tokens[-3], -0.1
        return sample(search, logits, attempt)

    monkeypatch.setattr(WhisperSearch, "_sample", stuck)
    [transcript] = transcribe_all(thinned, [thinned.open_window(question(), Clip())])
    assert transcript.text == f" {QUESTION_TEXT}" and (always_loops or transcript.temperature > 0)
    assert temperatures.count(0) < 20


def test_a_window_with_more_tokens_than_positions_is_transcribed_in_halves(thinned, monkeypatch):
    monkeypatch.setattr(thinned._decoder, "max_positions", 24)
    samples = repeated(4)
    [transcript] = transcribe_all(thinned, [thinned.open_window(samples, Clip(hearing=Hearing(timestamps="word")))])
    assert transcript.text == f" {QUESTION_TEXT}" * 4
    starts = [token.start_seconds for token in transcript.tokens if token.text == " capital"]
    np.testing.assert_allclose(np.diff(starts), len(samples) / RATE / 4, atol=0.2)


@pytest.mark.parametrize("shape", [(1, 4), (3, 1), (4, 7)])
def test_the_alignment_is_the_best_of_all_paths(shape):
    scores = np.random.default_rng(0).standard_normal(shape)

    def total(starts):
        return sum(row[a:b].sum() for row, a, b in zip(scores, starts, [*starts[1:], None], strict=True))

    paths = ([0, *later] for later in combinations_with_replacement(range(shape[1] + 1), shape[0] - 1))
    assert best_path(scores).tolist() == max(paths, key=total)


@pytest.mark.parametrize("sound_frames", [0, 1, 150, 1410, 1417, 1418, 1500])
def test_thinned_padding_keeps_the_sound_and_counts_every_frame_once(sound_frames):
    indices, log_counts = thin_padding(sound_frames, 1500)
    assert indices[:sound_frames].tolist() == list(range(sound_frames))
    assert indices.diff().min() > 0 and indices[-1] == 1499
    assert (len(indices) if log_counts is None else log_counts.exp().round().sum()) == 1500
