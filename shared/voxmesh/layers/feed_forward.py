"""Gated feed-forward layers, dense and as a mixture of experts."""

from typing import Any

import torch
from torch import Tensor

from voxmesh.kernels import Kernels
from voxmesh.kernels.reference import Linear
from voxmesh.weights.tensors import Take, under

SHARED_EXPERT_TYPES = ("qwen3_omni_moe_talker_text", "qwen3_5_moe_text")


def fused_linear(take: Take, kernels: Kernels, inputs: int, bias: bool = False, **outputs: int) -> Linear:
    """Fuse several projections of one input into one matrix product. `outputs` gives their names and widths."""
    weight = torch.cat([take(f"{name}.weight", size, inputs).to(kernels.device) for name, size in outputs.items()])
    biases = [take(f"{name}.bias", size) for name, size in outputs.items() if bias]
    return kernels.linear(weight, torch.cat(biases) if bias else None)


class GatedMlp:
    def __init__(self, take: Take, kernels: Kernels, hidden: int, inner: int, bias: bool = False) -> None:
        self._gate = kernels.activation(inner)
        self.gate_up = fused_linear(take, kernels, hidden, bias, gate_proj=inner, up_proj=inner)
        self.down = fused_linear(take, kernels, inner, bias, down_proj=hidden)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self._gate(self.gate_up(x)))


class MixtureOfExperts:
    def __init__(self, take: Take, kernels: Kernels, config: Any) -> None:
        hidden = config.hidden_size
        self.top_k = config.num_experts_per_tok
        self.normalize = config.norm_topk_prob
        self.router = kernels.head(take("gate.weight", config.num_experts, hidden))
        self.experts = [
            GatedMlp(under(take, f"experts.{index}."), kernels, hidden, config.moe_intermediate_size)
            for index in range(config.num_experts)
        ]
        self.mix = kernels.mixture(self.experts, self.top_k, self.normalize)
        self.shared = None  # Every token visits the shared expert, which has its own gate.
        if config.model_type in SHARED_EXPERT_TYPES and (inner := config.shared_expert_intermediate_size):
            self.shared = GatedMlp(under(take, "shared_expert."), kernels, hidden, inner)
            self.shared_gate = kernels.head(take("shared_expert_gate.weight", 1, hidden))

    def __call__(self, x: Tensor) -> Tensor:
        return self.routed_by(x, self.router(x))

    def routed_by(self, x: Tensor, logits: Tensor) -> Tensor:
        mixed = self.mix(x, logits)
        return mixed.addcmul_(self.shared_gate(x).sigmoid(), self.shared(x)) if self.shared else mixed


def feed_forward(take: Take, kernels: Kernels, config: Any, layer: int) -> Linear:
    if kinds := getattr(config, "mlp_layer_types", None):
        sparse = kinds[layer] == "sparse"
    else:
        has_experts = getattr(config, "num_experts", 0) > 0
        sparse = has_experts and layer not in config.mlp_only_layers and (layer + 1) % config.decoder_sparse_step == 0
    if sparse:
        return MixtureOfExperts(take, kernels, config)
    return GatedMlp(take, kernels, config.hidden_size, config.intermediate_size, getattr(config, "mlp_bias", False))
