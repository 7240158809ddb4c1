"""Image and video files in, RGB pictures out."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import av
from PIL import Image, ImageOps

from voxmesh.core.limits import MAX_IMAGE_PIXELS, MAX_VIDEO_FRAMES, MAX_VIDEO_SECONDS, check_size
from voxmesh.errors import InvalidInput, TooLarge
from voxmesh.media.audio import open_media

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def decode_image(data: bytes, needed_side: int | None = None) -> Image.Image:
    """With `needed_side`, a JPEG may come out smaller, which is quicker, but with neither side under that."""
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:  # known from the header, before any decoding
                raise Image.DecompressionBombError
            if needed_side:
                image.draft(None, (needed_side, needed_side))
            upright = ImageOps.exif_transpose(image)
            if upright.has_transparency_data:  # it is seen on white, and not in the colours that lie hidden under it
                upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
            return upright.convert("RGB")
    except Image.DecompressionBombError:
        raise TooLarge(f"the image is over the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError):
        raise InvalidInput(f"cannot decode the image: it is damaged, or none of {', '.join(FORMATS)}") from None


@contextmanager
def _video(data: bytes) -> Iterator[av.container.InputContainer]:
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
    """The length that the file declares. A browser's recording declares none, which gives 0."""
    with _video(data) as container:
        seconds = max(0, container.duration or 0) / av.time_base
    check_size("the video", seconds, MAX_VIDEO_SECONDS, "seconds")
    return seconds


def decode_video(data: bytes, fps: float) -> Iterator[Image.Image]:
    """The first frame at or after each multiple of 1 / fps, upright, all at the size of the first."""
    taken = 0
    start = 0.0
    size = (0, 0)
    with _video(data) as container:
        for index, frame in enumerate(container.decode(video=0)):
            if index == 0:
                start = frame.time or 0
                size = (frame.width, frame.height)
            seconds = (frame.time or 0) - start
            check_size("the video", seconds, MAX_VIDEO_SECONDS, "seconds")
            check_size("the video", index + 1, MAX_VIDEO_FRAMES, "frames")
            while taken <= seconds * fps + 1e-6:
                yield frame.to_image(width=size[0], height=size[1]).rotate(frame.rotation, expand=True)
                taken += 1
    if not taken:
        raise InvalidInput("the video has no frames")
