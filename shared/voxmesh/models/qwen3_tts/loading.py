"""Building the talker and the vocoder, and estimating their sizes."""

from typing import Any

from voxmesh.core.settings import Settings, Stage
from voxmesh.engine.memory import StageSize
from voxmesh.errors import StartupError
from voxmesh.kernels import Kernels
from voxmesh.models.qwen3_tts.codec import CodecDecoder, codec_size
from voxmesh.models.qwen3_tts.source import Source
from voxmesh.runtime.worker import Worker
from voxmesh.scheduling.memory import DEFAULT_CACHE_BUDGET, CacheBudget
from voxmesh.stages.declaration import LoadContext
from voxmesh.stages.talker.codec_model import talker_size
from voxmesh.stages.vocoder.worker import VocoderWorker
from voxmesh.weights.checkpoint import Checkpoint


def load(context: LoadContext) -> Worker[Any, Any]:
    if len(context.sources) > 1:
        raise StartupError(f"give --voice once: a mesh serves one Qwen3-TTS checkpoint, not {len(context.sources)}")
    source = Source(Checkpoint(context.source), context.settings.random_weights)
    return build_worker(context.stage, source, context.settings, context.kernels, context.cache_budget)


def build_worker(
    stage: Stage, source: Source, settings: Settings, kernels: Kernels, cache_budget: CacheBudget = DEFAULT_CACHE_BUDGET
) -> Worker[Any, Any]:
    if stage == "vocoder":
        with source.weights("decoder.") as weights:
            weights.skip("decoder.quantizer.*.input_proj.weight")  # Only encoding would use it.
            return VocoderWorker(CodecDecoder(source, weights.take, kernels, settings), settings)
    from voxmesh.models.qwen3_tts.talker import TtsTalker, load_model
    from voxmesh.models.qwen3_tts.voice_encoder import VoiceEncoder

    with source.weights("talker.", kernels.device) as weights:
        model = load_model(source, weights.take, kernels, settings, cache_budget)
    return TtsTalker(source, model, None if source.kind == "custom_voice" else VoiceEncoder(source), settings)


def stage_size(stage: Stage, checkpoint: Checkpoint, settings: Settings) -> StageSize:
    """The voice encoder is not counted. It stays on the CPU, where it takes about 200 MB."""
    source = Source(checkpoint)
    if stage == "vocoder":
        return codec_size(source.codec_decoder, settings)
    talker = source.talker
    return talker_size(talker, source.predictor, settings, talker.text_vocab_size * talker.text_hidden_size)
