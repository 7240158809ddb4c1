"""transformers' own greedy reply, which the mesh must equal. It shares no model code with the stages.

transformers' processor class needs torchvision, so the inputs are put together here from its parts.
"""

from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import _get_feat_extract_output_lengths

from voxmesh.chat.template import Turn
from voxmesh.weights.checkpoint import Checkpoint


@dataclass
class ReferenceReply:
    tokens: list[int]
    codes: np.ndarray | None = None  # [frames, codebooks]
    audio: np.ndarray | None = None


def _without_media_data(turn: Turn) -> Turn:
    if not isinstance(turn["content"], list):
        return turn
    return {
        **turn,
        "content": [{key: part[key] for key in ("type", "text") if key in part} for part in turn["content"]],
    }


class Reference:
    def __init__(self, name: str, device: str = "cpu", dtype: torch.dtype = torch.float32) -> None:
        checkpoint = Checkpoint(name)
        folder = checkpoint.download_weights()
        self.model = transformers.Qwen3OmniMoeForConditionalGeneration.from_pretrained(folder, dtype=dtype).to(device)
        self._thinker = self.model.config.thinker_config
        # The talker reads this for the positions of audio rows, but transformers does not set it.
        if self.model.has_talker:
            self.model.talker.config.audio_config = self._thinker.audio_config
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
        if checkpoint.has("chat_template.json"):
            self.tokenizer.chat_template = checkpoint.json("chat_template.json")["chat_template"]
        self._mel = transformers.WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
        self._patcher = transformers.Qwen2VLImageProcessorPil.from_pretrained(checkpoint.folder)
        self.sample_rate: int = self._mel.sampling_rate

    def inputs(self, turns: list[Turn]) -> dict[str, Any]:
        """Build the arguments of `generate`.

        A media part holds `audio` (samples), `image` (a picture), `video` (pictures at 2 a second), or both `video` and
        `audio`.
        """
        thinker = self._thinker
        merge = self._thinker.vision_config.spatial_merge_size
        mels = []
        media_tokens = []
        inputs = dict[str, Any]()

        def add(name: str, tensor: torch.Tensor) -> None:
            inputs[name] = torch.cat([inputs[name], tensor]) if name in inputs else tensor

        parts = [part for turn in turns if isinstance(turn["content"], list) for part in turn["content"]]
        for part in (part for part in parts if "text" not in part):
            timed_tokens: list[tuple[float, int]] = []
            if "image" in part:
                output = self._patcher(images=part["image"], return_tensors="pt")
                add("pixel_values", output.pixel_values)
                add("image_grid_thw", output.image_grid_thw)
                timed_tokens += [(0, thinker.image_token_id)] * (len(output.pixel_values) // merge**2)
            if "video" in part:
                depth = thinker.vision_config.temporal_patch_size
                area = thinker.vision_config.patch_size**2
                frames = part["video"] + part["video"][-1:] * (-len(part["video"]) % depth)
                output = self._patcher(images=frames, return_tensors="pt", size=part["size"])
                steps = len(frames) // depth
                (_, rows, columns) = output.image_grid_thw[0].tolist()
                patches = output.pixel_values.view(steps, depth, rows * columns, 3, depth, area)[:, :, :, :, 0]
                add("pixel_values_videos", patches.permute(0, 2, 3, 1, 4).reshape(steps * rows * columns, -1))
                add("video_grid_thw", torch.tensor([[steps, rows, columns]]))
                add("video_second_per_grid", torch.tensor([depth / 2]))
                for step in range(steps):
                    time = step * depth / 2 * thinker.position_id_per_seconds
                    timed_tokens += [(time, thinker.video_token_id)] * (rows * columns // merge**2)
            if "audio" in part:
                options = {"padding": True, "truncation": False, "return_tensors": "pt"}
                mels.append(self._mel(part["audio"], sampling_rate=self.sample_rate, **options).input_features[0].T)
                count = _get_feat_extract_output_lengths(len(mels[-1]), thinker.audio_config.n_window)
                timed_tokens += [(time, thinker.audio_token_id) for time in range(count)]
            media_tokens.append([token for _, token in sorted(timed_tokens, key=lambda pair: pair[0])])
            if "video" in part and "audio" in part:
                media_tokens[-1] = [thinker.audio_start_token_id, *media_tokens[-1], thinker.audio_end_token_id]
                inputs["use_audio_in_video"] = True
        if mels:
            inputs["input_features"] = torch.nn.utils.rnn.pad_sequence(mels, batch_first=True).mT
            masks = [torch.ones(len(mel)) for mel in mels]
            inputs["feature_attention_mask"] = torch.nn.utils.rnn.pad_sequence(masks, batch_first=True).long()
        rendered = self.tokenizer.apply_chat_template(
            list(map(_without_media_data, turns)), add_generation_prompt=True
        ).input_ids
        placeholders = (thinker.audio_token_id, thinker.image_token_id, thinker.video_token_id)
        tokens: list[int] = []
        for token in rendered:
            tokens += media_tokens.pop(0) if token in placeholders else [token]
        ids = torch.tensor([tokens])
        inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return {
            name: value.to(self.model.device) if torch.is_tensor(value) else value for name, value in inputs.items()
        }

    @torch.no_grad()
    def reply(self, turns: list[Turn], max_tokens: int, max_frames: int, speaker: str | None = None) -> ReferenceReply:
        model = self.model
        inputs = self.inputs(turns)
        start = inputs["input_ids"].shape[1]
        thinker = {"max_new_tokens": max_tokens, "eos_token_id": model.config.im_end_token_id, "do_sample": False}
        inputs |= {f"thinker_{name}": value for name, value in (thinker | {"repetition_penalty": 1.0}).items()}
        if not model.has_talker:
            return ReferenceReply(model.generate(**inputs)[0, start:].tolist())
        speakers = model.config.talker_config.speaker_id
        speaker = speaker or ("ethan" if "ethan" in speakers else next(iter(speakers)))
        # transformers' chunked decode drops samples at each border, so the reference is one whole decode. The last code
        # that its talker draws never becomes a frame.
        with patch.object(
            model.code2wav, "chunked_decode", side_effect=lambda codes, **_: model.code2wav(codes)
        ) as decode:
            tokens, audio = model.generate(
                **inputs, speaker=speaker, talker_do_sample=False, talker_max_new_tokens=max_frames + 1
            )
        return ReferenceReply(
            tokens[0, start:].tolist(), decode.call_args.args[0][0].T.cpu().numpy(), audio.cpu().numpy().ravel()
        )
