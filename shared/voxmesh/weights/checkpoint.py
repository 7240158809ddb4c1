"""A model's files, from a folder or the Hugging Face hub."""

import json
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub  # the package imports its submodules at first use
from safetensors import safe_open

from voxmesh.errors import StartupError

log = logging.getLogger(__name__)
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
SMALL_FILES = (
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "spiece.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    INDEX,
)
METADATA_TIMEOUT_SECONDS = 10


def hub_file(repository: str, name: str, revision: str | None = None) -> Path:
    """Download a file, with a progress bar, unless it is on disk."""
    try:
        cached = hub.try_to_load_from_cache(repository, name, revision=revision)
        return Path(cached if isinstance(cached, str) else hub.hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # the hub raises its HTTP library's errors, and that library depends on its version
        raise StartupError(f"cannot download {name} from {repository}: {_first_line(error)}") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None


def _hub_has(repository: str, name: str, commit: str) -> bool:
    from huggingface_hub.errors import HfHubHTTPError

    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, name, revision=commit), timeout=METADATA_TIMEOUT_SECONDS)
    except HfHubHTTPError as error:
        if error.response.status_code == 404:
            return False
        raise
    return True


def _download_small_files(repository: str) -> Path:
    """Download the `SMALL_FILES` that are neither on disk nor known to be absent, and return their folder.

    The commit is that of the cached config, so a restart never changes a model. `snapshot_download` cannot do this
    job: it needs the listing of a commit's files, which some mirrors of the hub do not serve.
    """
    snapshot = hub_file(repository, "config.json").parent
    commit = snapshot.name
    absent_path = snapshot.parent.parent / f"voxmesh-absent-{commit}.txt"
    absent = set(absent_path.read_text().split()) if absent_path.is_file() else set()
    unknown = [name for name in SMALL_FILES if name not in absent and not (snapshot / name).is_file()]
    if not unknown:
        return snapshot
    with ThreadPoolExecutor(len(unknown)) as pool:
        try:
            on_hub = list(pool.map(lambda name: _hub_has(repository, name, commit), unknown))
        except Exception as error:
            log.warning(
                "cannot check that %s is whole, so the files on disk are used: %s", repository, _first_line(error)
            )
            return snapshot
        missing = [name for name, exists in zip(unknown, on_hub, strict=True) if exists]
        list(pool.map(lambda name: hub_file(repository, name, commit), missing))
    with suppress(OSError):  # a read-only cache
        absent_path.write_text("\n".join(sorted(absent | set(unknown) - set(missing))))
    return snapshot


class Checkpoint:
    """`folder` holds the configs and the tokenizer. Weights are fetched file by file, as a stage needs them."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = Path(name).expanduser()
        self._is_local = self.folder.is_dir()
        if not self._is_local:
            try:
                self.folder = _download_small_files(name)
            except StartupError as error:
                raise StartupError(f"{name} is neither a folder nor a model that can be downloaded: {error}") from None

    def file(self, name: str) -> Path:
        if (self.folder / name).is_file():
            return self.folder / name
        if self._is_local:
            raise StartupError(f"{self.name} has no file {name}")
        return hub_file(self.name, name, revision=self.folder.name)

    def download_weights(self) -> Path:
        """Fetch every safetensors shard, and return a folder that `from_pretrained` can load."""
        shards = set(self.json(INDEX)["weight_map"].values()) if self.has(INDEX) else {SINGLE}
        for shard in sorted(shards):
            with self.reading(shard):
                safe_open(self.file(shard), "numpy")  # This checks the file's length against its header.
        return self.folder

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Wrap a library call that reads the file `name`, and perhaps others, so that its failure names the file."""
        try:
            yield
        except StartupError:
            raise
        except Exception as error:  # tokenizers raises a bare Exception
            for other in SMALL_FILES:
                if other.endswith(".json") and self.has(other):
                    self.json(other)
            raise StartupError(f"{self.name}: {name} is damaged or unreadable: {_first_line(error)}") from None

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def json(self, name: str) -> dict[str, Any]:
        return read_json(self.file(name))

    @cached_property
    def quantization(self) -> dict[str, Any]:
        return (self.has("config.json") and self.json("config.json").get("quantization_config")) or {}

    @cached_property
    def model_type(self) -> str:
        return self.json("config.json").get("model_type", "")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
