"""A chat checkpoint on the engine's decoder: prompts in, logits out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from transformers import AutoConfig

from voxmesh.core.chunk import Chunk
from voxmesh.core.schema import NO_TENSORS, Schema
from voxmesh.engine.drafters import Drafter
from voxmesh.engine.mtp import MtpDrafter
from voxmesh.engine.ranks import Ranks
from voxmesh.errors import StartupError
from voxmesh.kernels import Kernels
from voxmesh.kernels.layout import Layout
from voxmesh.kernels.sampler import SamplingParams
from voxmesh.kernels.transfer import upload
from voxmesh.layers.decoder import Decoder
from voxmesh.scheduling.scheduler import Span
from voxmesh.text.template import ChatTemplate, Template, make_turn
from voxmesh.v1.types_pb2 import Message, Tool
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh.weights.tensors import Take, Weights, under

MODEL_TYPES = ("llama", "qwen2", "qwen3", "qwen3_moe", "mellum")


@dataclass
class Prompt:
    tokens: list[int]


class ChatModel:
    """A text model. It hears a clip as the encoder's transcript."""

    speaks_tokens = False  # the talker takes `context` and then tokens, in place of text

    def __init__(
        self,
        checkpoint: Checkpoint,
        template: Template,
        config: Any,
        take: Take,
        kernels: Kernels,
        cache_tokens: int | None,
        ranks: Ranks | None = None,
    ) -> None:
        self.name, self.kernels, self.vocabulary = checkpoint.name, kernels, config.vocab_size
        self.inputs: dict[str, Schema] = {"transcript": NO_TENSORS}
        self.outputs: dict[str, Schema] = {}
        self.template = template
        self.mtp: Drafter | None = None
        self.has_experts = getattr(config, "num_experts", 0) > 0
        defaults = checkpoint.json("generation_config.json") if checkpoint.has("generation_config.json") else {}
        self.sampling = SamplingParams(
            temperature=defaults.get("temperature", 1.0) if defaults.get("do_sample") else 0.0,
            top_k=defaults.get("top_k") or 0,
            top_p=defaults.get("top_p") or 1.0,
            repetition_penalty=defaults.get("repetition_penalty") or 1.0,
        )
        eos = defaults.get("eos_token_id", getattr(config, "eos_token_id", None))
        self.eos_tokens = {self.template.eos_token, *(eos if isinstance(eos, list) else [eos])}
        shape = (config.vocab_size, config.hidden_size)
        embeddings = take("model.embed_tokens.weight", *shape)
        self._embeddings = embeddings.to(kernels.device, copy=True)  # only rows are read, so it is not widened
        self.head = kernels.linear(embeddings if config.tie_word_embeddings else take("lm_head.weight", *shape))
        self.decoder = Decoder(under(take, "model."), kernels, config, cache_tokens, ranks)
        self.decoder.capture("the thinker's step")
        self.sampler = kernels.sampling(config.vocab_size)

    def prompt(self, messages: Sequence[Message], media: Sequence[Chunk], tools: Sequence[Tool] = ()) -> Prompt:
        """`media` holds the encoder's output for each media part. Called on a helper thread."""
        heard = iter(media)
        turns = []
        for message in messages:
            texts = [next(heard).text if part.HasField("media") else part.text for part in message.parts]
            turns.append(make_turn(message, "\n".join(texts)))
        return Prompt(self.template.encode(turns, tools))

    def embed(self, tokens: Sequence[int]) -> Tensor:
        return self._embeddings.index_select(0, upload(np.array(tokens), self.kernels.device)).to(self.kernels.dtype)

    def forward(self, spans: Sequence[Span], prompts: Sequence[Prompt], drafter: Drafter | None = None) -> Tensor:
        """Compute the spans. For each that samples, return float32 logits of its last known token and its drafts."""
        layout = Layout(spans, self.kernels.device)
        hidden = self.hidden_states(layout, prompts)
        if drafter:
            drafter.observe(layout, hidden)
        return self.logits(hidden.index_select(0, layout.sampled))

    def hidden_states(self, layout: Layout, prompts: Sequence[Prompt]) -> Tensor:
        return self.decoder(self.embed([token for span in layout.spans for token in span.tokens]), layout)

    def context(self, prompt: Prompt, blocks: Sequence[int]) -> Chunk | None:
        """What the talker needs before the reply, given the blocks of the computed prompt."""
        return None

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(self.decoder.norm(hidden)).float() if len(hidden) else hidden.float()


def no_mtp_head(name: str) -> StartupError:
    return StartupError(
        f"--speculate mtp needs mtp.* tensors and num_mtp_layers, but {name} has no MTP head; use ngram"
    )


def load_chat_model(
    name: str, kernels: Kernels, cache_tokens: int | None, with_mtp: bool = False, ranks: Ranks | None = None
) -> ChatModel:
    checkpoint = Checkpoint(name)
    if checkpoint.model_type not in MODEL_TYPES:
        raise StartupError(f"{name} is of type {checkpoint.model_type!r}; a thinker is one of {', '.join(MODEL_TYPES)}")
    config = AutoConfig.from_pretrained(checkpoint.folder)
    checkpoint.refuse_quantized()
    template = ChatTemplate(checkpoint, enable_thinking=False)  # a listener would wait for it, then hear it
    with Weights(checkpoint) as weights:
        weights.skip("*.rotary_emb.inv_freq", *["lm_head.weight"] * config.tie_word_embeddings)
        if with_mtp and not (getattr(config, "num_mtp_layers", 0) and "mtp.fc.weight" in weights):
            raise no_mtp_head(name)
        model = ChatModel(checkpoint, template, config, weights.take, kernels, cache_tokens, ranks)
        if with_mtp:
            model.mtp = MtpDrafter(model, under(weights.take, "mtp."), config)
        else:
            weights.skip("mtp.*")
        return model
