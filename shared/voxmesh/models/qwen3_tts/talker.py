"""Qwen3-TTS's talker: a codec talker that speaks a text segment by segment, each after the same voice's prompt."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import MAX_SPEECH_CHARACTERS, check_size
from voxmesh.core.sampling import SamplingParams, seed_of
from voxmesh.core.schema import NO_TENSORS, Dim, Edge, Field, Schema
from voxmesh.core.settings import Settings
from voxmesh.errors import InvalidInput, Reason
from voxmesh.kernels import Kernels
from voxmesh.models.qwen3_tts.codec import codes_edge
from voxmesh.models.qwen3_tts.prompt import PromptBuilder, Reference, Voice, prefix_cache_keys
from voxmesh.models.qwen3_tts.segments import SegmentCutter
from voxmesh.models.qwen3_tts.source import Source
from voxmesh.models.qwen3_tts.voice_encoder import VoiceEncoder
from voxmesh.reading.lexicon import load_lexicon
from voxmesh.reading.spoken import TextNormalizer
from voxmesh.runtime.worker import Job
from voxmesh.scheduling.memory import CacheBudget
from voxmesh.stages.talker.codec_model import NO_TOKEN, CodecModel, CodecTalkerConfig, TalkerInput, load_projection
from voxmesh.stages.talker.codec_talker import CodecRequest, CodecTalker, frame_budget
from voxmesh.stages.vocoder.codec_vocoder import SAMPLE_RATE, codes_schema, frame_samples
from voxmesh.v1.types_pb2 import Finish, Options, Trail
from voxmesh.weights.tensors import Take, under

MIN_FRAMES = 2
MAX_SAMPLE_SECONDS = 30
MIN_SAMPLE_SECONDS = 0.1  # The speaker encoder's padding needs this much.
MAX_BUFFERED_CHARACTERS = 2000


@dataclass
class Speech:
    """What a request's segments share."""

    voice: Voice
    params: SamplingParams
    cutter: SegmentCutter
    has_text_in_prompt: bool  # Otherwise each frame reads one token.
    frames_left: int | None
    replayed_segments: list[np.ndarray] | None = (
        None  # An earlier attempt made these codes. The last may be unfinished.
    )
    num_finished_segments: int = 0
    finish_reason: str = "stop"
    is_voice_sample: bool = False  # The request asks for a recording's encoding, and has no text.


@dataclass(kw_only=True)
class SegmentRequest(CodecRequest):
    """A job's state while it speaks one segment. The next segment replaces it, and keeps its slot."""

    speech: Speech
    num_read_characters: int = 0


def load_model(source: Source, take: Take, kernels: Kernels, settings: Settings, budget: CacheBudget) -> CodecModel:
    talker = source.talker
    take = under(take, "talker.")
    width = talker.text_hidden_size
    text_embeddings = take("model.text_embedding.weight", talker.text_vocab_size, width).to(kernels.device, copy=True)
    project_text = load_projection(under(take, "text_projection."), kernels, width, width, talker.hidden_size)

    def embed_text(tokens: Tensor) -> Tensor:
        return project_text(text_embeddings[tokens].to(kernels.dtype))

    config = CodecTalkerConfig(
        decoder=talker,
        predictor=source.predictor,
        predictor_sampling=source.default_sampling()[1],
        codebook_size=source.codec_decoder.codebook_size,
        eos_code=talker.codec_eos_token_id,
        frame_seconds=frame_samples(source.codec_decoder) / SAMPLE_RATE,
        text_pad_token=source.config.tts_pad_token_id,
        min_frames=MIN_FRAMES,
        reads_all_text=True,
    )
    text_padding = embed_text(torch.tensor([config.text_pad_token], device=kernels.device))
    return CodecModel(config, take, kernels, settings, embed_text, lambda speaker: speaker + text_padding, budget)


class TtsTalker(CodecTalker[SegmentRequest]):
    """For a replay, it records each segment's codes, a frame that holds the end code, and the segment's utterance."""

    def __init__(self, source: Source, model: CodecModel, encoder: VoiceEncoder | None, settings: Settings) -> None:
        super().__init__(model, source.load_tokenizer(), settings)
        self._kind = source.kind
        self._voice_encoder = encoder
        self._sampling = source.default_sampling()[0]
        self._lexicon = load_lexicon(settings.lexicon)
        self._text_eos_token = source.config.tts_eos_token_id
        self._frame_samples = frame_samples(source.codec_decoder)
        max_samples = MAX_SAMPLE_SECONDS * SAMPLE_RATE
        self._prompts = PromptBuilder(source, self._tokenize, -(-max_samples // self._frame_samples) if encoder else 0)
        self.model_name = source.checkpoint.name
        self.voices = self._prompts.voices
        self.languages = sorted(self._prompts.languages)
        self.capabilities.takes_instructions = self._prompts.takes_instructions
        self.capabilities.clones_voices = source.kind == "base"
        self.capabilities.designs_voices = source.kind == "voice_design"
        self.inputs = Edge(text=NO_TENSORS)
        self.outputs = Edge(**codes_edge(source.codec_decoder))
        if encoder:
            self.limits = {"max_voice_sample_seconds": MAX_SAMPLE_SECONDS}
            samples = Dim("samples", dynamic=True, min=round(MIN_SAMPLE_SECONDS * SAMPLE_RATE), max=max_samples)
            self.inputs.kinds["voice_sample"] = Schema(samples=Field("float32", samples))
            embedding = Field("float32", Dim("width", min=0))
            codes = codes_schema(source.codec_decoder).fields
            self.outputs.kinds["encoded_voice"] = Schema(speaker_embedding=embedding, **codes)

    def open(self, options: Options) -> SegmentRequest:
        voice = self._prompts.voice(options)
        normalizer = TextNormalizer(
            options.speech_language or "und", False, self._lexicon, options.text_format != "plain"
        )
        # A reference's frames read text too, so a segment cannot start until most of its text is known.
        starts_short = len(voice.reference.codes) > 0 and not options.is_whole_text
        speech = Speech(
            voice,
            self._sampling.with_overrides(options.talker, seed_of(options)),
            SegmentCutter(normalizer, starts_short),
            has_text_in_prompt=options.is_whole_text and self._kind != "base",
            frames_left=options.max_frames or None,
        )
        return self._new_segment(speech, self._take_slot(options))

    def _new_segment(self, speech: Speech, slot: int) -> SegmentRequest:
        params = replace(speech.params, seed=speech.params.seed ^ speech.num_finished_segments << 48)
        text_tokens = list(speech.voice.reference.text_tokens)
        return SegmentRequest(params, slot, self._model.num_codebooks, text_tokens, speech=speech)

    def has_room(self, job: Job[SegmentRequest]) -> bool:
        return len(job.state.speech.cutter.uncut_text) < MAX_BUFFERED_CHARACTERS

    def accept(self, job: Job[SegmentRequest], chunk: Chunk) -> None:
        speech = job.state.speech
        has_input = speech.is_voice_sample or speech.replayed_segments is not None
        if speech.is_voice_sample or (chunk.kind == "voice_sample" and has_input):
            raise InvalidInput("a chunk of kind voice_sample must be the only one")
        if chunk.kind == "voice_sample":
            return self._encode_voice(job, chunk.tensors["samples"])
        check_size("the text", len(chunk.text), MAX_SPEECH_CHARACTERS, "characters")
        speech.cutter.uncut_text += chunk.text
        self._advance(job)

    def end_input(self, job: Job[SegmentRequest]) -> None:
        if not job.state.speech.is_voice_sample:
            self._advance(job)

    def _encode_voice(self, job: Job[SegmentRequest], samples: np.ndarray) -> None:
        def reply(tensors: dict[str, np.ndarray]) -> None:
            job.emit(Chunk("encoded_voice", tensors=tensors))
            job.finish(Finish(reason="stop"))

        assert self._voice_encoder, "the input schema has voice samples only if there is an encoder"
        job.state.speech.is_voice_sample = True
        job.defer(partial(self._voice_encoder, samples), reply, is_long=True)

    def _advance(self, job: Job[SegmentRequest]) -> None:
        """Do one piece of the work before the current segment's frames, and come back if there is more."""
        request = job.state
        speech = request.speech
        cutter = speech.cutter
        if speech.replayed_segments is None:
            speech.replayed_segments = self._split_replay(job.replay)
        if not cutter.has_ended and not cutter.segments[0].is_complete:
            cutter.cut_more(job.input_ended)
        if not cutter.segments:
            return job.finish(Finish(reason=speech.finish_reason))
        if request.has_all_text:
            return
        if cutter.uncut_text and not cutter.segments[0].is_complete:
            job.call_soon(partial(self._advance, job))
        self._read_text(request)
        replayed, *later_segments = speech.replayed_segments[speech.num_finished_segments :] or [np.zeros(0, int)]
        has_text = len(request.text_tokens) > len(speech.voice.reference.text_tokens) + request.has_all_text
        if later_segments or not has_text:  # There is nothing to compute.
            if request.has_all_text:
                self._repeat_segment(job, replayed)
        elif not len(request.prompt):
            fills_prompt = len(request.text_tokens) > len(speech.voice.reference.codes)
            if request.has_all_text or (fills_prompt and not speech.has_text_in_prompt):
                self._start_segment(job, replayed)
        elif request.has_all_text:
            self._limit_segment(job)

    def _split_replay(self, replay: Trail) -> list[np.ndarray]:
        """Return the codes of each segment that an earlier attempt began. A client may have brought them."""
        width = self._model.num_codebooks
        codes = np.array(replay.codes, np.int64)
        ends = width * np.flatnonzero(codes[::width] == self._config.eos_code)
        segments = [codes[start:end] for start, end in zip([0, *(ends + width)], [*ends, len(codes)], strict=True)]
        is_valid = all(((segment >= 0) & (segment < self._config.codebook_size)).all() for segment in segments)
        if len(codes) % width or not is_valid or len(ends) < len(replay.utterances):
            raise InvalidInput("resume: its codes are not this model's")
        return segments

    def _read_text(self, request: SegmentRequest) -> None:
        segment = request.speech.cutter.segments[0]
        self._add_text(request, segment.text[request.num_read_characters :])
        request.num_read_characters = len(segment.text)
        if segment.is_complete:
            request.text_tokens += [*self._tokenize(request.untokenized_text.rstrip()), self._text_eos_token]
            request.has_all_text = True

    def _start_segment(self, job: Job[SegmentRequest], replayed_codes: np.ndarray) -> None:
        request = job.state
        voice = request.speech.voice
        prompt = self._prompts.rows(voice, len(request.text_tokens) if request.speech.has_text_in_prompt else 0)
        if len(prompt) >= (context_tokens := self._model.decoder.context_tokens):
            raise InvalidInput(
                f"the voice and the text take {len(prompt)} tokens, and the talker's context has {context_tokens}",
                reason=Reason.CONTEXT_FULL,
            )
        request.prompt = prompt
        request.text_rows = np.arange(len(voice.header), len(prompt))
        request.media_rows = np.flatnonzero(voice.header[:, 0] == NO_TOKEN)
        request.hidden = voice.speaker_embedding
        request.positions = np.zeros((0, 3), np.float32)
        prompt[request.text_rows, 0] = self._padded_text_tokens(request, 0, len(request.text_rows))
        self._send_reference(job)
        self._replay_frames(job, replayed_codes.tolist())
        request.sequence.cache_salt = job.cache_salt
        request.sequence.tokens += prefix_cache_keys(prompt, voice.speaker_embedding) + [0] * request.num_frames
        self._limit_segment(job)

    def _send_reference(self, job: Job[SegmentRequest]) -> None:
        """Have the vocoder start afresh, from the voice's reference if it has one."""
        speech = job.state.speech
        if speech.num_finished_segments or len(speech.voice.reference.codes):
            job.emit(Chunk("reference", tensors={"codes": speech.voice.reference.codes}, voice=job.cache_salt))

    def _limit_segment(self, job: Job[SegmentRequest]) -> None:
        request = job.state
        num_tokens = len(request.text_tokens) - len(request.speech.voice.reference.text_tokens)
        budget = frame_budget(num_tokens) if request.has_all_text else self._model.decoder.context_tokens
        self._limit_frames(job, request.speech.frames_left or budget)

    def _repeat_segment(self, job: Job[SegmentRequest], codes: np.ndarray) -> None:
        """Finish a segment whose codes are known. If the client already has its audio, the vocoder is not sent them."""
        request = job.state
        if request.speech.num_finished_segments < len(job.replay.utterances):
            request.codes = codes.tolist()
            request.num_sent_frames = request.num_frames
            job.record_for_replay(Trail(codes=request.codes))
        elif len(codes):
            self._send_reference(job)
            self._replay_frames(job, codes.tolist())
        self._finish(job, "stop")

    def record(self, job: Job[SegmentRequest], row: TalkerInput, result: np.ndarray) -> None:
        if row.span.sequence is job.state.sequence:  # A step may have been launched before its segment ended.
            super().record(job, row, result)

    def _finish(self, job: Job[SegmentRequest], reason: str) -> None:
        """End the current segment. One that ran past its frame budget is cut off, and the next is still spoken."""
        request = job.state
        speech = request.speech
        if speech.frames_left is not None:
            speech.frames_left -= request.num_frames
        if not request.has_all_text or (speech.frames_left is not None and speech.frames_left <= 0):
            return super()._finish(job, "length")
        self._send_frames(job)
        self._record_segment_end(job)
        voice = speech.voice
        if request.codes and not (voice.has_speaker or len(voice.reference.codes)):
            codes = np.reshape(request.codes, (-1, request.num_codebooks))
            voice.reference = Reference(request.text_tokens[:-1], codes)
        speech.finish_reason = reason
        speech.num_finished_segments += 1
        self._scheduler.release(request.sequence)
        job.state = self._new_segment(speech, request.slot)
        job.call_soon(partial(self._advance, job))

    def _record_segment_end(self, job: Job[SegmentRequest]) -> None:
        request = job.state
        utterance = request.speech.cutter.segments.popleft().utterance()
        utterance.samples = request.num_frames * self._frame_samples
        is_delivered = request.speech.num_finished_segments < len(job.replay.utterances)
        end_frame = [self._config.eos_code] + [0] * (request.num_codebooks - 1)
        job.record_for_replay(Trail(codes=end_frame, utterances=[] if is_delivered else [utterance]))
        # No audio may follow for the utterance to travel with.
        job.report(Chunk("utterance"))
