"""The pinned set on other people's machines, resolved against the index's own metadata without installing."""

import os
import subprocess
import sys

import pytest

from helpers import ROOT
from voxmesh.runtime.tracing import export_spans

PLATFORMS = ["x86_64-manylinux_2_28", "aarch64-manylinux_2_28", "aarch64-apple-darwin"]


def resolve(platform, *flags, constraints=ROOT / "constraints.txt"):
    """Wheels only, so that nobody needs a compiler for a dependency."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--no-annotate", "--no-header"]
    command += [ROOT / "pyproject.toml", "-c", constraints, "--only-binary=:all:", f"--python-platform={platform}"]
    env = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    return subprocess.run([*command, *flags], capture_output=True, text=True, env=env)


@pytest.mark.parametrize("python", ["3.11", "3.13"])
@pytest.mark.parametrize("platform", PLATFORMS)
def test_every_extra_resolves(platform, python):
    result = resolve(platform, "--all-extras", f"--python-version={python}")
    assert result.returncode == 0, result.stderr
    assert ("nvidia-cudnn" in result.stdout) == ("linux" in platform), "this is PyPI's torch, and no CPU build"


def test_a_pin_that_torch_forbids_is_noticed(tmp_path):
    (constraints := tmp_path / "constraints.txt").write_text("torch==2.13.0\ntriton==3.9.0\n")
    result = resolve(PLATFORMS[0], constraints=constraints)
    assert result.returncode and "triton" in result.stderr


def test_the_base_install_carries_no_extra():
    names = {line.partition("==")[0] for line in resolve(PLATFORMS[0]).stdout.split()}
    assert "silero-vad" in names
    assert not names & {"matplotlib", "opentelemetry-sdk", "opentelemetry-exporter-otlp-proto-http", "torchaudio"}


def test_without_the_otlp_extra_a_process_starts_and_gives_the_command(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.http.trace_exporter", None)
    export_spans("gateway")()
    assert f'-m pip install -e "{ROOT}[otlp]"' in caplog.text
