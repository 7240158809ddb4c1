"""How far Qwen3-TTS 0.6B's 16-bit, int8 and int4 kernels are from float32, on random weights.

It is teacher-forced: every back end reads the same text tokens and the same frames, which are random too.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from harness.common import print_head, print_machine, print_row
from tts.configs import PUBLISHED, write_configs
from voxmesh.core.settings import Settings
from voxmesh.kernels import Kernels, choose_kernels
from voxmesh.kernels.layout import Layout, bare_span
from voxmesh.models.qwen3_tts.source import Source
from voxmesh.models.qwen3_tts.talker import load_model
from voxmesh.scheduling.memory import DEFAULT_CACHE_BUDGET
from voxmesh.scheduling.scheduler import blocks_for
from voxmesh.stages.talker.codec_model import Prefill
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh.weights.tensors import RandomWeights

FRAMES = 128


def log_probabilities(source: Source, kernels: Kernels) -> tuple[Tensor, Tensor]:
    """Return those of each frame's first code, and of its other codes."""
    take = RandomWeights().take
    settings = Settings(kv_cache_tokens=2 * FRAMES, max_batch_rows=FRAMES)
    model = load_model(source, take, kernels, settings, DEFAULT_CACHE_BUDGET)
    size = source.predictor.vocab_size
    rows = np.random.default_rng(0).integers(size, size=(FRAMES + 1, 1 + model.num_codebooks))
    positions = np.arange(FRAMES, dtype=np.float32)[:, None].repeat(3, 1)
    layout = Layout([bare_span(0, FRAMES, range(blocks_for(FRAMES)))], kernels.device)
    hidden = model.decoder.norm(model.prefill([Prefill(rows[:-1], np.zeros((0, 0)), positions)], layout))

    predictor, codes = model.predictor, torch.from_numpy(rows[1:, 1:])
    decoder, count = predictor._decoder, model.num_codebooks
    embedded = [predictor.embeddings[index - 1, codes[:, index]] for index in range(1, count - 1)]
    x = torch.stack([hidden, model._embeddings[codes[:, 0]], *embedded], 1).to(hidden.dtype).flatten(0, 1)
    layout, angles = predictor._layout_and_angles(FRAMES, 0, count)
    x = decoder.norm(decoder.stack(x, angles, layout, range(len(decoder.layers)))).unflatten(0, (FRAMES, count))
    heads = [take(f"talker.code_predictor.lm_head.{index}.weight", size, x.shape[2]) for index in range(count - 1)]
    others = torch.cat([kernels.head(head)(x[:, index].contiguous()) for index, head in enumerate(heads, 1)])
    return model._head(hidden)[:, :size].float().log_softmax(1), others.float().log_softmax(1)


@torch.inference_mode()
def main() -> None:
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        source = Source(Checkpoint(str(write_configs(Path(folder), PUBLISHED["0.6B"], "custom_voice"))))
        exact = log_probabilities(source, choose_kernels("cpu", "float32"))
        results = {q: log_probabilities(source, choose_kernels("cpu", "auto", q)) for q in (None, "int8", "int4")}
    print_head("Against float32", "First code: mean KL", "same best code", "Other codes: mean KL", "same best code")
    for quantize, result in results.items():
        cells = []
        for expected, rounded in zip(exact, result, strict=True):
            divergence = (expected.exp() * (expected - rounded)).sum(1).mean()
            cells += [f"{divergence:.1e}", f"{(expected.argmax(1) == rounded.argmax(1)).float().mean():.1%}"]
        print_row(quantize or "16-bit", *cells)


if __name__ == "__main__":
    main()
