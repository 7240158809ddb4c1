"""What a model declares about itself before it is loaded. Nothing here imports torch."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from voxmesh.core.settings import Settings, Stage
from voxmesh.errors import StartupError
from voxmesh.scheduling.memory import DEFAULT_CACHE_BUDGET, CacheBudget
from voxmesh.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    from voxmesh.kernels import Kernels
    from voxmesh.layers.ranks import Ranks


@dataclass(frozen=True)
class StageSpec:
    """How a model fills one stage."""

    loader: str  # This "module:function" takes a `LoadContext` and returns a `Worker`.
    takes: Collection[str]  # The stage takes these kinds of chunk from the stage before it.
    gives: Collection[str]  # The stage sends these kinds on. Its worker declares their tensors.
    uses_torch: bool = True
    gpu_dtype: str = "auto"  # --dtype auto means this on a GPU.
    supports_quantization: bool = False
    supports_tensor_parallel: bool = False
    needs_recognizer: bool = False  # The encoder takes no audio, so the --ears model runs beside it.


@dataclass(frozen=True)
class Model:
    name: str
    stages: Mapping[Stage, StageSpec]
    # This returns the stages that a checkpoint lacks. As MODEL, the checkpoint is then served without them.
    missing_stages: Callable[[Checkpoint], Collection[Stage]] = lambda checkpoint: ()
    # This says whether a --voice belongs to the model. Most voices have no config.json, and so no model_type.
    claims_voice: Callable[[str], bool] = lambda voice: False
    list_voices: Callable[[], Mapping[str, str]] = dict  # This returns the published voices and their languages.
    supports_random_weights: bool = False
    has_towers: bool = False  # As --thinker, the model fills the encoder stage too.
    # This "module:function" takes a stage, a `Checkpoint` and the settings, and returns a `StageSize` or None.
    size_estimator: str = ""
    # Start-up refuses a device that is too small for the estimate, and sizes the KV caches from the memory plan.
    enforces_memory_plan: bool = False


def tower_model(name: str, loader: str, kinds: Sequence[str], is_in_engine: bool = True) -> Model:
    """Declare a `TowerModel` whose towers take files of the given kinds. `loader` names its `load` function."""
    lacks_audio = "audio" not in kinds
    gives = [f"{kind}_embeddings" for kind in kinds] + (["transcript"] if lacks_audio else [])
    encoder = StageSpec(loader, takes=kinds, gives=gives, needs_recognizer=lacks_audio)
    thinker = StageSpec(loader, takes={*gives, "transcript"}, gives=["text"], supports_quantization=is_in_engine)
    return Model(name, {"encoder": encoder, "thinker": thinker}, has_towers=True)


@dataclass
class LoadContext:
    """What a loader is given."""

    stage: Stage
    sources: Sequence[str]  # The user named these: one hub name or folder, or each --voice.
    settings: Settings
    backend: "Kernels | None" = None
    cache_budget: CacheBudget = DEFAULT_CACHE_BUDGET  # This sizes the KV cache unless --kv-cache-tokens is set.
    ranks: "Ranks | None" = None

    @property
    def source(self) -> str:
        return self.sources[0]

    @property
    def kernels(self) -> "Kernels":
        """The kernels also give the stage's `device` and `dtype`."""
        assert self.backend is not None, "a stage that is declared without torch has no kernels"
        return self.backend

    @property
    def max_batch_rows(self) -> int:
        return self.settings.rows(self.stage)


def check_attributes(part: object, interface: type) -> None:
    """Refuse a part of a model that leaves out attributes that its interface declares."""
    if missing := [name for name in inspect.get_annotations(interface) if not hasattr(part, name)]:
        raise StartupError(f"{type(part).__name__} must set {', '.join(missing)}; see docs/add-a-model.md")
