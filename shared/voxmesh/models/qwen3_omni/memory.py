"""Whether the weights will fit, judged from the config before anything large is downloaded, and what is left."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

from voxmesh.core.settings import Stage
from voxmesh.errors import StartupError
from voxmesh.kernels import GPU_ADVICE, Kernels
from voxmesh.layers.attention import head_dim

GIB = 2**30
PROCESS_BYTES = 2 * GIB  # on a GPU, beyond weights and cache: a process's context, graphs and activations
WORKING_BYTES = GIB  # the part of that which it may not have taken yet when a cache is sized
CACHE_SHARES = {"thinker": 4, "talker": 1}  # about the ratio of their bytes for a token
QUANTIZED_BYTES = {"int8": 1.1, "int4": 0.62}  # for a weight, with the scales and the tables that keep more bits
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
CPU_ADVICE = "Use a 16-bit --dtype or --quantize, or run the stages on separate devices with `voxmesh stage`"


def _decoder(config: Any) -> int:
    attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * head_dim(config)
    inner = config.intermediate_size
    if experts := getattr(config, "num_experts", 0):
        inner = experts * config.moe_intermediate_size + getattr(config, "shared_expert_intermediate_size", 0)
    return config.num_hidden_layers * config.hidden_size * (attention + 3 * inner)


def parameters(stage: Stage, config: Any, ranks: int = 1) -> int:
    """The stage's large matrices, which at the published size are over 95% of it."""
    thinker = config.thinker_config
    talker = config.talker_config
    wav = config.code2wav_config
    table = thinker.text_config.vocab_size * thinker.text_config.hidden_size
    if stage == "encoder":
        audio = thinker.audio_config
        vision = thinker.vision_config
        merged = vision.hidden_size * vision.spatial_merge_size**2
        return (
            audio.encoder_layers * audio.d_model * (4 * audio.d_model + 2 * audio.encoder_ffn_dim)
            + vision.depth * vision.hidden_size * (4 * vision.hidden_size + 2 * vision.intermediate_size)
            + (1 + len(vision.deepstack_visual_indexes)) * merged * (merged + vision.out_hidden_size)
        )
    if stage == "thinker":
        return _decoder(thinker.text_config) // ranks + 2 * table
    if stage == "talker":
        predictor = talker.code_predictor_config
        books = 2 * predictor.num_code_groups * predictor.vocab_size * predictor.hidden_size
        return _decoder(talker.text_config) + _decoder(predictor) + books + table
    widths = [wav.decoder_dim >> index for index in range(len(wav.upsample_rates))]
    blocks = sum((rate + 6) * width**2 for rate, width in zip(wav.upsample_rates, widths, strict=True))
    upsampling = sum((ratio + 8) * wav.hidden_size for ratio in wav.upsampling_ratios)
    rows = wav.num_quantizers * wav.codebook_size + upsampling + 7 * wav.decoder_dim
    return _decoder(wav) + blocks + rows * wav.hidden_size


def check_fit(
    stage: Stage, together: Sequence[Stage], config: Any, kernels: Kernels, ranks: int = 1, quantize: str | None = None
) -> None:
    """`together` lists the processes that share the device, this one included. On a GPU it plans the cache."""
    if on_gpu := kernels.device.type == "cuda":
        free, total = torch.cuda.mem_get_info(kernels.device)
    else:
        limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.exists() else "max"
        memory = psutil.virtual_memory()
        free, total = (size if limit == "max" else min(size, int(limit)) for size in (memory.available, memory.total))
    sizes = dict.fromkeys(CACHE_SHARES, QUANTIZED_BYTES[quantize]) if quantize else {}
    needs = {
        own: int(parameters(own, config, ranks) * sizes.get(own, kernels.weight_bytes)) + on_gpu * PROCESS_BYTES
        for own in {stage, *together}
    }
    # The others are loading too, so their sum is held against all the memory and not what is free.
    for needed, room, stages in ((sum(needs[own] for own in together), total, together), (needs[stage], free, [stage])):
        if needed > room:
            shares = ", ".join(f"{own} {needs[own] / GIB:.1f}" for own in stages)
            raise StartupError(
                f"the model will not fit in memory: it needs about {needed / GIB:.1f} GiB ({shares}), and "
                f"{kernels.device} has {room / GIB:.1f} GiB. {GPU_ADVICE if on_gpu else CPU_ADVICE}"
            )
    if on_gpu and together and stage in CACHE_SHARES:
        spare = total - sum(needs[own] for own in together)
        most = spare * CACHE_SHARES[stage] // sum(CACHE_SHARES.get(own, 0) for own in together)
        kernels.cache_plan = most, WORKING_BYTES * len(together)
