"""What counts as one clip, at the encoder's own port and through the gateway."""

import grpc
import numpy as np
import pytest

from helpers import QUESTION, encode_audio, stage_status
from voxmesh.core.chunk import Chunk, tensor_to_proto
from voxmesh.media.audio import decode_audio
from voxmesh.v1.gateway_pb2 import ChatRequest
from voxmesh.v1.gateway_pb2_grpc import GatewayStub
from voxmesh.v1.stages_pb2 import StageRequest
from voxmesh.v1.stages_pb2_grpc import EncoderStub
from voxmesh.v1.types_pb2 import Media, Message, Options, Part

WAV = QUESTION.read_bytes()


def encode(mesh, chunks):
    with grpc.insecure_channel(stage_status(mesh)["encoder"].address) as channel:
        *responses, _ = EncoderStub(channel).Encode(StageRequest(chunk=chunk.to_proto()) for chunk in chunks)
    return [response.chunk.text for response in responses]


def stream(rate, num_chunks):
    parts = np.array_split(decode_audio(WAV, rate or 16000), num_chunks)
    return [Chunk("audio_samples", tensors={"samples": part}, sample_rate=rate) for part in parts]


@pytest.mark.parametrize(("rate", "num_chunks"), [(0, 1), (48000, 1), (0, 100), (44100, 100)])
def test_a_stream_at_any_rate_is_one_clip(mesh, rate, num_chunks):
    [text] = encode(mesh, stream(rate, num_chunks))
    assert "capital of France" in text


def test_a_boundary_or_a_file_ends_a_clip(mesh):
    first = stream(0, 3)
    first[-1].boundary = True
    file = Chunk("audio", tensors={"file": np.frombuffer(WAV, np.uint8)})
    texts = encode(mesh, [*first, *stream(48000, 2), file, file])
    assert [text.count("capital of France") for text in texts] == [1] * 4


def test_the_clips_of_a_chat_stay_apart_however_short(mesh):
    samples = Media(kind="audio_samples", tensors={"samples": tensor_to_proto(decode_audio(WAV, 16000))})
    short = [
        Media(kind="audio", file=encode_audio(np.full(num_samples, 0.1, np.float32), rate))
        for num_samples in (1, 7, 20)
        for rate in (8000, 16000, 48000)
    ]
    message = Message(role="user", parts=[Part(media=media) for media in (samples, samples, *short)])
    with grpc.insecure_channel(mesh.grpc_address) as channel:
        for skip_vad in (False, True):
            options = Options(max_tokens=1, hearing={"skip_vad": skip_vad})
            events = GatewayStub(channel).Chat(ChatRequest(messages=[message], options=options, text_only=True))
            heard = [event.heard for event in events if event.HasField("heard")]
            assert [text.count("capital of France") for text in heard] == [1, 1] + [0] * len(short)
