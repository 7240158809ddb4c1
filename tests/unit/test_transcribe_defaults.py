"""Which recogniser `voxmesh transcribe` asks for. No mesh is started, and nothing is downloaded."""

import pytest
from click.testing import CliRunner

from voxmesh.core.device_defaults import GIB, with_card_defaults
from voxmesh.errors import StartupError
from voxmesh_services.cli import replies
from voxmesh_services.cli.transcribe import transcribe


@pytest.mark.parametrize(
    ("arguments", "variable", "expected"),
    [
        ([], None, "openai/whisper-large-v3-turbo"),
        (["--translate"], None, "openai/whisper-small"),
        (["--ears", "openai/whisper-tiny"], None, "openai/whisper-tiny"),
        (["--translate"], "from/variable", "from/variable"),
        (["--config", "mesh.yaml"], None, "from/file"),
    ],
)
def test_the_command_has_its_own_default_unless_a_recognizer_is_named(
    tmp_path, monkeypatch, arguments, variable, expected
):
    planned = []

    def stop_at_the_plan(settings):
        planned.append(settings)
        raise StartupError("stopped by the test")

    monkeypatch.setattr(replies, "plan_mesh", stop_at_the_plan)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mesh.yaml").write_text("ears: from/file")
    CliRunner().invoke(transcribe, ["talk.wav", *arguments], env={"VOXMESH_EARS": variable})
    [settings] = planned
    assert settings.ears == with_card_defaults(settings, 80 * GIB).ears == expected
