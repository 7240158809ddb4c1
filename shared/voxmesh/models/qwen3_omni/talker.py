"""Qwen3-Omni's talker: a codec talker whose prompt is the thinker's user turns, then the start of the reply."""

import hashlib
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from voxmesh.core.chunk import Chunk
from voxmesh.core.sampling import SamplingParams, seed_of
from voxmesh.core.schema import NO_TENSORS, Edge
from voxmesh.core.settings import Settings
from voxmesh.core.voices import choose_voice
from voxmesh.errors import InvalidInput, Reason
from voxmesh.kernels import Kernels
from voxmesh.kernels.transfer import DeviceRows
from voxmesh.models.qwen3_omni import edges
from voxmesh.models.qwen3_omni.prompt import build_prompt, talker_context
from voxmesh.models.qwen3_omni.source import Source, frame_seconds
from voxmesh.runtime.worker import Job
from voxmesh.scheduling.blocks import BLOCK_TOKENS
from voxmesh.scheduling.memory import CacheBudget
from voxmesh.stages.talker.codec_model import NO_TOKEN, CodecModel, CodecTalkerConfig, load_projection
from voxmesh.stages.talker.codec_talker import DEFAULT_SAMPLING, CodecRequest, CodecTalker, frame_budget
from voxmesh.stages.vocoder.codec_vocoder import codes_schema
from voxmesh.v1.types_pb2 import Finish, Message, Options, Part
from voxmesh.weights.tensors import Take, under

DEFAULT_SPEAKER = "ethan"
HEADER_TOKENS = 3  # The text starts with <|im_start|>, assistant and a newline.
MAX_BUFFERED_TEXT_TOKENS = 256
PREDICTOR_SAMPLING = SamplingParams(temperature=1, top_k=50, top_p=0.8)  # transformers fixes these.
MAX_INLINE_CONTEXT_BYTES = 2**14  # Hashing a smaller context takes less time than handing it to a helper thread.
# A text that no thinker wrote is spoken as the reply to this conversation.
READ_ALOUD = [Message(role="user", parts=[Part(text="Read this aloud.")])]


def _load_model(config: Any, take: Take, kernels: Kernels, settings: Settings, cache_budget: CacheBudget) -> CodecModel:
    talker = config.talker_config
    thinker = config.thinker_config.text_config
    # transformers builds the talker with experts in every layer and no window, whatever its config says.
    talker.text_config.mlp_only_layers = []
    talker.text_config.decoder_sparse_step = 1
    talker.text_config.sliding_window = None
    text_embeddings = take("thinker.model.embed_tokens.weight", thinker.vocab_size, thinker.hidden_size)
    text_embeddings = text_embeddings.to(kernels.device, copy=True)
    take = under(take, "talker.")
    widths = talker.thinker_hidden_size, talker.text_config.intermediate_size, talker.text_config.hidden_size
    project_text = load_projection(under(take, "text_projection."), kernels, *widths)
    project_hidden = load_projection(under(take, "hidden_projection."), kernels, *widths)

    def embed_text(tokens: Tensor) -> Tensor:
        return project_text(text_embeddings[tokens].to(kernels.dtype))

    codec_config = CodecTalkerConfig(
        decoder=talker.text_config,
        predictor=talker.code_predictor_config,
        predictor_sampling=PREDICTOR_SAMPLING,
        codebook_size=config.code2wav_config.codebook_size,
        eos_code=talker.codec_eos_token_id,
        frame_seconds=frame_seconds(config),
        text_pad_token=config.tts_pad_token_id,
    )
    return CodecModel(codec_config, take, kernels, settings, embed_text, project_hidden, cache_budget)


def _assistant_rows(config: Any, speaker: int) -> np.ndarray:
    """Return the rows that begin the assistant's turn. Those with no text token take the reply's first tokens."""
    talker = config.talker_config
    preamble = [talker.codec_nothink_id, talker.codec_think_bos_id, talker.codec_think_eos_id, speaker]
    texts_and_codes = [
        *[(NO_TOKEN, NO_TOKEN)] * HEADER_TOKENS,
        *((config.tts_pad_token_id, code) for code in preamble),
        (config.tts_bos_token_id, talker.codec_pad_id),
        (NO_TOKEN, talker.codec_bos_id),
    ]
    rows = np.full((len(texts_and_codes), 1 + talker.code_predictor_config.num_code_groups), NO_TOKEN)
    rows[:, :2] = texts_and_codes
    return rows


def _prefix_cache_keys(context: Mapping[str, np.ndarray]) -> list[int]:
    """Return a key for each row. Only whole blocks are reused, so a row's key hashes its whole block."""
    tokens = context["tokens"]
    media_ends = np.cumsum(tokens == NO_TOKEN).tolist()
    hidden = context["hidden"]
    media = hidden.keys if isinstance(hidden, DeviceRows) else hidden
    keys: list[int] = []
    for start in range(0, len(tokens), BLOCK_TOKENS):
        end = min(start + BLOCK_TOKENS, len(tokens))
        block_media = media[media_ends[start - 1] if start else 0 : media_ends[end - 1]]
        data = tokens[start:end].tobytes() + context["positions"][start:end].tobytes() + block_media.tobytes()
        keys += [int.from_bytes(hashlib.blake2b(data, digest_size=7).digest())] * (end - start)
    return keys


class OmniTalker(CodecTalker[CodecRequest]):
    def __init__(
        self, source: Source, take: Take, kernels: Kernels, settings: Settings, cache_budget: CacheBudget
    ) -> None:
        config = source.config
        template = source.template
        super().__init__(_load_model(config, take, kernels, settings, cache_budget), template.encode_text, settings)
        speakers = config.talker_config.speaker_id
        self._assistant_rows = {name: _assistant_rows(config, speaker) for name, speaker in speakers.items()}
        self._text_vocab_size = config.thinker_config.text_config.vocab_size
        self._text_eos_token = config.tts_eos_token_id
        no_media = np.zeros((0, config.thinker_config.text_config.hidden_size), np.float32)
        self._read_aloud_context = talker_context(build_prompt(template, config, READ_ALOUD, []), no_media)
        self.model_name = source.checkpoint.name
        self.voices = sorted(speakers, key=lambda name: name != DEFAULT_SPEAKER)
        self.inputs = Edge(text=NO_TENSORS, **edges.reply(config))
        self.outputs = Edge(codes=codes_schema(config.code2wav_config))

    def open(self, options: Options) -> CodecRequest:
        choose_voice(options.voice, self.voices)
        params = DEFAULT_SAMPLING.with_overrides(options.talker, seed_of(options))
        return CodecRequest(params, self._take_slot(options), self._model.num_codebooks)

    def has_room(self, job: Job[CodecRequest]) -> bool:
        request = job.state
        return len(request.text_tokens) - len(request.text_rows) - request.num_frames < MAX_BUFFERED_TEXT_TOKENS

    def accept(self, job: Job[CodecRequest], chunk: Chunk) -> None:
        is_first = not len(job.state.prompt)
        if chunk.kind == "context":
            if not is_first:
                raise InvalidInput("a chunk of kind context must be the first")
            self._accept_context(job, chunk.tensors)
        elif is_first:
            self._accept_context(job, self._read_aloud_context.tensors)
            job.state.text_tokens += self._read_aloud_context.tokens
        if chunk.kind == "text":
            return self._add_text(job.state, chunk.text)
        tokens = list(chunk.tokens)
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._text_vocab_size:
            raise InvalidInput(f"tokens must be from 0 to {self._text_vocab_size - 1}")
        job.state.text_tokens += tokens

    def end_input(self, job: Job[CodecRequest]) -> None:
        request = job.state
        request.text_tokens += self._tokenize(request.untokenized_text)
        num_tokens = len(request.text_tokens) - HEADER_TOKENS
        if num_tokens <= 0:
            return job.finish(Finish(reason="stop"))
        request.text_tokens.append(self._text_eos_token)
        request.has_all_text = True
        if not job.options.max_frames:
            self._limit_frames(job, frame_budget(num_tokens))

    def _accept_context(self, job: Job[CodecRequest], context: Mapping[str, np.ndarray]) -> None:
        request = job.state
        tokens = context["tokens"]
        request.hidden = context["hidden"]
        request.positions = context["positions"]
        request.media_rows = np.flatnonzero(tokens == NO_TOKEN)
        if len(request.media_rows) != len(request.hidden):
            raise InvalidInput(
                f"field 'hidden', dimension 'media_rows': expected {len(request.media_rows)}, got {len(request.hidden)}"
            )
        assistant_rows = self._assistant_rows[choose_voice(job.options.voice, self.voices)]
        request.prompt = np.full((len(tokens) + len(assistant_rows), assistant_rows.shape[1]), NO_TOKEN)
        request.prompt[: len(tokens), 0] = tokens
        request.prompt[len(tokens) :] = assistant_rows
        request.text_rows = len(tokens) + np.flatnonzero(assistant_rows[:, 0] == NO_TOKEN)
        context_tokens = self._model.decoder.context_tokens
        if len(request.prompt) >= context_tokens:
            raise InvalidInput(
                f"the user turns have {len(tokens)} tokens: too many for the talker's context of {context_tokens}",
                reason=Reason.CONTEXT_FULL,
            )
        request.sequence.cache_salt = job.cache_salt
        self._replay_frames(job, job.replay.codes)

        def make_schedulable(keys: list[int]) -> None:
            # The rows after the user turns get a random key, so that no other request reuses them.
            request.sequence.tokens += keys + [secrets.randbits(63)] * (len(assistant_rows) + request.num_frames)

        host_bytes = sum(tensor.nbytes for tensor in context.values() if isinstance(tensor, np.ndarray))
        if host_bytes > MAX_INLINE_CONTEXT_BYTES:
            job.defer(lambda: _prefix_cache_keys(context), make_schedulable)
        else:
            make_schedulable(_prefix_cache_keys(context))
        self._limit_frames(job, job.options.max_frames or context_tokens)
