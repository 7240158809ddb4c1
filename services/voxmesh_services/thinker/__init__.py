"""The thinker's gRPC service."""

from voxmesh.v1.stages_pb2_grpc import add_ThinkerServicer_to_server
from voxmesh_services.host.stage import StageService


class Service(StageService):
    stage = "thinker"
    register = add_ThinkerServicer_to_server
    Think = StageService.work
