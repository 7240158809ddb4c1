"""The base class of speech recognisers. It cuts a clip into windows of speech, and joins their transcripts."""

import io
from abc import abstractmethod
from collections.abc import Collection, Generator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import MAX_AUDIO_SECONDS, check_recognizer_supports
from voxmesh.core.schema import NO_TENSORS
from voxmesh.errors import InvalidInput
from voxmesh.media.silero import silero
from voxmesh.stages.encoder.skipped_speech import parts_to_hear_again
from voxmesh.stages.encoder.worker import FILE, EncoderModel, EncoderTask, samples_schema
from voxmesh.transcripts.segments import Token, words_of
from voxmesh.transcripts.speakers import ChannelMerger, join_texts
from voxmesh.transcripts.speech_windows import MIN_SPEECH_FRAMES, FileWindows, SpeechWindow, speech_windows
from voxmesh.v1.types_pb2 import HeardToken, Hearing, Options, Segment

# These thresholds detect hallucinated text in a window where the detector is not confident of a voice.
DOUBTFUL_NO_SPEECH_PROB = 0.3
DOUBTFUL_LOGPROB = -0.3  # used instead for a recogniser that gives no no-speech probability
HALLUCINATED_LOGPROB = -1.3
MAX_SPLIT_DEPTH = 3  # how many times over a window is cut up to recover skipped speech


class Transcript(NamedTuple):
    text: str  # windows' texts are joined as they are, so begin with the space that separates two words
    language: str
    tokens: Sequence[Token] = ()  # set by a recogniser that declares `gives_tokens`
    temperature: float = 0
    no_speech_prob: float | None = None
    later_parts: Sequence["Transcript"] = ()  # the rest of the window, if that was transcribed in parts

    @property
    def parts(self) -> list["Transcript"]:
        return [self._replace(later_parts=()), *self.later_parts]

    def delayed(self, seconds: float) -> list["Transcript"]:
        """Return the parts, with their times counted from `seconds` earlier."""

        def delay(token: Token) -> Token:
            return token._replace(start_seconds=token.start_seconds + seconds, end_seconds=token.end_seconds + seconds)

        return [part._replace(tokens=list(map(delay, part.tokens))) for part in self.parts]

    @staticmethod
    def of_parts(parts: Sequence["Transcript"]) -> "Transcript":
        """Join the neighbours that are in one language, and leave out the parts that have no text."""
        joined = []
        for _, group in groupby([part for part in parts if part.text] or parts, lambda part: part.language):
            run = list(group)
            tokens = [token for part in run for token in part.tokens]
            joined.append(run[0]._replace(text="".join(part.text for part in run), tokens=tokens))
        return joined[0]._replace(later_parts=joined[1:])


@dataclass
class Clip:
    """The options common to a clip's windows."""

    language: str = ""  # empty if it is to be detected
    hearing: Hearing = field(default_factory=Hearing)
    seed: int = 0
    previous_language: str = ""  # a recogniser that detects languages keeps the latest here, as its prior


@dataclass
class ClipWindow:
    clip: Clip
    speech: SpeechWindow
    passes: Generator[Any, Transcript, Transcript]  # yields what `open_window` returns, and is sent its transcript
    state: Any  # what it last yielded

    def advance(self, transcript: Transcript) -> Chunk | None:
        try:
            self.state = self.passes.send(transcript)
        except StopIteration as stop:
            return _to_chunk(self, stop.value)
        return None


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
        if unknown := [code for code in options.hearing.languages if code not in self.languages]:
            raise InvalidInput(f"languages: {self.name} does not know {unknown[0]!r:.40}")
        check_recognizer_supports(options.hearing, self.name, self.capabilities)

    def prepare(self, item: Chunk, options: Options) -> list[EncoderTask]:
        skip_vad = options.hearing.skip_vad
        if item.kind == "audio":
            file = io.BytesIO(item.tensors["file"].tobytes())
            limits = (MAX_AUDIO_SECONDS, self.sample_rate, self._window_seconds)
            windows = list(FileWindows(file, *limits, skip_vad, track=options.hearing.track).windows)
        else:
            windows = list(speech_windows([item.tensors["samples"]], self.sample_rate, self._window_seconds, skip_vad))
        hearing = Hearing()
        if any(window.channel for window in windows):  # the channels are merged by their sentences' times
            hearing.timestamps = "segment"
        hearing.MergeFrom(options.hearing)
        language = options.language or (hearing.languages[0] if len(hearing.languages) == 1 else "")
        clip = Clip(language, hearing, options.seed if hearing.temperature else 0, hearing.previous_language)
        tasks = []
        for speech in windows:
            passes = self._hear_all(speech.samples, clip, 0 if speech.is_doubtful else MAX_SPLIT_DEPTH)
            tasks.append(EncoderTask(ClipWindow(clip, speech, passes, next(passes)), cost=1))
        return tasks

    def _hear_all(self, samples: np.ndarray, clip: Clip, splits_left: int) -> Generator[Any, Transcript, Transcript]:
        """Transcribe the samples, and again in parts if some of their speech got no words."""
        whole = yield self.open_window(samples, clip)
        tokens = [token for part in whole.parts for token in part.tokens]
        lacks_times = whole.text.strip() and not any(token.end_seconds for token in tokens)
        if lacks_times or not splits_left:
            return whole
        rate = self.sample_rate
        parts: list[Transcript] = []
        for start, end in parts_to_hear_again(samples, rate, tokens):
            part_clip = replace(clip, previous_language=_language_at(whole, (start + end) / 2))
            part = yield from self._hear_all(samples[int(start * rate) : int(end * rate)], part_clip, splits_left - 1)
            if not _is_improbable(part):
                parts += part.delayed(start)
        return Transcript.of_parts(parts) if _num_letters(parts) > _num_letters(whole.parts) else whole

    def encode(self, batch: Sequence[ClipWindow]) -> Sequence[Chunk | None]:
        transcripts = self.transcribe([window.state for window in batch])
        return [
            None if transcript is None else window.advance(transcript)
            for window, transcript in zip(batch, transcripts, strict=True)
        ]

    def assemble(self, kind: str, results: Sequence[Chunk]) -> Chunk:
        with_text = [result for result in results if result.text.strip()]
        text = "".join(result.text for result in with_text).strip()
        segments = [segment for result in with_text for segment in result.segments]
        if any(segment.channel for segment in segments):
            merger = ChannelMerger()
            merger.add(segments)
            segments = merger.take()
            text = join_texts(segments)
        return Chunk("transcript", text, language=with_text[0].language if with_text else "", segments=segments)


def _language_at(transcript: Transcript, seconds: float) -> str:
    begun = [part for part in transcript.later_parts if part.tokens and part.tokens[0].start_seconds <= seconds]
    return [transcript, *begun][-1].language


def _num_letters(parts: Sequence[Transcript]) -> int:
    return sum(character.isalnum() for part in parts for character in part.text)


def _is_improbable(transcript: Transcript) -> bool:
    logprobs = [token.logprob for part in transcript.parts for token in part.tokens]
    return bool(logprobs) and fmean(logprobs) < HALLUCINATED_LOGPROB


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
    parts = transcript.parts
    main_language = max(parts, key=lambda part: len(part.text)).language
    chunk = Chunk("transcript", "".join(part.text for part in parts), language=main_language)
    if hearing.timestamps or hearing.logprobs:
        chunk.segments = [_to_segment(window, part) for part in parts]
    return chunk


def _to_segment(window: ClipWindow, part: Transcript) -> Segment:
    segment = Segment(
        text=part.text,
        words=words_of(part.tokens) if window.clip.hearing.timestamps else [],
        tokens=[HeardToken(id=token.id, text=token.text, logprob=token.logprob) for token in part.tokens],
        temperature=part.temperature,
        no_speech_prob=part.no_speech_prob or 0,
        language=part.language,
    )
    window.speech.place(segment)
    return segment
