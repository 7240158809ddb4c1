"""The files that the commands refuse to overwrite."""

from contextlib import chdir, nullcontext
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

from click.testing import CliRunner

from voxmesh.v1.gateway_pb2 import Transcription
from voxmesh_services.cli.chat import chat

command = import_module("voxmesh_services.cli.transcribe")


def test_the_default_output_does_not_replace_the_question(tmp_path):
    (tmp_path / "reply.wav").write_text("a question")
    with chdir(tmp_path):
        result = CliRunner().invoke(chat, ["--audio", "reply.wav"])
    assert result.exit_code == 2 and "would replace the question" in result.output


def test_a_transcript_that_exists_is_replaced_only_with_overwrite(tmp_path, monkeypatch):
    sent = []

    def transcribe_stream(file, **_):
        sent.append(file.name)
        if file.name == "late.wav":
            Path("late.txt").write_text("saved meanwhile")
        yield Transcription(text="heard")

    def run(*arguments):
        with chdir(tmp_path):
            return CliRunner().invoke(command.transcribe, [*arguments, "-o", "."])

    client = SimpleNamespace(transcribe_stream=transcribe_stream)
    monkeypatch.setattr(command, "open_mesh", lambda *_, **__: nullcontext(client))
    (tmp_path / "old.txt").write_text("corrected")
    result = run("old.wav", "new.wav", "late.wav")
    assert result.exit_code == 1 and "old.txt exists; --overwrite" in result.output and "2 of 3" in result.output
    saved = {path.stem: path.read_text() for path in tmp_path.iterdir()}
    assert saved == {"old": "corrected", "new": "heard\n", "late": "saved meanwhile"}
    assert run("old.wav").exit_code == 1 and "old.wav" not in sent
    assert run("old.wav", "--overwrite").exit_code == 0 and (tmp_path / "old.txt").read_text() == "heard\n"
