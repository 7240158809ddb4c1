"""Compares a back end with the float32 reference, on one random layer as wide as Qwen3-Omni's thinker."""

import torch
from torch import Tensor
from transformers import Qwen3MoeConfig

from voxmesh.kernels import Kernels
from voxmesh.kernels.layout import Layout, bare_span
from voxmesh.layers.decoder import Decoder
from voxmesh.weights.tensors import RandomWeights

CONFIG = {"num_hidden_layers": 1, "head_dim": 128, "num_experts": 8, "norm_topk_prob": True}
STEPS = ((0, 21), (21, 4), (25, 1))  # Each is a start and a token count: a prefill, a verification and a decode.
CACHE_TOKENS = 32


def _outputs(kernels: Kernels) -> Tensor:
    decoder = Decoder(RandomWeights(kernels.device).take, kernels, Qwen3MoeConfig(**CONFIG), CACHE_TOKENS)
    decoder.capture("the check's step")
    generator = torch.Generator().manual_seed(0)
    outputs = []
    for start, count in STEPS:
        x = kernels.place(torch.randn(count, len(decoder.norm.weight), generator=generator))
        outputs.append(decoder(x, Layout([bare_span(start, count, [1, 0])], kernels.device)) - x)
    return torch.cat(outputs).float().cpu()


@torch.inference_mode()
def relative_error(kernels: Kernels) -> float:
    """Return the error in what the layer adds to its input.

    Every token visits all experts, so rounding cannot change its route.
    """
    expected = _outputs(Kernels(kernels.device, torch.float32))
    return float((_outputs(kernels) - expected).norm() / expected.norm())
