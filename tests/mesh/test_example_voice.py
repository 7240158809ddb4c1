"""The example voice of docs/add-a-model.md, on random weights with the published kernel sizes."""

import json
import string
import subprocess
import sys

import pytest
import torch
from transformers import VitsConfig, VitsModel, VitsTokenizer

from helpers import ROOT, assert_same_audio, audio_of
from voxmesh import start_mesh
from voxmesh.errors import StartupError
from voxmesh.plugin import ClauseTalker, ClauseVoice, SpanDecoder, SpanVocoder


def write_vits(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "ffn_dim": 16, "flow_size": 8, "num_hidden_layers": 1, "upsample_initial_channel": 32}
    network = VitsModel(VitsConfig(vocab_size=32, noise_scale=0.0, noise_scale_duration=0.0, **sizes)).eval()
    for parameter in network.decoder.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.02)
    network.save_pretrained(folder)
    symbols = f"_ {string.ascii_lowercase}"
    (vocabulary := folder / "vocab.json").write_text(json.dumps({symbol: i for i, symbol in enumerate(symbols)}))
    tokenizer = VitsTokenizer(vocabulary, pad_token="_", language="eng", phonemize=False)
    tokenizer.save_pretrained(folder)
    return network, tokenizer


def test_the_example_voice_is_installed_and_streams_the_samples_of_transformers(tmp_path, monkeypatch):
    site, folder = tmp_path / "site", tmp_path / "voice"
    plugin = ROOT / "examples/vits_plugin"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", site, plugin], check=True)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    network, tokenizer = write_vits(folder)
    expected = network(**tokenizer("the train leaves at twelve", return_tensors="pt")).waveform[0].numpy()
    with start_mesh(only="speech", voice=str(folder), device="cpu") as client:
        events = list(client.speak("The train leaves at 12", sample_rate=16000))
    assert sum(bool(event.audio) for event in events) > 1
    assert_same_audio(audio_of(events)[: len(expected)], expected)
    assert not audio_of(events)[len(expected) :].any()


def test_a_voice_that_leaves_out_attributes_is_told_which():
    class Voice(ClauseVoice):
        sample_rate = 16000
        speak = None

    class Decoder(SpanDecoder):
        sample_rate = frame_samples = 1
        decode = None

    with pytest.raises(StartupError, match="Voice must set language, frame_samples;"):
        ClauseTalker("mine", {"a": Voice()}, takes_speed=False)
    with pytest.raises(StartupError, match="Decoder must set channels, context_frames;"):
        SpanVocoder("mine", {"a": Decoder()}, 128)
