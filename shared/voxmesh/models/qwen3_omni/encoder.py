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
from voxmesh.runtime.resumable import Resumable, advance_in_order, run_to_end
from voxmesh.stages.encoder.worker import FILE, EncoderModel, Piece, samples_schema
from voxmesh.v1.types_pb2 import Options
from voxmesh.weights.tensors import Take, under

# The most pixels of a picture, by its detail. At the published size a token is 32 by 32.
PIXEL_BUDGETS = {LOW_DETAIL: 512 * 512, HIGH_DETAIL: math.inf}
DEFAULT_PIXEL_BUDGET = 1280 * 1024
VIDEO_FPS = 2
STEP_TOKENS = (128, 768)  # the least and most in one step of a video, as in transformers' processor
PICTURE_STEP_SECONDS = 0.08


@dataclass(eq=False)
class Sound:
    """One attention window of a clip, [mel frames, bins]."""

    features: np.ndarray


@dataclass
class Picture:
    """An image, or one step of a video: `rows` by `columns` patches."""

    patches: np.ndarray
    rows: int
    columns: int
    work: Resumable[np.ndarray] | None = None  # once it is begun

    @property
    def result(self) -> np.ndarray | None:
        return self.work.result if self.work and self.work.done else None


class Towers(EncoderModel):
    """The towers attend within a window of sound or a picture, so those are the rows of a batch."""

    def __init__(self, source: Source, take: Take, kernels: Kernels) -> None:
        thinker = source.config.thinker_config
        self._vision = thinker.vision_config
        self._audio_tower = AudioTower(under(take, "thinker.audio_tower."), kernels, thinker.audio_config)
        self._vision_tower = VisionTower(under(take, "thinker.visual."), kernels, self._vision)
        self._mel = WhisperFeatureExtractor.from_dict(source.preprocessor())
        self._patcher = Qwen2VLImageProcessorPil.from_dict(source.preprocessor())
        self.name = source.checkpoint.name
        self.sample_rate = self._mel.sampling_rate
        self.max_batch_cost = 128 if kernels.device.type == "cpu" else 2048  # output tokens
        self.outputs = edges.embeddings(source.config)
        files = dict.fromkeys(("audio", "image", "video", "video_with_audio"), FILE)
        self.inputs = files | {"audio_samples": samples_schema(self.sample_rate)} | self.outputs

    def warm_up(self) -> None:
        self.encode([piece.data for piece in self._sounds(np.zeros(self.sample_rate, np.float32))])
        picture = self._patches(Image.new("RGB", (64, 64)))
        run_to_end(self._vision_tower(picture.patches, picture.rows, picture.columns))

    def prepare(self, item: Chunk, options: Options) -> list[Piece]:
        if item.kind == "audio_samples":
            return self._sounds(item.tensors["samples"])
        file = item.tensors["file"].tobytes()
        if item.kind == "audio":
            return self._sounds(decode_audio(file, self.sample_rate))
        if item.kind == "image":
            return [self._image(decode_image(file), PIXEL_BUDGETS.get(item.detail, DEFAULT_PIXEL_BUDGET))]
        sounds = self._sounds(decode_audio(file, self.sample_rate)) if item.kind == "video_with_audio" else []
        return self._video(file) + sounds

    def _sounds(self, samples: np.ndarray) -> list[Piece]:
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
            starts.pop()  # so short a tail would be padded otherwise than within its clip
        return [Piece(Sound(part), 1 + len(part) // MEL_FRAMES_PER_TOKEN) for part in np.split(features, starts)]

    def _patches(self, image: Image.Image, **options: Any) -> Picture:
        try:
            output = self._patcher(images=image, return_tensors="np", **options)
        except ValueError as error:
            raise InvalidInput(f"cannot use the picture: {error}") from None
        _, rows, columns = output.image_grid_thw[0].tolist()
        return Picture(output.pixel_values, rows, columns)

    def _piece(self, picture: Picture) -> Piece:
        return Piece(picture, len(picture.patches) // self._vision.spatial_merge_size**2)

    def _image(self, image: Image.Image, max_pixels: float) -> Piece:
        bounds = ("shortest_edge", "longest_edge")  # both count pixels
        size = {bound: min(self._patcher.size[bound], max_pixels) for bound in bounds}
        return self._piece(self._patches(image, size=size))

    def _video(self, file: bytes) -> list[Piece]:
        depth = self._vision.temporal_patch_size
        token_pixels = (self._vision.patch_size * self._vision.spatial_merge_size) ** 2
        share = int(MAX_VIDEO_TOKENS / (1 + video_seconds(file) * VIDEO_FPS / depth))
        least, most = (
            min(tokens * token_pixels, self._patcher.size["longest_edge"])
            for tokens in (STEP_TOKENS[0], int(np.clip(share, *STEP_TOKENS)))
        )
        pieces: list[Piece] = []
        for index, frame in enumerate(decode_video(file, VIDEO_FPS)):
            # A picture's patches repeat it in depth. Each later frame of a step overwrites the rest of them.
            picture = self._patches(frame, size={"shortest_edge": least, "longest_edge": most})
            if index % depth == 0:
                pieces.append(self._piece(picture))
                check_size("the video", len(pieces) * pieces[0].cost, MAX_VIDEO_TOKENS, "tokens")
            else:
                shape = (len(picture.patches), -1, depth, self._vision.patch_size**2)
                pieces[-1].data.patches.reshape(shape)[:, :, index % depth :] = picture.patches.reshape(shape)[:, :, :1]
        return pieces

    def encode(self, pieces: Sequence[Sound | Picture]) -> list[np.ndarray | None]:
        sounds = [piece for piece in pieces if isinstance(piece, Sound)]
        heard = dict(zip(sounds, self._audio_tower([sound.features for sound in sounds]), strict=True))
        advance_in_order((self._work_on(piece) for piece in pieces if isinstance(piece, Picture)), PICTURE_STEP_SECONDS)
        return [heard[piece] if isinstance(piece, Sound) else piece.result for piece in pieces]

    def _work_on(self, picture: Picture) -> Resumable[np.ndarray]:
        picture.work = picture.work or Resumable(self._vision_tower(picture.patches, picture.rows, picture.columns))
        return picture.work

    def assemble(self, kind: str, results: Sequence[np.ndarray]) -> Chunk:
        sounds, pictures = ([result for result in results if result.ndim == rank] for rank in (2, 4))
        if not pictures:
            return Chunk("audio_embeddings", tensors={"embeddings": np.concatenate(sounds)})
        levels = pictures[0].copy() if kind == "image" else np.stack(pictures, 1)
        tensors = {"embeddings": levels[0], "deepstack": levels[1:]}
        if kind != "image":
            tensors["step_seconds"] = np.array(self._vision.temporal_patch_size / VIDEO_FPS, np.float32)
        if sounds:
            tensors["sound"] = np.concatenate(sounds)
        return Chunk(f"{kind}_embeddings", tensors=tensors)
