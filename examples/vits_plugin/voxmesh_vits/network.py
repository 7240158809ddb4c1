"""This file holds only the network. voxmesh cuts the text into clauses, spells out numbers, streams and resumes."""

import math
from collections.abc import Generator

import numpy as np
import torch
from transformers import VitsModel, VitsTokenizer

from voxmesh.errors import StartupError
from voxmesh.plugin import (
    Checkpoint,
    Clause,
    ClauseTalker,
    ClauseVoice,
    LoadContext,
    SpanDecoder,
    SpanVocoder,
    Stream,
    VocoderWorker,
)


class VitsVoice(ClauseVoice):
    """The text encoder, the duration predictor and the flow."""

    language = "en"

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self._network = VitsModel.from_pretrained(checkpoint.download_weights()).to(device)
        self._tokenizer = VitsTokenizer.from_pretrained(checkpoint.folder)
        config = self._network.config
        if self._tokenizer.language != "eng" or config.num_speakers > 1:
            raise StartupError(f"{checkpoint.name}: this example takes English voices with one speaker")
        self.sample_rate = config.sampling_rate
        self.frame_samples = math.prod(config.upsample_rates)

    def speak(self, text: str, clause: Clause) -> Generator[None, None, np.ndarray | None]:
        network = self._network
        if not any(map(str.isalpha, text)):
            return None
        ids = self._tokenizer(text, return_tensors="pt").input_ids.to(network.device)
        mask = torch.ones(1, 1, ids.shape[1], device=network.device)
        encoded = network.text_encoder(ids, mask.mT)
        yield
        # The stochastic predictor would draw from torch's global generator, which no seed of a request controls.
        options = {"reverse": True, "noise_scale": 0} if network.config.use_stochastic_duration_prediction else {}
        log_durations = network.duration_predictor(encoded.last_hidden_state.mT, mask, **options)
        durations = (log_durations.flatten().exp() / clause.speed).ceil().long()
        means = encoded.prior_means[0].repeat_interleave(durations, 0)
        log_deviations = encoded.prior_log_variances[0].repeat_interleave(durations, 0)
        noise = torch.from_numpy(clause.noise(Stream.LATENTS, *means.shape)).to(means)
        prior = (means + noise * log_deviations.exp() * network.noise_scale).T[None]
        yield
        return network.flow(prior, torch.ones_like(prior[:, :1]), reverse=True)[0].T.contiguous().cpu().numpy()


class VitsDecoder(SpanDecoder):
    """The HiFi-GAN."""

    context_frames = 16  # With the published kernel sizes, a sample depends on under 14 frames on each side.

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        network = VitsModel.from_pretrained(checkpoint.download_weights())
        self._decoder = network.decoder.to(device)
        self._device = device
        self.sample_rate = network.config.sampling_rate
        self.frame_samples = math.prod(network.config.upsample_rates)
        self.channels = network.config.flow_size

    def decode(self, latents: np.ndarray, wanted: range) -> np.ndarray:
        samples = self._decoder(torch.tensor(latents, device=self._device).T[None]).flatten()
        return samples[wanted.start * self.frame_samples : wanted.stop * self.frame_samples].cpu().numpy()


def load_talker(context: LoadContext) -> ClauseTalker:
    voices = {source: VitsVoice(Checkpoint(source), context.kernels.device) for source in context.sources}
    return ClauseTalker("vits", voices, takes_speed=True)


def load_vocoder(context: LoadContext) -> VocoderWorker:
    decoders = {source: VitsDecoder(Checkpoint(source), context.kernels.device) for source in context.sources}
    return VocoderWorker(SpanVocoder("vits", decoders, max_batch_frames=128), context.settings)
