"""What each stage needs of its device, from the config alone. The large matrices are over 95% of a stage's weights."""

from typing import Any

from voxmesh.core.settings import Settings, Stage
from voxmesh.engine.memory import Need, step_activations
from voxmesh.layers.sizes import attention_weights, feed_forward_weights, key_values_per_token
from voxmesh.models.qwen3_omni.code2wav import Code2Wav, ring_blocks
from voxmesh.models.qwen3_omni.source import read_config
from voxmesh.models.qwen3_omni.waveform import DILATIONS, TAPS
from voxmesh.scheduling.blocks import BLOCK_TOKENS
from voxmesh.weights.checkpoint import Checkpoint


def need(stage: Stage, checkpoint: Checkpoint, settings: Settings) -> Need:
    needs = {"encoder": _encoder, "thinker": _thinker, "talker": _talker, "vocoder": _vocoder}
    return needs[stage](read_config(checkpoint), settings)


def _layers(config: Any) -> int:
    return attention_weights(config) + feed_forward_weights(config)


def _encoder(config: Any, settings: Settings) -> Need:
    audio = config.thinker_config.audio_config
    vision = config.thinker_config.vision_config
    merged = vision.hidden_size * vision.spatial_merge_size**2
    return Need(
        plain=audio.encoder_layers * audio.d_model * (4 * audio.d_model + 2 * audio.encoder_ffn_dim)
        + vision.depth * vision.hidden_size * (4 * vision.hidden_size + 2 * vision.intermediate_size)
        + (1 + len(vision.deepstack_visual_indexes)) * merged * (merged + vision.out_hidden_size)
    )


def _thinker(config: Any, settings: Settings) -> Need:
    text = config.thinker_config.text_config
    ranks = settings.tensor_parallel
    return Need(
        plain=2 * text.vocab_size * text.hidden_size,
        matrices=attention_weights(text) // ranks,
        experts=feed_forward_weights(text) // ranks,
        buffers=step_activations(text, "thinker", settings),
        per_token=key_values_per_token(text, ranks) + text.hidden_size,  # the talker's state of a media row
    )


def _talker(config: Any, settings: Settings) -> Need:
    thinker = config.thinker_config.text_config
    text = config.talker_config.text_config
    predictor = config.talker_config.code_predictor_config
    books = 2 * predictor.num_code_groups * predictor.vocab_size * predictor.hidden_size
    predictor_cache = settings.rows("talker") * predictor.num_code_groups * key_values_per_token(predictor)
    return Need(
        plain=books + thinker.vocab_size * thinker.hidden_size,
        matrices=_layers(text) + _layers(predictor),
        buffers=predictor_cache + step_activations(text, "talker", settings),
        per_token=key_values_per_token(text),
    )


def _vocoder(config: Any, settings: Settings) -> Need:
    wav = config.code2wav_config
    widths = [wav.decoder_dim >> index for index in range(len(wav.upsample_rates))]
    blocks = sum((rate + 6) * width**2 for rate, width in zip(wav.upsample_rates, widths, strict=True))
    upsampling = sum((ratio + 8) * wav.hidden_size for ratio in wav.upsampling_ratios)
    rows = wav.num_quantizers * wav.codebook_size + upsampling + 7 * wav.decoder_dim
    ring_tokens = ring_blocks(wav, settings.max_chunk_frames or Code2Wav.max_chunk_frames) * BLOCK_TOKENS
    per_request = ring_tokens * key_values_per_token(wav) + 2 * _convolution_tails(wav, widths)  # old and new tails
    return Need(
        plain=_layers(wav) + blocks + rows * wav.hidden_size,
        buffers=settings.max_requests_with_turns * per_request,
    )


def _convolution_tails(wav: Any, widths: list[int]) -> int:
    """The last input rows that a request keeps for each convolution. `widths` are those of the blocks' inputs."""
    reach = TAPS - 1
    before_blocks = (len(wav.upsampling_ratios) + 1) * reach * wav.hidden_size
    in_blocks = sum(width + reach * sum(DILATIONS) * (width // 2) for width in widths)
    return before_blocks + in_blocks + reach * (widths[-1] // 2)
