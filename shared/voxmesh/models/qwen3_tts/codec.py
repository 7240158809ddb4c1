"""The decoder of Qwen3-TTS's codec. A cloned voice's speech continues the codes of its reference."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from voxmesh.core.chunk import Chunk
from voxmesh.core.schema import Edge
from voxmesh.core.settings import Settings
from voxmesh.engine.memory import StageSize
from voxmesh.kernels import Kernels
from voxmesh.kernels.streaming import SILENCE, Chunks
from voxmesh.kernels.transfer import upload
from voxmesh.layers.feed_forward import fused_linear
from voxmesh.layers.waveform import Activations, WaveformConvolution, conv_weights, receptive_frames
from voxmesh.models.qwen3_tts.source import Source
from voxmesh.scheduling.blocks import BLOCK_TOKENS
from voxmesh.stages.vocoder.codec_vocoder import CodecInput, CodecVocoder, codes_schema, first_tails, vocoder_size
from voxmesh.weights.tensors import Take, under

MAX_REFERENCE_FRAMES = 4096  # A long text's first segment is a reference too, and may be longer than a recording.
MAX_CACHED_REFERENCES = 32
PRE_CONV_TAPS = 3
MIN_CLUSTER_USAGE = 1e-5


def codes_edge(config: Any) -> dict[str, Any]:
    return {"codes": codes_schema(config), "reference": codes_schema(config, 0, MAX_REFERENCE_FRAMES)}


def codebook(take: Take, sums_name: str, size: int, width: int) -> Tensor:
    """A checkpoint holds each entry as the sum and the count of the training vectors that chose it."""
    return take(sums_name, size, width).float() / take("cluster_usage", size).float().clamp(MIN_CLUSTER_USAGE)[:, None]


def codec_size(config: Any, settings: Settings) -> StageSize:
    size = vocoder_size(config, settings, config.latent_dim, config.codebook_dim)
    per_request = size.buffers // settings.max_requests_with_turns
    return replace(size, buffers=size.buffers + MAX_CACHED_REFERENCES * per_request)


def _embedding_table(take: Take, config: Any) -> Tensor:
    """Return all the codebooks, end to end. Each is projected here, once, so a frame is a sum of rows."""
    width = config.codebook_dim
    tables = []
    for quantizer, count in (("rvq_first", 1), ("rvq_rest", config.num_quantizers - 1)):
        projection = take(f"{quantizer}.output_proj.weight", width, width // 2, 1)[:, :, 0].float()
        for index in range(count):
            layer = under(take, f"{quantizer}.vq.layers.{index}._codebook.")
            tables.append(codebook(layer, "embedding_sum", config.codebook_size, width // 2) @ projection.T)
    return torch.cat(tables)


class CodecDecoder(CodecVocoder):
    def __init__(self, source: Source, take: Take, kernels: Kernels, settings: Settings) -> None:
        config = source.codec_decoder
        take = under(take, "decoder.")
        self.name = source.checkpoint.name
        self.inputs = Edge(**codes_edge(config))
        self._embeddings = kernels.place(_embedding_table(under(take, "quantizer."), config))
        weights = conv_weights(under(take, "pre_conv."), config.codebook_dim, config.latent_dim, PRE_CONV_TAPS)
        self._pre_conv = WaveformConvolution(kernels, first_tails(settings.max_requests_with_turns), *weights, None)
        transformer = under(take, "pre_transformer.")
        self._input_projection = fused_linear(
            transformer, kernels, config.latent_dim, True, input_proj=config.hidden_size
        )
        self._output_projection = fused_linear(
            transformer, kernels, config.hidden_size, True, output_proj=config.latent_dim
        )
        self._reference_states: LRUCache[tuple[str, bytes], list[Tensor]] = LRUCache(MAX_CACHED_REFERENCES)
        super().__init__(config, take, kernels, settings, config.latent_dim, trims_start=False)

    def _embed(self, table_rows: Tensor, chunks: Chunks) -> Tensor:
        x = self._pre_conv(Activations(self._embeddings[table_rows].sum(2), chunks)).x
        return self._input_projection(x.flatten(0, 1)).unflatten(0, x.shape[:2])

    def _project(self, hidden: Tensor) -> Tensor:
        return self._output_projection(hidden)

    def _state_of(self, slot: int) -> list[Tensor]:
        """Return views of a slot's attention window, and of its first convolution tails."""
        ring_tokens = self._ring_blocks * BLOCK_TOKENS
        window = [cache[slot * ring_tokens : (slot + 1) * ring_tokens] for cache in self._decoder.caches]
        return window + [layer.tails[first_tails(slot)] for layer in (self._pre_conv, *self._layers)]

    def _resume_after(self, reference: Chunk, slot: int) -> None:
        codes = reference.tensors["codes"]
        key = reference.voice, codes.tobytes()
        if key in self._reference_states:
            torch._foreach_copy_(self._state_of(slot), self._reference_states[key])
        else:
            self._read_reference(codes, slot)
            self._reference_states[key] = [view.clone() for view in self._state_of(slot)]

    def _read_reference(self, codes: np.ndarray, slot: int) -> None:
        """The transformer reads every frame. The costly waveform layers read only those that their tails depend on."""
        device = self._kernels.device
        starts = range(0, len(codes), self._chunk_frames)
        hidden = []
        source = SILENCE
        for index, start in enumerate(starts, 1):
            target = first_tails(slot) + (len(starts) - index) % 2  # The last chunk writes the slot's first tails.
            chunk = codes[start : start + self._chunk_frames]
            row = CodecInput(chunk, None, source, target, len(chunk), start, slot)
            layout, *arrays = self._inputs(len(chunk), [row])
            hidden.append(self._transform(layout, *(upload(array, device) for array in arrays)))
            source = target
        last = torch.cat(hidden, 1)[:, -receptive_frames(self._config) :]
        self._to_samples(last, upload(np.array([[SILENCE, first_tails(slot), last.shape[1]]]), device))
