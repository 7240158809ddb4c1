"""Building any of the four stages."""

from typing import Any

from voxmesh.core.settings import Settings, Stage
from voxmesh.engine.memory import check_fit, share_of
from voxmesh.engine.mtp import no_mtp_head
from voxmesh.kernels import Kernels
from voxmesh.layers.ranks import Ranks
from voxmesh.models.qwen3_omni.memory import need
from voxmesh.models.qwen3_omni.source import Source
from voxmesh.runtime.worker import Worker
from voxmesh.stages.declaration import LoadContext


def load(context: LoadContext) -> Worker[Any, Any]:
    settings = context.settings.model_copy(update={"model": context.source})
    source = Source(settings)
    if context.stage == "thinker" and settings.speculate == "mtp":  # its talker's code predictor is no drafter
        raise no_mtp_head(context.source)
    checkpoint = source.checkpoint
    kernels = context.kernels
    on_gpu = kernels.device.type == "cuda"
    shares = {
        stage: share_of(stage, need(stage, checkpoint, settings), checkpoint, settings, kernels.weight_bytes, on_gpu)
        for stage in {context.stage, *context.colocated}
    }
    check_fit(context.stage, context.colocated, shares, kernels, settings)
    return build_worker(context.stage, source, settings, kernels, context.ranks)


def build_worker(
    stage: Stage, source: Source, settings: Settings, kernels: Kernels, ranks: Ranks | None = None
) -> Worker[Any, Any]:
    with source.weights(stage, kernels.device) as weights:
        if stage == "encoder":
            from voxmesh.models.qwen3_omni.encoder import Towers
            from voxmesh.stages.encoder.worker import EncoderWorker

            return EncoderWorker(Towers(source, weights.take, kernels), settings.rows(stage))
        if stage == "thinker":
            from voxmesh.models.qwen3_omni.thinker import OmniThinker
            from voxmesh.stages.thinker.worker import ThinkerWorker

            return ThinkerWorker(OmniThinker(source, weights.take, kernels, settings.kv_cache_tokens, ranks), settings)
        if stage == "talker":
            from voxmesh.models.qwen3_omni.talker import OmniTalker

            return OmniTalker(source, weights.take, kernels, settings)
        from voxmesh.models.qwen3_omni.code2wav import Code2Wav
        from voxmesh.stages.vocoder.worker import VocoderWorker

        return VocoderWorker(Code2Wav(source, weights.take, kernels, settings), settings)
