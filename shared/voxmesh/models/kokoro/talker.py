"""Kokoro as the talker stage."""

import textwrap

import numpy as np
import torch

from voxmesh.core.chunk import Chunk
from voxmesh.core.voices import parse_blend
from voxmesh.errors import StartupError, UpstreamFailed
from voxmesh.kernels import Kernels
from voxmesh.models.kokoro.edge import PROSODY_EDGE
from voxmesh.models.kokoro.files import KokoroFiles
from voxmesh.models.kokoro.istftnet import FRAME_SAMPLES, SAMPLE_RATE
from voxmesh.models.kokoro.layers import OnnxWeights
from voxmesh.models.kokoro.phonemes import symbols_of
from voxmesh.models.kokoro.prosody import ProsodyNetwork
from voxmesh.models.kokoro.silence import audible_frames
from voxmesh.reading.clauses import ClauseLengths
from voxmesh.reading.lexicon import Lexicon, load_lexicon
from voxmesh.runtime.time_slicing import Sliceable
from voxmesh.stages.declaration import LoadContext
from voxmesh.stages.talker.batching_clause_talker import BatchingClauseTalker
from voxmesh.stages.talker.clause_voice import Clause, SpeechSegment, TalkerVoice, total_frames
from voxmesh.stages.talker.word_times import is_phoneme, phoneme_spans

MAX_PHONEMES = 300  # The model rushes a pass that is longer than this, and takes 510 at most.
# The model leaves about a second of silence around an utterance. A pause that fits the last symbol replaces it.
PAUSE_SECONDS = dict.fromkeys(".!?…", 0.25) | dict.fromkeys(",;:—", 0.08)


class KokoroVoice(TalkerVoice):
    sample_rate = SAMPLE_RATE
    frame_samples = FRAME_SAMPLES
    takes_phonemes = True

    def __init__(self, talker: "KokoroTalker", styles: np.ndarray, language: str) -> None:
        self._talker = talker
        self._styles = styles
        self.language = language

    def synthesize(self, text: str, clause: Clause) -> Sliceable[list[SpeechSegment]]:
        vocabulary = self._talker.vocabulary
        symbols = "".join(symbol for symbol in symbols_of(text, self.language) if symbol in vocabulary).strip()
        segments: list[SpeechSegment] = []
        for part in textwrap.wrap(symbols, MAX_PHONEMES):
            if any(map(str.isalpha, part)):
                offset = total_frames(segments)
                segments.append((yield from self._segment(part, clause, offset)))
        return segments

    def count_phonemes(self, text: str) -> int:
        return sum(map(is_phoneme, symbols_of(text, self.language)))

    def _segment(self, symbols: str, clause: Clause, offset_frames: int) -> Sliceable[SpeechSegment]:
        talker = self._talker
        speed = clause.speed
        ids = [talker.vocabulary[symbol] for symbol in symbols]
        style = self._styles[min(len(ids), len(self._styles)) - 1]
        decoder_style, prosody_style = np.split(style, 2)
        placed_style = talker.kernels.place(torch.tensor(prosody_style[None]))
        prosody, durations = yield from talker.network(ids, placed_style, speed)
        frames, pitch, energy = (tensor.float().cpu().numpy() for tensor in prosody)
        kept = audible_frames(energy)
        clause.phonemes += phoneme_spans(f" {symbols} ", durations.tolist(), offset_frames - kept.start)
        tensors = {
            "frames": frames,
            "curves": np.stack([pitch.reshape(-1, 2), energy.reshape(-1, 2)], 1),
            "style": decoder_style,
            "kept": np.array([kept.start, kept.stop]),
        }
        pause_frames = round(PAUSE_SECONDS.get(symbols[-1], 0) / speed * SAMPLE_RATE / FRAME_SAMPLES)
        return SpeechSegment(Chunk("prosody", tensors=tensors, pause_frames=pause_frames), len(kept))

    def empty_chunk(self) -> Chunk:
        return Chunk("pause")

    def truncate(self, segment: SpeechSegment, frames: int) -> Chunk:
        start, _ = segment.chunk.tensors["kept"]
        return Chunk("prosody", tensors={**segment.chunk.tensors, "kept": np.array([start, start + frames])})


class KokoroTalker(BatchingClauseTalker):
    outputs = PROSODY_EDGE
    # A clause plays only once all of it is decoded, so clauses start shorter than Piper's.
    clause_lengths = ClauseLengths(first_words=5, min_words_before_comma=3, base_words=3, growth_factor=2, max_words=32)

    def __init__(self, files: KokoroFiles, kernels: Kernels, lexicon: Lexicon | None = None) -> None:
        self.kernels = kernels
        self.vocabulary = files.vocabulary()
        self.network = ProsodyNetwork(OnnxWeights(files.file("onnx/model.onnx"), kernels))
        self._files = files
        voices = {name: KokoroVoice(self, files.styles(name), files.languages[name]) for name in files.named}
        super().__init__("kokoro", voices, kernels, lexicon)
        self.voices = list(files.languages)
        self.voice_languages = files.languages
        self.refused_voices = files.refused_voices
        self.capabilities.blends_voices = True

    def load_voice(self, name: str) -> KokoroVoice:
        """A blend speaks the language of its first voice."""
        weights = parse_blend(name)
        try:
            styles = [self._files.styles(voice) for voice in weights]
        except (StartupError, OSError) as error:
            raise UpstreamFailed(f"the voice cannot be loaded: {error}") from None
        rows = min(map(len, styles))
        blended = np.average([table[:rows] for table in styles], 0, list(weights.values()))
        return KokoroVoice(self, blended.astype(np.float32), self.voice_languages[next(iter(weights))])


def load(context: LoadContext) -> KokoroTalker:
    return KokoroTalker(KokoroFiles(context.sources), context.kernels, load_lexicon(context.settings.lexicon))
