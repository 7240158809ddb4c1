"""voxmesh: a serving mesh for models that listen, think and speak."""

from voxmesh.client import AsyncClient, Client, save_wav
from voxmesh.errors import MeshError

__all__ = ["AsyncClient", "Client", "MeshError", "save_wav"]
