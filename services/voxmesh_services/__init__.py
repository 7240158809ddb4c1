"""The processes of a mesh, and the command that starts them."""

from voxmesh_services.host.telemetry import disable_telemetry

disable_telemetry()  # here, since every process starts through this package
