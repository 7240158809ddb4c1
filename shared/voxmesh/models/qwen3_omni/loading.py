"""Building any of the four stages."""

from typing import Any

from voxmesh.core.settings import Settings, Stage
from voxmesh.engine.mtp import no_mtp_head
from voxmesh.kernels import Kernels
from voxmesh.layers.ranks import Ranks
from voxmesh.models.qwen3_omni.source import Source
from voxmesh.runtime.worker import Worker
from voxmesh.scheduling.memory import DEFAULT_CACHE_BUDGET, CacheBudget
from voxmesh.stages.declaration import LoadContext


def load(context: LoadContext) -> Worker[Any, Any]:
    settings = context.settings.model_copy(update={"model": context.source})
    source = Source(settings)
    if context.stage == "thinker" and settings.speculate == "mtp":  # The talker's code predictor is no drafter.
        raise no_mtp_head(context.source)
    return build_worker(context.stage, source, settings, context.kernels, context.ranks, context.cache_budget)


def build_worker(
    stage: Stage,
    source: Source,
    settings: Settings,
    kernels: Kernels,
    ranks: Ranks | None = None,
    cache_budget: CacheBudget = DEFAULT_CACHE_BUDGET,
) -> Worker[Any, Any]:
    with source.weights(stage, kernels.device) as weights:
        if stage == "encoder":
            from voxmesh.models.qwen3_omni.encoder import OmniEncoder
            from voxmesh.stages.encoder.worker import EncoderWorker

            return EncoderWorker(OmniEncoder(source, weights.take, kernels), settings.rows(stage))
        if stage == "thinker":
            from voxmesh.models.qwen3_omni.thinker import OmniThinker
            from voxmesh.stages.thinker.worker import ThinkerWorker

            model = OmniThinker(source, weights.take, kernels, settings.kv_cache_tokens, ranks, cache_budget)
            return ThinkerWorker(model, settings)
        if stage == "talker":
            from voxmesh.models.qwen3_omni.talker import OmniTalker

            return OmniTalker(source, weights.take, kernels, settings, cache_budget)
        from voxmesh.models.qwen3_omni.code2wav import Code2Wav
        from voxmesh.stages.vocoder.worker import VocoderWorker

        return VocoderWorker(Code2Wav(source, weights.take, kernels, settings), settings)
