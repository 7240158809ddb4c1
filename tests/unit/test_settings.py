"""Flags, variables and the config file."""

import pytest

from helpers import ROOT
from voxmesh.core.settings import SECRETS, Settings, load_settings
from voxmesh.errors import StartupError
from voxmesh_services.cli.serve import serve
from voxmesh_services.host.addresses import check_ports_are_guarded
from voxmesh_services.launch.entry import run_alone
from voxmesh_services.launch.launcher import Launcher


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


@pytest.mark.parametrize("name", SECRETS)
def test_an_empty_secret_is_an_error_wherever_it_comes_from(tmp_path, monkeypatch, name):
    config = tmp_path / "mesh.yaml"
    for value in ("", "null", "''", "' '"):
        config.write_text(f"{name}: {value}\n")
        with pytest.raises(StartupError, match=f"{name} is empty"):
            load_settings(config)
    config.write_text(f"{name}: hidden-by-the-empty-one\n")
    for value in ("", " \n"):
        with pytest.raises(StartupError, match=f"{name} is empty"):
            load_settings(**serve.make_context("serve", [f"--{name.replace('_', '-')}", value]).params)
        monkeypatch.setenv(f"VOXMESH_{name.upper()}", value)
        with pytest.raises(StartupError, match=f"{name} is empty"):
            load_settings(config)
        monkeypatch.delenv(f"VOXMESH_{name.upper()}")


@pytest.mark.parametrize("key", ["007", "1e5", "0x1F", "true", "2027-01-01"])
def test_a_secret_in_the_config_is_taken_as_it_is_written(tmp_path, key):
    (config := tmp_path / "mesh.yaml").write_text(f"api-key: {key}\n")
    assert load_settings(config).api_key == key


@pytest.mark.parametrize("text", ["api_key: sesame\napi_key: sesame", "api_key: *sesame", "api_key: [sesame]"])
def test_a_bad_config_never_has_its_secret_quoted(tmp_path, text):
    (config := tmp_path / "mesh.yaml").write_text(text)
    with pytest.raises(StartupError) as error:
        load_settings(config)
    assert "sesame" not in str(error.value)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "127.example.com"])
def test_off_loopback_each_port_needs_its_key_or_allow_anonymous(host):
    for is_gateway, refused, accepted, remedy in [
        (True, {"mesh_secret": "hush"}, {"api_key": "key"}, "VOXMESH_API_KEY"),
        (True, {}, {"api_keys": "keys.yaml"}, "--api-keys"),
        (True, {"api_key": "key", "wyoming_port": 0}, {"api_key": "key"}, "Wyoming has no key"),
        (False, {"api_key": "key"}, {"mesh_secret": "hush"}, "VOXMESH_MESH_SECRET"),
    ]:
        with pytest.raises(StartupError, match=f"{remedy}.*--allow-anonymous"):
            check_ports_are_guarded(Settings(host=host, **refused), is_gateway)
        check_ports_are_guarded(Settings(host=host, **accepted), is_gateway)
        check_ports_are_guarded(Settings(host=host, allow_anonymous=True, **refused), is_gateway)
        for loopback in ("localhost", "127.0.0.2", "::1"):
            check_ports_are_guarded(Settings(host=loopback, **refused), is_gateway)


def test_every_way_to_start_checks_that_before_it_listens():
    settings = Settings(host="192.0.2.1", model="no such model", http_port=0, grpc_port=0)
    for start in (
        lambda: Launcher(settings),
        lambda: Launcher(settings, ["talker"], gateway=False),
        lambda: run_alone("gateway", settings),
    ):
        with pytest.raises(StartupError, match="--allow-anonymous"):
            start()
