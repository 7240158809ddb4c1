"""The default family: Whisper, a chat model, and a Piper voice cut into talker and vocoder."""

from typing import Any

from voxmesh.core.settings import Settings, Stage
from voxmesh.engine.ranks import Ranks
from voxmesh.kernels import Kernels
from voxmesh.runtime.worker import Worker


def load_worker(stage: Stage, settings: Settings, kernels: Kernels, ranks: Ranks | None = None) -> Worker[Any, Any]:
    # Each stage imports only its own model: the talker and vocoder never load transformers.
    if stage == "encoder":
        from voxmesh.models.whisper.listener import Whisper
        from voxmesh.stages.encoder import EncoderWorker

        return EncoderWorker(Whisper(settings.ears, kernels), settings.rows(stage))
    if stage == "thinker":
        from voxmesh.engine.chat_model import load_chat_model
        from voxmesh.stages.thinker import ThinkerWorker

        model = load_chat_model(settings.thinker, kernels, settings.kv_cache_tokens, settings.speculate == "mtp", ranks)
        return ThinkerWorker(model, settings)
    if stage == "talker":
        from voxmesh.models.piper.talker import PiperTalker

        return PiperTalker(settings.voice, kernels)
    from voxmesh.models.piper.vocoder import PiperVocoder
    from voxmesh.stages.vocoder import VocoderWorker

    return VocoderWorker(PiperVocoder(settings.voice, kernels), settings)
