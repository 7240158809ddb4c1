"""The command, its settings and the launcher."""

import os
import re
import signal
import socket
import subprocess
import sys
import wave
import zipfile
from contextlib import ExitStack, suppress

import psutil
import pytest

from helpers import QUESTION, ROOT, VOICES, audio_of, launch, wait_for
from voxmesh import Client
from voxmesh.core.settings import load_settings
from voxmesh.errors import StartupError
from voxmesh.runtime.cores import BOARD_BYTES, CoreShare
from voxmesh_services.cli.serve import serve

COMMAND = [sys.executable, "-m", "voxmesh_services"]


def voxmesh(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=200, **options)


def seconds_in(path):
    with wave.open(str(path)) as file:
        assert path.stat().st_size == 44 + 2 * file.getnframes()
        return file.getnframes() / file.getframerate()


def test_chat_from_a_built_wheel_starts_its_own_mesh(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", tmp_path, ROOT], check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site := tmp_path / "site")
    where = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    check = f"import sys, voxmesh; assert 'torch' not in sys.modules and voxmesh.__file__.startswith({str(site)!r})"
    subprocess.run([sys.executable, "-c", check], check=True, **where)
    result = voxmesh("chat", "--audio", QUESTION, "--max-tokens", 8, **where)
    assert result.returncode == 0, result.stderr
    assert "Paris" in result.stdout and "first audio after" in result.stderr
    assert seconds_in(tmp_path / "reply.wav") > 1


def test_say_and_status_against_a_running_mesh(mesh, tmp_path):
    output = tmp_path / "said.wav"
    assert voxmesh("say", "Hello there.", "--voice", VOICES[1], "--server", mesh.http_url, "-o", output).returncode == 0
    assert seconds_in(output) > 0.4
    assert voxmesh("status", "--server", mesh.grpc_address).stdout.count(" yes ") == 4
    refusal = voxmesh("say", "Hi", "--voice", "nobody", "--server", mesh.grpc_address)
    assert refusal.returncode == 1 and refusal.stderr.startswith("Error: unknown voice")


@pytest.mark.parametrize("name", ["openai", "grpc"])
def test_the_examples(mesh, tmp_path, name):
    env = os.environ | {"OPENAI_BASE_URL": f"{mesh.http_url}/v1", "VOXMESH_SERVER": mesh.grpc_address}
    printed = subprocess.check_output(
        [sys.executable, ROOT / f"examples/with_{name}.py"], env=env, cwd=tmp_path, text=True
    )
    assert "capital" in printed.rpartition("live:")[2] and seconds_in(tmp_path / "reply.wav") > 0.5


def test_a_stage_that_cannot_start_is_named(tmp_path):
    before = psutil.Process().children()
    with pytest.raises(StartupError, match=r"the talker failed to start: no file .*missing\.onnx"):
        launch("talker", voice=str(tmp_path / "missing.onnx")).__enter__()
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(StartupError, match="--http-port"):
        launch("talker", http_port=taken.getsockname()[1]).__enter__()
    assert psutil.Process().children() == before


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_no_process_outlives_the_launcher(how):
    launcher = psutil.Popen([*COMMAND, "serve", "--http-port=0", "--grpc-port=0"])
    try:
        wait_for(lambda: len(launcher.children(recursive=True)) == 6)
        children = launcher.children(recursive=True)
    finally:
        launcher.send_signal(how)
    try:
        assert launcher.wait(30) == (-9 if how == signal.SIGKILL else 0)
    finally:
        with suppress(psutil.NoSuchProcess):
            launcher.kill()

    def gone(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(gone, children)), 20)


def test_stages_started_by_hand_form_a_mesh():
    with ExitStack() as stack:

        def start(*arguments):
            process = subprocess.Popen(
                [*COMMAND, "stage", *arguments, "--grpc-port=0"], stderr=subprocess.PIPE, text=True
            )
            stack.enter_context(process)
            stack.callback(process.terminate)
            return process, "127.0.0.1:" + re.search(r"grpc_port (\d+)", process.stderr.readline())[1]

        stages = ",".join(f"{name}={start(name)[1]}" for name in ("talker", "vocoder", "vocoder"))
        gateway, address = start("gateway", "--http-port=0", "--stages", stages)
        assert "ready" in gateway.stderr.readline()
        with Client(address) as client:
            assert len(audio_of(client.speak("Hello there."))) > 10000
            assert [replica.stage for replica in client.status().stages] == ["talker", "vocoder", "vocoder"]


def test_a_lone_stage_gets_every_core_and_two_share_them(tmp_path):
    (tmp_path / "board").write_bytes(bytes(BOARD_BYTES))
    threads = []
    with open(tmp_path / "board", "r+b") as board:
        first, second = (CoreShare(8, threads.append, board.fileno(), seat) for seat in range(2))
    first.claim()
    second.claim()
    first.rest()
    second.claim()
    assert threads == [8, 4, 8]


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
        ("just words", "key: value"),
    ],
)
def test_a_bad_config_names_its_fault(tmp_path, text, message):
    (config := tmp_path / "mesh.yaml").write_text(text)
    with pytest.raises(StartupError, match=message):
        load_settings(config)
