import os

import pytest
import torch

from helpers import VOICES, assert_idle, launch
from voxmesh import Client

torch.set_grad_enabled(False)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported


@pytest.fixture(scope="session")
def default_mesh():
    with launch(voice=VOICES) as mesh:
        yield mesh


@pytest.fixture
def mesh(default_mesh):
    """The cascade on real weights with default settings. Each test must leave it empty."""
    yield default_mesh
    assert_idle(default_mesh)


@pytest.fixture
def client(mesh):
    with Client(mesh.grpc_address) as client:
        yield client
