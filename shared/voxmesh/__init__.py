"""voxmesh: a serving mesh for models that listen, think and speak."""

from voxmesh.client import AsyncClient, Client, save_wav
from voxmesh.errors import MeshError, StartupError
from voxmesh.local import LocalMesh, start_mesh

__all__ = ["AsyncClient", "Client", "LocalMesh", "MeshError", "StartupError", "save_wav", "start_mesh"]
