"""A Piper voice's files, and the tensors inside its ONNX graph."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import onnx
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from voxmesh.errors import StartupError
from voxmesh.weights.checkpoint import hub_file

REPOSITORY = "rhasspy/piper-voices"
NAME = re.compile(r"(?P<locale>(?P<language>[a-z]+)_[A-Z]+)-(?P<speaker>\w+)-(?P<quality>\w+)")
T = TypeVar("T")


@dataclass
class Convolution:
    weight: Tensor
    bias: Tensor | None
    stride: int
    dilation: int
    padding: int


class Voice:
    """Tensors go by the names of the module that was exported, such as `dec.ups.0`."""

    def __init__(self, source: str) -> None:
        model_path, config_path = locate(source)
        self.name = model_path.stem
        self.config: dict[str, Any] = json.loads(config_path.read_bytes())
        self.sample_rate: int = self.config["audio"]["sample_rate"]
        if self.config.get("num_speakers", 1) > 1 or self.config.get("phoneme_type", "espeak") != "espeak":
            raise StartupError(f"the voice {source} is not supported: it must have one speaker and espeak phonemes")
        graph = onnx.load(model_path).graph
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._convolutions = {}
        for node in graph.node:
            if node.op_type == "Identity" and node.input[0] in self._tensors:  # equal tensors are stored once
                self._tensors[node.output[0]] = self._tensors[node.input[0]]
            elif node.op_type in ("Conv", "ConvTranspose"):
                # Folding weight norm loses a weight's name, but its bias keeps one.
                self._convolutions[node.input[-1].rpartition(".")[0]] = node
            elif node.op_type == "Gather" and node.input[0] in self._tensors:
                self._tensors.setdefault("enc_p.emb.weight", self._tensors[node.input[0]])
            elif node.op_type == "Exp" and node.input[0] in self._tensors:
                self._tensors["dp.flows.0.negated_logs"] = self._tensors[node.input[0]]

    def tensor(self, name: str) -> Tensor:
        return torch.tensor(onnx.numpy_helper.to_array(self._tensors[name]))

    def convolution(self, name: str) -> Convolution:
        node = self._convolutions[name]
        sizes = {attribute.name: attribute.ints[0] for attribute in node.attribute if attribute.ints}
        bias = self.tensor(node.input[2]) if len(node.input) > 2 else None
        return Convolution(self.tensor(node.input[1]), bias, sizes["strides"], sizes["dilations"], sizes["pads"])

    def numbered(self, prefix: str) -> list[str]:
        """The members of a module list that hold convolutions, in order."""
        found = (re.match(rf"{re.escape(prefix)}\.(\d+)", name) for name in self._convolutions)
        return [f"{prefix}.{index}" for index in sorted({int(match[1]) for match in found if match})]


def load_voices(sources: Sequence[str], build: Callable[[Voice], T]) -> dict[str, T]:
    built = {}
    for source in sources:
        try:
            voice = Voice(source)
            built[voice.name] = build(voice)
        except (KeyError, ValueError, DecodeError) as error:
            raise StartupError(f"{source} is damaged or not a Piper voice: {error!r}") from None
    return built


def locate(source: str) -> tuple[Path, Path]:
    if match := NAME.fullmatch(source):
        name = "{language}/{locale}/{speaker}/{quality}/".format(**match.groupdict()) + f"{source}.onnx"
        return hub_file(REPOSITORY, name), hub_file(REPOSITORY, f"{name}.json")
    paths = Path(source).expanduser(), Path(f"{source}.json").expanduser()
    for path in paths:
        if not path.is_file():
            raise StartupError(
                f"no file {path}: a voice is a name like en_US-ljspeech-medium, or an .onnx file beside its .onnx.json"
            )
    return paths
