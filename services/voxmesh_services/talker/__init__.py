"""The talker's gRPC service."""

from voxmesh.v1.stages_pb2_grpc import add_TalkerServicer_to_server
from voxmesh_services.host.stage import StageService


class Service(StageService):
    stage = "talker"
    register = add_TalkerServicer_to_server
    Talk = StageService.work
