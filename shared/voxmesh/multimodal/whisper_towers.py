"""Models whose audio tower is Whisper's encoder, then an average of each pair of frames, then a projector."""

from abc import abstractmethod

import numpy as np
import torch
from transformers import WhisperFeatureExtractor

from voxmesh.core.chunk import Chunk
from voxmesh.kernels import Kernels
from voxmesh.kernels.reference import Linear
from voxmesh.layers.layer_norm import layer_norm
from voxmesh.layers.tower_block import TowerBlock, WhisperStem
from voxmesh.multimodal.towers import TowerModel
from voxmesh.runtime.time_slicing import Sliceable
from voxmesh.weights.tensors import Take, under

MIN_MEL_FRAMES = 3  # fewer frames give no embedding


class WhisperTowerModel(TowerModel):
    """A clip is cut into Whisper's windows. These towers mask their padding, so it is not computed."""

    kinds = ("audio",)
    tower_prefixes = ("audio_tower.", "multi_modal_projector.")
    decoder_prefix = "language_model.model."
    head = "language_model.lm_head.weight"

    @abstractmethod
    def load_projector(self, take: Take, kernels: Kernels) -> Linear: ...

    def load_towers(self, take: Take, kernels: Kernels) -> None:
        config = self.config.audio_config
        width = config.d_model
        self._kernels = kernels
        self._extractor = WhisperFeatureExtractor.from_dict(self.checkpoint.processor_config("feature_extractor"))
        self.sample_rate = self._extractor.sampling_rate
        self._project = self.load_projector(under(take, "multi_modal_projector."), kernels)
        take = under(take, "audio_tower.")
        self._stem = WhisperStem(take, kernels, config)
        self._blocks = [
            TowerBlock(under(take, f"layers.{index}."), kernels, width, config.encoder_ffn_dim)
            for index in range(config.encoder_layers)
        ]
        self._norm = layer_norm(take, kernels, "layer_norm", width)

    def split(self, item: Chunk) -> list[Sliceable[np.ndarray]]:
        extractor = self._extractor
        work = []
        for window in self.windows_of(item, extractor.n_samples, (MIN_MEL_FRAMES - 1) * extractor.hop_length + 1):
            mel = extractor(window, sampling_rate=self.sample_rate, return_attention_mask=True, return_tensors="np")
            work.append(self._encode_window(self.check_finite(mel.input_features[0].T), int(mel.attention_mask.sum())))
        return work

    def _encode_window(self, features: np.ndarray, num_frames: int) -> Sliceable[np.ndarray]:
        """`features` is a whole padded window, [mel frames, bins]."""
        mels = self._kernels.place(torch.from_numpy(features[: num_frames + 2]))  # the convolutions read 2 frames ahead
        x = self._stem(mels, torch.arange((num_frames + 1) // 2))
        for block in self._blocks:
            x = yield from block(x, self.config.audio_config.encoder_attention_heads)
        pairs = x[: len(x) // 2 * 2].unflatten(0, (-1, 2))
        return self._project(self._norm(pairs.mean(1))).float().cpu().numpy()
