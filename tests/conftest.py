import gc
import os

import pytest
import torch
from hypothesis import settings

from helpers import VOICES, assert_idle, launch
from voxmesh import Client

pytest_plugins = ["browser"]
torch.set_grad_enabled(False)
torch.set_num_threads(1)  # two test processes run side by side, and spinning threads would starve each other
os.environ["OMP_NUM_THREADS"] = os.environ["VOXMESH_THREADS"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a mesh go to one process."""
    sharing = {
        item.path: name for item in items for name in ("default_mesh", "exact_mesh") if name in item.fixturenames
    }
    for item in items:
        item.add_marker(pytest.mark.xdist_group(sharing.get(item.path, item.path.stem)))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch and transformers


@pytest.fixture(scope="session")
def default_mesh():
    with launch(voice=VOICES, wyoming_port=0) as mesh:
        yield mesh


@pytest.fixture(scope="session")
def exact_mesh(tmp_path_factory):
    """The cascade on real weights in float32, with tools in its chat template and short queues."""
    from tiny_thinkers import write_smol_with_tools  # here, so that the unit tests need not import transformers

    thinker = str(write_smol_with_tools(tmp_path_factory.mktemp("smol")))
    options = {"max_batch_tokens": 24, "stream_window": 2, "silence_seconds": 1.5, "mesh_secret": "hush"}
    options["batch_rows"] = {"encoder": 1}
    with launch(thinker=thinker, dtype="float32", voice=VOICES, **options) as mesh:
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
