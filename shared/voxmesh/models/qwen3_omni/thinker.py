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
from voxmesh.kernels.transfer import upload
from voxmesh.layers.decoder import Reserve
from voxmesh.layers.ranks import Ranks
from voxmesh.models.qwen3_omni import edges
from voxmesh.models.qwen3_omni.prompt import OmniPrompt, build_prompt, step_positions, talker_context
from voxmesh.models.qwen3_omni.source import Source, frame_seconds
from voxmesh.scheduling.blocks import BLOCK_TOKENS
from voxmesh.v1.types_pb2 import Message, Options
from voxmesh.weights.tensors import Take, under


class OmniThinker(ChatModel):
    speaks_tokens = True

    def __init__(
        self, source: Source, take: Take, kernels: Kernels, cache_tokens: int | None, ranks: Ranks | None = None
    ) -> None:
        config = self._config = source.config
        text = config.thinker_config.text_config
        text.tie_word_embeddings = config.thinker_config.tie_word_embeddings
        text.sliding_window = None
        take = under(take, "thinker.")
        reserve = Reserve(per_token=text.hidden_size)  # for `_accepted`
        self._levels = len(config.thinker_config.vision_config.deepstack_visual_indexes)
        self._accept_layer = config.talker_config.accept_hidden_layer if config.enable_audio_output else None
        depth = text.num_hidden_layers
        # A step with media rows stops between layers, to add deepstack features and to keep the talker's states.
        stops = [done for done in range(depth) if done <= self._levels or done == self._accept_layer]
        self._media_parts = [range(*ends) for ends in pairwise([*stops, depth, depth])]
        parts = self._media_parts[:-1]
        super().__init__(source.checkpoint, source.template, text, take, kernels, cache_tokens, ranks, reserve, parts)
        self.eos_tokens.add(config.im_end_token_id)
        self.seconds_per_spoken_token = frame_seconds(config)
        self.inputs = edges.embeddings(config)
        self.outputs = edges.reply(config)
        # What the talker needs of a media row is paged like its keys, so a reused prefix brings it along.
        slots = self.decoder.blocks * BLOCK_TOKENS
        self._accepted = torch.empty(slots, text.hidden_size, dtype=kernels.dtype, device=kernels.device)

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
        depth = len(decoder.layers)
        if tokens.min() >= 0:
            return decoder.run_layers(x, angles, layout, range(depth))
        rows = upload(np.flatnonzero(tokens < 0), device)
        features = upload(step_features(layout, prompts), device).to(x)
        x[rows] = features[:, 0]
        for layers in self._media_parts:
            done = layers.start
            # As transformers records it: before deepstack, or after the last norm.
            if done == self._accept_layer:
                self._accepted[layout.slots[rows]] = decoder.norm(x[rows]) if done == depth else x[rows]
            if 1 <= done <= self._levels:
                x[rows] += features[:, done]
            if layers:
                x = decoder.run_layers(x, angles, layout, layers)
        return x

    def context(self, prompt: Prompt, blocks: Sequence[int]) -> Callable[[], Chunk]:
        assert isinstance(prompt, OmniPrompt)
        if not len(prompt.media_rows):
            return lambda: talker_context(prompt, np.zeros((0, self._accepted.shape[1]), np.float32))
        slots = cache_slots(blocks, np.intersect1d(prompt.media_rows, prompt.talker_rows))
        hidden = self.kernels.download(self._accepted[upload(slots, self.kernels.device)].float())
        return lambda: talker_context(prompt, hidden())
