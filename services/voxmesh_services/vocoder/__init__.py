"""The vocoder's gRPC service."""

from voxmesh.v1.stages_pb2_grpc import add_VocoderServicer_to_server
from voxmesh_services.host.stage import StageService


class Service(StageService):
    stage = "vocoder"
    register = add_VocoderServicer_to_server
    Vocode = StageService.work
