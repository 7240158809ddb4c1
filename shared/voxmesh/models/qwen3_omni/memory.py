"""The size of each stage, from the config alone. It counts the large matrices, which are over 95% of the weights."""

from typing import Any

from voxmesh.core.settings import Settings, Stage
from voxmesh.engine.memory import StageSize, step_activations
from voxmesh.layers.sizes import attention_weights, feed_forward_weights, key_values_per_token
from voxmesh.models.qwen3_omni.source import read_config
from voxmesh.stages.talker.codec_model import talker_size
from voxmesh.stages.vocoder.codec_vocoder import vocoder_size
from voxmesh.weights.checkpoint import Checkpoint


def stage_size(stage: Stage, checkpoint: Checkpoint, settings: Settings) -> StageSize:
    estimators = {"encoder": _encoder, "thinker": _thinker, "talker": _talker, "vocoder": _vocoder}
    return estimators[stage](read_config(checkpoint), settings)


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
    talker = config.talker_config
    return talker_size(
        talker.text_config, talker.code_predictor_config, settings, thinker.vocab_size * thinker.hidden_size
    )


def _vocoder(config: Any, settings: Settings) -> StageSize:
    wav = config.code2wav_config
    return vocoder_size(wav, settings, wav.hidden_size, wav.hidden_size)
