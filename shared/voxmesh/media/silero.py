"""Silero's voice activity model, with its convolutions as matrix products.

A convolution in the published graph sees at most four positions, and onnxruntime runs it frame by frame. As one
product over all the frames, the same arithmetic takes a third of the time.
"""

import importlib.metadata
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

MODEL_FILE = "silero_vad/data/silero_vad_16k_sequence.onnx"  # Importing its package would load torch.
FFT_SAMPLES = 256
HOP_SAMPLES = 128
REFLECTED_SAMPLES = 64
NUM_POSITIONS = 4  # of the spectrogram, in one frame
STRIDES = (1, 2, 2, 1)
GRAPH = """
<ir_version: 8, opset_import: ["": 16]>
silero (float[frames, streams, 4, 256] windows, float[1, streams, 128] hidden, float[1, streams, 128] cell)
    => (float[frames, 1, streams, 1] probs, float[1, streams, 128] next_hidden, float[1, streams, 128] next_cell) {
    real = MatMul(windows, cosines)
    imaginary = MatMul(windows, sines)
    real_power = Mul(real, real)
    imaginary_power = Mul(imaginary, imaginary)
    power = Add(real_power, imaginary_power)
    magnitude = Sqrt(power)
    flat_shape = Constant<value_ints = [0, 0, -1]>()
    x0 = Reshape(magnitude, flat_shape)
    LAYERS
    states, next_hidden, next_cell = LSTM<hidden_size = 128>(x4, lstm_input, lstm_hidden, lstm_bias, , hidden, cell)
    rectified = Relu(states)
    product = MatMul(rectified, output_weight)
    logits = Add(product, output_bias)
    probs = Sigmoid(logits)
}
"""
LAYER = "product{i} = MatMul(x{i}, weight{i})  sum{i} = Add(product{i}, bias{i})  x{next} = Relu(sum{i})\n"


def onnx_session(model: Path | bytes) -> Any:
    """Load an ONNX model that runs on its caller's thread alone."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def model_path() -> Path:
    return Path(str(importlib.metadata.distribution("silero-vad").locate_file(MODEL_FILE)))


def _as_matrix(weight: np.ndarray, num_positions: int, stride: int) -> np.ndarray:
    """Turn a padded convolution's [outputs, inputs, 3] into [positions, inputs, output positions, outputs]."""
    starts = range(0, num_positions, stride)
    matrix = np.zeros((num_positions + 2, weight.shape[1], len(starts), len(weight)), np.float32)
    for index, start in enumerate(starts):
        matrix[start : start + 3, :, index] = weight.T
    return matrix[1:-1]


@cache
def silero() -> Any:
    import onnx

    published = onnx.load(model_path()).graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in published.initializer}
    [lstm] = [node for node in published.node if node.op_type == "LSTM"]
    weights = dict(zip(("lstm_input", "lstm_hidden", "lstm_bias"), map(stored.get, lstm.input[1:4]), strict=True))
    weights["cosines"], weights["sines"] = np.split(stored["stft.forward_basis_buffer"][:, 0].T, 2, axis=1)
    weights |= {"output_weight": stored["output.weight"][0], "output_bias": stored["output.bias"]}
    num_positions = NUM_POSITIONS
    for index, stride in enumerate(STRIDES):
        matrix = _as_matrix(stored[f"encoder.{index}.weight"], num_positions, stride)
        num_positions = matrix.shape[2]
        weights[f"weight{index}"] = matrix.reshape(-1, num_positions * matrix.shape[3])
        weights[f"bias{index}"] = np.tile(stored[f"encoder.{index}.bias"], num_positions)
    layers = "".join(LAYER.format(i=index, next=index + 1) for index in range(len(STRIDES)))
    model = onnx.parser.parse_model(GRAPH.replace("LAYERS", layers))
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(w), name) for name, w in weights.items())
    return onnx_session(model.SerializeToString())


def run_silero(frames: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Map [frames, streams, samples] and the LSTM's [2, streams, width] to [frames, streams] and its next state."""
    padded = np.concatenate([frames, frames[..., -2 : -2 - REFLECTED_SAMPLES : -1]], -1)
    windows = np.ascontiguousarray(sliding_window_view(padded, FFT_SAMPLES, -1)[:, :, ::HOP_SAMPLES])
    probs, *next_state = silero().run(None, {"windows": windows, "hidden": state[:1], "cell": state[1:]})
    return probs[:, 0, :, 0], np.concatenate(next_state)
