"""Flags, variables and the config file."""

import pytest

from helpers import ROOT
from voxmesh.core.settings import load_settings
from voxmesh.errors import StartupError
from voxmesh_services.cli.serve import serve


def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    (config := tmp_path / "mesh.yaml").write_text("http-port: 1\ngrpc_port: 2\nhost: a\nreplicas: {talker: 2}\n")
    monkeypatch.setenv("VOXMESH_GRPC_PORT", "3")
    monkeypatch.setenv("VOXMESH_HOST", "b")
    monkeypatch.setenv("VOXMESH_VOICE", "x, y")
    settings = load_settings(config, host="c")
    assert (settings.http_port, settings.grpc_port, settings.host) == (1, 3, "c")
    assert (settings.voice, settings.replicas) == (["x", "y"], {"talker": 2})
    monkeypatch.setenv("VOXMESH_RANDOM_WEIGHTS", "true")
    assert load_settings(**serve.make_context("serve", []).params).random_weights, "an absent switch sets nothing"
    monkeypatch.setenv("VOXMESH_DTPYE", "float32")
    with pytest.raises(StartupError, match="VOXMESH_DTPYE; did you mean VOXMESH_DTYPE"):
        load_settings()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    sample = ROOT / "deploy/voxmesh.yaml"
    (config := tmp_path / "mesh.yaml").write_text(sample.read_text(), encoding, newline="\r\n")
    assert load_settings(config) == load_settings(sample) != load_settings()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("htp_port: 1", "unknown setting htp_port; did you mean http_port"),
        ("host: a\nhost: b", "duplicate key"),
        ("dtype: int4", "dtype: "),
        ("replicas: walker=2", "walker"),
        ("only: singing", "only.0: Input should be 'speech'"),
        ("thinker_url: localhost:8080", "must start with http"),
        ("just words", "key: value"),
    ],
)
def test_a_bad_config_names_its_fault(tmp_path, text, message):
    (config := tmp_path / "mesh.yaml").write_text(text)
    with pytest.raises(StartupError, match=message):
        load_settings(config)
