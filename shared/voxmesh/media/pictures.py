"""Decoding image and video files to RGB images."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import av
from PIL import Image, ImageOps

from voxmesh.core.limits import MAX_IMAGE_PIXELS, MAX_VIDEO_FRAMES, MAX_VIDEO_SECONDS, check_size
from voxmesh.errors import InvalidInput, TooLarge
from voxmesh.media.audio import open_media

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def decode_image(data: bytes, min_side_pixels: int | None = None) -> Image.Image:
    """Given `min_side_pixels`, a JPEG may be scaled down as it is decoded, which is faster, but not below that."""
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:  # the header gives the size, before any decoding
                raise Image.DecompressionBombError
            if min_side_pixels:
                image.draft(None, (min_side_pixels, min_side_pixels))
            upright = ImageOps.exif_transpose(image)
            if upright.has_transparency_data:  # transparent pixels become white, whatever colour they store
                upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
            return upright.convert("RGB")
    except Image.DecompressionBombError:
        raise TooLarge(f"the image is over the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError):
        raise InvalidInput(f"cannot decode the image: it is damaged, or none of {', '.join(FORMATS)}") from None


@contextmanager
def _open_video(data: bytes) -> Iterator[av.container.InputContainer]:
    try:
        with open_media(io.BytesIO(data)) as container:
            if not container.streams.video:
                raise InvalidInput("the file has no video track")
            codec = container.streams.video[0].codec_context
            if codec is None:
                raise InvalidInput("cannot decode the video: its codec is unknown")
            check_size("a frame of the video", codec.width * codec.height, MAX_IMAGE_PIXELS, "pixels")
            codec.options = {"max_pixels": str(MAX_IMAGE_PIXELS)}
            yield container
    except (av.FFmpegError, ValueError, OSError) as error:
        raise InvalidInput(f"cannot decode the video: {getattr(error, 'strerror', None) or error}") from None


def video_seconds(data: bytes) -> float:
    """Return the length that the file declares, or 0 if it declares none, as with a browser's recording."""
    with _open_video(data) as container:
        seconds = max(0, container.duration or 0) / av.time_base
    check_size("the video", seconds, MAX_VIDEO_SECONDS, "seconds")
    return seconds


def decode_video(data: bytes, fps: float) -> Iterator[Image.Image]:
    """Yield the first frame at or after each multiple of 1 / fps, upright, all at the size of the first."""
    num_yielded = 0
    start_seconds = 0.0
    size = (0, 0)
    with _open_video(data) as container:
        for index, frame in enumerate(container.decode(video=0)):
            if index == 0:
                start_seconds = frame.time or 0
                size = (frame.width, frame.height)
            seconds = (frame.time or 0) - start_seconds
            check_size("the video", seconds, MAX_VIDEO_SECONDS, "seconds")
            check_size("the video", index + 1, MAX_VIDEO_FRAMES, "frames")
            while num_yielded <= seconds * fps + 1e-6:
                yield frame.to_image(width=size[0], height=size[1]).rotate(frame.rotation, expand=True)
                num_yielded += 1
    if not num_yielded:
        raise InvalidInput("the video has no frames")
