"""The size of each stage, from the config alone. It counts the large matrices, which are over 95% of the weights."""

from typing import Any

from voxmesh.core.settings import Settings, Stage
from voxmesh.engine.memory import StageSize, step_activations
from voxmesh.layers.sizes import attention_weights, feed_forward_weights, key_values_per_token
from voxmesh.layers.waveform import DILATIONS, TAPS
from voxmesh.models.qwen3_omni.code2wav import Code2Wav, ring_blocks
from voxmesh.models.qwen3_omni.source import read_config
from voxmesh.scheduling.blocks import BLOCK_TOKENS
from voxmesh.weights.checkpoint import Checkpoint


def stage_size(stage: Stage, checkpoint: Checkpoint, settings: Settings) -> StageSize:
    estimators = {"encoder": _encoder, "thinker": _thinker, "talker": _talker, "vocoder": _vocoder}
    return estimators[stage](read_config(checkpoint), settings)


def _layer_weights(config: Any) -> int:
    return attention_weights(config) + feed_forward_weights(config)


def _encoder(config: Any, settings: Settings) -> StageSize:
    audio = config.thinker_config.audio_config
    vision = config.thinker_config.vision_config
    merged = vision.hidden_size * vision.spatial_merge_size**2
    return StageSize(
        unquantized=audio.encoder_layers * audio.d_model * (4 * audio.d_model + 2 * audio.encoder_ffn_dim)
        + vision.depth * vision.hidden_size * (4 * vision.hidden_size + 2 * vision.intermediate_size)
        + (1 + len(vision.deepstack_visual_indexes)) * merged * (merged + vision.out_hidden_size)
    )


def _thinker(config: Any, settings: Settings) -> StageSize:
    text = config.thinker_config.text_config
    num_ranks = settings.tensor_parallel
    return StageSize(
        unquantized=2 * text.vocab_size * text.hidden_size,
        matrices=attention_weights(text) // num_ranks,
        experts=feed_forward_weights(text) // num_ranks,
        buffers=step_activations(text, "thinker", settings),
        # The hidden state for the talker is paged too.
        per_token=key_values_per_token(text, num_ranks) + text.hidden_size,
    )


def _talker(config: Any, settings: Settings) -> StageSize:
    thinker = config.thinker_config.text_config
    text = config.talker_config.text_config
    predictor = config.talker_config.code_predictor_config
    codebooks = 2 * predictor.num_code_groups * predictor.vocab_size * predictor.hidden_size
    predictor_cache = settings.rows("talker") * predictor.num_code_groups * key_values_per_token(predictor)
    return StageSize(
        unquantized=codebooks + thinker.vocab_size * thinker.hidden_size,
        matrices=_layer_weights(text) + _layer_weights(predictor),
        buffers=predictor_cache + step_activations(text, "talker", settings),
        per_token=key_values_per_token(text),
    )


def _vocoder(config: Any, settings: Settings) -> StageSize:
    wav = config.code2wav_config
    widths = [wav.decoder_dim >> index for index in range(len(wav.upsample_rates))]
    blocks = sum((rate + 6) * width**2 for rate, width in zip(wav.upsample_rates, widths, strict=True))
    upsampling = sum((ratio + 8) * wav.hidden_size for ratio in wav.upsampling_ratios)
    rows = wav.num_quantizers * wav.codebook_size + upsampling + 7 * wav.decoder_dim
    ring_tokens = ring_blocks(wav, settings.max_chunk_frames or Code2Wav.max_chunk_frames) * BLOCK_TOKENS
    # A request keeps each convolution's old and new tail.
    per_request = ring_tokens * key_values_per_token(wav) + 2 * _convolution_tails(wav, widths)
    return StageSize(
        unquantized=_layer_weights(wav) + blocks + rows * wav.hidden_size,
        buffers=settings.max_requests_with_turns * per_request,
    )


def _convolution_tails(wav: Any, widths: list[int]) -> int:
    """Count the input values that a request keeps for all convolutions. `widths` are the blocks' input widths."""
    tail_rows = TAPS - 1
    before_blocks = (len(wav.upsampling_ratios) + 1) * tail_rows * wav.hidden_size
    in_blocks = sum(width + tail_rows * sum(DILATIONS) * (width // 2) for width in widths)
    return before_blocks + in_blocks + tail_rows * (widths[-1] // 2)
