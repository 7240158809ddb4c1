"""What every speech recogniser shares: a clip is decoded, cut into windows of speech, and joined as one transcript."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import check_hearing_fits
from voxmesh.core.schema import NO_TENSORS
from voxmesh.errors import InvalidInput
from voxmesh.media.audio import decode_audio
from voxmesh.media.speech_windows import MIN_SPEECH_FRAMES, SpeechWindow, speech_windows
from voxmesh.media.vad import silero
from voxmesh.stages.encoder.worker import FILE, EncoderModel, Piece, samples_schema
from voxmesh.transcripts.segments import Token, words_of
from voxmesh.v1.types_pb2 import HeardToken, Hearing, Options, Segment

# For a window in which the detector is not sure of a voice.
DOUBTFUL_NO_SPEECH_PROB = 0.3
DOUBTFUL_LOGPROB = -0.3  # in its place, for a recogniser that has no such probability
INVENTED_LOGPROB = -1.3


class Transcript(NamedTuple):
    text: str  # the texts of a clip's windows are joined as they are, so start with a space between words
    language: str
    tokens: Sequence[Token] = ()  # from a recogniser that declares `gives_tokens`
    temperature: float = 0
    no_speech_prob: float | None = None


@dataclass
class Clip:
    """What the windows of one clip share. A recogniser that detects the language sets it here, once."""

    language: str = ""
    hearing: Hearing = field(default_factory=Hearing)
    seed: int = 0


class Window(NamedTuple):
    clip: Clip
    speech: SpeechWindow
    state: Any  # the recogniser's


class WindowedListener(EncoderModel):
    """A recogniser writes `transcribe`, and `preprocess` if it takes features. Windows are batched across requests."""

    def __init__(
        self, name: str, sample_rate: int, window_seconds: float, languages: Collection[str], max_batch_windows: int
    ) -> None:
        self.name = name
        self.sample_rate = sample_rate
        self.max_batch_cost = max_batch_windows
        self.inputs = {"audio": FILE, "audio_samples": samples_schema(sample_rate)}
        self.outputs = {"transcript": NO_TENSORS}
        self.limits = {"window_seconds": int(window_seconds), "batch_windows": max_batch_windows}
        self._window_seconds = window_seconds
        self.languages = sorted(languages)

    def preprocess(self, samples: np.ndarray, language: str) -> Any:
        """What `transcribe` gets for one window, of at least one sample. Called on a helper thread."""
        return samples

    def open_window(self, samples: np.ndarray, clip: Clip) -> Any:
        """In place of `preprocess`, for a recogniser that takes more options than the language."""
        return self.preprocess(samples, clip.language)

    @abstractmethod
    def transcribe(self, windows: Sequence[Any]) -> Sequence[Transcript | None]:
        """One transcript for each window, given most urgent first.

        A step should be short. Give None for a window that is not finished, and it comes again in a later step.
        """

    def warm_up(self) -> None:
        silero()
        window = self.open_window(np.zeros(1, np.float32), Clip())
        while self.transcribe([window])[0] is None:
            pass

    def check(self, options: Options) -> None:
        if options.language and options.language not in self.languages:
            raise InvalidInput(f"language: {self.name} does not know {options.language!r}")
        check_hearing_fits(options.hearing, self.name, self.capabilities)

    def prepare(self, item: Chunk, options: Options) -> list[Piece]:
        if item.kind == "audio":
            samples = decode_audio(item.tensors["file"].tobytes(), self.sample_rate)
        else:
            samples = item.tensors["samples"]
        clip = Clip(options.language, options.hearing, options.seed if options.hearing.temperature else 0)
        windows = speech_windows([samples], self.sample_rate, self._window_seconds, options.hearing.skip_vad)
        return [Piece(Window(clip, speech, self.open_window(speech.samples, clip)), cost=1) for speech in windows]

    def encode(self, pieces: Sequence[Window]) -> Sequence[Chunk | None]:
        transcripts = self.transcribe([window.state for window in pieces])
        return [
            None if transcript is None else _to_chunk(window, transcript)
            for window, transcript in zip(pieces, transcripts, strict=True)
        ]

    def assemble(self, kind: str, results: Sequence[Chunk]) -> Chunk:
        heard = [result for result in results if result.text.strip()]
        return Chunk(
            "transcript",
            "".join(result.text for result in heard).strip(),
            language=heard[0].language if heard else "",
            segments=[segment for result in heard for segment in result.segments],
        )


def _is_invented(speech: SpeechWindow, transcript: Transcript) -> bool:
    """A bark or a cello can get past the detector, and past the recogniser, but seldom convinces both."""
    if not (speech.is_doubtful and transcript.tokens):
        return False
    avg_logprob = fmean(token.logprob for token in transcript.tokens)
    if transcript.no_speech_prob is None:
        has_doubts = avg_logprob < DOUBTFUL_LOGPROB
    else:
        has_doubts = transcript.no_speech_prob > DOUBTFUL_NO_SPEECH_PROB
    return has_doubts and (speech.num_sure_frames < MIN_SPEECH_FRAMES or avg_logprob < INVENTED_LOGPROB)


def _to_chunk(window: Window, transcript: Transcript) -> Chunk:
    if _is_invented(window.speech, transcript):
        return Chunk("transcript")
    hearing = window.clip.hearing
    chunk = Chunk("transcript", transcript.text, language=transcript.language)
    if hearing.timestamps or hearing.logprobs:
        segment = Segment(
            text=transcript.text,
            words=words_of(transcript.tokens) if hearing.timestamps else [],
            tokens=[HeardToken(id=token.id, text=token.text, logprob=token.logprob) for token in transcript.tokens],
            temperature=transcript.temperature,
            no_speech_prob=transcript.no_speech_prob or 0,
        )
        window.speech.place(segment)
        chunk.segments = [segment]
    return chunk
