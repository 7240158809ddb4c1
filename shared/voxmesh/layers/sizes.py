"""The sizes of a decoder, from its config alone, in numbers of values."""

from typing import Any

from voxmesh.layers import qwen3_5
from voxmesh.layers.attention import head_dim
from voxmesh.scheduling.states import MAX_DRAFTS

TOKENS_PER_STATE = 512  # A cache has one slot for a recurrent state for every this many tokens.
ATTENTION_EFFICIENCY = 0.4  # Attention multiplies at this fraction of a matrix product's speed.
MIN_ATTENTION_TOKENS = 1024  # In a narrower model, a step's fixed costs outweigh both attention and the products.


def has_experts(config: Any) -> bool:
    return getattr(config, "num_experts", 0) > 0


def is_recurrent_layer(config: Any, layer: int) -> bool:
    return config.model_type in qwen3_5.TEXT_TYPES and config.layer_types[layer] == "linear_attention"


def num_attention_layers(config: Any) -> int:
    return sum(not is_recurrent_layer(config, layer) for layer in range(config.num_hidden_layers))


def attention_tokens(config: Any) -> float:
    """Return the context length at which a token's attention takes as long as the rest of its layer."""
    queries = config.num_attention_heads * head_dim(config)
    inner = (
        config.num_experts_per_tok * config.moe_intermediate_size if has_experts(config) else config.intermediate_size
    )
    products = config.hidden_size * (2 * queries + 2 * config.num_key_value_heads * head_dim(config) + 3 * inner)
    attention_fraction = num_attention_layers(config) / config.num_hidden_layers
    return max(MIN_ATTENTION_TOKENS, ATTENTION_EFFICIENCY * products / (2 * queries * attention_fraction))


def feed_forward_weights(config: Any) -> int:
    """This counts every layer of a mixture of experts as sparse."""
    if experts := getattr(config, "num_experts", 0):
        inner = experts * config.moe_intermediate_size + getattr(config, "shared_expert_intermediate_size", 0)
    else:
        inner = config.intermediate_size
    return 3 * config.num_hidden_layers * config.hidden_size * inner


def attention_weights(config: Any) -> int:
    """This includes the weights of the recurrent layers."""
    # These are the query and output projections, and in Qwen3.5 a gate.
    query_matrices = 3 if config.model_type in qwen3_5.TEXT_TYPES else 2
    num_attending = num_attention_layers(config)
    heads = query_matrices * config.num_attention_heads + 2 * config.num_key_value_heads
    width = num_attending * heads * head_dim(config)
    if num_recurrent := config.num_hidden_layers - num_attending:
        width += num_recurrent * (_state_input_width(config) + 2 * _state_values(config))
    return width * config.hidden_size


def key_values_per_token(config: Any, num_ranks: int = 1) -> int:
    return num_attention_layers(config) * 2 * max(1, config.num_key_value_heads // num_ranks) * head_dim(config)


def state_slot_floats(config: Any) -> int:
    """Return the size of a slot in one layer. `DeltaRecurrence` describes its contents."""
    history = (config.linear_conv_kernel_dim - 1 + MAX_DRAFTS) * _state_input_width(config)
    return _state_values(config) * config.linear_key_head_dim + history


def state_floats_per_token(config: Any) -> int:
    num_recurrent = config.num_hidden_layers - num_attention_layers(config)
    return num_recurrent * state_slot_floats(config) // TOKENS_PER_STATE if num_recurrent else 0


def _state_values(config: Any) -> int:
    return config.linear_num_value_heads * config.linear_value_head_dim


def _state_input_width(config: Any) -> int:
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    return 2 * keys + _state_values(config) + 2 * config.linear_num_value_heads
