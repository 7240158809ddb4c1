"""What the thinker asks of any language model: prompts in, logits out."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from voxmesh.chat.constraint import Vocabulary
from voxmesh.chat.messages import join_transcripts
from voxmesh.chat.template import NO_OPTIONS, Template, make_turn
from voxmesh.core.chunk import Chunk
from voxmesh.core.sampling import SamplingParams
from voxmesh.core.schema import NO_TENSORS, Schema
from voxmesh.engine.drafters import Drafter
from voxmesh.kernels import Kernels
from voxmesh.kernels.transfer import upload
from voxmesh.scheduling.scheduler import Span
from voxmesh.v1.types_pb2 import Message, Options
from voxmesh.weights.checkpoint import Checkpoint

DEFAULT_TOP_K = 50  # transformers'


@dataclass
class Prompt:
    tokens: list[int]


@dataclass
class DeviceTokens:
    """The input tokens of the spans that await theirs, which the step before has left on the device."""

    drawn: Tensor
    indices: list[int]  # into `drawn`, for each span; -1 for one that has its tokens


class LanguageModel(ABC):
    """As it stands, a text model, which hears a clip as the encoder's transcript."""

    num_blocks: int  # of the KV cache
    num_states = 0  # slots for the state of its recurrent layers
    context_tokens: int
    paged: bool  # its state lives in the scheduler's blocks, which prefix caching and drafts need
    has_experts = False
    attention_tokens = math.inf  # see `Budget`
    speaks_tokens = False  # the talker takes `context` and then tokens, in place of text
    seconds_per_spoken_token = 0.0  # of the audio that such a talker can make with each

    def __init__(self, checkpoint: Checkpoint, template: Template, config: Any, kernels: Kernels) -> None:
        self.name = checkpoint.name
        self.template = template
        self.kernels = kernels
        self.vocabulary: int = config.vocab_size
        self.sampler = kernels.sampling(config.vocab_size)
        self.inputs: dict[str, Schema] = {"transcript": NO_TENSORS}
        self.outputs: dict[str, Schema] = {}
        self.mtp: Drafter | None = None
        defaults = checkpoint.json("generation_config.json") if checkpoint.has("generation_config.json") else {}
        self.sampling = SamplingParams(
            temperature=defaults.get("temperature", 1.0) if defaults.get("do_sample") else 0.0,
            top_k=DEFAULT_TOP_K if defaults.get("top_k") is None else defaults["top_k"],
            top_p=defaults.get("top_p") or 1.0,
            repetition_penalty=defaults.get("repetition_penalty") or 1.0,
            min_p=defaults.get("min_p") or 0.0,
        )
        eos = defaults.get("eos_token_id", getattr(config, "eos_token_id", None))
        self.eos_tokens = {template.eos_token, *(eos if isinstance(eos, list) else [eos])}

    @cached_property
    def token_vocabulary(self) -> Vocabulary:
        return Vocabulary(self.template, self.vocabulary, self.eos_tokens)

    def prompt(self, messages: Sequence[Message], media: Sequence[Chunk], options: Options = NO_OPTIONS) -> Prompt:
        """`media` holds the encoder's output for each media part. Called on any thread."""
        texts = join_transcripts(messages, [chunk.text for chunk in media])
        turns = [make_turn(message, text) for message, text in zip(messages, texts, strict=True)]
        return Prompt(self.template.encode(turns, options))

    @abstractmethod
    def final_states(
        self,
        spans: Sequence[Span],
        prompts: Sequence[Prompt],
        drafter: Drafter | None = None,
        device_tokens: DeviceTokens | None = None,
    ) -> Tensor:
        """Compute the spans. For each that samples, return what `logits` takes for its last known token and drafts."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """In float32."""

    def draw(self, hidden: Tensor, settings: np.ndarray, keys: np.ndarray) -> Tensor:
        """A token for each of the final states, from its unchanged logits."""
        device = self.kernels.device
        return self.sampler(upload(settings, device))(self.logits(hidden), upload(keys, device))

    def forward(self, spans: Sequence[Span], prompts: Sequence[Prompt], drafter: Drafter | None = None) -> Tensor:
        return self.logits(self.final_states(spans, prompts, drafter))

    def context(self, prompt: Prompt, blocks: Sequence[int]) -> Callable[[], Chunk] | None:
        """Start reading what the talker needs before the reply, given the blocks of the computed prompt."""
        return None
