"""The audio tower, as one padded forward whose rows are chunks of mel frames."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import SinusoidsPositionEmbedding

from voxmesh.errors import StartupError
from voxmesh.kernels import Kernels
from voxmesh.kernels.graphs import GraphRunner, Inputs
from voxmesh.layers.layer_norm import layer_norm
from voxmesh.layers.tower_block import BlockStyle, TowerBlock, projections
from voxmesh.weights.tensors import Take, under

MEL_FRAMES_PER_TOKEN = 8  # Each of three convolutions halves the frames.
PASS_CHUNKS = 64  # A pass attends over all its tokens under a mask, so its cost grows with their square.
MASK_ALIGNMENT = 16  # With unaligned rows, a GPU's attention would copy the mask in each layer.
FLOAT16_LIMIT = torch.finfo(torch.float16).max - 1000  # transformers clamps each layer's output to this.


def count_tokens(frames: Any) -> Any:
    """Count the tokens of a chunk of this many mel frames, or of each chunk in an array."""
    return -(-frames // MEL_FRAMES_PER_TOKEN)


class AudioTower:
    """Each chunk is convolved alone, and its tokens attend to those of the chunks in its window."""

    def __init__(self, take: Take, kernels: Kernels, config: Any) -> None:
        if config.activation_function != "gelu":
            raise StartupError(f"the audio tower's activation {config.activation_function} is not supported")
        self._kernels = kernels
        self._config = config
        self.chunk_frames: int = 2 * config.n_window
        self.window_chunks: int = config.n_window_infer // self.chunk_frames
        width = config.d_model
        channels = config.downsample_hidden_size
        self._convolutions = [
            (
                kernels.place(take(f"{name}.weight", channels, inputs, 3, 3)),
                kernels.place(take(f"{name}.bias", channels)),
            )
            for name, inputs in (("conv2d1", 1), ("conv2d2", channels), ("conv2d3", channels))
        ]
        self._embed = kernels.linear(take("conv_out.weight", width, channels * count_tokens(config.num_mel_bins)))
        positions = SinusoidsPositionEmbedding(count_tokens(self.chunk_frames), width).positional_embedding
        self._positions = kernels.place(positions)
        self._blocks = [
            TowerBlock(
                under(take, f"layers.{index}."), kernels, width, config.encoder_ffn_dim, BlockStyle(has_key_bias=True)
            )
            for index in range(config.encoder_layers)
        ]
        norm = layer_norm(take, kernels, "ln_post", width)
        self._first_projection = kernels.projection(projections(take, kernels, width, width, "proj1"), norm)
        last = projections(take, kernels, config.output_dim, width, "proj2")
        self._last_projection = kernels.projection(last, activation="gelu")
        # A CPU's cost grows with the tokens, so it drops the padding. A GPU would have to synchronize to count the
        # rest.
        self._pads = bool(kernels.max_graph_tokens) or kernels.device.type != "cpu"
        self._runner = GraphRunner("the audio tower", kernels, self._forward, self._example, PASS_CHUNKS)

    def _convolve(self, features: Tensor, widths: Tensor) -> Tensor:
        """Map [chunks, bins, frames] to [chunks, tokens, width]. Each convolution sees zeros past a chunk's width."""
        x = features[:, None].to(self._kernels.dtype)
        columns = torch.arange(x.shape[3], device=x.device)
        for depth, (weight, bias) in enumerate(self._convolutions):
            if depth:
                x.masked_fill_((columns[:: 2**depth] >= widths[:, None])[:, None, None], 0)
            x = F.gelu(F.conv2d(x, weight, bias, stride=2, padding=1))
        chunks, _, _, tokens = x.shape
        x = self._embed(x.permute(0, 3, 1, 2).reshape(chunks * tokens, -1))
        return x.view(chunks, tokens, -1) + self._positions[:tokens]

    def _attend(self, x: Tensor, windows: Tensor) -> Tensor:
        """`x` is [tokens, width]. A token attends to those with the same id in `windows`."""
        count = len(x)
        mask = x.new_zeros(count, count + -count % MASK_ALIGNMENT)[:, :count]
        mask.masked_fill_(windows[:, None] != windows, -torch.inf)
        for block in self._blocks:
            q, k, v = block.qkv(x).view(1, count, 3, self._config.encoder_attention_heads, -1).permute(2, 0, 3, 1, 4)
            attended = F.scaled_dot_product_attention(q, k, v, mask)[0].transpose(0, 1).flatten(1)
            x = block.feed_forward(block.out(attended, residual=x))
            if x.dtype == torch.float16:
                x.clamp_(-FLOAT16_LIMIT, FLOAT16_LIMIT)
        return self._last_projection(self._first_projection(x)).float()

    def _forward(self, features: Tensor, widths: Tensor, windows: Tensor) -> Tensor:
        """Return [chunks, tokens, output width]. `windows` holds window ids as [chunks, tokens], with 0 for padding."""
        x = self._convolve(features, widths).flatten(0, 1)
        window_ids = windows.flatten()
        if self._pads:
            return self._attend(x, window_ids).unflatten(0, windows.shape)
        is_real = window_ids > 0
        output = x.new_zeros(len(x), self._config.output_dim, dtype=torch.float32)
        output[is_real] = self._attend(x[is_real], window_ids[is_real])
        return output.unflatten(0, windows.shape)

    def _inputs(self, clips: Sequence[np.ndarray]) -> Inputs:
        """transformers pads a clip's last chunk with zeros, unless that is its only one."""
        chunks: list[np.ndarray] = []
        widths = []
        window_ids = []
        for clip in clips:
            starts = range(0, len(clip), self.chunk_frames)
            window_ids += [1 + len(chunks) + index // self.window_chunks for index in range(len(starts))]
            chunks += [clip[start : start + self.chunk_frames] for start in starts]
            widths += [min(len(clip), self.chunk_frames)] * len(starts)
        frames = self.chunk_frames if self._pads else max(widths)
        features = np.zeros((len(chunks), self._config.num_mel_bins, frames), np.float32)
        for padded, chunk in zip(features, chunks, strict=True):
            padded[:, : len(chunk)] = chunk.T
        is_real = np.arange(count_tokens(frames)) < count_tokens(np.array([[len(chunk)] for chunk in chunks]))
        return [features, np.array(widths, np.int64), np.array(window_ids, np.int64)[:, None] * is_real]

    def _example(self, chunks: int) -> Inputs:
        shape = (chunks * self.chunk_frames - self.chunk_frames // 2, self._config.num_mel_bins)
        return self._inputs([np.random.default_rng(0).standard_normal(shape, np.float32)])

    def _count_chunks(self, clip: np.ndarray) -> int:
        return -(-len(clip) // self.chunk_frames)

    def __call__(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Map each clip's [mel frames, bins] to its [tokens, output width]."""
        passes: list[list[np.ndarray]] = []
        num_free_chunks = 0
        for clip in clips:
            if self._count_chunks(clip) > num_free_chunks:
                passes.append([])
                num_free_chunks = PASS_CHUNKS
            passes[-1].append(clip)
            num_free_chunks -= self._count_chunks(clip)
        launched = []
        for pass_clips in passes:
            inputs = self._inputs(pass_clips)
            launched.append((pass_clips, inputs[-1] > 0, self._kernels.download(self._runner(*inputs))))
        results = []
        for pass_clips, is_real, wait in launched:
            borders = np.cumsum([self._count_chunks(clip) for clip in pass_clips[:-1]], dtype=np.int64)
            parts = zip(np.split(wait(), borders), np.split(is_real, borders), strict=True)
            results += [output[kept] for output, kept in parts]
        return results
