"""Clients of the gateway's gRPC API. A failed call raises a subclass of `MeshError`."""

from voxmesh.client.async_client import AsyncClient
from voxmesh.client.gateways import DEFAULT_ADDRESS
from voxmesh.client.requests import make_options, make_request
from voxmesh.client.results import join_transcription, save_wav
from voxmesh.client.sync_client import Client

__all__ = ["DEFAULT_ADDRESS", "AsyncClient", "Client", "join_transcription", "make_options", "make_request", "save_wav"]
