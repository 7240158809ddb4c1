"""code2wav's launches: what they compute, what they allocate, and the Triton kernels of its convolutions."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")

from graphs import tensors_in
from helpers import DEVICE, ROOT, assert_same_audio
from tiny_omni import random_codes, write_omni
from voxmesh.core.chunk import Chunk
from voxmesh.core.settings import Settings
from voxmesh.errors import Overloaded, StartupError
from voxmesh.kernels import Kernels, choose_kernels, streaming
from voxmesh.kernels.cuda import backend, fused
from voxmesh.kernels.cuda.fused import convolutions
from voxmesh.kernels.layout import Layout, UniformLayout
from voxmesh.kernels.reference import LayerNorm
from voxmesh.kernels.streaming import SILENCE, Chunks, Snake
from voxmesh.layers import waveform
from voxmesh.models.qwen3_omni.loading import build_worker
from voxmesh.models.qwen3_omni.reference import Reference
from voxmesh.models.qwen3_omni.source import Source
from voxmesh.stages.vocoder.codec_vocoder import CodeStream, plan_replays

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in Triton's interpreter
EXACT = Kernels(DEVICE, torch.float32)
META = torch.device("meta")
# The interpreter cannot multiply bfloat16.
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16 if DEVICE.type == "cuda" else torch.half])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_omni(tmp_path_factory.mktemp("omni"), "a")


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(str(folder)).model


def vocoder(folder, max_graph_tokens=0, dtype="float32", **settings):
    settings = Settings(**{"model": str(folder), "max_requests": 2, "max_conversations": 1, **settings})
    kernels = Kernels(DEVICE, torch.float32) if dtype == "float32" else choose_kernels("cpu", dtype)
    kernels.max_graph_tokens = max_graph_tokens
    return build_worker("vocoder", Source(settings), settings, kernels)._model


def open_with(model, codes):
    stream = model.open("")
    stream.push(Chunk("codes", tensors={"codes": codes.numpy()}))
    return stream


@pytest.mark.parametrize(
    ("max_graph_tokens", "dtype", "tolerance"), [(0, "float32", 1e-4), (8, "float32", 1e-4), (0, "float16", 5e-3)]
)
@torch.inference_mode()
def test_launches_may_be_read_late_and_a_slot_reused_meanwhile(folder, reference, max_graph_tokens, dtype, tolerance):
    """The window and the longest chunk fill the ring exactly, and short chunks are padded to the longest."""
    model = vocoder(folder, max_graph_tokens, dtype, max_chunk_frames=11)
    for cache in model._decoder.caches:
        cache.fill_(torch.nan)
    for layer in model._layers:
        layer.tails[SILENCE + 1 :] = torch.nan
    plans = [[1, 11, 2, 11, 11, 1, 9], [11, 1, 11, 3, 1, 11, 11]]
    launched = []
    for seed in (0, 2):
        inputs = [random_codes(reference.config, sum(plan), seed + index) for index, plan in enumerate(plans)]
        streams = [open_with(model, codes) for codes in inputs]
        steps = [list(map(CodeStream.take, streams, lengths)) for lengths in zip(*plans, strict=True)]
        for stream in streams:
            stream.close()
        launched.append((inputs, {row.slot for row in steps[0]}, [model.launch(rows) for rows in steps]))
    assert launched[0][1] == launched[1][1]
    for inputs, _, waits in launched:
        with ThreadPoolExecutor(1) as thread:
            results = list(thread.map(lambda wait: wait(), waits))
        for codes, parts in zip(inputs, zip(*results, strict=True), strict=True):
            assert_same_audio(np.concatenate(parts), reference.code2wav(codes.T[None]).ravel().numpy(), tolerance)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a GPU pads")
@torch.inference_mode()
def test_a_cpu_computes_only_the_samples_that_it_returns(folder, reference):
    model = vocoder(folder)
    computed = []
    model._layers.append(lambda signal: computed.append(signal.x.numel()) or signal)
    streams = [open_with(model, random_codes(reference.config, 9)) for _ in range(4)]
    returned = model.decode([streams[0].take(1)])
    returned += model.decode([stream.take(frames) for stream, frames in zip(streams, (3, 3, 3, 5), strict=True)])
    assert sum(computed) == sum(map(len, returned)) and len(computed) == 4


def test_conversations_have_slots_beside_the_requests(folder):
    model = vocoder(folder)
    for _ in range(4):
        model.open("")
    with pytest.raises(Overloaded, match="limit of 4 requests"):
        model.open("")


def test_chunks_share_a_replay_while_their_padding_is_cheap():
    max_rows = {25: 10, 8: 32, 2: 64, 1: 64}
    assert plan_replays([1, 7, 2, 8], max_rows) == [(8, [1, 3, 2, 0])]
    assert plan_replays([25, *[1] * 3], max_rows) == [(25, [0]), (1, [1, 2, 3])]
    assert plan_replays([*[20] * 11, 8], max_rows) == [(25, list(range(10))), (25, [10, 11])]
    assert plan_replays([*[25] * 10, 8], max_rows) == [(25, list(range(10))), (8, [10])]


@pytest.mark.parametrize("count", [1, 8, 19])
def test_a_uniform_layout_is_that_of_its_spans(count):
    layout = UniformLayout(np.array([5, 0, 17]), count, np.arange(9)[::-1].reshape(3, 3), DEVICE)
    plain = Layout(layout.spans, DEVICE)
    assert (layout.offsets, layout.longest) == (plain.offsets, plain.longest)
    for arrays in (plain.block_tables, layout.block_tables), (plain.host_pages(), layout.host_pages()):
        for expected, actual in zip(*arrays, strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


def noise(*shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def chunked_signal(reach, channels, dtype, frame_rows=7):
    """A stream that starts, one with a chunk shorter than its tail, and enough padding to fill a tile."""
    table = torch.tensor([[SILENCE, 1, 3], [2, 3, 1], *[[SILENCE, SILENCE, 0]] * 2], device=DEVICE)
    is_real = torch.arange(3 * frame_rows, device=DEVICE) < frame_rows * table[:, 2:]
    x = noise(*is_real.shape, channels, dtype=dtype)
    x[~is_real] = torch.nan
    tails = noise(5, reach, channels, dtype=dtype)
    tails[SILENCE] = 0
    return x, tails, Chunks(table, frame_rows, lead_rows=4), is_real


def assert_rounds_to(actual, exact):
    tolerance = max(2 * torch.finfo(actual.dtype).eps, 1e-5) * float(exact.abs().max())
    torch.testing.assert_close(actual.float(), exact, rtol=0, atol=tolerance)


@every_dtype
@pytest.mark.parametrize(("taps", "dilation", "outputs", "size"), [(7, 9, 40, 0), (2, 1, 1, 1), (1, 1, 72, 1)])
def test_the_fused_convolution_equals_the_reference(dtype, taps, dilation, outputs, size):
    x, tails, chunks, is_real = chunked_signal((taps - 1) * dilation, 72, dtype)
    weight = noise(outputs, taps, 72, dtype=dtype) * (taps * 72) ** -0.5
    bias, frequency, gain = noise(3, outputs, dtype=dtype)
    snake = Snake(4 * frequency, gain) if outputs > 1 else None
    residual = noise(*x.shape[:2], outputs, dtype=dtype) if taps == 1 else None
    exact_tails = tails.to(torch.float32, copy=True)
    exact_residual = None if residual is None else residual.to(torch.float32, copy=True)
    convolve_exactly = EXACT.streaming_convolution(weight, bias, dilation, snake)
    exact = convolve_exactly(x.float(), exact_tails, chunks, exact_residual, True)
    tile = convolutions.choose_tiles(outputs, 72, dtype)[size]
    convolve = convolutions.FusedConvolution(weight, bias, dilation, snake, (tile, tile))
    for actual, expected in zip(convolve(x, tails, chunks, residual, True), exact, strict=True):
        assert_rounds_to(actual[is_real], expected[is_real])
    assert torch.equal(tails.float(), exact_tails)


@every_dtype
def test_the_fused_depthwise_convolution_equals_the_reference(dtype):
    x, tails, chunks, is_real = chunked_signal(6, 40, dtype, frame_rows=2)
    taps, (bias, scale, shift) = noise(7, 40, dtype=dtype), noise(3, 40, dtype=dtype)
    exact_tails = tails.to(torch.float32, copy=True)
    exact_norm = LayerNorm(scale.float(), shift.float(), 0.1)
    exact = streaming.depthwise(taps.float(), bias.float(), exact_norm, x.float(), exact_tails, chunks)
    actual = convolutions.depthwise(taps, bias, LayerNorm(scale, shift, 0.1), x, tails, chunks)
    assert_rounds_to(actual[is_real], exact[is_real])
    assert torch.equal(tails.float(), exact_tails)


def test_a_convolution_that_saves_wrong_tails_stops_start_up(monkeypatch):
    convolve = convolutions.FusedConvolution.__call__

    def forgetful(self, x, tails, *rest, **options):
        return convolve(self, x, tails.clone(), *rest, **options)

    monkeypatch.setattr(convolutions.FusedConvolution, "__call__", forgetful)
    with pytest.raises(StartupError, match="the convolution kernel for sizes"):
        waveform.WaveformConvolution(
            backend.CudaKernels(DEVICE, torch.float32), 3, torch.ones(4, 2, 4), torch.ones(4), None
        )


class Trace(TorchDispatchMode):
    """The sizes of the tensors that are made, and the launches. Views launch nothing and make nothing."""

    def __init__(self):
        super().__init__()
        self.sizes = []
        self.launches = 0

    def launch(self, *arguments, **options):
        self.launches += 1

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        out = operation(*arguments, **options or {})
        if not operation.is_view:
            self.sizes += [tensor.numel() for tensor in tensors_in(out)]
            self.launches += "empty" not in operation.__name__
        return out


def trace_layers(kernels, monkeypatch):
    """For each layer of the published code2wav: the layer, its trace, and the size of its input or output."""
    monkeypatch.setattr(
        backend.CudaKernels, "_checked", lambda self, key, fast, *_: fast
    )  # there are no values to compare
    config = Source(Settings(model=str(ROOT / "benchmarks/qwen3-omni-30b"), random_weights=True)).config.code2wav_config
    empty = partial(torch.empty, device=META, dtype=torch.bfloat16)
    signal = waveform.Activations(empty(3, 4, config.hidden_size), Chunks(empty(3, 3, dtype=torch.int64)))
    for layer in waveform.waveform_layers(
        lambda _, *shape: empty(shape), kernels, config, 7, config.hidden_size, trims_start=True
    ):
        size = signal.x.numel()
        with Trace() as trace:
            monkeypatch.setattr(fused, "launch", trace.launch)
            signal = layer(signal)
        yield layer, trace, max(size, signal.x.numel())


@pytest.mark.parametrize("back_end", [backend.CudaKernels, Kernels])
@torch.inference_mode()
def test_on_a_gpu_a_convolution_is_one_launch_and_copies_no_taps(back_end, monkeypatch):
    growth = []
    launches = []
    for layer, trace, size in trace_layers(back_end(META, torch.bfloat16), monkeypatch):
        widening = 4 if isinstance(layer, waveform.Upsampler) else 1  # of ConvNeXt's pointwise convolutions
        growth.append(max(trace.sizes) / (size * widening))
        launches.append(trace.launches)
    if back_end is Kernels:
        assert max(growth) >= waveform.TAPS, "the trace sees the reference's copy"
    else:
        assert max(growth) == 1 and launches == [6, 6, *[1] * 30]
