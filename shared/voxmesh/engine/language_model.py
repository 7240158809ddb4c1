"""What the thinker asks of any language model: prompts in, logits out."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxmesh.chat.constraint import GrammarVocabulary
from voxmesh.chat.messages import join_transcripts
from voxmesh.chat.template import NO_OPTIONS, Template, make_turn
from voxmesh.core.chunk import Chunk
from voxmesh.core.sampling import SamplingParams
from voxmesh.core.schema import NO_TENSORS, Schema
from voxmesh.engine.drafters import Drafter
from voxmesh.errors import StartupError
from voxmesh.kernels import Kernels
from voxmesh.kernels.transfer import upload
from voxmesh.scheduling.scheduler import Span
from voxmesh.v1.types_pb2 import Message, Options
from voxmesh.weights.checkpoint import Checkpoint

DEFAULT_TOP_K = 50  # This is transformers' default.


@dataclass
class Prompt:
    tokens: list[int]


@dataclass
class DeviceTokens:
    """The tokens that the previous step drew and left on the device, as the input of the spans that await them."""

    drawn: Tensor
    indices: list[int]  # Each span has an index into `drawn`, or -1 if its tokens are known.


class LanguageModel(ABC):
    """By default this is a text model, which gets an audio clip as the encoder's transcript."""

    num_blocks: int  # This is the size of the KV cache.
    num_states = 0  # This counts the slots for the state of the recurrent layers.
    context_tokens: int
    is_paged: bool  # The model's state lives in the scheduler's blocks, which prefix caching and drafts need.
    has_experts = False
    attention_tokens = math.inf  # See `Budget`.
    talker_takes_tokens = False  # The talker takes `talker_context` and then tokens, in place of text.
    seconds_per_spoken_token = 0.0  # Such a talker can make this much audio from each token.

    def __init__(self, checkpoint: Checkpoint, template: Template, config: Any, kernels: Kernels) -> None:
        self.name = checkpoint.name
        self.template = template
        self.kernels = kernels
        self.vocab_size: int = config.vocab_size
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
    def token_vocabulary(self) -> GrammarVocabulary:
        return GrammarVocabulary(self.template, self.vocab_size, self.eos_tokens)

    def prompt(self, messages: Sequence[Message], media: Sequence[Chunk], options: Options = NO_OPTIONS) -> Prompt:
        """Build the prompt, on any thread. `media` holds the encoder's output for each media part."""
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
        """Compute the spans. Return the input of `logits` for each sampling span's last known token and drafts."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Return float32 logits."""

    def draw(self, hidden: Tensor, settings: np.ndarray, keys: np.ndarray) -> Tensor:
        """Draw a token for each of the final states, with no penalty, bias or mask."""
        device = self.kernels.device
        return self.sampler(upload(settings, device))(self.logits(hidden), upload(keys, device))

    def forward(self, spans: Sequence[Span], prompts: Sequence[Prompt], drafter: Drafter | None = None) -> Tensor:
        return self.logits(self.final_states(spans, prompts, drafter))

    def check_output(self, span: Span, prompt: Prompt) -> None:
        """Refuse a model that computes NaN. A quantized head can round NaN away, so its input is checked too."""
        states = self.final_states([span], [prompt])
        largest = torch.stack([states.max().float(), self.logits(states).max()])  # A maximum keeps any NaN.
        if not all(map(math.isfinite, self.kernels.download(largest)().tolist())):
            raise StartupError(f"{self.name} computes NaN or infinity: it is damaged, or it needs a wider --dtype")

    def talker_context(self, prompt: Prompt, blocks: Sequence[int], on_device: bool) -> Callable[[], Chunk] | None:
        """Start gathering what the talker needs before the reply. `blocks` hold the computed prompt."""
        return None
