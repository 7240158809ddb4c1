"""The sizes of a decoder, from its config alone, in numbers of values."""

from typing import Any

from voxmesh.layers import qwen3_5
from voxmesh.layers.attention import head_dim
from voxmesh.scheduling.states import MAX_DRAFTS

TOKENS_PER_STATE = 512  # a cache has a slot for a recurrent state with each so many tokens


def keeps_state(config: Any, layer: int) -> bool:
    return config.model_type in qwen3_5.TEXT_TYPES and config.layer_types[layer] == "linear_attention"


def num_attending_layers(config: Any) -> int:
    return sum(not keeps_state(config, layer) for layer in range(config.num_hidden_layers))


def feed_forward_weights(config: Any) -> int:
    """As if every layer of a mixture had experts."""
    if experts := getattr(config, "num_experts", 0):
        inner = experts * config.moe_intermediate_size + getattr(config, "shared_expert_intermediate_size", 0)
    else:
        inner = config.intermediate_size
    return 3 * config.num_hidden_layers * config.hidden_size * inner


def attention_weights(config: Any) -> int:
    """With those of the layers that keep a state."""
    query_matrices = 3 if config.model_type in qwen3_5.TEXT_TYPES else 2  # q, the output, and a gate
    num_attending = num_attending_layers(config)
    heads = query_matrices * config.num_attention_heads + 2 * config.num_key_value_heads
    width = num_attending * heads * head_dim(config)
    if num_recurrent := config.num_hidden_layers - num_attending:
        width += num_recurrent * (_state_input_width(config) + 2 * _state_values(config))
    return width * config.hidden_size


def key_values_per_token(config: Any, ranks: int = 1) -> int:
    return num_attending_layers(config) * 2 * max(1, config.num_key_value_heads // ranks) * head_dim(config)


def state_slot_floats(config: Any) -> int:
    """Of one layer. `DeltaRecurrence` describes a slot."""
    history = (config.linear_conv_kernel_dim - 1 + MAX_DRAFTS) * _state_input_width(config)
    return _state_values(config) * config.linear_key_head_dim + history


def state_floats_per_token(config: Any) -> int:
    num_recurrent = config.num_hidden_layers - num_attending_layers(config)
    return num_recurrent and num_recurrent * state_slot_floats(config) // TOKENS_PER_STATE


def _state_values(config: Any) -> int:
    return config.linear_num_value_heads * config.linear_value_head_dim


def _state_input_width(config: Any) -> int:
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    return 2 * keys + _state_values(config) + 2 * config.linear_num_value_heads
