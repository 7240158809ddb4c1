"""A model's files, from a folder or the Hugging Face hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from safetensors import safe_open

from voxmesh.errors import StartupError
from voxmesh.weights.hub import INDEX, SINGLE, SMALL_FILES, first_line, hub_file, model_folder, pinned

ProcessorPart = Literal["feature_extractor", "image_processor"]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None


class Checkpoint:
    """`folder` holds the configs and the tokenizer. Weights are fetched file by file, as a stage needs them.

    `name` is a folder, a hub name or `NAME@REVISION`. All files from the hub are of one commit.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = Path(name).expanduser()
        self._is_local = self.folder.is_dir()
        if not self._is_local:
            try:
                self.folder = model_folder(name)
            except StartupError as error:
                raise StartupError(f"{name} is neither a folder nor a model that can be downloaded: {error}") from None

    def file(self, name: str) -> Path:
        if (self.folder / name).is_file():
            return self.folder / name
        if self._is_local:
            raise StartupError(f"{self.name} has no file {name}")
        return hub_file(pinned(self.name, self.folder.name), name)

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
            raise StartupError(f"{self.name}: {name} is damaged or unreadable: {first_line(error)}") from None

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def json(self, name: str) -> dict[str, Any]:
        return read_json(self.file(name))

    def processor_config(self, part: ProcessorPart) -> dict[str, Any]:
        """transformers 5 nests each part in the processor's config. Before that, both shared a file of their own."""
        whole = self.json("processor_config.json") if self.has("processor_config.json") else {}
        if part == "feature_extractor" and "audio_processor" in whole:  # the name that some processors give it
            return whole["audio_processor"]
        return whole.get(part) or self.json("preprocessor_config.json")

    @cached_property
    def quantization_config(self) -> dict[str, Any]:
        return (self.has("config.json") and self.json("config.json").get("quantization_config")) or {}

    @cached_property
    def quantization(self) -> dict[str, Any]:
        """The config of quantized weights. It is empty if only activations or the KV cache are quantized."""
        config = self.quantization_config
        if config.get("quant_method") != "compressed-tensors" or config.get("format") != "dense":
            return config
        has_weight_scheme = any(group.get("weights") for group in (config.get("config_groups") or {}).values())
        return config if has_weight_scheme or config.get("transform_config") or config.get("sparsity_config") else {}

    @cached_property
    def model_type(self) -> str:
        return self.json("config.json").get("model_type", "")
