"""A stand-in for the model hub, from which the pods download the smallest real models."""

import hashlib
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from helpers import SMOL, TURN_MODEL
from voxmesh.weights.hub import hub_file, hub_folder, model_folder

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def fetch_models():
    """Returns each repository's folder. All are fetched before the guest boots, so it can make us fetch nothing."""
    folders = {name: model_folder(name) for name in ("openai/whisper-tiny", SMOL)}
    for name in folders:
        hub_file(name, "model.safetensors")
    folders["rhasspy/piper-voices"] = hub_folder("rhasspy/piper-voices", VOICE, f"{VOICE}.json")
    return folders | {"pipecat-ai/smart-turn-v3": TURN_MODEL.parent}


@contextmanager
def serving():
    """Yields its port."""
    files = {
        (f"/{repository}", path.relative_to(folder).as_posix()): path
        for repository, folder in fetch_models().items()
        for path in folder.rglob("*")
        if path.is_file()
    }

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repository, _, rest = self.path.partition("/resolve/")
            path = files.get((repository, rest.partition("/")[2]))
            self.send_response(200 if path else 404)
            self.send_header("X-Repo-Commit", hashlib.sha1(repository.encode()).hexdigest())
            self.send_header("Content-Length", path.stat().st_size if path else 0)
            if path:
                self.send_header("ETag", hashlib.sha1(bytes(path)).hexdigest())
            else:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            return path

        def do_GET(self):
            if path := self.do_HEAD():
                with path.open("rb") as file:
                    shutil.copyfileobj(file, self.wfile)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
