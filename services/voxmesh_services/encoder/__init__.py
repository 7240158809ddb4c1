"""The encoder's gRPC service."""

from voxmesh.v1.stages_pb2_grpc import add_EncoderServicer_to_server
from voxmesh_services.host.stage import StageService


class Service(StageService):
    stage = "encoder"
    register = add_EncoderServicer_to_server
    Encode = StageService.work
