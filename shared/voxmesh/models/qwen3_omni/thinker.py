"""Qwen3-Omni's thinker: a chat model with media rows, M-RoPE and deepstack features."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import cast

import numpy as np
import torch
from torch import Tensor

from voxmesh.chat.template import NO_OPTIONS
from voxmesh.core.chunk import Chunk
from voxmesh.engine.chat_model import ChatModel, packed_tokens
from voxmesh.engine.language_model import DeviceTokens, Prompt
from voxmesh.engine.tower_chat import step_features
from voxmesh.kernels import Kernels
from voxmesh.kernels.layout import Layout, cache_slots
from voxmesh.kernels.transfer import DeviceRows, upload
from voxmesh.layers.decoder import Reserve
from voxmesh.layers.ranks import Ranks
from voxmesh.models.qwen3_omni import edges
from voxmesh.models.qwen3_omni.prompt import OmniPrompt, build_prompt, prefix_digests, step_positions, talker_context
from voxmesh.models.qwen3_omni.source import Source, frame_seconds
from voxmesh.scheduling.blocks import BLOCK_TOKENS
from voxmesh.scheduling.memory import CacheBudget
from voxmesh.v1.types_pb2 import Message, Options
from voxmesh.weights.tensors import Take, under


class OmniThinker(ChatModel):
    talker_takes_tokens = True

    def __init__(
        self,
        source: Source,
        take: Take,
        kernels: Kernels,
        cache_tokens: int | None,
        ranks: Ranks | None,
        cache_budget: CacheBudget,
    ) -> None:
        config = self._config = source.config
        text = config.thinker_config.text_config
        text.tie_word_embeddings = config.thinker_config.tie_word_embeddings
        text.sliding_window = None
        take = under(take, "thinker.")
        reserve = Reserve(per_token=text.hidden_size)  # This is for `_talker_hidden`.
        self._num_deepstack_levels = len(config.thinker_config.vision_config.deepstack_visual_indexes)
        self._accept_layer = config.talker_config.accept_hidden_layer if config.enable_audio_output else None
        num_layers = text.num_hidden_layers
        # A step with media rows stops between layers, to add deepstack features and to keep the talker's states.
        stops = [
            num_done
            for num_done in range(num_layers)
            if num_done <= self._num_deepstack_levels or num_done == self._accept_layer
        ]
        self._media_layer_ranges = [range(*ends) for ends in pairwise([*stops, num_layers, num_layers])]
        layer_ranges = self._media_layer_ranges[:-1]  # The last range is empty, and marks the stop after all layers.
        super().__init__(
            source.checkpoint,
            source.template,
            text,
            take,
            kernels,
            cache_tokens,
            ranks,
            reserve,
            cache_budget,
            layer_ranges,
        )
        self.eos_tokens.add(config.im_end_token_id)
        self.seconds_per_spoken_token = frame_seconds(config)
        self.inputs = edges.embeddings(config)
        self.outputs = edges.reply(config)
        # A media row's hidden state for the talker is paged like its keys, so a reused prefix includes it.
        slots = self.decoder.num_blocks * BLOCK_TOKENS
        self._talker_hidden = torch.empty(slots, text.hidden_size, dtype=kernels.dtype, device=kernels.device)

    def prompt(self, messages: Sequence[Message], media: Sequence[Chunk], options: Options = NO_OPTIONS) -> OmniPrompt:
        return build_prompt(self.template, self._config, messages, media, options)

    def hidden_states(
        self, layout: Layout, prompts: Sequence[Prompt], device_tokens: DeviceTokens | None = None
    ) -> Tensor:
        decoder = self.decoder
        device = self.kernels.device
        tokens = packed_tokens(layout.spans)
        x = self.embed(np.maximum(tokens, 0), layout, device_tokens)
        angles = decoder.rotary(upload(step_positions(layout, cast(Sequence[OmniPrompt], prompts)), device))
        num_layers = len(decoder.layers)
        if tokens.min() >= 0:
            return decoder.run_layers(x, angles, layout, range(num_layers))
        rows = upload(np.flatnonzero(tokens < 0), device)
        features = upload(step_features(layout, prompts), device).to(x)
        x[rows] = features[:, 0]
        for layers in self._media_layer_ranges:
            num_done = layers.start
            # transformers records the state before deepstack features are added, or after the final norm.
            if num_done == self._accept_layer:
                self._talker_hidden[layout.slots[rows]] = decoder.norm(x[rows]) if num_done == num_layers else x[rows]
            if 1 <= num_done <= self._num_deepstack_levels:
                x[rows] += features[:, num_done]
            if layers:
                x = decoder.run_layers(x, angles, layout, layers)
        return x

    def talker_context(self, prompt: Prompt, blocks: Sequence[int], on_device: bool) -> Callable[[], Chunk]:
        assert isinstance(prompt, OmniPrompt)
        rows = np.intersect1d(prompt.media_rows, prompt.talker_rows) if len(prompt.media_rows) else prompt.media_rows
        if not len(rows):
            return lambda: talker_context(prompt, np.zeros((0, self._talker_hidden.shape[1]), np.float32))
        hidden = self._talker_hidden[upload(cache_slots(blocks, rows), self.kernels.device)].float()
        if on_device:
            return lambda: talker_context(prompt, DeviceRows(hidden, prefix_digests(prompt, rows)))
        download = self.kernels.download(hidden)
        return lambda: talker_context(prompt, download())
