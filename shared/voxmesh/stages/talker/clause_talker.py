"""The talker of every voice that speaks a clause at a time: streamed text in, frames out."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cachetools import LRUCache

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import MAX_SPEECH_CHARACTERS, check_size
from voxmesh.core.sampling import seed_of
from voxmesh.core.schema import NO_TENSORS, Edge
from voxmesh.core.voices import resolve_voice
from voxmesh.errors import InvalidInput
from voxmesh.reading.clauses import ClauseCutter, Pace
from voxmesh.reading.lexicon import Lexicon
from voxmesh.reading.scripts import can_read, script_runs
from voxmesh.reading.spoken import Reader
from voxmesh.runtime.resumable import Parts, Resumable, run_to_end
from voxmesh.runtime.worker import Job, Worker
from voxmesh.stages.talker.clause_voice import Clause, Piece, Voice, played_frames
from voxmesh.stages.talker.word_times import Span, time_words
from voxmesh.stages.vocoder.span_vocoder import LATENTS_EDGE
from voxmesh.v1.types_pb2 import Capabilities, Finish, Options, Trail, Utterance

MAX_WAITING_CLAUSES = 2
STEP_SECONDS = 0.04
CUT_CHARACTERS = 500  # of one request's text at a time, since the event loop does it
CACHED_WORDS = 8192


class Spoken(NamedTuple):
    pieces: list[Piece]
    words: list[Utterance]


ClauseInput = Resumable[Spoken] | None  # None is a step that only cuts more of the text


@dataclass
class Speech:
    voice_name: str
    seed: int
    frames_left: int | None
    speed: float
    cutter: ClauseCutter
    wants_word_times: bool = False
    voices: dict[str, Voice | None] = field(default_factory=dict)  # by script, where "" is Latin; None reads nothing
    is_loading: bool = False
    clauses: deque[str] = field(default_factory=deque)
    last_clause: str = ""
    uncut: str = ""
    num_spoken_clauses: int = 0
    speaking: ClauseInput = None  # the first of `clauses`, once it is begun

    def advance(self, frames: int) -> None:
        self.speaking = None
        self.last_clause = self.clauses.popleft()
        self.num_spoken_clauses += 1
        if self.frames_left is not None:
            self.frames_left -= frames


class ClauseTalker(Worker[Speech, ClauseInput]):
    """A step is one clause, or STEP_SECONDS of it. A padded batch saves almost nothing, and delays the most urgent."""

    inputs = Edge(text=NO_TENSORS)
    outputs = LATENTS_EDGE
    makes_speech = True
    pace = Pace()

    def __init__(
        self, name: str, voices: Mapping[str, Voice], takes_speed: bool, lexicon: Lexicon | None = None
    ) -> None:
        self._loaded = voices
        self._lexicon = lexicon
        self._phoneme_counts: LRUCache[tuple[str, str], int] = LRUCache(CACHED_WORDS)
        self.model_name = name
        self.voices = list(voices)
        self.voice_languages = {name: voice.language for name, voice in voices.items()}
        self.capabilities = Capabilities(replayable=True, takes_speed=takes_speed)

    def load_voice(self, name: str) -> Voice:
        """For a talker that lists more `voices` than it was given. Called on a helper thread."""
        return self._loaded[name]

    def warm_up(self) -> None:
        for voice in {voice.language: voice for voice in self._loaded.values()}.values():
            [text] = Reader(voice.language).read("\nHello, 1.")  # which compiles the rules
            run_to_end(voice.pieces(str(text), Clause(voice, "", seed=0, index=0)))

    def open(self, options: Options) -> Speech:
        if unused := [option.name for option, _ in options.talker.ListFields()]:
            raise InvalidInput(f"talker.{unused[0]} does not apply to {self.model_name} voices, which sample no tokens")
        blends = self.capabilities.blends_voices
        name = resolve_voice(options.voice, self.voices, self.voice_languages, self.refused_voices, blends)
        frames_left = options.max_frames or None
        cutter = ClauseCutter(self.pace)
        return Speech(name, seed_of(options), frames_left, options.speed or 1.0, cutter, options.word_times)

    def has_room(self, job: Job[Speech]) -> bool:
        return not job.state.uncut and len(job.state.clauses) < MAX_WAITING_CLAUSES

    def accept(self, job: Job[Speech], chunk: Chunk) -> None:
        check_size("the text", len(chunk.text), MAX_SPEECH_CHARACTERS, "characters")
        job.state.uncut = chunk.text
        self._cut(job)

    def end_input(self, job: Job[Speech]) -> None:
        self._cut(job)

    def _cut(self, job: Job[Speech]) -> None:
        speech = job.state
        if len(speech.clauses) < MAX_WAITING_CLAUSES:
            speech.clauses += speech.cutter.push(speech.uncut[:CUT_CHARACTERS])
            speech.uncut = speech.uncut[CUT_CHARACTERS:]
        if job.input_ended and not speech.uncut:
            speech.clauses += speech.cutter.flush()
        self._load_voices(job)
        delivered = job.replay.utterances  # by an earlier attempt
        while speech.clauses and (voice := speech.voices.get("")) and speech.num_spoken_clauses < len(delivered):
            speech.advance(delivered[speech.num_spoken_clauses].samples // voice.frame_samples)
        self._finish_if_done(job)

    def _load_voices(self, job: Job[Speech]) -> None:
        """The request's own, and then one for each other script in its waiting clauses."""
        speech = job.state
        scripts = (script for clause in speech.clauses if not clause.isascii() for script, _ in script_runs(clause))
        for script in ("", *scripts):
            if speech.is_loading:
                return
            if script in speech.voices:
                continue
            name = self._reader_of(script, speech)
            if name is None or name in self._loaded:
                speech.voices[script] = self._loaded.get(name or "")
            else:
                self._load_aside(job, script, name)

    def _load_aside(self, job: Job[Speech], script: str, name: str) -> None:
        def take(voice: Voice) -> None:
            job.state.voices[script] = voice
            job.state.is_loading = False
            self._cut(job)

        job.state.is_loading = True
        job.defer(lambda: self.load_voice(name), take)

    def _reader_of(self, script: str, speech: Speech) -> str | None:
        """A reply has one sample rate, so only a voice with the same can take over."""
        own = speech.voices.get("")
        if own is None or can_read(own.language, script):
            return speech.voice_name
        for name in self.voices:
            other = self._loaded.get(name, own)
            fits = (other.sample_rate, other.frame_samples) == (own.sample_rate, own.frame_samples)
            if fits and can_read(self.voice_languages[name], script):
                return name
        return None

    def has_work(self, job: Job[Speech]) -> bool:
        return bool(job.state.clauses or job.state.uncut) and not job.state.is_loading

    def choose(self, jobs: Sequence[Job[Speech]]) -> list[tuple[Job[Speech], ClauseInput]]:
        speech = jobs[0].state
        if speech.clauses and speech.speaking is None:
            speech.speaking = Resumable(self._speak(speech, speech.clauses[0]))
        return [(jobs[0], speech.speaking)]

    def _speak(self, speech: Speech, written: str) -> Parts[Spoken]:
        own = speech.voices[""]
        assert own is not None
        pieces: list[Piece] = []
        phonemes: list[Span] = []
        reader = Reader(own.language, own.takes_phonemes, self._lexicon)
        for item in reader.read(written, speech.last_clause, speech.speed):
            if not isinstance(item, str):
                pause_frames = round(item * own.sample_rate / own.frame_samples)
                pieces.append(Piece(replace(own.silence(), pause_frames=pause_frames), 0))
                continue
            for script, text in script_runs(item):
                if voice := speech.voices.get(script):
                    clause = Clause(voice, written, speech.seed, speech.num_spoken_clauses, speech.speed)
                    offset = played_frames(pieces)
                    for piece in (yield from voice.pieces(text, clause)):
                        piece.chunk.voice = "" if voice is own else self._reader_of(script, speech) or ""
                        pieces.append(piece)
                    phonemes += [(offset + start, offset + end) for start, end in clause.phonemes]
        if not (speech.wants_word_times and phonemes):
            return Spoken(pieces, [])
        words = written.split()
        counts = [self._count_phonemes(speech, reader, word) for word in words]
        return Spoken(pieces, time_words(words, counts, phonemes, own.frame_samples))

    def _count_phonemes(self, speech: Speech, reader: Reader, word: str) -> int:
        """Of the word as it is read alone."""
        key = reader.language, word
        if key not in self._phoneme_counts:
            runs = (run for item in reader.read(word) if isinstance(item, str) for run in script_runs(item))
            counts = (voice.count_phonemes(text) for script, text in runs if (voice := speech.voices.get(script)))
            self._phoneme_counts[key] = sum(counts)
        return self._phoneme_counts[key]

    def run(self, rows: Sequence[ClauseInput]) -> list[None]:
        for row in filter(None, rows):
            row.advance(STEP_SECONDS)
        return [None] * len(rows)

    def record(self, job: Job[Speech], row: ClauseInput, result: None) -> None:
        if row and row.done:
            self._send(job, row.result)
        self._cut(job)

    def _send(self, job: Job[Speech], spoken: Spoken) -> None:
        speech = job.state
        voice = speech.voices[""]
        assert voice is not None
        chunks = []
        frames = 0
        for piece in spoken.pieces:
            room = math.inf if speech.frames_left is None else speech.frames_left - frames
            length = int(min(room, piece.frames + piece.chunk.pause_frames))
            if length >= piece.frames and length:
                chunks.append(replace(piece.chunk, pause_frames=length - piece.frames))
            elif length:
                chunks.append(voice.shortened(piece, length))
            frames += length
        samples = frames * voice.frame_samples
        characters = len("".join(speech.clauses[0].split()))
        job.record_for_replay(Trail(utterances=[Utterance(characters=characters, samples=samples, parts=spoken.words)]))
        speech.advance(frames)
        if samples:
            job.extend_deadline(samples / voice.sample_rate)
        for chunk in chunks:
            job.emit(chunk)

    def _finish_if_done(self, job: Job[Speech]) -> None:
        if job.state.frames_left == 0:
            job.finish(Finish(reason="length"))
        elif job.input_ended and not (job.state.clauses or job.state.uncut):
            job.finish(Finish(reason="stop"))
