"""A Piper voice's files, and the tensors inside its ONNX graph."""

import difflib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import onnx
import torch
import torch.nn.functional as F
from google.protobuf.message import DecodeError
from torch import Tensor

from voxmesh.core.voices import unknown_voice
from voxmesh.errors import StartupError
from voxmesh.models.piper.catalogue import REPOSITORY, list_voices
from voxmesh.weights.checkpoint import hub_file

NAME = re.compile(r"(?P<locale>(?P<language>[a-z]+)_[A-Z]+)-(?P<speaker>\w+)-(?P<quality>\w+)")
EMBEDDINGS = {"input": "enc_p.emb.weight", "sid": "emb_g.weight"}  # by the input that looks them up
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
        if (kind := self.config.get("phoneme_type", "espeak")) not in ("espeak", "text"):
            raise StartupError(f"the voice {source} is not supported: it takes {kind} phonemes, and not espeak-ng's")
        self.has_speakers = self.config.get("num_speakers", 1) > 1
        graph = onnx.load(model_path).graph
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._convolutions = {}
        for node in graph.node:
            if node.op_type == "Identity" and node.input[0] in self._tensors:  # equal tensors are stored once
                self._tensors[node.output[0]] = self._tensors[node.input[0]]
            elif node.op_type in ("Conv", "ConvTranspose"):
                # Folding weight norm loses a weight's name, but its bias keeps one.
                self._convolutions[node.input[-1].rpartition(".")[0]] = node
            elif node.op_type == "Gather" and node.input[0] in self._tensors and node.input[1] in EMBEDDINGS:
                self._tensors[EMBEDDINGS[node.input[1]]] = self._tensors[node.input[0]]
            elif node.op_type == "Exp" and node.input[0] in self._tensors:
                self._tensors["dp.flows.0.negated_logs"] = self._tensors[node.input[0]]

    def tensor(self, name: str) -> Tensor:
        return torch.tensor(onnx.numpy_helper.to_array(self._tensors[name]))

    def convolution(self, name: str) -> Convolution:
        node = self._convolutions[name]
        sizes = {attribute.name: attribute.ints[0] for attribute in node.attribute if attribute.ints}
        bias = self.tensor(node.input[2]) if len(node.input) > 2 else None
        return Convolution(self.tensor(node.input[1]), bias, sizes["strides"], sizes["dilations"], sizes["pads"])

    def by_speaker(self, name: str) -> Tensor | None:
        """[speakers, channels]: what this projection of a speaker's embedding adds to a layer."""
        if not self.has_speakers:
            return None
        conv = self.convolution(name)
        return F.linear(self.tensor("emb_g.weight"), conv.weight[:, :, 0], conv.bias)

    def speakers(self, first: str) -> dict[str, int]:
        """By the names that requests use. `first` is a speaker's name or number, or empty."""
        ids = self.config.get("speaker_id_map") or {str(i): i for i in range(self.config.get("num_speakers", 1))}
        named = {f"{self.name}#{speaker}": index for speaker, index in ids.items()} if self.has_speakers else {}
        if not first:
            return {self.name: 0} | named
        wanted = f"{self.name}#{first}"
        if wanted not in named and first.isdecimal() and int(first) in named.values():
            named[wanted] = int(first)
        if wanted not in named:
            raise StartupError(unknown_voice(wanted, [self.name, *named]))
        return {wanted: named[wanted], self.name: 0} | named

    def numbered(self, prefix: str) -> list[str]:
        """The members of a module list that hold convolutions, in order."""
        found = (re.match(rf"{re.escape(prefix)}\.(\d+)", name) for name in self._convolutions)
        return [f"{prefix}.{index}" for index in sorted({int(match[1]) for match in found if match})]


def load_voices(sources: Sequence[str], build: Callable[[Voice, int], Callable[[int], T]]) -> dict[str, T]:
    """`build` gets a voice and its first speaker, and gives a function that makes each of its speakers."""
    built: dict[str, T] = {}
    for source in sources:
        place, _, first = (source, "", "") if Path(source).expanduser().is_file() else source.partition("#")
        try:
            voice = Voice(place)
            speakers = voice.speakers(first)
            make = build(voice, next(iter(speakers.values())))
            built |= {name: make(index) for name, index in speakers.items() if name not in built}
        except (KeyError, ValueError, DecodeError) as error:
            raise StartupError(f"{source} is damaged or not a Piper voice: {error!r}") from None
    return built


def _suggestion(source: str) -> str:
    names = list(list_voices())
    near = [] if source in names else difflib.get_close_matches(source, names, 1, cutoff=0.75)
    return f"unknown voice {source!r}; did you mean {near[0]}?" if near else ""


def locate(source: str) -> tuple[Path, Path]:
    if match := NAME.fullmatch(source):
        name = "{language}/{locale}/{speaker}/{quality}/".format(**match.groupdict()) + f"{source}.onnx"
        try:
            return hub_file(REPOSITORY, name), hub_file(REPOSITORY, f"{name}.json")
        except StartupError as error:
            raise StartupError(_suggestion(source) or f"{error} (`voxmesh voices` lists the names)") from None
    if not Path(source).suffix and not Path(source).expanduser().exists() and (suggestion := _suggestion(source)):
        raise StartupError(suggestion)
    paths = Path(source).expanduser(), Path(f"{source}.json").expanduser()
    for path in paths:
        if not path.is_file():
            raise StartupError(
                f"no file {path}: a voice is a name like en_US-ljspeech-medium, or an .onnx file beside its .onnx.json"
            )
    return paths
