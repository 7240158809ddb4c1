"""The flagship family: Qwen3-Omni's towers, thinker, talker and code2wav."""

from collections.abc import Sequence
from typing import Any

from voxmesh.core.settings import Settings, Stage
from voxmesh.engine.chat_model import no_mtp_head
from voxmesh.engine.ranks import Ranks
from voxmesh.kernels import Kernels
from voxmesh.models.qwen3_omni.memory import check_fit
from voxmesh.models.qwen3_omni.source import Source
from voxmesh.runtime.worker import Worker


def load_worker(
    stage: Stage, settings: Settings, kernels: Kernels, together: Sequence[Stage], ranks: Ranks | None
) -> Worker[Any, Any]:
    source = Source(settings)
    if settings.speculate == "mtp":  # its talker's code predictor is no drafter
        raise no_mtp_head(settings.model)
    check_fit(stage, together, source.config, kernels, settings.tensor_parallel, int8=settings.quantize is not None)
    return build_worker(stage, source, settings, kernels, ranks)


def build_worker(
    stage: Stage, source: Source, settings: Settings, kernels: Kernels, ranks: Ranks | None = None
) -> Worker[Any, Any]:
    with source.weights(stage) as weights:
        if stage == "encoder":
            from voxmesh.models.qwen3_omni.encoder import Towers
            from voxmesh.stages.encoder import EncoderWorker

            return EncoderWorker(Towers(source, weights.take, kernels), settings.rows(stage))
        if stage == "thinker":
            from voxmesh.models.qwen3_omni.thinker import OmniThinker
            from voxmesh.stages.thinker import ThinkerWorker

            return ThinkerWorker(OmniThinker(source, weights.take, kernels, settings.kv_cache_tokens, ranks), settings)
        if stage == "talker":
            from voxmesh.models.qwen3_omni.talker import OmniTalker

            return OmniTalker(source, weights.take, kernels, settings)
        from voxmesh.models.qwen3_omni.code2wav import Code2Wav
        from voxmesh.stages.vocoder import VocoderWorker

        return VocoderWorker(Code2Wav(source, weights.take, kernels, settings), settings)
