"""Decoding one encoded window, with Whisper's no-speech check, loop detection and temperature fallback."""

from collections.abc import Generator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal, TypeVar

import numpy as np
import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor

from voxmesh.core import draws
from voxmesh.models.whisper import alignment, loops
from voxmesh.models.whisper.decoder import Feed, WhisperDecoder, WindowCache
from voxmesh.models.whisper.vocabulary import WhisperVocabulary
from voxmesh.stages.encoder.recognizer import Clip, Transcript
from voxmesh.transcripts.segments import Token, compression_ratio

T = TypeVar("T")
# This generator yields a feed and is sent the logits that follow it, or yields None where it may be paused.
Steps = Generator[Feed | None, Tensor, T]

FALLBACK_TEMPERATURES = (0.2, 0.5)
MIN_AVG_LOGPROB = -1.0
MAX_NO_SPEECH_PROB = 0.6
MAX_COMPRESSION_RATIO = 2.4
COMPRESSION_CHECK_TOKENS = 24  # the compression ratio is checked after every this many tokens
MIN_REPEATED_LOGPROB = -0.7  # a repetition after text with a lower mean logprob always counts as a loop
MAX_TOKENS_PER_SECOND = 40  # no speech is faster than this, in any writing system


@dataclass
class DecodingAttempt:
    temperature: float
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # includes the token that ended the attempt
    ending: Literal["eos", "loop", "full"] = "eos"
    start_frames: np.ndarray = field(init=False)  # each token's first frame, and the end of the last

    @property
    def avg_logprob(self) -> float:
        return fmean(self.logprobs)


class WhisperSearch:
    """Decodes one window, and retries at higher temperatures if the text loops or is improbable."""

    def __init__(
        self, decoder: WhisperDecoder, vocabulary: WhisperVocabulary, state: WindowCache, clip: Clip, seconds: float
    ) -> None:
        self._decoder = decoder
        self._vocabulary = vocabulary
        self._state = state
        self._clip = clip
        self._max_tokens = int(MAX_TOKENS_PER_SECOND * (1 + seconds))
        self._first_position = 0  # the position whose logits give the first token of the text
        self.is_cut_short = False  # the text ended in a loop, or filled the decoder's positions

    def run(self, language: str, no_speech_prob: float) -> Steps[Transcript]:
        """The start token is in the window's cache already."""
        clip = self._clip
        first_logits = yield from self._prefill(language)
        attempts = []
        requested = clip.hearing.temperature
        fallbacks = [temperature for temperature in FALLBACK_TEMPERATURES if temperature > requested]
        for temperature in (requested, *fallbacks):
            attempt = yield from self._attempt(first_logits.clone(), temperature)
            is_unsure = attempt.avg_logprob < MIN_AVG_LOGPROB
            if no_speech_prob > MAX_NO_SPEECH_PROB and (is_unsure or attempt.ending == "loop"):
                return Transcript("", language)
            attempts.append(attempt)
            if attempt.ending != "loop" and not is_unsure:
                break
        best = max(attempts, key=lambda attempt: (attempt.ending != "loop", attempt.avg_logprob))
        self.is_cut_short = best.ending != "eos"
        tokens = self._tokens(best)
        return Transcript("".join(token.text for token in tokens), language, tokens, best.temperature, no_speech_prob)

    def _prefill(self, language: str) -> Steps[Tensor]:
        vocabulary = self._vocabulary
        hearing = self._clip.hearing
        context = vocabulary.context(hearing, self._decoder.max_positions // 2)
        prefix = [*context, vocabulary.start, *vocabulary.task(language, hearing.translate)]
        self._first_position = len(prefix) - 1
        num_cached = 0 if context else 1  # without a context, `start` is at position 0 already
        return (yield Feed(self._state, num_cached, prefix[num_cached:]))

    def _attempt(self, logits: Tensor, temperature: float) -> Steps[DecodingAttempt]:
        attempt = DecodingAttempt(temperature)
        tokens = attempt.tokens
        while True:
            token, logprob = self._sample(logits, attempt)
            attempt.logprobs.append(logprob)
            if token == self._vocabulary.eos:
                break
            position = self._first_position + len(tokens) + 1
            if position == self._decoder.max_positions:
                attempt.ending = "full"
                break
            tokens.append(token)
            if num_looped := self._num_looped_tokens(attempt):
                del tokens[-num_looped:]
                del attempt.logprobs[-num_looped:]
                attempt.ending = "loop"
                break
            logits = yield Feed(self._state, position, [token])
        # Align now, since the next attempt overwrites the queries.
        attempt.start_frames = alignment.token_starts(self._attention(-1, len(tokens) + 1))
        return attempt

    def _sample(self, logits: Tensor, attempt: DecodingAttempt) -> tuple[int, float]:
        vocabulary = self._vocabulary
        logits = logits[: vocabulary.eos + 1]
        scores = logits.numpy()
        scores[vocabulary.suppressed] = -np.inf
        if not attempt.tokens:
            scores[vocabulary.suppressed_at_first] = -np.inf
        if attempt.temperature:
            position = round(1000 * attempt.temperature) * self._decoder.max_positions + len(attempt.tokens)
            key = draws.keys([self._clip.seed], draws.Stream.TRANSCRIPT, [position])
            token = int((scores / attempt.temperature + draws.gumbel(key, len(scores))[0]).argmax())
        else:
            token = int(scores.argmax())
        return token, float(torch.log_softmax(logits, 0)[token])

    def _attention(self, first: int, end: int) -> Tensor:
        """Return the cross-attention with which the text's tokens from `first` up to `end` were generated."""
        return self._decoder.attention(self._state, slice(self._first_position + first, self._first_position + end))

    def _num_looped_tokens(self, attempt: DecodingAttempt) -> int:
        """Return how many of the last tokens to drop because the decoder is looping, or 0 if it is not."""
        tokens = attempt.tokens
        count = len(tokens)
        period, length = loops.repeated_tail(tokens)
        if period:
            is_confident = fmean(attempt.logprobs[: count - length + period]) > MIN_REPEATED_LOGPROB
            if not (is_confident and loops.attention_advances(self._attention(count - length, count), period)):
                return length - period
        if count % COMPRESSION_CHECK_TOKENS == 0:
            is_repetitive = compression_ratio(self._vocabulary.tokenizer.decode(tokens)) > MAX_COMPRESSION_RATIO
            half = COMPRESSION_CHECK_TOKENS // 2
            if is_repetitive and not loops.attention_advances(self._attention(count - 2 * half, count), half):
                return half
        return int(count > self._max_tokens)

    def _tokens(self, attempt: DecodingAttempt) -> list[Token]:
        stream = DecodeStream(skip_special_tokens=True)
        # Row 0 takes the silence before the text.
        seconds = (attempt.start_frames[1:] * alignment.FRAME_SECONDS).tolist()
        return [
            Token(token, stream.step(self._vocabulary.tokenizer, token) or "", logprob, start, end)
            for token, logprob, start, end in zip(attempt.tokens, attempt.logprobs, seconds, seconds[1:], strict=False)
        ]
