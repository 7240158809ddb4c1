"""This file holds only the network. voxmesh decodes files, cuts long ones at pauses, caches, schedules and serves."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor

from voxmesh.plugin import Checkpoint, EncoderWorker, LoadContext, Transcript, WindowedListener

MIN_SAMPLES = 400  # the network's convolutions need this many for one frame


class Wav2Vec2(WindowedListener):
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        folder = checkpoint.download_weights()
        self._processor = Wav2Vec2Processor.from_pretrained(folder)
        self._network = Wav2Vec2ForCTC.from_pretrained(folder).to(device)
        super().__init__(
            checkpoint.name,
            sample_rate=self._processor.feature_extractor.sampling_rate,
            window_seconds=20,
            languages=["en"],
            max_batch_windows=4,
        )

    def preprocess(self, samples: np.ndarray, language: str) -> torch.Tensor:
        samples = np.pad(samples, (0, max(0, MIN_SAMPLES - len(samples))))
        return self._processor(samples, sampling_rate=self.sample_rate, return_tensors="pt").input_values

    def transcribe(self, windows: Sequence[torch.Tensor]) -> list[Transcript]:
        transcripts = []
        for window in windows:  # the network normalises over time, so padding for a batch would change the text
            logits = self._network(window.to(self._network.device)).logits[0]
            text = self._processor.decode(logits.argmax(-1))
            transcripts.append(Transcript(" " + text.lower(), "en"))
        return transcripts


def load(context: LoadContext) -> EncoderWorker:
    model = Wav2Vec2(Checkpoint(context.source), context.kernels.device)
    return EncoderWorker(model, context.max_batch_rows)
