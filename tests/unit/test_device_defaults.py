"""Defaults that follow the device, and which stages share a process."""

import pytest

from voxmesh.core.device_defaults import GIB, adopt_limits, gateway_limits, with_card_defaults
from voxmesh.core.processes import process_groups
from voxmesh.core.settings import STAGES, Settings, load_settings
from voxmesh.errors import StartupError

APART = [(stage,) for stage in STAGES]
JOINED = [("encoder",), ("thinker",), ("talker", "vocoder")]


@pytest.mark.parametrize(
    ("card_gib", "expected"),
    [
        (0, (256, 64, 128, 64, 16, "openai/whisper-tiny")),
        (14.5, (256, 64, 128, 64, 16, "openai/whisper-tiny")),
        (22, (2048, 128, 128, 64, 64, "openai/whisper-large-v3-turbo")),
        (79.1, (2048, 256, 256, 96, 200, "openai/whisper-large-v3-turbo")),
        (139.8, (2048, 256, 512, 256, 200, "openai/whisper-large-v3-turbo")),
    ],
)
def test_defaults_grow_with_the_card(card_gib, expected):
    settings = with_card_defaults(Settings(), int(card_gib * GIB))
    assert (settings.max_batch_tokens, settings.max_batch_rows, *gateway_limits(settings).values(), settings.ears) == (
        expected
    )


def test_quantized_weights_leave_an_80_gb_card_room_for_more_requests():
    assert with_card_defaults(Settings(quantize="fp8"), 79 * GIB).max_requests == 512


def test_a_flag_a_variable_or_a_file_beats_the_card_even_with_the_cpus_value(tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text("max_requests: 128\nmax_conversations:\n")
    monkeypatch.setenv("VOXMESH_MAX_BATCH_ROWS", "64")
    loaded = load_settings(tmp_path / "config.yaml", ears="openai/whisper-tiny", max_batch_tokens=None)
    monkeypatch.delenv("VOXMESH_MAX_BATCH_ROWS")
    in_stage = with_card_defaults(Settings(**loaded.model_dump(exclude_unset=True)), 140 * GIB)
    assert (in_stage.max_requests, in_stage.max_batch_rows, in_stage.ears) == (128, 64, "openai/whisper-tiny")
    assert (in_stage.max_conversations, in_stage.max_batch_tokens) == (256, 2048)


def test_the_gateway_takes_the_least_that_the_stages_publish_unless_it_has_its_own():
    large, medium = (gateway_limits(with_card_defaults(Settings(), gib * GIB)) for gib in (80, 44))
    assert gateway_limits(adopt_limits(Settings(), [large, {"max_batch_tokens": 1}])) == large
    assert gateway_limits(adopt_limits(Settings(), [medium, large])) == medium
    assert gateway_limits(adopt_limits(Settings(max_requests=7), [large])) == large | {"max_requests": 7}
    assert adopt_limits(Settings(), []) == Settings()


def groups(stages=STAGES, **options):
    settings = Settings(**options)
    return process_groups(settings, stages, lambda stage: settings.device_of(stage) != "cpu")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, JOINED),
        ({"devices": "talker=cuda:0,vocoder=cuda", "replicas": "talker=2,vocoder=2", "tensor_parallel": 2}, JOINED),
        ({"device": "cpu"}, APART),
        ({"devices": "vocoder=cuda:1"}, APART),
        ({"replicas": "talker=2"}, APART),
        ({"share_process": "off"}, APART),
        ({"share_process": "vocoder,talker", "device": "cpu"}, JOINED),
        ({"share_process": "encoder,talker"}, [("encoder", "talker"), ("thinker",), ("vocoder",)]),
        ({"share_process": "thinker,talker", "stages": ["thinker"], "tensor_parallel": 2}, [("thinker",)]),
        ({"stages": ["talker"]}, [("talker",)]),
    ],
)
def test_stages_share_a_process(options, expected):
    assert groups(**options) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"share_process": "auto,talker"}, "not a mix"),
        ({"share_process": "auto,off"}, "not a mix"),
        ({"share_process": "talker,talker"}, "at least two"),
        ({"share_process": "talker,vocoder", "devices": "vocoder=cpu"}, "talker is on cuda:0, the vocoder is on cpu"),
        ({"share_process": "talker,vocoder", "replicas": "talker=2"}, "talker has 2, the vocoder has 1"),
        ({"share_process": "thinker,talker", "tensor_parallel": 2}, "--tensor-parallel"),
    ],
)
def test_stages_that_cannot_share_a_process_are_refused(options, message):
    with pytest.raises(StartupError, match=f"--share-process {options['share_process']}: .*{message}"):
        groups(**options)
