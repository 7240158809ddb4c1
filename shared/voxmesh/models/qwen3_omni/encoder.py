"""The audio and vision towers: media files to the thinker's embeddings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from transformers import Qwen2VLImageProcessorPil, WhisperFeatureExtractor

from voxmesh.core.chunk import HIGH_DETAIL, LOW_DETAIL, Chunk
from voxmesh.core.limits import MAX_VIDEO_TOKENS, check_size
from voxmesh.errors import InvalidInput
from voxmesh.kernels import Kernels
from voxmesh.media.audio import decode_audio
from voxmesh.media.pictures import decode_image, decode_video, video_seconds
from voxmesh.models.qwen3_omni import edges
from voxmesh.models.qwen3_omni.audio import MEL_FRAMES_PER_TOKEN, AudioTower
from voxmesh.models.qwen3_omni.source import Source
from voxmesh.models.qwen3_omni.vision import VisionTower
from voxmesh.runtime.time_slicing import SlicedWork, advance_in_order, run_to_end
from voxmesh.stages.encoder.worker import FILE, EncoderModel, EncoderTask, samples_schema
from voxmesh.v1.types_pb2 import Options
from voxmesh.weights.tensors import Take, under

# These limit a picture's pixels, by its detail. At the published size, a token covers 32 by 32.
PIXEL_BUDGETS = {LOW_DETAIL: 512 * 512, HIGH_DETAIL: math.inf}
DEFAULT_PIXEL_BUDGET = 1280 * 1024
VIDEO_FPS = 2
VIDEO_STEP_TOKENS = (128, 768)  # One step of a video has between these many tokens, as in transformers' processor.
PICTURE_STEP_SECONDS = 0.08


@dataclass(eq=False)
class AudioWindow:
    """One attention window of a clip, [mel frames, bins]."""

    features: np.ndarray


@dataclass
class Picture:
    """An image, or one step of a video: `rows` by `columns` patches."""

    patches: np.ndarray
    rows: int
    columns: int
    computation: SlicedWork[np.ndarray] | None = None  # This is None until the tower has begun the picture.

    @property
    def result(self) -> np.ndarray | None:
        return self.computation.result if self.computation and self.computation.done else None


class OmniEncoder(EncoderModel):
    """The towers attend only within an audio window or a picture, so those are the rows of a batch."""

    def __init__(self, source: Source, take: Take, kernels: Kernels) -> None:
        thinker = source.config.thinker_config
        self._vision = thinker.vision_config
        self._audio_tower = AudioTower(under(take, "thinker.audio_tower."), kernels, thinker.audio_config)
        self._vision_tower = VisionTower(under(take, "thinker.visual."), kernels, self._vision)
        self._mel = WhisperFeatureExtractor.from_dict(source.processor_config("feature_extractor"))
        self._patcher = Qwen2VLImageProcessorPil.from_dict(source.processor_config("image_processor"))
        self.name = source.checkpoint.name
        self.sample_rate = self._mel.sampling_rate
        self.max_batch_cost = 128 if kernels.device.type == "cpu" else 2048  # The cost is in output tokens.
        self.outputs = edges.embeddings(source.config)
        files = dict.fromkeys(("audio", "image", "video", "video_with_audio"), FILE)
        self.inputs = files | {"audio_samples": samples_schema(self.sample_rate)} | self.outputs

    def warm_up(self) -> None:
        self.encode([task.data for task in self._audio_windows(np.zeros(self.sample_rate, np.float32))])
        picture = self._patches(Image.new("RGB", (64, 64)))
        run_to_end(self._vision_tower(picture.patches, picture.rows, picture.columns))

    def prepare(self, item: Chunk, options: Options) -> list[EncoderTask]:
        if item.kind == "audio_samples":
            return self._audio_windows(item.tensors["samples"])
        file = item.tensors["file"].tobytes()
        if item.kind == "audio":
            return self._audio_windows(decode_audio(file, self.sample_rate))
        if item.kind == "image":
            return [self._image(decode_image(file), PIXEL_BUDGETS.get(item.detail, DEFAULT_PIXEL_BUDGET))]
        windows = self._audio_windows(decode_audio(file, self.sample_rate)) if item.kind == "video_with_audio" else []
        return self._video(file) + windows

    def _audio_windows(self, samples: np.ndarray) -> list[EncoderTask]:
        if len(samples) < self._mel.n_fft:
            raise InvalidInput(f"the audio is shorter than {1000 * self._mel.n_fft / self.sample_rate:g} ms")
        mel = self._mel(samples, sampling_rate=self.sample_rate, padding=True, truncation=False, return_tensors="np")
        features = mel.input_features[0].T
        chunk_frames = self._audio_tower.chunk_frames
        window = self._audio_tower.window_chunks * chunk_frames
        if not np.isfinite(features).all():
            raise InvalidInput("the audio holds samples that are not finite or far out of range")
        starts = list(range(window, len(features), window))
        if starts and len(features) - starts[-1] < chunk_frames:
            starts.pop()  # Alone, a tail this short would be padded differently than it is within its clip.
        return [
            EncoderTask(AudioWindow(part), 1 + len(part) // MEL_FRAMES_PER_TOKEN) for part in np.split(features, starts)
        ]

    def _patches(self, image: Image.Image, **options: Any) -> Picture:
        try:
            output = self._patcher(images=image, return_tensors="np", **options)
        except ValueError as error:
            raise InvalidInput(f"cannot use the picture: {error}") from None
        _, rows, columns = output.image_grid_thw[0].tolist()
        return Picture(output.pixel_values, rows, columns)

    def _task(self, picture: Picture) -> EncoderTask:
        return EncoderTask(picture, len(picture.patches) // self._vision.spatial_merge_size**2)

    def _image(self, image: Image.Image, max_pixels: float) -> EncoderTask:
        bounds = ("shortest_edge", "longest_edge")  # Despite their names, both count pixels.
        size = {bound: min(self._patcher.size[bound], max_pixels) for bound in bounds}
        return self._task(self._patches(image, size=size))

    def _video(self, file: bytes) -> list[EncoderTask]:
        depth = self._vision.temporal_patch_size
        token_pixels = (self._vision.patch_size * self._vision.spatial_merge_size) ** 2
        tokens_per_step = int(MAX_VIDEO_TOKENS / (1 + video_seconds(file) * VIDEO_FPS / depth))
        min_pixels, max_pixels = (
            min(tokens * token_pixels, self._patcher.size["longest_edge"])
            for tokens in (VIDEO_STEP_TOKENS[0], int(np.clip(tokens_per_step, *VIDEO_STEP_TOKENS)))
        )
        tasks: list[EncoderTask] = []
        for index, frame in enumerate(decode_video(file, VIDEO_FPS)):
            # A picture's patches repeat it along the time axis. Each later frame of a step overwrites the remaining
            # repeats.
            picture = self._patches(frame, size={"shortest_edge": min_pixels, "longest_edge": max_pixels})
            if index % depth == 0:
                tasks.append(self._task(picture))
                check_size("the video", len(tasks) * tasks[0].cost, MAX_VIDEO_TOKENS, "tokens")
            else:
                shape = (len(picture.patches), -1, depth, self._vision.patch_size**2)
                tasks[-1].data.patches.reshape(shape)[:, :, index % depth :] = picture.patches.reshape(shape)[:, :, :1]
        return tasks

    def encode(self, batch: Sequence[AudioWindow | Picture]) -> list[np.ndarray | None]:
        windows = [row for row in batch if isinstance(row, AudioWindow)]
        encoded = dict(zip(windows, self._audio_tower([window.features for window in windows]), strict=True))
        advance_in_order(
            (self._computation_for(row) for row in batch if isinstance(row, Picture)), PICTURE_STEP_SECONDS
        )
        return [encoded[row] if isinstance(row, AudioWindow) else row.result for row in batch]

    def _computation_for(self, picture: Picture) -> SlicedWork[np.ndarray]:
        picture.computation = picture.computation or SlicedWork(
            self._vision_tower(picture.patches, picture.rows, picture.columns)
        )
        return picture.computation

    def assemble(self, kind: str, results: Sequence[np.ndarray]) -> Chunk:
        windows, pictures = ([result for result in results if result.ndim == rank] for rank in (2, 4))
        if not pictures:
            return Chunk("audio_embeddings", tensors={"embeddings": np.concatenate(windows)})
        levels = pictures[0].copy() if kind == "image" else np.stack(pictures, 1)
        tensors = {"embeddings": levels[0], "deepstack": levels[1:]}
        if kind != "image":
            tensors["step_seconds"] = np.array(self._vision.temporal_patch_size / VIDEO_FPS, np.float32)
        if windows:
            tensors["sound"] = np.concatenate(windows)
        return Chunk(f"{kind}_embeddings", tensors=tensors)
