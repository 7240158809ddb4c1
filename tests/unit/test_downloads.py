"""Downloads by the hub's own client, from a small hub on loopback."""

import hashlib
import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants
from safetensors import safe_open
from safetensors.numpy import save

from voxmesh.core.settings import Settings
from voxmesh.errors import StartupError
from voxmesh.models.kokoro.files import KokoroFiles
from voxmesh.models.piper.checkpoint import locate
from voxmesh.registry import choose_model
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh.weights.hub import hub_file, hub_folder
from voxmesh_services.cli.replies import voice_name

SMALL = {"config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"}
FIRST, LATER = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    """Each file holds its own name and commit."""

    def do_GET(self):
        hub = self.server
        hub.paths.append(self.path)
        revision, _, name = self.path.partition("?")[0].partition("/resolve/")[2].partition("/")
        commit = {"main": hub.head, "v1": FIRST}.get(revision, revision)
        facts = {"name": name, "commit": commit}
        data = save({}, facts) if name == "model.safetensors" else json.dumps(facts).encode()
        status = 200 if name in (*SMALL, "model.safetensors") or ".onnx" in name or name.endswith(".bin") else 404
        self.send_response(403 if hub.refuses(f"{self.command} {self.path}") else status)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(data).hexdigest())
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.paths, server.head, server.refuses = [], FIRST, lambda path: False
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", partial(huggingface_hub.hf_hub_download, endpoint=url))
    monkeypatch.setattr(huggingface_hub, "hf_hub_url", partial(huggingface_hub.hf_hub_url, endpoint=url))
    yield server
    server.shutdown()


def files_of(checkpoint):
    return {path.name for path in checkpoint.folder.iterdir()}


def test_an_interrupted_download_is_finished_at_its_own_commit_and_then_needs_no_hub(hub):
    hub.refuses = lambda path: path.startswith("GET") and path.endswith("tokenizer.json")
    with pytest.raises(StartupError, match=r"cannot download tokenizer\.json"):
        Checkpoint("org/model")
    hub.refuses, hub.head = lambda path: False, LATER
    checkpoint = Checkpoint("org/model")
    assert files_of(checkpoint) == SMALL
    assert {checkpoint.json(name)["commit"] for name in SMALL} == {FIRST}
    assert safe_open(checkpoint.file("model.safetensors"), "numpy").metadata()["commit"] == FIRST
    hub.paths.clear()
    Checkpoint("org/model").download_weights()
    assert hub.paths == []


def test_a_cache_that_another_program_began_is_used_offline_and_completed_online(hub, caplog):
    huggingface_hub.hf_hub_download("org/model", "config.json")
    hub.refuses = lambda path: True
    assert files_of(Checkpoint("org/model")) == {"config.json"}
    assert "the files on disk are used" in caplog.text
    hub.refuses = lambda path: False
    assert files_of(Checkpoint("org/model")) == SMALL


def commits_of(checkpoint):
    weights = safe_open(checkpoint.file("model.safetensors"), "numpy")
    return {weights.metadata()["commit"], *(checkpoint.json(name)["commit"] for name in SMALL)}


def go_offline(hub):
    hub.refuses = lambda path: True


@pytest.mark.parametrize(
    "fetch_newer",
    [
        lambda: huggingface_hub.hf_hub_download("org/model", "tokenizer.json"),
        lambda: huggingface_hub.hf_hub_download("org/model", "config.json"),
        lambda: [huggingface_hub.hf_hub_download("org/model", name) for name in ("config.json", "model.safetensors")],
        lambda: (huggingface_hub.hf_hub_download("org/model", "config.json"), Checkpoint("org/model")),
    ],
    ids=["no config", "only a config", "no tokenizer", "no weights"],
)
def test_a_model_on_disk_loads_offline_after_the_branch_has_moved(hub, caplog, fetch_newer):
    Checkpoint("org/model").download_weights()
    hub.head = LATER
    fetch_newer()
    go_offline(hub)
    assert commits_of(Checkpoint("org/model")) == {FIRST}
    assert f"org/model@{FIRST}" in caplog.text
    hub.refuses = lambda path: False
    assert commits_of(Checkpoint("org/model")) == {LATER}
    go_offline(hub)
    assert commits_of(Checkpoint("org/model")) == {LATER}


def test_files_that_belong_together_are_of_one_commit_and_load_offline(hub):
    pair = ("voices/a.onnx", "voices/a.onnx.json")
    hub_file("org/voices", pair[0])
    hub.head = LATER
    assert hub_folder("org/voices", *pair).name == FIRST
    hub_folder("org/voices", "voices/b.onnx", pair[1])  # This moves the branch.
    go_offline(hub)
    assert hub_folder("org/voices", *pair).name == FIRST
    with pytest.raises(StartupError, match="cannot download"):
        hub_folder("org/voices", "voices/a.onnx", "voices/b.onnx")


@pytest.mark.parametrize("revision", [FIRST, "v1"])
def test_a_revision_pins_a_model_and_nothing_stands_in_for_it(hub, revision):
    hub.head = LATER
    Checkpoint("org/model").download_weights()
    go_offline(hub)
    with pytest.raises(StartupError, match=f"cannot download config.json from org/model@{revision}"):
        Checkpoint(f"org/model@{revision}")
    hub.refuses = lambda path: False
    assert commits_of(Checkpoint(f"org/model@{revision}")) == {FIRST}
    assert json.loads(hub_file(f"org/turns@{revision}", "turn.onnx").read_text())["commit"] == FIRST
    hub.paths.clear()
    assert commits_of(Checkpoint(f"org/model@{revision}")) == {FIRST}
    assert commits_of(Checkpoint("org/model")) == {LATER}
    assert hub.paths == []


def commit_in(path):
    return json.loads(path.read_text())["commit"]


def test_voices_take_a_revision_and_load_offline_after_the_branch_has_moved(hub):
    def commits(suffix):
        kokoro = KokoroFiles([f"af_heart{suffix}", "af_sky"])
        files = [kokoro.file(name) for name in ("onnx/model.onnx", "tokenizer.json", "voices/af_sky.bin")]
        assert kokoro.named == ["af_heart", "af_sky"]
        return set(map(commit_in, [*files, *locate(f"en_US-john-medium{suffix}")]))

    assert commits("") == {FIRST}
    hub.head = LATER
    locate("en_GB-cori-high")
    huggingface_hub.hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "tokenizer.json")
    go_offline(hub)
    assert commits("") == {FIRST}
    hub.refuses = lambda path: False
    assert commits("") == {LATER}
    assert commits("@v1") == {FIRST}
    with pytest.raises(StartupError, match="one revision"):
        KokoroFiles(["af_heart@v1", "af_sky@v2"])
    for voice, model in (("af_heart(2)+af_sky@refs/pr/1", "Kokoro"), ("en_US-john-medium@release/1#0", "Piper")):
        assert choose_model("talker", Settings(voice=[voice])).model.name == model


def test_an_empty_revision_is_refused_and_a_folder_may_have_an_at_sign(hub, tmp_path):
    with pytest.raises(StartupError, match="lacks a commit, a tag or a branch"):
        Checkpoint("org/model@")
    (folder := tmp_path / "model@v1").mkdir()
    assert Checkpoint(str(folder)).folder == folder
    assert hub.paths == []


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("en_GB-vctk-medium@refs/pr/3#p239", "en_GB-vctk-medium#p239"),
        ("af_heart@v1", "af_heart"),
        ("voices/me@home.onnx", "me@home"),
    ],
)
def test_a_request_names_a_voice_without_its_revision(source, name):
    assert voice_name(source) == name
