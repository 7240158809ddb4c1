"""A neural codec's decoder, streaming and batched. Each frame is computed once, and equals one whole decode's."""

import copy
import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from voxmesh.core.chunk import Chunk
from voxmesh.core.schema import Dim, Field, Schema
from voxmesh.core.settings import Settings
from voxmesh.engine.memory import StageSize
from voxmesh.engine.steps import is_on_cpu
from voxmesh.errors import Overloaded, StartupError
from voxmesh.kernels import Kernels
from voxmesh.kernels.cpu.heap import keep_freed_memory
from voxmesh.kernels.graphs import GraphRunner, Inputs
from voxmesh.kernels.layout import Layout, UniformLayout
from voxmesh.kernels.streaming import SILENCE, Chunks
from voxmesh.layers.decoder import Decoder
from voxmesh.layers.sizes import attention_weights, feed_forward_weights, key_values_per_token
from voxmesh.layers.waveform import Activations, waveform_layers, waveform_tails, waveform_weights
from voxmesh.scheduling.blocks import BLOCK_TOKENS
from voxmesh.scheduling.scheduler import blocks_for
from voxmesh.stages.vocoder.worker import FrameStream, VocoderModel
from voxmesh.weights.tensors import Take, under

SAMPLE_RATE = 24_000
MAX_INPUT_FRAMES = 2**20
LAYER_SCALES = {"self_attn.o_proj": "self_attn_layer_scale", "mlp.down_proj": "mlp_layer_scale"}
# A step's time is proportional to its frames times the square of decoder_dim. This is 100 frames at the published size.
CPU_STEP_COST = 100 * 1536**2
REPLAY_FRAMES = 256  # A step with more frames takes several graph replays, which bounds the graphs' memory.
# This estimates a replay's fixed cost. Less padding than this is cheaper than another replay.
REPLAY_OVERHEAD_FRAMES = 48


def codes_schema(config: Any, min_frames: int = 1, max_frames: int = MAX_INPUT_FRAMES) -> Schema:
    dims = Dim("frames", dynamic=True, min=min_frames, max=max_frames), Dim("codebooks", config.num_quantizers)
    return Schema(codes=Field("int64", *dims, values=range(config.codebook_size)))


def frame_samples(config: Any) -> int:
    return math.prod([*config.upsampling_ratios, *config.upsample_rates])


class CodecInput(NamedTuple):
    """A chunk of a stream. It refers to nothing that changes, so the stream may go on or close while a step runs."""

    codes: np.ndarray
    reference: Chunk | None  # The chunk starts an utterance, which continues this chunk's codes.
    source_tails: int
    target_tails: int
    frames: int
    position: int
    slot: int


def first_tails(slot: int) -> int:
    """Return the first of the two slots of convolution tails that belong to a stream's slot."""
    return 2 * slot + 1


class CodeStream(FrameStream):
    """The stream's slot holds its attention window in a ring of blocks, so time and memory per frame stay flat.

    Steps run in the order of their launches, and a stream reads only what it wrote, so its slot is free once it closes.

    A chunk of kind "reference" ends an utterance and starts the next, as if its codes had just been decoded.
    """

    sample_rate = SAMPLE_RATE

    def __init__(self, free_slots: list[int], codebooks: int) -> None:
        self._free_slots = free_slots
        self._slot = free_slots.pop()
        self._codes = np.zeros((0, codebooks), np.int64)
        self._position = 0
        self._ended = False
        self._tails = SILENCE
        self._reference: Chunk | None = None  # `_codes` continue this, and none of them has been taken.
        self._next_reference: Chunk | None = None  # This ends `_codes`, and the codes after it continue it.

    def push(self, chunk: Chunk) -> None:
        codes = chunk.tensors["codes"]
        if chunk.kind == "reference":
            self._next_reference = chunk
            return
        if reference := self._next_reference:  # The worker had no room for this chunk until `_codes` were taken.
            self._position = len(reference.tensors["codes"])
            self._tails = first_tails(self._slot) if self._position else SILENCE
            self._reference = reference if self._position else None
            self._next_reference = None
        self._codes = np.concatenate([self._codes, codes]) if len(self._codes) else codes

    def end(self) -> None:
        self._ended = True

    def ready(self) -> tuple[int, bool]:
        return len(self._codes), self._ended or self._next_reference is not None

    def take(self, frames: int) -> CodecInput:
        reference, self._reference = self._reference, None
        source = self._tails
        self._tails = first_tails(self._slot) + source % 2  # The stream alternates between two slots for its tails.
        row = CodecInput(self._codes[:frames], reference, source, self._tails, frames, self._position, self._slot)
        self._codes = self._codes[frames:]
        self._position += frames
        return row

    def close(self) -> None:
        self._free_slots.append(self._slot)


def ring_blocks(config: Any, chunk_frames: int) -> int:
    """Count the blocks for the longest chunk and its first frame's window.

    Padding then overwrites only expired keys.
    """
    return blocks_for(config.sliding_window - 1 + chunk_frames)


def plan_replays(lengths: Sequence[int], max_rows: dict[int, int]) -> list[tuple[int, list[int]]]:
    """Return each replay's chunk size and rows. `max_rows` gives a replay's row limit by chunk size, largest first.

    The rows of one size join the replay of a larger size, if they fit and their padding costs less than a replay.
    """
    by_length = defaultdict(list)
    for index, length in enumerate(lengths):
        by_length[length].append(index)
    by_size: dict[int, list[int]] = {size: [] for size in max_rows}
    for length, indices in by_length.items():
        by_size[min(size for size in max_rows if size >= length)] += indices
    replays: list[tuple[int, list[int]]] = []
    for size, indices in by_size.items():
        if replays:
            larger_size, larger_indices = replays[-1]
            fits = len(larger_indices) + len(indices) <= max_rows[larger_size]
            if fits and len(indices) * (larger_size - size) <= REPLAY_OVERHEAD_FRAMES:
                larger_indices += indices
                continue
        replays += [(size, indices[at : at + max_rows[size]]) for at in range(0, len(indices), max_rows[size])]
    return replays


def _with_layer_scales(take: Take) -> Take:
    """Fold each layer scale into the projection before it, so that a plain decoder can run the layers."""

    def scaled(name: str, *shape: int) -> Tensor:
        tensor = take(name, *shape)
        for projection, scale in LAYER_SCALES.items():
            if projection in name:
                factors = take(f"{name.partition(projection)[0]}{scale}.scale", shape[0])
                return tensor.float() * factors.view(-1, *[1] * (tensor.ndim - 1))
        return tensor

    return scaled


def vocoder_size(config: Any, settings: Settings, waveform_width: int, embedding_width: int) -> StageSize:
    embeddings = config.num_quantizers * config.codebook_size * embedding_width
    transformer = attention_weights(config) + feed_forward_weights(config)
    ring_tokens = ring_blocks(config, settings.max_chunk_frames or CodecVocoder.max_chunk_frames) * BLOCK_TOKENS
    # A request keeps each convolution's old and new tail.
    per_request = ring_tokens * key_values_per_token(config) + 2 * waveform_tails(config, waveform_width)
    return StageSize(
        unquantized=embeddings + transformer + waveform_weights(config, waveform_width),
        buffers=settings.max_requests_with_turns * per_request,
    )


class CodecVocoder(VocoderModel):
    """Codes pass through a subclass's embedding, a transformer with a sliding window, and `waveform_layers`."""

    first_chunk_frames = 1
    max_chunk_frames = 25

    def __init__(
        self, config: Any, take: Take, kernels: Kernels, settings: Settings, waveform_width: int, trims_start: bool
    ) -> None:
        """This may capture graphs, so a subclass calls it after loading its own layers."""
        self._config = config
        self._kernels = kernels
        self._frame_samples = frame_samples(config)
        self._lead_samples = reduce(lambda lead, rate: (lead + 1) * rate, config.upsample_rates, 0) * trims_start
        if self._lead_samples >= self._frame_samples:
            raise StartupError("code2wav's upsampling rates leave no samples of a reply's first frame")
        chunk_frames = self._chunk_frames = settings.max_chunk_frames or self.max_chunk_frames
        on_gpu = not is_on_cpu(kernels)
        self.decodes_on_arrival = on_gpu
        step_cost = CPU_STEP_COST * (4 if on_gpu else 1)
        self.max_batch_frames = min(step_cost // config.decoder_dim**2, settings.rows("vocoder") * chunk_frames)
        self._ring_blocks = ring_blocks(config, chunk_frames)
        self._num_slots = settings.max_requests_with_turns
        self._free_slots = list(reversed(range(self._num_slots)))
        as_llama = copy.copy(config)
        as_llama.model_type = "llama"
        layers = _with_layer_scales(under(take, "pre_transformer."))
        self._decoder = Decoder(layers, kernels, as_llama, self._num_slots * self._ring_blocks * BLOCK_TOKENS)
        self._layers = waveform_layers(take, kernels, config, first_tails(self._num_slots), waveform_width, trims_start)
        self._codebook_offsets = torch.arange(config.num_quantizers, device=kernels.device) * config.codebook_size
        # A CPU's cost grows with the frames, so it pads nothing. A GPU's cost grows with the launches.
        self._pads = bool(kernels.max_graph_tokens) or kernels.device.type != "cpu"
        if not self._pads:
            keep_freed_memory()
        sizes = {min(2**exponent, chunk_frames) for exponent in range(chunk_frames.bit_length() + 1)}
        self._max_rows = {
            frames: min(max(1, REPLAY_FRAMES // frames), settings.rows("vocoder"), self._num_slots)
            for frames in sorted(sizes, reverse=True)
        }
        self._runners: dict[tuple[int, bool], GraphRunner] = {}
        for frames in self._max_rows:
            self._runner(frames, drops_lead=False)

    def warm_up(self) -> None:
        stream = self.open("")
        stream.push(Chunk("codes", tensors={"codes": np.zeros((1, self._config.num_quantizers), np.int64)}))
        self.decode([stream.take(1)])
        stream.close()

    def gauges(self) -> dict[str, int]:
        return {"windows_held": self._num_slots - len(self._free_slots)}

    def open(self, voice: str) -> CodeStream:
        if not self._free_slots:
            raise Overloaded(f"the vocoder holds its limit of {self._num_slots} requests")
        return CodeStream(self._free_slots, self._config.num_quantizers)

    @abstractmethod
    def _embed(self, table_rows: Tensor, chunks: Chunks) -> Tensor:
        """Return the transformer's input. `table_rows` are the codes, numbered through all the codebooks."""

    def _project(self, hidden: Tensor) -> Tensor:
        """Return the waveform layers' input, from the transformer's output."""
        return hidden

    def _resume_after(self, reference: Chunk, slot: int) -> None:
        """Put the state after a reference's codes into a slot. Only a model that takes references overrides this."""
        raise NotImplementedError

    def _transform(self, layout: Layout, codes: Tensor, positions: Tensor, table: Tensor) -> Tensor:
        decoder = self._decoder
        x = self._embed(codes + self._codebook_offsets, Chunks(table)).flatten(0, 1)
        x = decoder.norm(decoder.stack(x, decoder.rotary(positions.flatten()), layout, range(len(decoder.layers))))
        return self._project(x).unflatten(0, codes.shape[:2])

    def _to_samples(self, x: Tensor, table: Tensor, drops_lead: bool = False) -> Tensor:
        activations = Activations(x, Chunks(table), drops_lead)
        for layer in self._layers:
            activations = layer(activations)
        return activations.x[:, :, 0].float().clamp(-1, 1)

    def _forward(self, drops_lead: bool, layout: Layout, codes: Tensor, positions: Tensor, table: Tensor) -> Tensor:
        """Decode codes [rows, frames, codebooks] to samples [rows, time]. `Chunks` describes `table`."""
        return self._to_samples(self._transform(layout, codes, positions, table), table, drops_lead)

    def _runner(self, frames: int, drops_lead: bool) -> GraphRunner:
        if (frames, drops_lead) not in self._runners:
            self._runners[frames, drops_lead] = GraphRunner(
                f"code2wav's chunks of {frames} frames",
                self._kernels,
                partial(self._forward, drops_lead),
                partial(self._example, frames),
                self._max_rows.get(frames, 0),
                replace(self._decoder.paging, row_tokens=frames),
            )
        return self._runners[frames, drops_lead]

    def _inputs(self, frames: int, rows: Sequence[CodecInput]) -> Inputs:
        numbers = np.array([row[2:] for row in rows], np.int64)
        lengths, positions, slots = numbers[:, 2:].T
        expired_blocks = np.maximum(0, positions - self._config.sliding_window + 1) // BLOCK_TOKENS
        steps = np.arange(frames)
        codes = np.zeros((len(rows), frames, self._config.num_quantizers), np.int64)
        codes[steps < lengths[:, None]] = np.concatenate([row.codes for row in rows])
        ring = self._ring_blocks  # The table has one more entry, since a window can start and end in the same block.
        tables = slots[:, None] * ring + (expired_blocks[:, None] + np.arange(ring + 1)) % ring
        layout = UniformLayout(positions - expired_blocks * BLOCK_TOKENS, frames, tables, self._kernels.device)
        return [layout, codes, positions[:, None] + steps, np.ascontiguousarray(numbers[:, :3])]

    def _example(self, frames: int, count: int) -> Inputs:
        config = self._config
        codes = np.random.default_rng(0).integers(config.codebook_size, size=(count, frames, config.num_quantizers))
        rows = [CodecInput(codes[slot], None, SILENCE, first_tails(slot), frames, 0, slot) for slot in range(count)]
        return self._inputs(frames, rows)

    def _batches(self, rows: Sequence[CodecInput]) -> list[tuple[int, bool, list[int]]]:
        """Return the chunk size, `drops_lead` and the row indices of each forward pass."""
        if self._pads:
            replays = plan_replays([row.frames for row in rows], self._max_rows)
            return [(frames, False, indices) for frames, indices in replays]
        by_shape = defaultdict(list)
        for index, row in enumerate(rows):
            by_shape[row.frames, row.position == 0 and self._lead_samples > 0].append(index)
        return [(frames, is_first, indices) for (frames, is_first), indices in by_shape.items()]

    def launch(self, rows: Sequence[CodecInput]) -> Callable[[], list[np.ndarray]]:
        for row in rows:
            if row.reference:
                self._resume_after(row.reference, row.slot)
        downloads = []
        for frames, drops_lead, indices in self._batches(rows):
            output = self._runner(frames, drops_lead)(*self._inputs(frames, [rows[index] for index in indices]))
            downloads.append((indices, 0 if drops_lead else self._lead_samples, self._kernels.download(output)))

        def collect() -> list[np.ndarray]:
            results = {}
            for indices, lead_samples, wait in downloads:
                for index, samples in zip(indices, wait(), strict=True):
                    row = rows[index]
                    start = lead_samples if row.position == 0 else 0
                    results[index] = samples[start : row.frames * self._frame_samples]
            return [results[index] for index in range(len(rows))]

        return collect

    def decode(self, rows: Sequence[CodecInput]) -> list[np.ndarray]:
        return self.launch(rows)()
