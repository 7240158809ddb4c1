"""Kokoro's graph, vocabulary and voices: from the hub, or from a folder that is laid out as its repository is."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from voxmesh.core.voices import parse_blend, unknown_voice
from voxmesh.errors import StartupError
from voxmesh.models.kokoro.catalogue import LANGUAGES, PUBLISHED, UNSUPPORTED_LANGUAGES, language_letter
from voxmesh.weights.checkpoint import read_json
from voxmesh.weights.hub import hub_file, hub_folder, pinned, split_revision

REPOSITORY = "onnx-community/Kokoro-82M-v1.0-ONNX"
MODEL_FILES = ("onnx/model.onnx", "tokenizer.json")
STYLE_WIDTH = 256


class KokoroFiles:
    """`sources` are the --voice values. Their voices are listed first, and then the others from the same place."""

    def __init__(self, sources: Sequence[str]) -> None:
        pins = [(source, None) if source.endswith(".bin") else split_revision(source) for source in sources]
        sources = [name for name, _ in pins]
        revisions = {revision for _, revision in pins if revision}
        if len(revisions) > 1:
            raise StartupError(f"Kokoro's voices share one model, so they take one revision, not {sorted(revisions)}")
        self._source = pinned(REPOSITORY, next(iter(revisions), None))
        paths = [Path(source).expanduser() for source in sources if source.endswith(".bin")]
        for path in paths:
            if not path.is_file():
                raise StartupError(f"no file {path}")
        self._root = paths[0].absolute().parent.parent if paths else None
        self._paths: dict[str, Path | None] = {}  # A voice with None is fetched from the hub.
        if len(paths) < len(sources):
            self._paths |= dict.fromkeys(PUBLISHED)
        siblings = sorted(sibling for path in paths for sibling in path.parent.glob("*.bin"))
        self._paths |= {path.stem: path for path in (*siblings, *paths)}
        defaults = [Path(source).stem if source.endswith(".bin") else source for source in sources]
        self.named: list[str] = []  # These are the voices that the sources name, alone or in a blend.
        for default in defaults:
            self.named += [default] if default in self._paths else parse_blend(default)
        self.refused_voices = {
            name: f"the voice {name} speaks {language}, for which voxmesh has no good phonemizer"
            for name in self._paths
            if (language := UNSUPPORTED_LANGUAGES.get(language_letter(name)))
        }
        usable = [name for name in self._paths if name not in self.refused_voices]
        for name in self.named:
            if name not in usable:
                raise StartupError(self.refused_voices.get(name) or unknown_voice(name, usable))
        self.languages = {name: LANGUAGES.get(language_letter(name), "en-us") for name in (*defaults, *usable)}

    def _local_file(self, name: str) -> Path | None:
        return self._root / name if self._root and (self._root / name).is_file() else None

    @cached_property
    def _snapshot(self) -> str:
        """The repository at one commit that has all the files which the start needs from the hub."""
        names = [name for name in MODEL_FILES if not self._local_file(name)]
        names += [f"voices/{name}.bin" for name in self.named if not self._paths[name]]
        return pinned(REPOSITORY, hub_folder(self._source, *(names or ["tokenizer.json"])).name)

    def file(self, name: str) -> Path:
        return self._local_file(name) or hub_file(self._snapshot, name)

    def vocabulary(self) -> dict[str, int]:
        return read_json(self.file("tokenizer.json"))["model"]["vocab"]

    def styles(self, name: str) -> np.ndarray:
        """Return [phonemes, STYLE_WIDTH], since a voice has a style for each length of utterance."""
        path = self._paths[name] or hub_file(self._snapshot, f"voices/{name}.bin")
        values = np.fromfile(path, "<f4")
        if not values.size or values.size % STYLE_WIDTH or not (np.abs(values) < 100).all():
            raise StartupError(f"{path.name} is not a Kokoro voice, which is raw float32 in rows of {STYLE_WIDTH}")
        return values.reshape(-1, STYLE_WIDTH)
