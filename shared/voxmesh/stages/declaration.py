"""What a model says of itself before it is loaded. Nothing here imports torch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from voxmesh.core.settings import Settings, Stage
from voxmesh.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    from voxmesh.kernels import Kernels
    from voxmesh.layers.ranks import Ranks


@dataclass(frozen=True)
class StageSpec:
    """How a model fills one stage."""

    loader: str  # "module:function", from a `LoadContext` to a `Worker`
    takes: Collection[str]  # the kinds of chunk that it takes from the stage before it
    gives: Collection[str]  # the kinds that it sends on; its worker declares their tensors
    uses_torch: bool = True
    gpu_dtype: str = "auto"  # what --dtype auto means on a GPU
    supports_quantization: bool = False
    supports_tensor_parallel: bool = False
    needs_ears: bool = False  # an encoder that cannot hear, so --ears runs beside it


@dataclass(frozen=True)
class Model:
    name: str
    stages: Mapping[Stage, StageSpec]
    # The stages that one checkpoint lacks. As MODEL, it is then served without them.
    missing_stages: Callable[[Checkpoint], Collection[Stage]] = lambda checkpoint: ()
    # Whether a --voice is one of this model's. Most voices have no config.json, and so no model_type.
    claims_voice: Callable[[str], bool] = lambda voice: False
    list_voices: Callable[[], Mapping[str, str]] = dict  # the published ones, with their languages
    supports_random_weights: bool = False
    has_towers: bool = False  # as --thinker, it fills the encoder stage too
    memory_need: str = ""  # "module:function", from a stage, a `Checkpoint` and the settings to a `memory.Need`


def tower_model(name: str, loader: str, kinds: Sequence[str], is_in_engine: bool = True) -> Model:
    """A `TowerModel` whose towers take files of those kinds. `loader` names its `load`."""
    is_deaf = "audio" not in kinds
    gives = [f"{kind}_embeddings" for kind in kinds] + (["transcript"] if is_deaf else [])
    encoder = StageSpec(loader, takes=kinds, gives=gives, needs_ears=is_deaf)
    thinker = StageSpec(loader, takes={*gives, "transcript"}, gives=["text"], supports_quantization=is_in_engine)
    return Model(name, {"encoder": encoder, "thinker": thinker}, has_towers=True)


@dataclass
class LoadContext:
    """What a loader is given."""

    stage: Stage
    sources: Sequence[str]  # what the user named: one hub name or folder, or each --voice
    settings: Settings
    backend: "Kernels | None" = None
    colocated: Sequence[Stage] = ()  # the processes that start on the same device, this one included
    ranks: "Ranks | None" = None

    @property
    def source(self) -> str:
        return self.sources[0]

    @property
    def kernels(self) -> "Kernels":
        """They also give the stage's `device` and `dtype`."""
        assert self.backend is not None, "a stage that is declared without torch has no kernels"
        return self.backend

    @property
    def max_batch_rows(self) -> int:
        return self.settings.rows(self.stage)
