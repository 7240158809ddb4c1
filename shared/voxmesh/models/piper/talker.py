"""Piper as the talker stage."""

import copy
import math
from collections.abc import Sequence

import numpy as np
import torch

from voxmesh.core.draws import Stream
from voxmesh.kernels import Kernels
from voxmesh.models.piper.checkpoint import PiperCheckpoint, load_voices
from voxmesh.models.piper.phonemes import phoneme_ids
from voxmesh.models.piper.vits import Vits
from voxmesh.reading.lexicon import Lexicon, load_lexicon
from voxmesh.runtime.time_slicing import Sliceable
from voxmesh.stages.declaration import LoadContext
from voxmesh.stages.talker.batching_clause_talker import BatchingClauseTalker
from voxmesh.stages.talker.clause_voice import Clause, ClauseVoice
from voxmesh.stages.talker.word_times import is_phoneme, phoneme_spans

MAX_PHONEME_IDS = 1024  # A pass is bounded, since attention is quadratic and a short text can spell a long number.


class PiperVoice(ClauseVoice):
    def __init__(self, checkpoint: PiperCheckpoint, kernels: Kernels) -> None:
        self._config = checkpoint.config
        self._network = Vits(checkpoint, kernels)
        self._speaker = 0
        self._symbols = {index: symbol for symbol, ids in checkpoint.config["phoneme_id_map"].items() for index in ids}
        self.takes_phonemes = checkpoint.config.get("phoneme_type") != "text"
        self.language = checkpoint.config["espeak"]["voice"]
        self.sample_rate = checkpoint.sample_rate
        upsamplers = checkpoint.module_list("dec.ups")
        self.frame_samples = math.prod(checkpoint.convolution(name).stride for name in upsamplers)

    def for_speaker(self, speaker: int) -> "PiperVoice":
        """Return the voice of another speaker, which shares this one's weights."""
        voice = copy.copy(self)
        voice._speaker = speaker
        return voice

    def count_phonemes(self, text: str) -> int:
        return sum(is_phoneme(self._symbols[index]) for index in phoneme_ids(text, self._config))

    def speak(self, text: str, clause: Clause) -> Sliceable[np.ndarray | None]:
        def duration_noise(*shape: int) -> torch.Tensor:
            return torch.from_numpy(clause.noise(Stream.DURATIONS, *shape))

        def latent_noise(*shape: int) -> torch.Tensor:
            return torch.from_numpy(clause.noise(Stream.LATENTS, *shape))

        ids = phoneme_ids(text, self._config)
        passes: list[torch.Tensor] = []
        for start in range(0, len(ids), MAX_PHONEME_IDS):
            pass_ids = ids[start : start + MAX_PHONEME_IDS]
            latents, durations = yield from self._network(
                pass_ids, duration_noise, latent_noise, clause.speed, self._speaker
            )
            symbols = [self._symbols[index] for index in pass_ids]
            clause.phonemes += phoneme_spans(symbols, durations.tolist(), sum(map(len, passes)))
            passes.append(latents)
        return torch.cat(passes).cpu().numpy() if passes else None


class PiperTalker(BatchingClauseTalker):
    def __init__(self, sources: Sequence[str], kernels: Kernels, lexicon: Lexicon | None = None) -> None:
        voices = load_voices(sources, lambda checkpoint, _: PiperVoice(checkpoint, kernels).for_speaker)
        super().__init__("piper", voices, kernels, lexicon)


def load(context: LoadContext) -> PiperTalker:
    return PiperTalker(context.sources, context.kernels, load_lexicon(context.settings.lexicon))
