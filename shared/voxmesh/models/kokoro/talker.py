"""Kokoro as the talker stage."""

import textwrap

import numpy as np
import torch

from voxmesh.core.chunk import Chunk
from voxmesh.core.voices import parse_blend
from voxmesh.errors import StartupError, UpstreamFailed
from voxmesh.kernels import Kernels
from voxmesh.models.kokoro.edge import PROSODY_EDGE
from voxmesh.models.kokoro.files import Files
from voxmesh.models.kokoro.istftnet import FRAME_SAMPLES, SAMPLE_RATE
from voxmesh.models.kokoro.layers import Graph
from voxmesh.models.kokoro.phonemes import symbols_of
from voxmesh.models.kokoro.prosody import ProsodyNetwork
from voxmesh.reading.clauses import Pace
from voxmesh.reading.lexicon import Lexicon, load_lexicon
from voxmesh.runtime.resumable import Parts
from voxmesh.stages.declaration import LoadContext
from voxmesh.stages.talker.clause_talker import ClauseTalker
from voxmesh.stages.talker.clause_voice import Clause, Piece, Voice, played_frames
from voxmesh.stages.talker.word_times import is_phoneme, phoneme_spans

MAX_PHONEMES = 300  # in one pass; the model rushes longer ones, and takes 510 at most
SILENT_ENERGY = -4.0
LEAD_FRAMES = 2  # that are kept before the sound
TAIL_FRAMES = 3  # and after it
# The model leaves about a second of silence around an utterance. These take its place, by the last symbol.
PAUSE_SECONDS = dict.fromkeys(".!?…", 0.25) | dict.fromkeys(",;:—", 0.08)


class KokoroVoice(Voice):
    sample_rate = SAMPLE_RATE
    frame_samples = FRAME_SAMPLES
    takes_phonemes = True

    def __init__(self, talker: "KokoroTalker", styles: np.ndarray, language: str) -> None:
        self._talker = talker
        self._styles = styles
        self.language = language

    def pieces(self, text: str, clause: Clause) -> Parts[list[Piece]]:
        vocabulary = self._talker.vocabulary
        symbols = "".join(symbol for symbol in symbols_of(text, self.language) if symbol in vocabulary).strip()
        pieces: list[Piece] = []
        for part in textwrap.wrap(symbols, MAX_PHONEMES):
            if any(map(str.isalpha, part)):
                offset = played_frames(pieces)
                pieces.append((yield from self._piece(part, clause, offset)))
        return pieces

    def count_phonemes(self, text: str) -> int:
        return sum(map(is_phoneme, symbols_of(text, self.language)))

    def _piece(self, symbols: str, clause: Clause, offset_frames: int) -> Parts[Piece]:
        talker = self._talker
        speed = clause.speed
        ids = [talker.vocabulary[symbol] for symbol in symbols]
        timbre, manner = np.split(self._styles[min(len(ids), len(self._styles)) - 1], 2)
        prosody, durations = yield from talker.network(ids, talker.kernels.place(torch.tensor(manner[None])), speed)
        frames, pitch, energy = (tensor.float().cpu().numpy() for tensor in prosody)
        start, end = sounding_frames(energy)
        clause.phonemes += phoneme_spans(f" {symbols} ", durations.tolist(), offset_frames - start)
        tensors = {
            "frames": frames,
            "curves": np.stack([pitch.reshape(-1, 2), energy.reshape(-1, 2)], 1),
            "style": timbre,
            "kept": np.array([start, end]),
        }
        pause_frames = round(PAUSE_SECONDS.get(symbols[-1], 0) / speed * SAMPLE_RATE / FRAME_SAMPLES)
        return Piece(Chunk("prosody", tensors=tensors, pause_frames=pause_frames), end - start)

    def silence(self) -> Chunk:
        return Chunk("pause")

    def shortened(self, piece: Piece, frames: int) -> Chunk:
        start, _ = piece.chunk.tensors["kept"]
        return Chunk("prosody", tensors={**piece.chunk.tensors, "kept": np.array([start, start + frames])})


def sounding_frames(energy: np.ndarray) -> tuple[int, int]:
    num_frames = len(energy) // 2
    loud = np.flatnonzero(energy > SILENT_ENERGY) // 2
    if not len(loud):
        return 0, num_frames
    return max(0, int(loud[0]) - LEAD_FRAMES), min(num_frames, int(loud[-1]) + 1 + TAIL_FRAMES)


class KokoroTalker(ClauseTalker):
    outputs = PROSODY_EDGE
    # A clause is heard only once all of it is decoded, so clauses start shorter and grow more slowly than Piper's.
    pace = Pace(first_words=6, least_words=3, slack_words=3, growth=1, most_words=32)

    def __init__(self, files: Files, kernels: Kernels, lexicon: Lexicon | None = None) -> None:
        self.kernels = kernels
        self.vocabulary = files.vocabulary()
        self.network = ProsodyNetwork(Graph(files.file("onnx/model.onnx"), kernels))
        self._files = files
        voices = {name: KokoroVoice(self, files.styles(name), files.languages[name]) for name in files.named}
        super().__init__("kokoro", voices, takes_speed=True, lexicon=lexicon)
        self.voices = list(files.languages)
        self.voice_languages = files.languages
        self.refused_voices = files.refusals
        self.capabilities.blends_voices = True

    def load_voice(self, name: str) -> KokoroVoice:
        """A blend speaks the language of its first voice."""
        weights = parse_blend(name)
        try:
            styles = {own: self._files.styles(own) for own in weights}
        except (StartupError, OSError) as error:
            raise UpstreamFailed(f"the voice cannot be loaded: {error}") from None
        rows = min(map(len, styles.values()))
        blended = np.average([own[:rows] for own in styles.values()], 0, list(weights.values()))
        return KokoroVoice(self, blended.astype(np.float32), self.voice_languages[next(iter(weights))])


def load(context: LoadContext) -> KokoroTalker:
    return KokoroTalker(Files(context.sources), context.kernels, load_lexicon(context.settings.lexicon))
