"""Which model fills each stage, judged from configs alone."""

import json

import pytest

from voxmesh.core.settings import STAGES, Settings
from voxmesh.errors import StartupError
from voxmesh.registry import plan_mesh

CONFIGS = {
    "whisper": {"model_type": "whisper"},
    "llama": {"model_type": "llama"},
    "omni": {"model_type": "qwen3_omni_moe"},
    "mute": {"model_type": "qwen3_omni_moe", "enable_audio_output": False},
    "tts": {"model_type": "style_text_to_speech_2"},
    "novel": {"model_type": "novel"},
}
LM = "a language model"
OMNI = "Qwen3-Omni"
SERVER = "an OpenAI-compatible server"
URL = "http://127.0.0.1:1"


@pytest.fixture(autouse=True)
def checkpoints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, config in CONFIGS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))


def models(**options):
    plan = plan_mesh(Settings(**{"ears": "whisper", "thinker": "llama", **options}))
    return [plan[stage].model.name if stage in plan else None for stage in STAGES]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["Whisper", LM, "Piper", "Piper"]),
        ({"model": "llama", "thinker": "not read"}, ["Whisper", LM, "Piper", "Piper"]),
        ({"model": "omni", "voice": "chelsie"}, [OMNI] * 4),
        ({"model": "mute"}, [OMNI, OMNI, None, None]),
        ({"voice": "omni"}, ["Whisper", LM, OMNI, OMNI]),
        ({"thinker_url": URL, "thinker": "not read"}, ["Whisper", SERVER, "Piper", "Piper"]),
        ({"only": "speech", "ears": "not read", "thinker": "not read"}, [None, None, "Piper", "Piper"]),
        ({"only": "transcription", "thinker": "not read"}, ["Whisper", None, None, None]),
        ({"only": "text,speech", "ears": "not read"}, [None, LM, "Piper", "Piper"]),
        ({"only": "transcription", "model": "omni"}, [OMNI, OMNI, None, None]),
    ],
)
def test_each_stage_gets_its_model(options, expected):
    assert models(**options) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["talker", "vocoder"]),
        ({"ears": "whisper"}, ["encoder", "talker", "vocoder"]),
        ({"ears": "whisper", "thinker": "llama"}, list(STAGES)),
        ({"ears": "whisper", "thinker_url": URL}, list(STAGES)),
        ({"thinker": "llama", "only": "text,speech"}, ["thinker", "talker", "vocoder"]),
    ],
)
def test_a_model_that_only_speaks_is_served_alone_unless_more_is_asked_for(options, expected):
    assert list(plan_mesh(Settings(model="tts", **options))) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thinker": "omni"}, r"the encoder whisper \(Whisper\) does not fit the thinker omni .* gives transcript"),
        ({"ears": "omni", "thinker": "omni"}, r"the thinker omni .* does not fit the talker en_US-ljspeech-medium"),
        ({"model": "omni", "thinker_url": URL}, f"the encoder omni .* does not fit the thinker {URL}"),
        ({"voice": "omni,en_US-john-medium"}, "omni .* and .*john.* are different models"),
        ({"ears": "llama"}, "--ears llama is of type 'llama'"),
        ({"thinker": "whisper"}, "--thinker whisper is of type 'whisper'"),
        ({"model": "mute", "only": "speech,text"}, "mute has no talker"),
    ],
)
def test_parts_that_do_not_fit_are_both_named(options, message):
    with pytest.raises(StartupError, match=message):
        models(**options)


@pytest.mark.parametrize(
    ("target", "message"), [("absent:MODEL", "failed to load"), ("json:loads", "is not a voxmesh")]
)
def test_a_broken_plugin_is_named(tmp_path, monkeypatch, target, message):
    (metadata := tmp_path / "broken-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[voxmesh.models]\nnovel = {target}\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(StartupError, match=f"entry point novel = {target} {message}"):
        models(ears="novel")
