"""A Piper voice's files, and the tensors inside its ONNX graph."""

import difflib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch.nn.functional as F
from torch import Tensor

from voxmesh.core.voices import unknown_voice
from voxmesh.errors import StartupError
from voxmesh.models.piper.catalogue import REPOSITORY, list_voices
from voxmesh.weights.checkpoint import read_json
from voxmesh.weights.hub import hub_folder, pinned, split_revision
from voxmesh.weights.onnx_file import read_graph, read_tensor

NAME = re.compile(r"(?P<locale>(?P<language>[a-z]+)_[A-Z]+)-(?P<speaker>\w+)-(?P<quality>\w+)")
EMBEDDINGS = {"input": "enc_p.emb.weight", "sid": "emb_g.weight"}  # The keys are the graph inputs that index them.
T = TypeVar("T")


@dataclass
class ConvWeights:
    weight: Tensor
    bias: Tensor | None
    stride: int
    dilation: int
    padding: int


class PiperCheckpoint:
    """Tensors go by the names of the module that was exported, such as `dec.ups.0`."""

    def __init__(self, source: str) -> None:
        model_path, config_path = locate(source)
        self._path = model_path
        self.name = model_path.stem
        self.config = read_json(config_path)
        self.sample_rate: int = self.config["audio"]["sample_rate"]
        if (kind := self.config.get("phoneme_type", "espeak")) not in ("espeak", "text"):
            raise StartupError(f"the voice {source} is not supported: it takes {kind} phonemes, and not espeak-ng's")
        self.has_speakers = self.config.get("num_speakers", 1) > 1
        graph = read_graph(model_path)
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._convolutions = {}
        for node in graph.node:
            if node.op_type == "Identity" and node.input[0] in self._tensors:  # The file stores equal tensors once.
                self._tensors[node.output[0]] = self._tensors[node.input[0]]
            elif node.op_type in ("Conv", "ConvTranspose"):
                # Folding weight norm loses a weight's name, but its bias keeps one.
                self._convolutions[node.input[-1].rpartition(".")[0]] = node
            elif node.op_type == "Gather" and node.input[0] in self._tensors and node.input[1] in EMBEDDINGS:
                self._tensors[EMBEDDINGS[node.input[1]]] = self._tensors[node.input[0]]
            elif node.op_type == "Exp" and node.input[0] in self._tensors:
                self._tensors["dp.flows.0.negated_logs"] = self._tensors[node.input[0]]

    def tensor(self, name: str) -> Tensor:
        return read_tensor(self._tensors[name], self._path)

    def convolution(self, name: str) -> ConvWeights:
        node = self._convolutions[name]
        sizes = {attribute.name: attribute.ints[0] for attribute in node.attribute if attribute.ints}
        bias = self.tensor(node.input[2]) if len(node.input) > 2 else None
        return ConvWeights(self.tensor(node.input[1]), bias, sizes["strides"], sizes["dilations"], sizes["pads"])

    def speaker_biases(self, name: str) -> Tensor | None:
        """Return [speakers, channels]: the bias that this projection of each speaker's embedding adds to a layer."""
        if not self.has_speakers:
            return None
        conv = self.convolution(name)
        return F.linear(self.tensor("emb_g.weight"), conv.weight[:, :, 0], conv.bias)

    def speakers(self, default: str) -> dict[str, int]:
        """Map the names that requests use to speaker ids. `default`, a speaker's name or number, comes first."""
        ids = self.config.get("speaker_id_map") or {str(i): i for i in range(self.config.get("num_speakers", 1))}
        named = {f"{self.name}#{speaker}": index for speaker, index in ids.items()} if self.has_speakers else {}
        unnamed = {self.name: self.config.get("default_speaker_id") or 0}
        if not default:
            return unnamed | named
        default_name = f"{self.name}#{default}"
        if default_name not in named and default.isdecimal() and int(default) in named.values():
            named[default_name] = int(default)
        if default_name not in named:
            raise StartupError(unknown_voice(default_name, [self.name, *named]))
        return {default_name: named[default_name]} | unnamed | named

    def module_list(self, prefix: str) -> list[str]:
        """Return the members of a module list that hold convolutions, in order."""
        found = (re.match(rf"{re.escape(prefix)}\.(\d+)", name) for name in self._convolutions)
        return [f"{prefix}.{index}" for index in sorted({int(match[1]) for match in found if match})]


def load_voices(sources: Sequence[str], build: Callable[[PiperCheckpoint, int], Callable[[int], T]]) -> dict[str, T]:
    """Return one voice for each speaker of each source, by name.

    `build` gets a checkpoint and its default speaker's id, and returns a function from a speaker's id to its voice.
    """
    voices: dict[str, T] = {}
    for source in sources:
        location, _, default_speaker = source.partition("#")
        if Path(source).expanduser().is_file():  # A file's own name may contain "#".
            location, default_speaker = source, ""
        try:
            checkpoint = PiperCheckpoint(location)
            speakers = checkpoint.speakers(default_speaker)
            for_speaker = build(checkpoint, next(iter(speakers.values())))
            voices |= {name: for_speaker(index) for name, index in speakers.items() if name not in voices}
        except (KeyError, ValueError) as error:
            raise StartupError(f"{source} is damaged or not a Piper voice: {error!r}") from None
    return voices


def _suggestion(source: str) -> str:
    names = list(list_voices())
    matches = [] if source in names else difflib.get_close_matches(source, names, 1, cutoff=0.75)
    return f"unknown voice {source!r}; did you mean {matches[0]}?" if matches else ""


def locate(source: str) -> tuple[Path, Path]:
    """Return the paths of a voice's graph and config, downloading a published voice if needed."""
    if not source.endswith(".onnx") and (match := NAME.fullmatch(source.partition("@")[0])):
        voice, revision = split_revision(source)
        name = "{language}/{locale}/{speaker}/{quality}/".format(**match.groupdict()) + f"{voice}.onnx"
        try:
            folder = hub_folder(pinned(REPOSITORY, revision), name, f"{name}.json")
        except StartupError as error:
            raise StartupError(_suggestion(voice) or f"{error} (`voxmesh voices` lists the names)") from None
        return folder / name, folder / f"{name}.json"
    if not Path(source).suffix and not Path(source).expanduser().exists() and (suggestion := _suggestion(source)):
        raise StartupError(suggestion)
    paths = Path(source).expanduser(), Path(f"{source}.json").expanduser()
    for path in paths:
        if not path.is_file():
            raise StartupError(
                f"no file {path}: a voice is a name like en_US-ljspeech-medium, or an .onnx file beside its .onnx.json"
            )
    return paths
