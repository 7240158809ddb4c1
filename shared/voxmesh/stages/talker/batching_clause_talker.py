"""The talker of voices whose networks are `BatchedForward`s."""

from collections.abc import Mapping, Sequence
from typing import Any

from voxmesh.kernels import Kernels
from voxmesh.layers.batched_forward import MAX_BATCH_SIZE, pads_batches
from voxmesh.reading.lexicon import Lexicon
from voxmesh.runtime.time_slicing import finish_together
from voxmesh.runtime.worker import Job
from voxmesh.stages.talker.clause_talker import ClauseInput, ClauseTalker, ClauseTalkerState
from voxmesh.stages.talker.clause_voice import TalkerVoice


class BatchingClauseTalker(ClauseTalker):
    """On a GPU a step makes a whole clause of several requests, in shared batches. On a CPU they take turns."""

    def __init__(self, name: str, voices: Mapping[str, TalkerVoice], kernels: Kernels, lexicon: Lexicon | None) -> None:
        super().__init__(name, voices, takes_speed=True, lexicon=lexicon)
        self._pads_batches = pads_batches(kernels)

    def choose(self, jobs: Sequence[Job[ClauseTalkerState]]) -> list[tuple[Job[ClauseTalkerState], ClauseInput]]:
        batch = []
        for job in jobs[: MAX_BATCH_SIZE if self._pads_batches else 1]:
            batch += super().choose([job])
        return batch

    def run(self, rows: Sequence[ClauseInput]) -> list[Any]:
        if not self._pads_batches:
            return super().run(rows)
        errors = finish_together([row for row in rows if row])
        return [errors.get(row) if row else None for row in rows]
