"""All that a model in another package imports. docs/add-a-model.md explains it. Importing it does not load torch."""

from voxmesh.core.chunk import Chunk
from voxmesh.core.draws import Stream
from voxmesh.core.schema import NO_TENSORS, Dim, Edge, Field, Schema
from voxmesh.runtime.worker import Job, Worker
from voxmesh.stages.declaration import LoadContext, Model, StageSpec
from voxmesh.stages.encoder.recognizer import Clip, Transcript, WindowedListener
from voxmesh.stages.encoder.worker import EncoderWorker
from voxmesh.stages.talker.clause_talker import ClauseTalker
from voxmesh.stages.talker.clause_voice import Clause, ClauseVoice
from voxmesh.stages.vocoder.span_vocoder import SpanDecoder, SpanVocoder
from voxmesh.stages.vocoder.worker import VocoderWorker
from voxmesh.transcripts.segments import Token
from voxmesh.v1.types_pb2 import Capabilities
from voxmesh.weights.checkpoint import Checkpoint

__all__ = [
    "NO_TENSORS",
    "Capabilities",
    "Checkpoint",
    "Chunk",
    "Clause",
    "ClauseTalker",
    "ClauseVoice",
    "Clip",
    "Dim",
    "Edge",
    "EncoderWorker",
    "Field",
    "Job",
    "LoadContext",
    "Model",
    "Schema",
    "SpanDecoder",
    "SpanVocoder",
    "StageSpec",
    "Stream",
    "Token",
    "Transcript",
    "VocoderWorker",
    "WindowedListener",
    "Worker",
]
