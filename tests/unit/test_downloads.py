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

from voxmesh.errors import StartupError
from voxmesh.weights.checkpoint import Checkpoint

SMALL = {"config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"}
FIRST, LATER = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    """Each file holds its own name and commit."""

    def do_GET(self):
        hub = self.server
        hub.paths.append(self.path)
        *_, revision, name = self.path.partition("?")[0].split("/")
        commit = hub.head if revision == "main" else revision
        facts = {"name": name, "commit": commit}
        data = save({}, facts) if name == "model.safetensors" else json.dumps(facts).encode()
        status = 200 if name in (*SMALL, "model.safetensors") else 404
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
