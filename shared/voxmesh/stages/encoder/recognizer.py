"""The base class of speech recognisers. It cuts a clip into windows of speech, and joins their transcripts."""

import io
from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import MAX_AUDIO_SECONDS, check_recognizer_supports
from voxmesh.core.schema import NO_TENSORS
from voxmesh.errors import InvalidInput
from voxmesh.media.vad import silero
from voxmesh.stages.encoder.worker import FILE, EncoderModel, EncoderTask, samples_schema
from voxmesh.transcripts.segments import Token, words_of
from voxmesh.transcripts.speech_windows import MIN_SPEECH_FRAMES, FileWindows, SpeechWindow, speech_windows
from voxmesh.v1.types_pb2 import HeardToken, Hearing, Options, Segment

# These thresholds detect hallucinated text in a window where the detector is not confident of a voice.
DOUBTFUL_NO_SPEECH_PROB = 0.3
DOUBTFUL_LOGPROB = -0.3  # used instead for a recogniser that gives no no-speech probability
HALLUCINATED_LOGPROB = -1.3


class Transcript(NamedTuple):
    text: str  # windows' texts are joined as they are, so begin with the space that separates two words
    language: str
    tokens: Sequence[Token] = ()  # set by a recogniser that declares `gives_tokens`
    temperature: float = 0
    no_speech_prob: float | None = None


@dataclass
class Clip:
    """The options common to a clip's windows. A recogniser that detects the language sets it here, once."""

    language: str = ""
    hearing: Hearing = field(default_factory=Hearing)
    seed: int = 0


class ClipWindow(NamedTuple):
    clip: Clip
    speech: SpeechWindow
    state: Any  # what `open_window` returned


class WindowedListener(EncoderModel):
    """A speech recogniser. A subclass writes `transcribe`, and `preprocess` if its network takes features.

    Windows are batched across requests.
    """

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
        """Make `transcribe`'s input from a window of at least one sample. This runs on a helper thread."""
        return samples

    def open_window(self, samples: np.ndarray, clip: Clip) -> Any:
        """A recogniser that needs more options than the language overrides this instead of `preprocess`."""
        return self.preprocess(samples, clip.language)

    @abstractmethod
    def transcribe(self, windows: Sequence[Any]) -> Sequence[Transcript | None]:
        """Return one transcript for each window. The windows come most urgent first.

        A step should be short. Return None for a window that is not finished, and it comes again in a later step.
        """

    def warm_up(self) -> None:
        silero()
        window = self.open_window(np.zeros(1, np.float32), Clip())
        while self.transcribe([window])[0] is None:
            pass

    def check(self, options: Options) -> None:
        if options.language and options.language not in self.languages:
            raise InvalidInput(f"language: {self.name} does not know {options.language!r}")
        check_recognizer_supports(options.hearing, self.name, self.capabilities)

    def prepare(self, item: Chunk, options: Options) -> list[EncoderTask]:
        skip_vad = options.hearing.skip_vad
        if item.kind == "audio":
            file = io.BytesIO(item.tensors["file"].tobytes())
            windows = FileWindows(file, MAX_AUDIO_SECONDS, self.sample_rate, self._window_seconds, skip_vad).windows
        else:
            windows = speech_windows([item.tensors["samples"]], self.sample_rate, self._window_seconds, skip_vad)
        clip = Clip(options.language, options.hearing, options.seed if options.hearing.temperature else 0)
        return [
            EncoderTask(ClipWindow(clip, speech, self.open_window(speech.samples, clip)), cost=1) for speech in windows
        ]

    def encode(self, batch: Sequence[ClipWindow]) -> Sequence[Chunk | None]:
        transcripts = self.transcribe([window.state for window in batch])
        return [
            None if transcript is None else _to_chunk(window, transcript)
            for window, transcript in zip(batch, transcripts, strict=True)
        ]

    def assemble(self, kind: str, results: Sequence[Chunk]) -> Chunk:
        with_text = [result for result in results if result.text.strip()]
        return Chunk(
            "transcript",
            "".join(result.text for result in with_text).strip(),
            language=with_text[0].language if with_text else "",
            segments=[segment for result in with_text for segment in result.segments],
        )


def _is_hallucinated(speech: SpeechWindow, transcript: Transcript) -> bool:
    """A sound such as a bark can pass for speech with the detector or the recogniser, but seldom with both."""
    if not (speech.is_doubtful and transcript.tokens):
        return False
    avg_logprob = fmean(token.logprob for token in transcript.tokens)
    if transcript.no_speech_prob is None:
        is_unsure = avg_logprob < DOUBTFUL_LOGPROB
    else:
        is_unsure = transcript.no_speech_prob > DOUBTFUL_NO_SPEECH_PROB
    return is_unsure and (speech.num_confident_frames < MIN_SPEECH_FRAMES or avg_logprob < HALLUCINATED_LOGPROB)


def _to_chunk(window: ClipWindow, transcript: Transcript) -> Chunk:
    if _is_hallucinated(window.speech, transcript):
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
