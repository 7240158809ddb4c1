"""The talker of every voice that speaks a clause at a time: streamed text in, frames out."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from cachetools import LRUCache

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import MAX_SPEECH_CHARACTERS, check_size
from voxmesh.core.sampling import seed_of
from voxmesh.core.schema import NO_TENSORS, Edge
from voxmesh.core.voices import base_language, resolve_voice
from voxmesh.errors import InvalidInput
from voxmesh.reading.clauses import ClauseCutter, ClauseLengths, UnspokenText
from voxmesh.reading.language_tracker import LanguageTracker, language_identifier
from voxmesh.reading.lexicon import Lexicon
from voxmesh.reading.scripts import LATIN, can_read, is_written_in, main_script, script_runs, stand_in_voice
from voxmesh.reading.spoken import TextNormalizer
from voxmesh.runtime.time_slicing import Sliceable, SlicedWork, run_to_end
from voxmesh.runtime.worker import Job, Worker
from voxmesh.stages.declaration import check_attributes
from voxmesh.stages.talker.clause_voice import Clause, SpeechSegment, TalkerVoice, total_frames
from voxmesh.stages.talker.skipped_text import utterance_in_place_of, utterance_without_scripts, whole_utterance
from voxmesh.stages.talker.word_times import MAY_BE_MARKUP, FrameSpan, time_words, words_also_in, words_in_seconds
from voxmesh.stages.vocoder.span_vocoder import LATENTS_EDGE
from voxmesh.v1.types_pb2 import Capabilities, Finish, Options, Trail, Utterance

MAX_WAITING_CLAUSES = 2
STEP_SECONDS = 0.04
MAX_CUT_CHARACTERS = 500  # Cutting runs on the event loop, so it takes only this much of a request's text at a time.
MAX_CACHED_WORDS = 8192
UNKNOWN_LANGUAGE = "und"


class NamedVoice(NamedTuple):
    name: str
    voice: TalkerVoice


class SynthesizedClause(NamedTuple):
    segments: list[SpeechSegment]
    utterance: Utterance  # It has no `samples` yet.
    words: list[str]  # These are the words of the utterance's `parts`.


ClauseInput = SlicedWork[SynthesizedClause] | None  # A step whose input is None only cuts more of the text.


@dataclass
class ClauseTalkerState:
    voice_name: str
    seed: int
    frames_left: int | None
    speed: float
    cutter: ClauseCutter
    needs_word_times: bool
    markdown: bool = True
    detects_language: bool = False
    previous_text: str = ""
    language_tracker: LanguageTracker | None = None
    voices_by_language: dict[str, NamedVoice] = field(default_factory=dict)  # The tracker chooses among these.
    voices_by_script: dict[str, NamedVoice | None] = field(default_factory=dict)  # A script with None is skipped.
    is_loading_voice: bool = False
    uncut_text: str = ""
    clauses: deque[str] = field(default_factory=deque)
    previous_clause: str = ""
    num_finished_clauses: int = 0
    num_finished_frames: int = 0
    synthesis: ClauseInput = None  # This is the work on `clauses[0]`, once it has started.

    @property
    def voice(self) -> TalkerVoice:
        """The request's voice is the one for Latin letters, which every voice reads."""
        named = self.voices_by_script[LATIN]
        assert named is not None
        return named.voice

    def voice_for(self, script: str) -> NamedVoice | None:
        """The voice of the text's current language reads that language's script."""
        if (tracker := self.language_tracker) and is_written_in(tracker.language, script):
            return self.voices_by_language[tracker.language]
        return self.voices_by_script.get(script)

    def track_language(self) -> None:
        """This is called once for each clause, when it is the next."""
        if self.language_tracker and not isinstance(self.clauses[0], UnspokenText):
            self.language_tracker.push(self.clauses[0])

    def finish_clause(self, frames: int) -> None:
        self.synthesis = None
        self.previous_clause = self.clauses.popleft()
        self.num_finished_clauses += 1
        self.num_finished_frames += frames
        if self.frames_left is not None:
            self.frames_left -= frames


def _text_of(items: Sequence[str | float]) -> str:
    """Join a normalizer's texts, without its pauses."""
    return " ".join(item for item in items if isinstance(item, str))


class ClauseTalker(Worker[ClauseTalkerState, ClauseInput]):
    """A step works on one clause, for at most about STEP_SECONDS.

    Requests take turns, since on a CPU a padded batch saves almost nothing. `BatchingClauseTalker` batches on a GPU.
    """

    inputs = Edge(text=NO_TENSORS)
    outputs = LATENTS_EDGE
    makes_speech = True
    clause_lengths = ClauseLengths()

    def __init__(
        self, name: str, voices: Mapping[str, TalkerVoice], takes_speed: bool, lexicon: Lexicon | None = None
    ) -> None:
        for voice in voices.values():
            check_attributes(voice, TalkerVoice)
        self._loaded_voices = voices
        self._lexicon = lexicon
        self._phoneme_counts: LRUCache[tuple[str, bool, str], int] = LRUCache(MAX_CACHED_WORDS)
        self.model_name = name
        self.voices = list(voices)
        self.voice_languages = {name: voice.language for name, voice in voices.items()}
        self.capabilities = Capabilities(replayable=True, takes_speed=takes_speed)

    @cached_property
    def voice_rates(self) -> Mapping[str, int]:  # type: ignore[override]
        """A voice that is loaded on demand shares the model of the first."""
        first = next(iter(self._loaded_voices.values()))
        return {name: self._loaded_voices.get(name, first).sample_rate for name in self.voices}

    def load_voice(self, name: str) -> TalkerVoice:
        """A talker that lists more `voices` than it has loaded overrides this. It is called on a helper thread."""
        return self._loaded_voices[name]

    def warm_up(self) -> None:
        if len({base_language(voice.language) for voice in self._loaded_voices.values()}) > 1:
            language_identifier()
        one_per_language = {voice.language: voice for voice in self._loaded_voices.values()}
        for language, voice in one_per_language.items():
            [text] = TextNormalizer(language).normalize("\nHello, 1.")  # This compiles the rules' patterns.
            run_to_end(voice.synthesize(str(text), Clause(voice, "", seed=0, index=0)))

    def open(self, options: Options) -> ClauseTalkerState:
        if unused := [option.name for option, _ in options.talker.ListFields()]:
            raise InvalidInput(f"talker.{unused[0]} does not apply to {self.model_name} voices, which sample no tokens")
        blends = self.capabilities.blends_voices
        name = resolve_voice(options.voice, self.voices, self.voice_languages, self.refused_voices, blends)
        markdown = options.text_format != "plain"
        return ClauseTalkerState(
            voice_name=name,
            seed=seed_of(options),
            frames_left=options.max_frames or None,
            speed=options.speed or 1.0,
            cutter=ClauseCutter(self.clause_lengths, markdown),
            needs_word_times=options.word_times,
            markdown=markdown,
            detects_language=options.detect_language,
            previous_text=options.previous_text,
        )

    def has_room(self, job: Job[ClauseTalkerState]) -> bool:
        return not job.state.uncut_text and len(job.state.clauses) < MAX_WAITING_CLAUSES

    def accept(self, job: Job[ClauseTalkerState], chunk: Chunk) -> None:
        check_size("the text", len(chunk.text), MAX_SPEECH_CHARACTERS, "characters")
        job.state.uncut_text = chunk.text
        self._prepare_clauses(job)

    def end_input(self, job: Job[ClauseTalkerState]) -> None:
        self._prepare_clauses(job)

    def _prepare_clauses(self, job: Job[ClauseTalkerState]) -> None:
        """Cut more text, load the voices that it needs, and skip the clauses that an earlier attempt delivered."""
        state = job.state
        if len(state.clauses) < MAX_WAITING_CLAUSES:
            state.clauses += state.cutter.push(state.uncut_text[:MAX_CUT_CHARACTERS])
            state.uncut_text = state.uncut_text[MAX_CUT_CHARACTERS:]
        if job.input_ended and not state.uncut_text:
            state.clauses += state.cutter.flush()
        self._load_voices(job)
        delivered = job.replay.utterances
        while state.clauses and LATIN in state.voices_by_script and state.num_finished_clauses < len(delivered):
            state.track_language()
            state.finish_clause(delivered[state.num_finished_clauses].samples // state.voice.frame_samples)
        self._finish_if_done(job)

    def _load_voices(self, job: Job[ClauseTalkerState]) -> None:
        """Load the request's voice, and then a voice for each other script in its waiting clauses."""
        state = job.state
        scripts = (script for clause in state.clauses if not clause.isascii() for script, _ in script_runs(clause))
        for script in (LATIN, *scripts):
            if state.is_loading_voice:
                return
            if script in state.voices_by_script:
                continue
            name = self._voice_name_for(script, state)
            if name is None:
                state.voices_by_script[script] = None
            elif name in self._loaded_voices:
                self._add_voice(state, script, NamedVoice(name, self._loaded_voices[name]))
            else:
                self._load_in_background(job, script, name)

    def _load_in_background(self, job: Job[ClauseTalkerState], script: str, name: str) -> None:
        def on_loaded(voice: TalkerVoice) -> None:
            self._add_voice(job.state, script, NamedVoice(name, voice))
            job.state.is_loading_voice = False
            self._prepare_clauses(job)

        job.state.is_loading_voice = True
        job.defer(lambda: self.load_voice(name), on_loaded)

    def _add_voice(self, state: ClauseTalkerState, script: str, named: NamedVoice) -> None:
        state.voices_by_script[script] = named
        if script != LATIN or not state.detects_language:
            return
        language = base_language(named.voice.language)
        state.voices_by_language = {language: named}
        for name, voice in self._loaded_voices.items():
            if voice.sample_rate == named.voice.sample_rate and voice.frame_samples == named.voice.frame_samples:
                state.voices_by_language.setdefault(base_language(voice.language), NamedVoice(name, voice))
        if len(state.voices_by_language) > 1:
            state.language_tracker = LanguageTracker(language, state.voices_by_language, state.previous_text)

    def _voice_name_for(self, script: str, state: ClauseTalkerState) -> str | None:
        if script == LATIN or can_read(state.voice.language, script):
            return state.voice_name
        voice = state.voice
        name = stand_in_voice(script, voice.sample_rate, self.voices, self.voice_languages, self.voice_rates)
        return name if name and self._loaded_voices.get(name, voice).frame_samples == voice.frame_samples else None

    def has_work(self, job: Job[ClauseTalkerState]) -> bool:
        return bool(job.state.clauses or job.state.uncut_text) and not job.state.is_loading_voice

    def choose(self, jobs: Sequence[Job[ClauseTalkerState]]) -> list[tuple[Job[ClauseTalkerState], ClauseInput]]:
        state = jobs[0].state
        if state.clauses and state.synthesis is None:
            state.synthesis = SlicedWork(self._synthesize(state, state.clauses[0]))
        return [(jobs[0], state.synthesis)]

    def _synthesize(self, state: ClauseTalkerState, clause_text: str) -> Sliceable[SynthesizedClause]:
        state.track_language()
        main_voice = state.voice
        segments: list[SpeechSegment] = []
        phonemes: list[FrameSpan] = []
        skipped_scripts = set()
        normalizer = self._normalizer_for(state, clause_text)
        items = normalizer.normalize(clause_text, state.previous_clause, state.speed)
        for text_or_pause in items:
            if not isinstance(text_or_pause, str):
                pause_frames = round(text_or_pause * main_voice.sample_rate / main_voice.frame_samples)
                segments.append(SpeechSegment(replace(main_voice.empty_chunk(), pause_frames=pause_frames), 0))
                continue
            for script, text in script_runs(text_or_pause):
                offset = total_frames(segments)
                if named := state.voice_for(script):
                    clause = Clause(named.voice, clause_text, state.seed, state.num_finished_clauses, state.speed)
                    for segment in (yield from named.voice.synthesize(text, clause)):
                        segment.chunk.voice = "" if named.name == state.voice_name else named.name
                        segments.append(segment)
                    phonemes += [(offset + start, offset + end) for start, end in clause.phonemes]
                if total_frames(segments) == offset and any(map(str.isalpha, text)):
                    skipped_scripts.add(script)
        reading = _text_of(items)
        if isinstance(clause_text, UnspokenText):
            utterance = utterance_in_place_of(clause_text, reading)
        elif skipped_scripts:
            utterance = utterance_without_scripts(clause_text, skipped_scripts)
        else:
            utterance = whole_utterance(clause_text)
        if not (state.needs_word_times and any(segment.num_frames for segment in segments)):
            return SynthesizedClause(segments, utterance, [])
        words = (utterance.transcript if utterance.HasField("skipped") else clause_text).split()
        if phonemes:
            counts = [self._count_phonemes(state, normalizer, word, reading) for word in words]
        else:  # The voice gives no durations, so the words share the clause by their letters.
            counts = [sum(map(str.isalnum, word)) for word in words]
            phonemes = [(frame, frame + 1) for frame in range(total_frames(segments))]
        utterance.parts.extend(time_words(words, counts, phonemes, main_voice.frame_samples))
        return SynthesizedClause(segments, utterance, words)

    def _normalizer_for(self, state: ClauseTalkerState, clause_text: str) -> TextNormalizer:
        """Numbers are spelled out for the voice that reads most of the clause, and are skipped with it if none does."""
        named = state.voice_for(LATIN if isinstance(clause_text, UnspokenText) else main_script(clause_text))
        if named is None:
            return TextNormalizer(UNKNOWN_LANGUAGE, state.voice.takes_phonemes, self._lexicon, state.markdown)
        voice = named.voice
        spells_numbers = not voice.takes_phonemes
        return TextNormalizer(voice.language, voice.takes_phonemes, self._lexicon, state.markdown, spells_numbers)

    def _count_phonemes(self, state: ClauseTalkerState, normalizer: TextNormalizer, word: str, reading: str) -> int:
        """Count the phonemes that the word has when it is read alone. `reading` is that of its whole clause."""

        def count(text: str) -> int:
            runs = ((state.voice_for(script), run) for script, run in script_runs(text))
            return sum(named.voice.count_phonemes(run) for named, run in runs if named)

        if MAY_BE_MARKUP.search(word):  # A mark that is read when it stands alone may be silent in its clause.
            return count(words_also_in(_text_of(normalizer.normalize(word)), reading))
        key = normalizer.language, normalizer.markdown, word
        if key not in self._phoneme_counts:
            self._phoneme_counts[key] = count(_text_of(normalizer.normalize(word)))
        return self._phoneme_counts[key]

    def run(self, rows: Sequence[ClauseInput]) -> list[None]:
        for row in filter(None, rows):
            row.advance(STEP_SECONDS)
        return [None] * len(rows)

    def record(self, job: Job[ClauseTalkerState], row: ClauseInput, result: None) -> None:
        if row and row.done:
            self._emit_clause(job, row.result)
        self._prepare_clauses(job)

    def _emit_clause(self, job: Job[ClauseTalkerState], clause: SynthesizedClause) -> None:
        state = job.state
        voice = state.voice
        chunks = []
        clause_frames = 0
        for segment in clause.segments:
            frames = segment.num_frames + segment.chunk.pause_frames
            if state.frames_left is not None:
                frames = min(frames, state.frames_left - clause_frames)
            if not frames:
                continue
            if frames < segment.num_frames:
                chunks.append(voice.truncate(segment, frames))
            else:
                chunks.append(replace(segment.chunk, pause_frames=frames - segment.num_frames))
            clause_frames += frames
        utterance = clause.utterance
        utterance.samples = samples = clause_frames * voice.frame_samples
        if clause.words:
            start_samples = state.num_finished_frames * voice.frame_samples
            utterance.word_times.CopyFrom(words_in_seconds(clause.words, utterance, start_samples, voice.sample_rate))
        job.record_for_replay(Trail(utterances=[utterance]))
        if utterance.HasField("skipped"):  # The clause may have no audio for its utterance to travel with.
            job.report(Chunk("skipped", utterance.skipped.text))
        state.finish_clause(clause_frames)
        if samples:
            job.extend_deadline(samples / voice.sample_rate)
        for chunk in chunks:
            job.emit(chunk)

    def _finish_if_done(self, job: Job[ClauseTalkerState]) -> None:
        if job.state.frames_left == 0:
            job.finish(Finish(reason="length"))
        elif job.input_ended and not (job.state.clauses or job.state.uncut_text):
            job.finish(Finish(reason="stop"))
