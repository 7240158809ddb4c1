"""Gemma 3n's towers, which are modules of transformers. The vision tower needs timm, which is optional."""

from importlib.util import find_spec

import numpy as np
import torch
from transformers import AutoModel, Gemma3nAudioFeatureExtractor
from transformers.models.siglip.image_processing_pil_siglip import SiglipImageProcessorPil

from voxmesh.chat.template import ChatTemplate
from voxmesh.core.chunk import Chunk
from voxmesh.core.extras import install_hint
from voxmesh.engine.tower_chat import MediaChat
from voxmesh.errors import InvalidInput
from voxmesh.kernels import Kernels
from voxmesh.layers.modules import load_module
from voxmesh.media.pictures import decode_image
from voxmesh.models.gemma3n.decoder import Gemma3nDecoder, load_embedder
from voxmesh.multimodal.towers import TowerModel
from voxmesh.runtime.time_slicing import Sliceable
from voxmesh.stages.declaration import LoadContext
from voxmesh.weights.tensors import Take, under

WINDOW_SECONDS = 30


class Gemma3n(TowerModel):
    kinds = ("audio", "image")
    tower_prefixes = ("model.audio_tower.", "model.embed_audio.")

    def load_towers(self, take: Take, kernels: Kernels) -> None:
        config = self.config
        self._kernels = kernels
        self._extractor = Gemma3nAudioFeatureExtractor.from_dict(self.checkpoint.processor_config("feature_extractor"))
        self.sample_rate = self._extractor.sampling_rate
        self._conformer = load_module(
            lambda: AutoModel.from_config(config.audio_config), under(take, "model.audio_tower."), kernels
        )
        self._embed_audio = load_embedder(take, kernels, config, "audio")
        self._has_vision_tower = find_spec("timm") is not None
        if self._has_vision_tower:
            self._processor = SiglipImageProcessorPil.from_dict(self.checkpoint.processor_config("image_processor"))
            self._mobilenet = load_module(
                lambda: AutoModel.from_config(config.vision_config), under(take, "model.vision_tower."), kernels
            )
            self._embed_vision = load_embedder(take, kernels, config, "vision")

    def split(self, item: Chunk) -> list[Sliceable[np.ndarray]]:
        if item.kind == "image":
            if not self._has_vision_tower:
                raise InvalidInput(f"this model needs timm to see pictures; on its server, {install_hint('timm')}")
            output = self.process(self._processor, decode_image(item.tensors["file"].tobytes()))
            return [self._encode_image(torch.as_tensor(output["pixel_values"][0]))]
        windows = self.windows_of(item, WINDOW_SECONDS * self.sample_rate, self._extractor.frame_length + 1)
        mels = [self.process(self._extractor, [window], return_tensors="pt") for window in windows]
        return [self._encode_audio(self.check_finite(mel.input_features), mel.input_features_mask) for mel in mels]

    def _encode_audio(self, features: torch.Tensor, is_sound: torch.Tensor) -> Sliceable[np.ndarray]:
        yield
        output = self._conformer(self._kernels.place(features), ~is_sound.to(self._kernels.device, torch.bool))
        return self._embed_audio(inputs_embeds=output.last_hidden_state[~output.audio_mel_mask]).float().cpu().numpy()

    def _encode_image(self, pixels: torch.Tensor) -> Sliceable[np.ndarray]:
        yield
        [maps] = self._mobilenet(self._kernels.place(pixels[None]), do_pooling=False).last_hidden_state
        return self._embed_vision(inputs_embeds=maps.flatten(1).T * len(maps) ** 0.5).float().cpu().numpy()

    def load_decoder(self, context: LoadContext, template: ChatTemplate) -> MediaChat:
        for kind, begin, end in (("audio", "boa", "eoa"), ("image", "boi", "eoi")):
            marked = "".join(template.named_token(f"{name}_token") for name in (begin, kind, end))
            template.expansions[template.named_token(f"{kind}_token")] = f"\n\n{marked}\n\n"
        return Gemma3nDecoder(self.checkpoint, template, self.config, context.kernels, context.settings.kv_cache_tokens)

    def lay_out(self, chunk: Chunk, index: int, template: ChatTemplate) -> tuple[list[int], np.ndarray]:
        """Each audio window is laid out as a separate clip, padded with the last token of the vocabulary."""
        if chunk.kind == "image_embeddings":
            return super().lay_out(chunk, index, template)
        config = self.config
        rows = chunk.tensors["embeddings"]
        window_tokens = config.audio_soft_tokens_per_image
        tokens = []
        for start in range(0, len(rows), window_tokens):
            if start:
                tokens += [config.eoa_token_id, *template.encode_text("\n\n\n\n"), config.boa_token_id]
            count = min(window_tokens, len(rows) - start)
            tokens += [config.audio_token_id] * count + [config.text_config.vocab_size - 1] * (window_tokens - count)
        return tokens, rows
