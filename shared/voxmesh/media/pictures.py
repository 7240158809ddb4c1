"""Decoding image and video files to RGB images."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import av
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from voxmesh.core.limits import (
    MAX_ASPECT_RATIO,
    MAX_FRAME_PIXELS,
    MAX_IMAGE_PIXELS,
    MAX_VIDEO_FRAMES,
    MAX_VIDEO_PIXELS,
    MAX_VIDEO_SECONDS,
    check_size,
)
from voxmesh.errors import InvalidInput, MeshError, TooLarge
from voxmesh.media.audio import open_media

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
MAX_DECODED_PIXELS = 4096 * 4096  # a larger image is scaled down, since processors copy it many times
# Decoded, an image may take this much memory, and more only in proportion to its file.
FREE_DECODED_BYTES = 4 * MAX_FRAME_PIXELS
MAX_COMPRESSION_RATIO = 100
STRIP_PIXELS = 2**20
MAX_JPEG_SCANS = 1000  # each scan of a progressive JPEG is a pass over the whole image, and may take a few bytes

# Some of Pillow's readers allocate a frame while they open a file. They raise above twice this size, and warn above it.
Image.MAX_IMAGE_PIXELS = MAX_IMAGE_PIXELS // 2
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def decode_image(data: bytes, min_side_pixels: int | None = None) -> Image.Image:
    """Decode the first frame, upright.

    Given `min_side_pixels`, a JPEG may be scaled down as it is decoded, which is faster, but not below that.
    """
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            _check_header(image, data)
            factor = _reduction_factor(image)
            min_size = (image.width // factor, image.height // factor)
            image.draft(None, (min_side_pixels, min_side_pixels) if min_side_pixels else min_size)
            decoded_bytes = image.width * image.height * (1 if image.mode in ("1", "L", "P") else 4)
            max_bytes = FREE_DECODED_BYTES + MAX_COMPRESSION_RATIO * len(data)
            check_size("the decoded image", decoded_bytes, max_bytes, "bytes for a file of its size")
            image.load()
            rgb = _to_rgb(image)
            rgb.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
        ImageOps.exif_transpose(rgb, in_place=True)
        return rgb
    except MeshError:
        raise
    except Image.DecompressionBombError:
        raise TooLarge(f"the image is over the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
    except Exception:  # Pillow's readers raise errors of many kinds
        raise InvalidInput(f"cannot decode the image: it is damaged, or none of {', '.join(FORMATS)}") from None


def _check_header(image: Image.Image, data: bytes) -> None:
    _check_shape("the image", image.width, image.height, MAX_IMAGE_PIXELS)
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        width, height = (int(image.tag_v2.get(tag, 0)) for tag in (ExifTags.Base.TileWidth, ExifTags.Base.TileLength))
        check_size("a tile of the image", width * height, MAX_DECODED_PIXELS, "pixels")
    if image.info.get("progressive"):
        check_size("the image", data.count(b"\xff\xda"), MAX_JPEG_SCANS, "scans")


def _check_shape(what: str, width: int, height: int, max_pixels: int) -> None:
    """Each row of a picture costs memory of its own, and a model's resize stretches the short side."""
    check_size(what, width * height, max_pixels, "pixels")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InvalidInput(f"{what} is {width:,} by {height:,}; the limit of its aspect ratio is {MAX_ASPECT_RATIO}")


def _reduction_factor(image: Image.Image) -> int:
    return math.ceil(math.sqrt(image.width * image.height / MAX_DECODED_PIXELS))


def _to_rgb(image: Image.Image) -> Image.Image:
    """Convert and scale down a strip at a time, so that there is never a second copy at full size."""
    factor = _reduction_factor(image)
    if factor == 1 and image.mode == "RGB" and not image.has_transparency_data:
        return image
    rgb = Image.new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    strip_rows = factor * math.ceil(STRIP_PIXELS / image.width / factor)
    for top in range(0, image.height, strip_rows):
        strip = image.crop((0, top, image.width, min(top + strip_rows, image.height)))
        if strip.mode.startswith("I;16"):  # `convert` would clip these to white
            strip = strip.convert("I").point(lambda value: value / 257).convert("L")
        elif strip.has_transparency_data:  # transparent pixels become white, whatever colour they store
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
        rgb.paste(strip.convert("RGB").reduce(factor), (0, top // factor))
    return rgb


@contextmanager
def _open_video(data: bytes) -> Iterator[av.container.InputContainer]:
    try:
        with open_media(io.BytesIO(data)) as container:
            if not container.streams.video:
                raise InvalidInput("the file has no video track")
            codec = container.streams.video[0].codec_context
            if codec is None:
                raise InvalidInput("cannot decode the video: its codec is unknown")
            _check_shape("a frame of the video", codec.width, codec.height, MAX_FRAME_PIXELS)
            codec.options = {"max_pixels": str(MAX_FRAME_PIXELS)}  # the header need not be true
            yield container
    except (av.FFmpegError, ValueError, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        limit = f"the limit of {MAX_FRAME_PIXELS:,} pixels"
        raise InvalidInput(f"cannot decode the video: it is damaged, or a frame is over {limit} ({reason})") from None


def video_seconds(data: bytes) -> float:
    """Return the length that the file declares, or 0 if it declares none, as with a browser's recording."""
    with _open_video(data) as container:
        seconds = max(0, container.duration or 0) / av.time_base
    check_size("the video", seconds, MAX_VIDEO_SECONDS, "seconds")
    return seconds


def decode_video(data: bytes, fps: float) -> Iterator[Image.Image]:
    """Yield the first frame at or after each multiple of 1 / fps, upright, all at the size of the first."""
    num_yielded = 0
    num_pixels = 0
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
            _check_shape("a frame of the video", frame.width, frame.height, MAX_FRAME_PIXELS)
            num_pixels += frame.width * frame.height
            check_size("the video", num_pixels, MAX_VIDEO_PIXELS, "pixels in all its frames")
            while num_yielded <= seconds * fps + 1e-6:
                image = Image.fromarray(frame.to_ndarray(width=size[0], height=size[1], format="rgb24"))
                yield image.rotate(frame.rotation, expand=True) if frame.rotation else image
                num_yielded += 1
    if not num_yielded:
        raise InvalidInput("the video has no frames")
