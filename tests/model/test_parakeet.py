"""Parakeet against transformers, on small random checkpoints in the published layout."""

import shutil
from itertools import groupby

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from helpers import FLOAT32, transcribe_all
from sounds import RATE, hiss, question
from voxmesh.errors import InvalidInput, StartupError
from voxmesh.kernels import choose_kernels
from voxmesh.models.parakeet import recognizer
from voxmesh.models.parakeet.recognizer import Parakeet
from voxmesh.stages.encoder.recognizer import Clip
from voxmesh.v1.types_pb2 import Hearing, Options

pytestmark = pytest.mark.filterwarnings("ignore:Using the model-agnostic")
BLANK = 11
SOUNDS = [question(), hiss(0.1), question()[:12_345] + hiss(1)[:12_345], hiss(0.5)]


@pytest.fixture(scope="module", params=["CTC", "TDT"])
def published(request, tmp_path_factory):
    """As published, TDT has 128 mels, no biases in its blocks and no scale on its input."""
    folder, is_ctc = tmp_path_factory.mktemp("parakeet"), request.param == "CTC"
    mels = 80 if is_ctc else 128
    encoder = dict.fromkeys(["attention_bias", "convolution_bias", "scale_input"], is_ctc)
    encoder |= {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
    encoder |= {"subsampling_conv_channels": 8, "num_mel_bins": mels}
    head = {"pad_token_id": BLANK} if is_ctc else {"blank_token_id": BLANK, "decoder_hidden_size": 32}
    config = getattr(transformers, f"Parakeet{request.param}Config")(vocab_size=12, encoder_config=encoder, **head)
    torch.manual_seed(1)
    model = getattr(transformers, f"ParakeetFor{request.param}")(config).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var") or ("norm" in name and name.endswith("weight")):
            tensor.uniform_(0.5, 1.5)
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.2 if tensor.ndim == 1 else 1.5 * tensor[0].numel() ** -0.5)
    model.save_pretrained(folder)
    extractor = transformers.ParakeetFeatureExtractor(feature_size=mels)
    extractor.save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({f"▁w{i}" if i % 2 else f"x{i}": i for i in range(12)}, []))
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder), model, extractor


def reference(published, sound):
    """The encoder's frames, and each token with its first frame."""
    _, model, extractor = published
    inputs = extractor(sound, sampling_rate=RATE, return_tensors="pt")
    encoded = model.encoder(**inputs)
    frames = encoded.last_hidden_state[encoded.attention_mask.bool()]
    if model.config.model_type == "parakeet_ctc":
        runs = groupby(enumerate(model.generate(**inputs)[0].tolist()), lambda pair: pair[1])
        timed = [next(run) for _, run in runs]
    else:
        output = model.generate(**inputs, decoder_start_token_id=BLANK, suppress_tokens=list(range(12, 17)))
        starts = output.durations.cumsum(1) - output.durations
        timed = zip(starts[0].tolist(), output.sequences[0].tolist(), strict=True)
    return frames, [(frame, token) for frame, token in timed if token != BLANK]


@pytest.mark.parametrize("step_seconds", [0, 10])
def test_a_ragged_batch_equals_transformers_on_each_window_alone(published, monkeypatch, step_seconds):
    monkeypatch.setattr(recognizer, "STEP_SECONDS", step_seconds)
    ours = Parakeet(published[0], FLOAT32)
    windows = [ours.open_window(sound, Clip()) for sound in SOUNDS]
    transcripts = transcribe_all(ours, windows)
    for sound, window, transcript in zip(SOUNDS, windows, transcripts, strict=True):
        frames, timed = reference(published, sound)
        torch.testing.assert_close(window.hidden, frames, atol=1e-3, rtol=0)
        assert [(round(token.start_seconds / 0.08), token.id) for token in transcript.tokens] == timed
    assert len({token.id for transcript in transcripts for token in transcript.tokens}) > 2


def test_a_keyword_respells_its_words_and_one_that_is_not_said_changes_nothing(published):
    ours = Parakeet(published[0], FLOAT32)

    def tokens(*keywords):
        [transcript] = transcribe_all(ours, [ours.open_window(question(), Clip(hearing=Hearing(keywords=keywords)))])
        return transcript.tokens

    plain = tokens()
    assert tokens("w1z", "", "?!", "w" * 999) == plain
    word = "".join(token.text for token in plain).split()[-1]
    biased = tokens(word.upper())
    assert word.upper() in "".join(token.text for token in biased).split()


@pytest.mark.parametrize("options", [("float16",), ("auto",), ("auto", None, "avx2")], ids=str)
def test_the_packed_kernels_stay_close(published, options):
    ours = Parakeet(published[0], choose_kernels("cpu", *options))
    window = ours.open_window(question(), Clip())
    transcribe_all(ours, [window])
    frames, _ = reference(published, question())
    assert (window.hidden - frames).std() < (0.005 if options == ("float16",) else 0.1) * frames.std()


def test_one_sample_is_a_window_and_options_that_it_cannot_honour_say_so(published):
    ours = Parakeet(published[0], FLOAT32)
    window = ours.open_window(np.zeros(1, np.float32), Clip())
    transcribe_all(ours, [window])
    assert window.hidden.isfinite().all()
    ours.check(
        Options(language="en", hearing=Hearing(prompt="a hint", keywords=["a"], timestamps="word", logprobs=True))
    )
    for options, message in [
        (Options(hearing=Hearing(translate=True)), "cannot translate"),
        (Options(hearing=Hearing(languages=["en", "ja"])), "languages: .* does not know 'ja'"),
        (Options(hearing=Hearing(temperature=0.2)), "temperature must be 0"),
        (Options(language="ja"), "does not know 'ja'"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            ours.check(options)


@pytest.mark.parametrize("name", ["tokenizer.json", "preprocessor_config.json", "model.safetensors"])
def test_a_truncated_file_is_named(published, tmp_path, name):
    shutil.copytree(published[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-20])
    with pytest.raises(StartupError, match=name):
        Parakeet(str(tmp_path), FLOAT32)
