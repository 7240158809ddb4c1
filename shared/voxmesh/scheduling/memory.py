"""The arithmetic of a device's memory: whether its stages fit, and how large their KV caches may be."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from voxmesh.core.processes import process_groups
from voxmesh.core.settings import Settings, Stage

GIB = 2**30
PROCESS_BYTES = 2 * GIB  # A GPU process needs this for its CUDA context, graphs and workspaces.
WORKING_BYTES = GIB  # A stage may not have allocated this part of PROCESS_BYTES yet when a cache is sized.
CONTEXT_BYTES = PROCESS_BYTES - WORKING_BYTES  # The stages of one process share the rest.
CPU_CACHE_BYTES = 384 * 2**20
MIN_CACHE_TOKENS = 8192
MAX_CACHE_TOKENS = 131_072  # Without a limit, a small stage that loads first would take the memory of a large one.


def cache_tokens_in(num_bytes: int, token_bytes: int) -> int:
    return min(max(MIN_CACHE_TOKENS, num_bytes // token_bytes), MAX_CACHE_TOKENS)


@dataclass(frozen=True)
class CacheBudget:
    """The memory that one stage's KV cache may take. `max_bytes` is None if the GPU's other users are unknown."""

    max_bytes: int | None = None
    headroom_bytes: int = 0  # The cache leaves this much of the GPU free.

    def usable_bytes(self, free_gpu_bytes: int | None) -> int:
        """Return the cache's size, given the GPU's free memory once the weights are loaded, or None on a CPU."""
        if free_gpu_bytes is None:
            return CPU_CACHE_BYTES
        if self.max_bytes is None:
            return free_gpu_bytes // 3  # Other stages may be about to load.
        return min(self.max_bytes, free_gpu_bytes - self.headroom_bytes)


DEFAULT_CACHE_BUDGET = CacheBudget()


@dataclass(frozen=True)
class StageMemory:
    """The memory that one replica of a stage needs."""

    stage: Stage
    weight_bytes: int = 0
    overhead_bytes: int = PROCESS_BYTES  # This includes the stage's buffers.
    token_bytes: int = 0  # Each token of the KV cache takes this much.
    min_cache_tokens: int = 0
    uncounted_model: str = ""  # This names the stage's model if the size of its weights is unknown.

    @property
    def min_bytes(self) -> int:
        return self.weight_bytes + self.overhead_bytes + self.min_cache_tokens * self.token_bytes


class MemoryPlan:
    """How the replicas on one device divide its memory. Every KV cache on a GPU gets the same number of tokens."""

    def __init__(self, stages: Sequence[StageMemory], total_bytes: int, settings: Settings, on_gpu: bool) -> None:
        self.stages = _with_shared_contexts(stages, settings) if on_gpu else list(stages)
        self.total_bytes = total_bytes
        self._fixed_cache_tokens = settings.kv_cache_tokens

    @property
    def min_bytes(self) -> int:
        return sum(memory.min_bytes for memory in self.stages)

    @property
    def fits(self) -> bool:
        return self.min_bytes <= self.total_bytes

    @property
    def cache_tokens(self) -> int:
        if self._fixed_cache_tokens:
            return self._fixed_cache_tokens
        token_bytes = sum(memory.token_bytes for memory in self.stages)
        used_bytes = sum(memory.weight_bytes + memory.overhead_bytes for memory in self.stages)
        return cache_tokens_in(self.total_bytes - used_bytes, token_bytes) if token_bytes else 0

    def cache_budget(self, memory: StageMemory) -> CacheBudget:
        if not self.stages:  # A stage that is started by itself does not know its neighbours.
            return DEFAULT_CACHE_BUDGET
        return CacheBudget(self.cache_tokens * memory.token_bytes, WORKING_BYTES * len(self.stages))


def _with_shared_contexts(stages: Sequence[StageMemory], settings: Settings) -> list[StageMemory]:
    """Charge each process's CUDA context to its first stage alone."""
    groups = process_groups(settings, [memory.stage for memory in stages], on_gpu=lambda _: True)
    later_stages = {stage for group in groups for stage in group[1:]}
    return [
        replace(memory, overhead_bytes=memory.overhead_bytes - CONTEXT_BYTES)
        if memory.stage in later_stages
        else memory
        for memory in stages
    ]
