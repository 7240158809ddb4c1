"""A language model in transformers' own forward. Requests share a step, but run in it one by one."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from voxmesh.chat.template import Template
from voxmesh.engine.drafters import Drafter
from voxmesh.engine.language_model import DeviceTokens, LanguageModel, Prompt
from voxmesh.errors import StartupError
from voxmesh.kernels import Kernels
from voxmesh.runtime.cores import rebalance_threads
from voxmesh.scheduling.blocks import BLOCK_TOKENS
from voxmesh.scheduling.scheduler import Span, TokenSequence
from voxmesh.weights.checkpoint import Checkpoint

DEFAULT_CACHE_TOKENS = 8192
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # The name depends on the version and architecture.


@dataclass
class SequenceState:
    cache: Any = None  # This is a transformers cache, of the architecture's kind.
    num_cached_tokens: int = 0


class TransformersModel(LanguageModel):
    """The scheduler's blocks hold no data here. They only bound the tokens that all the caches hold together."""

    is_paged = False

    def __init__(
        self,
        checkpoint: Checkpoint,
        template: Template,
        kernels: Kernels,
        cache_tokens: int | None,
        model_class: Any = None,
        **load_options: Any,
    ) -> None:
        from transformers import AutoModelForCausalLM

        if checkpoint.quantization:
            raise StartupError(
                f"{checkpoint.name} is quantized, and our decoder cannot run it; use a 16-bit checkpoint"
            )
        model, report = (model_class or AutoModelForCausalLM).from_pretrained(
            checkpoint.download_weights(), dtype=kernels.dense_dtype, output_loading_info=True, **load_options
        )
        if report["missing_keys"]:
            raise StartupError(f"{checkpoint.name} lacks the tensor {min(report['missing_keys'])}")
        config = model.config.get_text_config()
        super().__init__(checkpoint, template, config, kernels)
        self._model = model.to(kernels.device).eval()
        parameters = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in parameters), CACHE_NAMES[0])
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        self._states: WeakKeyDictionary[TokenSequence, SequenceState] = WeakKeyDictionary()
        self.num_blocks = (cache_tokens or DEFAULT_CACHE_TOKENS) // BLOCK_TOKENS
        capacity = self.num_blocks * BLOCK_TOKENS
        max_positions = getattr(config, "max_position_embeddings", None) or 0
        self.context_tokens = min(max_positions, capacity) if max_positions > 0 else capacity

    def final_states(
        self,
        spans: Sequence[Span],
        prompts: Sequence[Prompt],
        drafter: Drafter | None = None,
        device_tokens: DeviceTokens | None = None,
    ) -> Tensor:
        preempted = [sequence for sequence in self._states if not sequence.blocks]
        for sequence in preempted:
            del self._states[sequence]
        logits = torch.stack(list(map(self._forward_span, spans, prompts)))
        return logits[[span.draws_token for span in spans]]

    def logits(self, hidden: Tensor) -> Tensor:
        """This model's final states are logits already."""
        return hidden.float()

    def model_inputs(self, tokens: Sequence[int], start: int, prompt: Prompt) -> dict[str, Any]:
        return {"input_ids": torch.tensor([tokens], device=self.kernels.device)}

    def _forward_span(self, span: Span, prompt: Prompt) -> Tensor:
        """Return the logits after the span's last token."""
        rebalance_threads()
        if span.start == 0:
            self._states[span.sequence] = SequenceState()
        state = self._states.setdefault(span.sequence, SequenceState())
        tokens = [*span.sequence.tokens[state.num_cached_tokens : span.start], *span.tokens]
        one_by_one = state.cache is not None and not _holds_only_keys_and_values(state.cache)
        size = 1 if one_by_one else len(tokens)
        for offset in range(0, len(tokens), size):
            inputs = self.model_inputs(tokens[offset : offset + size], state.num_cached_tokens + offset, prompt)
            output = self._model(**inputs, use_cache=True, **{self._cache_name: state.cache}, **self._options)
            state.cache = output.get(self._cache_name)
        state.num_cached_tokens = 0 if state.cache is None else span.end
        return output.logits[0, -1]


def _holds_only_keys_and_values(cache: Any) -> bool:
    """Only a plain KV cache is sure to take several tokens at once. A recurrent state may read just the first."""
    from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

    plain = (DynamicLayer, DynamicSlidingWindowLayer)
    return type(cache) is DynamicCache and all(type(layer) in plain for layer in cache.layers)
