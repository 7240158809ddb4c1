"""The command and the launcher."""

import os
import re
import select
import signal
import socket
import subprocess
import sys
import wave
import zipfile
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import psutil
import pytest

from helpers import QUESTION, ROOT, SMOL, VOICES, audio_of, is_alive, launch, text_of, wait_for
from voxmesh import Client
from voxmesh.errors import StartupError
from voxmesh.models.piper.checkpoint import locate
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh_services.launch import processes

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
    assert set(psutil.Process().children()) <= set(before)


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

    wait_for(lambda: not any(map(is_alive, children)), 30)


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


def test_a_mesh_with_cached_models_writes_nothing_at_home_and_calls_nobody(tmp_path, tmp_path_factory):
    """Any call would go to a proxy on loopback. The cache has refs of its own, which other tests cannot move."""
    cache = tmp_path_factory.mktemp("cache")
    snapshots = [Checkpoint(name).download_weights() for name in (SMOL, "openai/whisper-tiny")]
    for snapshot in [*snapshots, locate(VOICES[0])[0].parents[4]]:
        repository = snapshot.parent.parent
        (refs := cache / repository.name / "refs").mkdir(parents=True)
        (refs / "main").write_text(snapshot.name)
        for path in set(repository.iterdir()) - {repository / "refs"}:
            (refs.parent / path.name).symlink_to(path)
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "HF_HUB_CACHE": str(cache), "VOXMESH_THREADS": "1"}
        env |= {"https_proxy": address, "http_proxy": address, "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-m", "voxmesh_services", "chat", "--audio", QUESTION, "--max-tokens=4"]
        subprocess.run(command, env=env, cwd=tmp_path, check=True, timeout=200)
        assert not select.select([proxy], [], [], 0)[0]
    assert [path.name for path in tmp_path.rglob("*")] == ["reply.wav"]


def test_the_mesh_speaks_as_it_would_start_on_a_mac_with_no_compiled_kernels(monkeypatch, tmp_path, capfd):
    """Each process is a new interpreter that takes its CPU for an Arm one, and has no call for affinity."""
    patch = "import os, platform\nplatform.machine = lambda: 'arm64'\nvars(os).pop('sched_getaffinity', None)\n"
    patch += "import pathlib\npathlib.Path.exists = lambda path: os.path.exists(path) and path.suffix != '.so'\n"
    (tmp_path / "sitecustomize.py").write_text(patch)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv("VOXMESH_THREADS")
    monkeypatch.setattr(processes, "sys", SimpleNamespace(platform="darwin", executable=sys.executable))
    with launch() as mesh, Client(mesh.grpc_address) as client:
        assert all(isinstance(child.process, subprocess.Popen) for child in mesh.children)
        events = list(client.chat(audio=QUESTION, max_tokens=8))
    assert "Paris" in text_of(events) and len(audio_of(events)) > 24000
    assert "PyTorch's slower kernels" in capfd.readouterr().err
