"""Which model fills each stage. Nothing here imports torch; `loading` does."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from itertools import pairwise

from voxmesh.core.settings import STAGES, TASK_STAGES, Settings, Stage
from voxmesh.errors import StartupError
from voxmesh.models import (
    audioflamingo3,
    causal_lm,
    gemma3n,
    idefics3,
    kokoro,
    minicpm_v,
    parakeet,
    piper,
    qwen2_audio,
    qwen3_omni,
    qwen3_tts,
    remote,
    whisper,
)
from voxmesh.stages.declaration import Model, StageSpec
from voxmesh.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)
ENTRY_POINT_GROUP = "voxmesh.models"
BY_MODEL_TYPE = {
    "whisper": whisper.MODEL,
    "parakeet_ctc": parakeet.MODEL,
    "parakeet_tdt": parakeet.MODEL,
    "style_text_to_speech_2": kokoro.MODEL,  # Kokoro must come before Piper, which claims any other voice.
    "piper": piper.MODEL,
    "qwen3_omni_moe": qwen3_omni.MODEL,
    "qwen3_tts": qwen3_tts.MODEL,
    "idefics3": idefics3.MODEL,
    "qwen2_audio": qwen2_audio.MODEL,
    "audioflamingo3": audioflamingo3.MODEL,
    "minicpmv4_6": minicpm_v.MODEL,
    "gemma3n": gemma3n.MODEL,
}
ANY_OTHER_TYPE = causal_lm.MODEL


@dataclass(frozen=True)
class StageModel:
    """The model that fills one stage, and the checkpoints or voices that it loads."""

    stage: Stage
    model: Model
    sources: Sequence[str]

    @property
    def spec(self) -> StageSpec:
        return self.model.stages[self.stage]

    def __str__(self) -> str:
        return f"the {self.stage} {self.sources[0]} ({self.model.name})"


def choose_model(stage: Stage, settings: Settings) -> StageModel | None:
    """MODEL fills the stages that it declares, and options fill the others. Return None if MODEL lacks the stage."""
    if stage == "thinker" and settings.thinker_url:
        return StageModel(stage, remote.MODEL, [settings.redacted_thinker_url])
    if settings.model != "cascade":
        checkpoint = Checkpoint(settings.model)
        model = _model_of(checkpoint)
        if stage in model.stages:
            return None if stage in model.missing_stages(checkpoint) else StageModel(stage, model, [settings.model])
    if stage == "encoder":
        return _choose_towers(settings) or choose_recognizer(settings)
    if stage == "thinker":
        return StageModel(stage, _model_for(stage, "--thinker", settings.thinker), [settings.thinker])
    first, *others = (StageModel(stage, _voice_model(stage, voice), [voice]) for voice in settings.voice)
    for other in others:
        if other.model is not first.model:
            raise StartupError(f"{first} and {other} are different models, but a mesh's voices must be of one")
    return StageModel(stage, first.model, settings.voice)


def choose_recognizer(settings: Settings) -> StageModel:
    return StageModel("encoder", _model_for("encoder", "--ears", settings.ears), [settings.ears])


def _choose_towers(settings: Settings) -> StageModel | None:
    """Choose the towers of --thinker as the encoder, if that model has any and is part of the mesh."""
    is_default = settings.thinker == Settings.model_fields["thinker"].default
    if is_default or settings.thinker_url or (settings.only and "text" not in settings.only):
        return None
    try:
        thinker = choose_model("thinker", settings)
    except StartupError as error:  # An encoder's pod may lack the thinker's folder. The thinker reports a real error.
        log.warning("the encoder runs --ears alone, since it cannot tell whether --thinker has towers: %s", error)
        return None
    return StageModel("encoder", thinker.model, thinker.sources) if thinker and thinker.model.has_towers else None


def with_default_tasks(settings: Settings) -> Settings:
    """Fill in --only for a MODEL that only speaks. --ears adds transcription to it, and a thinker the whole cascade."""
    given = settings.model_fields_set
    if settings.only or settings.model == "cascade" or settings.thinker_url or "thinker" in given:
        return settings
    if not _model_of(Checkpoint(settings.model)).stages.keys() <= set(TASK_STAGES["speech"]):
        return settings
    return settings.model_copy(update={"only": ["speech", "transcription"] if "ears" in given else ["speech"]})


def plan_mesh(settings: Settings, stages: Sequence[Stage] | None = None) -> dict[Stage, StageModel]:
    """Choose the models of the given stages, or else of those that --only asks for. No weights are downloaded."""
    if stages is None:
        settings = with_default_tasks(settings)
    wanted = {stage for job in settings.only for stage in TASK_STAGES[job]} if stages is None else set(stages)
    choices = {stage: choose_model(stage, settings) for stage in STAGES if stage in (wanted or STAGES)}
    encoder = choices.get("encoder")
    if stages is None and encoder and "transcript" not in encoder.spec.gives:  # The thinker must transcribe.
        choices["thinker"] = choose_model("thinker", settings)
    plan = {stage: choice for stage in STAGES if (choice := choices.get(stage))}
    if not plan or (stages is None and settings.only and len(plan) < len(choices)):
        raise StartupError(f"{settings.model} has no {next(stage for stage in choices if stage not in plan)}")
    for before, after in pairwise(STAGES):
        if before in plan and after in plan:
            _check_edge(plan[before], plan[after])
    return plan


def _check_edge(sender: StageModel, receiver: StageModel) -> None:
    if not set(sender.spec.gives) <= set(receiver.spec.takes):
        raise StartupError(
            f"{sender} does not fit {receiver}: "
            f"the one gives {', '.join(sender.spec.gives)}, and the other takes {', '.join(receiver.spec.takes)}"
        )


def _model_of(checkpoint: Checkpoint) -> Model:
    for entry_point in entry_points(group=ENTRY_POINT_GROUP, name=checkpoint.model_type):
        return _load_plugin(entry_point)
    return BY_MODEL_TYPE.get(checkpoint.model_type, ANY_OTHER_TYPE)


def _model_for(stage: Stage, option: str, source: str) -> Model:
    checkpoint = Checkpoint(source)
    model = _model_of(checkpoint)
    if stage not in model.stages or stage in model.missing_stages(checkpoint):
        raise StartupError(
            f"{option} {source} is of type {checkpoint.model_type!r}, and no installed model makes the {stage} of that"
        )
    return model


def _voice_model(stage: Stage, voice: str) -> Model:
    plugins = map(_load_plugin, entry_points(group=ENTRY_POINT_GROUP))
    for model in (*plugins, *BY_MODEL_TYPE.values()):
        if stage in model.stages and model.claims_voice(voice):
            return model
    return _model_for(stage, "--voice", voice)


def _load_plugin(entry_point: EntryPoint) -> Model:
    name = f"the {ENTRY_POINT_GROUP} entry point {entry_point.name} = {entry_point.value}"
    try:
        model = entry_point.load()
    except Exception as error:
        raise StartupError(f"{name} failed to load: {type(error).__name__}: {error}") from None
    if not isinstance(model, Model):
        raise StartupError(f"{name} is not a voxmesh.plugin.Model")
    return model
