"""Whisper as the encoder stage."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import WhisperConfig, WhisperFeatureExtractor

from voxmesh.core.schema import Dim, Field, Schema
from voxmesh.kernels import Kernels
from voxmesh.models.whisper.decoder import Feed, WhisperDecoder, WindowCache
from voxmesh.models.whisper.encoder import WhisperEncoder
from voxmesh.models.whisper.languages import (
    MIN_PHRASE_SPEECH_SECONDS,
    Stretch,
    choose_languages,
    is_garbled,
    may_be_mixed,
)
from voxmesh.models.whisper.padding import all_frames, thin_padding
from voxmesh.models.whisper.search import Steps, WhisperSearch
from voxmesh.models.whisper.vocabulary import WhisperVocabulary
from voxmesh.runtime.cores import rebalance_threads
from voxmesh.stages.declaration import LoadContext
from voxmesh.stages.encoder.recognizer import DOUBTFUL_NO_SPEECH_PROB, Clip, Transcript, WindowedListener
from voxmesh.stages.encoder.speech_map import SpeechMap
from voxmesh.stages.encoder.worker import EncoderWorker
from voxmesh.transcripts.speech_windows import quietest_moment
from voxmesh.v1.types_pb2 import Capabilities
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh.weights.tensors import Weights, under

STEP_SECONDS = 0.08
SHORT_TURN_SECONDS = 8
PAUSE_SECONDS = 0.3
MIN_SPLIT_SECONDS = 4  # a shorter window is not split in two when its text is cut short


class WhisperWindow:
    """One window in progress. It is still in the encoder while it has neither a `feed` nor a `transcript`."""

    def __init__(
        self, transcribe: Callable[[Callable[[], None]], Steps[Transcript]], clip: Clip, seconds: float
    ) -> None:
        self._steps = transcribe(self._language_found)
        self.clip = clip
        self.is_detecting_language = not clip.language
        self.seconds = seconds
        self.feed: Feed | None = None
        self.transcript: Transcript | None = None

    def _language_found(self) -> None:
        self.is_detecting_language = False

    def advance(self, logits: Any = None) -> None:
        try:
            self.feed = self._steps.send(logits)
        except StopIteration as stop:
            self.transcript = stop.value


class Whisper(WindowedListener):
    """Windows go through the encoder one by one, and are decoded together. They join and leave at any step.

    `thins_padding` is for a CPU. It changes some words, and without it a window's text equals that of transformers.
    """

    def __init__(self, name: str, kernels: Kernels, thins_padding: bool = False) -> None:
        checkpoint = Checkpoint(name)
        config = WhisperConfig.from_pretrained(checkpoint.folder)
        with checkpoint.reading("preprocessor_config.json"):
            self._extractor = WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
        self._vocabulary = WhisperVocabulary(checkpoint)
        self._kernels = kernels
        self._thins_padding = thins_padding
        self._window_frames = config.max_source_positions
        with Weights(checkpoint) as weights:
            weights.skip("proj_out.weight")  # tied to the embeddings
            self._encoder = WhisperEncoder(under(weights.take, "model.encoder."), kernels, config)
            heads = _alignment_heads(checkpoint, config)
            self._decoder = WhisperDecoder(under(weights.take, "model.decoder."), kernels, config, heads)
        mels = Dim("mels", config.num_mel_bins)
        frames = Dim("frames", self._extractor.nb_max_frames)
        self._schema = Schema(features=Field("float32", mels, frames))
        self.capabilities = Capabilities(
            translates=self._vocabulary.is_multilingual, takes_prompt=True, takes_temperature=True, gives_tokens=True
        )
        super().__init__(
            name,
            sample_rate=self._extractor.sampling_rate,
            window_seconds=self._extractor.chunk_length,
            languages=self._vocabulary.languages,
            max_batch_windows=8 if kernels.device.type == "cpu" else 32,
        )

    def features(self, samples: np.ndarray) -> Tensor:
        """Return the log-mel features of the samples, padded to a whole window."""
        extractor = self._extractor
        # Every frame of the padding is the same, so only the first few are computed.
        length = min(extractor.n_samples, len(samples) + 3 * extractor.n_fft)
        output = extractor(samples, sampling_rate=self.sample_rate, max_length=length, return_tensors="np")
        [features] = output.input_features
        features = np.pad(features, ((0, 0), (0, extractor.nb_max_frames - features.shape[1])), "edge")
        self._schema.validate({"features": features})
        return torch.from_numpy(features)

    def open_window(self, samples: np.ndarray, clip: Clip) -> WhisperWindow:
        transcribe = partial(self._transcribe_window, samples, self.features(samples), clip)
        return WhisperWindow(transcribe, clip, len(samples) / self.sample_rate)

    def transcribe(self, windows: Sequence[WhisperWindow]) -> list[Transcript | None]:
        stop_at = time.monotonic() + STEP_SECONDS
        while not any(window.transcript for window in windows):
            rebalance_threads()
            self._advance(windows)
            if time.monotonic() > stop_at:
                break
        return [window.transcript for window in windows]

    def _advance(self, windows: Sequence[WhisperWindow]) -> None:
        """Encode before decoding, so that decode batches are larger, unless a short, most urgent window can decode."""
        to_encode = next(_ready_to_encode(windows), None)
        is_short_turn_decoding = windows[0].feed and windows[0].seconds < SHORT_TURN_SECONDS
        if to_encode and not is_short_turn_decoding:
            to_encode.advance()
            return
        feeds = {window: window.feed for window in windows if window.feed}
        for window, logits in zip(feeds, self._decoder.step(list(feeds.values())), strict=True):
            window.advance(logits)

    def _encode(self, samples: np.ndarray, features: Tensor) -> Steps[tuple[WindowCache, Tensor]]:
        """Return the decoder's caches, and the logits after the start token, which tell the language."""
        sound_frames = max(1, len(samples) * self._window_frames // self._extractor.n_samples)
        frames = all_frames(self._window_frames)
        if self._thins_padding:
            frames = thin_padding(sound_frames, self._window_frames)
        audio = yield from self._encoder(features.to(self._kernels.device, self._kernels.dtype), frames)
        state = yield from self._decoder.begin(audio, frames, sound_frames)
        del audio
        return state, (yield Feed(state, 0, [self._vocabulary.start]))

    def _transcribe_window(
        self, samples: np.ndarray, features: Tensor, clip: Clip, on_language: Callable[[], None] = lambda: None
    ) -> Steps[Transcript]:
        seconds = len(samples) / self.sample_rate
        state, logits = yield from self._encode(samples, features)
        no_speech_prob = float(logits.softmax(0)[self._vocabulary.no_speech])
        stretches = [Stretch(0, seconds, clip.language)]
        may_hide_language = False
        if not clip.language:
            probs = self._vocabulary.language_probs(logits, self._allowed_languages(clip))
            by_phrase = may_be_mixed(probs)
            may_hide_language = len(probs) > 1 and not by_phrase
            stretches = yield from self._detect_languages(samples, probs, clip, by_phrase)
            if no_speech_prob <= DOUBTFUL_NO_SPEECH_PROB:
                clip.previous_language = stretches[-1].language
            on_language()
        if len(stretches) == 1:
            language = stretches[0].language
            search = WhisperSearch(self._decoder, self._vocabulary, state, clip, seconds)
            transcript = yield from search.run(language, no_speech_prob)
            if may_hide_language and is_garbled([token.logprob for token in transcript.tokens]):
                stretches = yield from self._detect_languages(
                    samples, probs, replace(clip, previous_language=language), True
                )
            if len(stretches) == 1:
                if not (search.is_cut_short and seconds > MIN_SPLIT_SECONDS):
                    return transcript
                stretches = self._halves(samples, language)
            del search
        del state
        parts = []
        for start, end, language in stretches:
            sound = self._cut(samples, start, end)
            part = yield from self._transcribe_window(sound, self.features(sound), replace(clip, language=language))
            parts += part.delayed(start)
        return Transcript.of_parts(parts)

    def _halves(self, samples: np.ndarray, language: str) -> list[Stretch]:
        """Split the window at a pause, to recover the speech after its text broke off."""
        third = len(samples) // 3
        cut = third + quietest_moment(np.square(samples[third:-third]), int(PAUSE_SECONDS * self.sample_rate))
        cut_seconds = cut / self.sample_rate
        return [Stretch(0, cut_seconds, language), Stretch(cut_seconds, len(samples) / self.sample_rate, language)]

    def _allowed_languages(self, clip: Clip) -> list[str]:
        return list(dict.fromkeys(clip.hearing.languages or self._vocabulary.languages))

    def _detect_languages(
        self, samples: np.ndarray, window_probs: np.ndarray, clip: Clip, by_phrase: bool
    ) -> Steps[list[Stretch]]:
        """Split the window where its language changes. With `by_phrase`, Whisper is asked about each phrase alone."""
        codes = self._allowed_languages(clip)
        seconds = len(samples) / self.sample_rate
        phrases = [(0.0, seconds)]
        rows = [window_probs]
        if by_phrase and seconds > 2 * MIN_PHRASE_SPEECH_SECONDS:
            speech = SpeechMap(samples, self.sample_rate)
            phrases = speech.split(speech.pauses(), MIN_PHRASE_SPEECH_SECONDS)
        if len(phrases) > 1:
            rows = []
            for start, end in phrases:
                sound = self._cut(samples, start, end)
                _, logits = yield from self._encode(sound, self.features(sound))
                rows.append(self._vocabulary.language_probs(logits, codes))
        previous = codes.index(clip.previous_language) if clip.previous_language in codes else None
        path = choose_languages(window_probs, np.stack(rows), [end - start for start, end in phrases], previous)
        runs = [list(run) for _, run in groupby(range(len(path)), path.__getitem__)]
        return [Stretch(phrases[run[0]][0], phrases[run[-1]][1], codes[path[run[0]]]) for run in runs]

    def _cut(self, samples: np.ndarray, start_seconds: float, end_seconds: float) -> np.ndarray:
        return samples[round(start_seconds * self.sample_rate) : round(end_seconds * self.sample_rate)]


def _ready_to_encode(windows: Sequence[WhisperWindow]) -> Iterator[WhisperWindow]:
    """A clip's windows detect their languages one after another, since each is the prior of the next."""
    detecting_clips = set()
    for window in windows:
        if window.feed is None and id(window.clip) not in detecting_clips:
            yield window
        if window.is_detecting_language:
            detecting_clips.add(id(window.clip))


def _alignment_heads(checkpoint: Checkpoint, config: WhisperConfig) -> list[list[int]]:
    """Use the listed heads that exist, or else the upper layers'. A distilled checkpoint may list its teacher's."""
    layers = config.decoder_layers
    listed = checkpoint.json("generation_config.json").get("alignment_heads") or []
    upper = [[layer, head] for layer in range(layers // 2, layers) for head in range(config.decoder_attention_heads)]
    return [pair for pair in listed if pair[0] < layers] or upper


def load(context: LoadContext) -> EncoderWorker:
    thins_padding = context.kernels.device.type == "cpu" and context.settings.dtype == "auto"
    return EncoderWorker(Whisper(context.source, context.kernels, thins_padding), context.max_batch_rows)
