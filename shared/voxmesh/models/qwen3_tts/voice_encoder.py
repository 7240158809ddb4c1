"""Turning a recording into what a cloned voice needs: its codes and, in a Base checkpoint, a speaker embedding."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

from voxmesh.kernels import choose_kernels
from voxmesh.layers.modules import load_module
from voxmesh.models.qwen3_tts.mimi import MimiEncoder
from voxmesh.models.qwen3_tts.source import Source
from voxmesh.stages.vocoder.codec_vocoder import SAMPLE_RATE
from voxmesh.weights.tensors import under

FFT_SAMPLES = 1024
HOP_SAMPLES = 256


class SpeakerEncoder:
    """An ECAPA-TDNN over a log-mel spectrogram. Qwen2.5-Omni has the same network, so transformers supplies it."""

    def __init__(self, source: Source) -> None:
        from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import ECAPA_TimeDelayNet

        config = source.speaker_encoder
        with source.weights("speaker_encoder.") as weights:
            take = under(weights.take, "speaker_encoder.")
            self._network = load_module(lambda: ECAPA_TimeDelayNet(config), take, choose_kernels("cpu", "float32"))
        filters = mel_filter_bank(
            FFT_SAMPLES // 2 + 1, config.mel_dim, 0, SAMPLE_RATE / 2, SAMPLE_RATE, "slaney", "slaney"
        )
        self._filters = torch.from_numpy(filters).float()

    def __call__(self, samples: Tensor) -> Tensor:
        padded = F.pad(samples[None], [(FFT_SAMPLES - HOP_SAMPLES) // 2] * 2, "reflect")
        window = torch.hann_window(FFT_SAMPLES)
        spectrum = torch.stft(padded, FFT_SAMPLES, HOP_SAMPLES, window=window, center=False, return_complex=True)
        magnitudes = (spectrum.abs().square() + 1e-9).sqrt()
        return self._network((magnitudes.mT @ self._filters).clamp(min=1e-5).log())[0]


class VoiceEncoder:
    """It runs on the CPU, beside the talker's steps, and gives the same result whatever the talker's device."""

    def __init__(self, source: Source) -> None:
        with source.weights("encoder.") as weights:
            weights.skip("encoder.quantizer.*")
            self._mimi = MimiEncoder(
                under(weights.take, "encoder."), source.codec_encoder, source.talker.num_code_groups
            )
        self._speaker_encoder = SpeakerEncoder(source) if source.kind == "base" else None

    @torch.inference_mode()
    def __call__(self, samples: np.ndarray) -> dict[str, np.ndarray]:
        signal = torch.tensor(samples)
        embedding = self._speaker_encoder(signal) if self._speaker_encoder else torch.zeros(0)
        return {"speaker_embedding": embedding.numpy(), "codes": self._mimi(signal).numpy()}
