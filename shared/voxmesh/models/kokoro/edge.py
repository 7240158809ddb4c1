"""What Kokoro's talker sends its vocoder. Each chunk is one whole utterance, or only a pause."""

from voxmesh.core.schema import NO_TENSORS, Dim, Edge, Field, Schema

MAX_FRAMES = 8000
FRAMES = Dim("frames", dynamic=True, max=MAX_FRAMES)
PROSODY = Schema(
    frames=Field("float32", FRAMES, Dim("channels", 512)),
    curves=Field("float32", FRAMES, Dim("pitch_and_energy", 2), Dim("half_frames", 2)),
    style=Field("float32", Dim("style", 128)),
    # Only this range of the frames is played. The rest is silence, which the decoder's norms average over.
    kept=Field("int64", Dim("start_and_end", 2), values=range(MAX_FRAMES + 1)),
)
PROSODY_EDGE = Edge(prosody=PROSODY, pause=NO_TENSORS)
