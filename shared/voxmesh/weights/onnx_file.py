"""Reading the nodes and tensors of an ONNX file."""

from pathlib import Path

import onnx
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from voxmesh.errors import StartupError
from voxmesh.weights.tensors import check_finite


def read_graph(path: Path) -> onnx.GraphProto:
    try:
        return onnx.load(path).graph
    except DecodeError as error:
        raise StartupError(f"{path} is damaged: {error}") from None


def read_tensor(initializer: onnx.TensorProto, path: Path) -> Tensor:
    return check_finite(torch.tensor(onnx.numpy_helper.to_array(initializer)), initializer.name, path)
