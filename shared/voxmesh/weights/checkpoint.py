"""A model's files, from a folder or the Hugging Face hub."""

import json
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)

from voxmesh.errors import StartupError


def hub_file(repository: str, name: str) -> Path:
    """Download a file, with a progress bar, unless it is on disk."""
    cached = try_to_load_from_cache(repository, name)
    try:
        return Path(cached if isinstance(cached, str) else hf_hub_download(repository, name))
    except (EntryNotFoundError, OSError) as error:
        raise StartupError(f"cannot download {name} from {repository}: {_first_line(error)}") from None


def _small_files(repository: str) -> Path:
    """What is on disk is used as it is, so that a restart needs no network and changes no model."""
    patterns = ["*.json", "*.txt", "*.jinja"]
    with suppress(LocalEntryNotFoundError):
        return Path(snapshot_download(repository, allow_patterns=patterns, local_files_only=True))
    return Path(snapshot_download(repository, allow_patterns=patterns))


class Checkpoint:
    """`folder` holds the configs and the tokenizer. Weights are fetched file by file, as a stage needs them."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = Path(name).expanduser()
        self._local = self.folder.is_dir()
        if not self._local:
            try:
                self.folder = _small_files(name)
            except (HFValidationError, RepositoryNotFoundError, OSError) as error:
                raise StartupError(
                    f"{name} is neither a folder nor a model that can be downloaded: {_first_line(error)}"
                ) from None

    def file(self, name: str) -> Path:
        if (self.folder / name).is_file():
            return self.folder / name
        if self._local:
            raise StartupError(f"{self.name} has no file {name}")
        return hub_file(self.name, name)

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def json(self, name: str) -> dict[str, Any]:
        try:
            return json.loads(self.file(name).read_bytes())
        except ValueError as error:
            raise StartupError(f"{self.name}: {name} is not valid JSON: {error}") from None

    def refuse_quantized(self) -> None:
        if self.json("config.json").get("quantization_config"):
            raise StartupError(f"{self.name} is quantized; use the model's 16-bit checkpoint")

    @cached_property
    def model_type(self) -> str:
        return self.json("config.json").get("model_type", "")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
