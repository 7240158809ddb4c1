"""Media files with several channels or tracks, timestamps of their own, and damage."""

import io
from fractions import Fraction

import av
import numpy as np

from sounds import RATE


def media_file(*tracks, container="matroska", codec="aac", layout=None, default=None, video_seconds=0):
    """Each track is samples, or maps start times to samples. Samples may be [channels, samples]."""
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        tracks = [track if isinstance(track, dict) else {0: track} for track in tracks]
        layout = layout or ("mono" if next(iter(tracks[0].values())).ndim == 1 else "stereo")
        streams = [output.add_stream(codec, RATE, layout=layout) for _ in tracks]
        if default is not None:
            streams[default].disposition = av.stream.Disposition.default
        packets = []
        if video_seconds:
            video = output.add_stream("mpeg4", 1, width=16, height=16)
            for _ in range(video_seconds):
                packets += video.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8)))
            packets += video.encode(None)
        for stream, track in zip(streams, tracks, strict=True):
            packets += _packets(stream, track, layout)
        output.mux(sorted(packets, key=lambda packet: packet.pts * packet.time_base))
    return file.getvalue()


def _packets(stream, pieces, layout):
    """Encode the pieces as one stream, and then move each packet to its piece's time."""
    samples = np.atleast_2d(np.concatenate(list(pieces.values()), -1)).astype(np.float32)
    frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
    frame.sample_rate, frame.pts, frame.time_base = RATE, 0, Fraction(1, RATE)
    packets = stream.encode(frame) + stream.encode(None)
    firsts = np.cumsum([0, *(piece.shape[-1] for piece in pieces.values())])[:-1]
    for packet in packets:
        index = max(0, np.searchsorted(firsts, packet.pts, "right") - 1)
        packet.pts = packet.dts = packet.pts + int(list(pieces)[index] * RATE - firsts[index])
    return packets


def damaged(file, start_seconds, end_seconds):
    """Overwrite the audio packets that start between these times."""
    with av.open(io.BytesIO(file)) as container:
        packets = [packet for packet in container.demux(audio=0) if packet.size]
        hit = [bytes(packet) for packet in packets if start_seconds <= packet.pts * packet.time_base < end_seconds]
    for data in hit:
        file = file.replace(data, b"\x21" * len(data))
    return file
