"""The contract between the actor and the code that runs a stage's model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

from voxmesh.core.chunk import Chunk
from voxmesh.core.schema import Edge
from voxmesh.errors import MeshError
from voxmesh.v1.types_pb2 import Capabilities, Finish, Options, Trail

State = TypeVar("State")
Work = TypeVar("Work")
T = TypeVar("T")


class Job(Protocol[State]):
    """One request in one stage, as its worker sees it."""

    options: Options
    state: State
    input_ended: bool
    due_in_seconds: float  # from the start of the `choose` that is given it
    is_urgent: bool  # it is about as soon due as the first job of that `choose`, so the step is made for it
    is_last_stage: bool  # no stage follows: output goes to the caller
    waits_for_credit: bool  # it waits while the next stage has no room; a worker that clears this bounds its own output
    text_hold_seconds: float  # text that nobody is waiting for is held this long, so that more leaves with it
    replay: Trail  # the choices of an earlier attempt, which the worker makes again

    @property
    def slack_seconds(self) -> float:
        """Of audio that the listener has in hand. It is negative once they have run dry."""

    @property
    def can_wait(self) -> bool:
        """It is due so late that its work may gather into a larger step."""

    def emit(self, chunk: Chunk) -> None:
        """Send output to the next stage, or to the caller from the last one. Its tensors must not change later."""

    def report(self, chunk: Chunk) -> None:
        """Send something to the caller."""

    def extend_deadline(self, seconds: float) -> None:
        """The listener will have this much more audio. It moves the deadline, here and in the stage before."""

    def record_for_replay(self, trail: Trail) -> None:
        """Note choices before emitting or reporting anything that depends on them."""

    def finish(self, finish: Finish) -> None: ...

    def defer(self, work: Callable[[], T], then: Callable[[T], None], is_long: bool = False) -> None:
        """Run slow preparation off the event loop, then call `then` on it unless the job has ended.

        What `is_long` runs at a low priority, and holds up no other job's preparation.
        """

    def call_later(self, seconds: float, callback: Callable[[], None]) -> None:
        """On the event loop, unless the job has ended by then. It replaces any earlier call that is still to come."""

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run a coroutine on the event loop. It is cancelled when the job ends, and its error ends the job."""


class Worker(ABC, Generic[State, Work]):
    """A stage's policy and model.

    `launch`, and so `run`, is called on the compute thread and everything else on the event loop, also while a step
    runs. So `choose` must hand `run` all that it needs. An exception in a method that is given one job fails that job
    alone.
    """

    model_name: str
    inputs: Edge
    outputs: Edge
    voices: Sequence[str] = ()
    voice_languages: Mapping[str, str] = {}
    refused_voices: Mapping[str, str] = {}  # those of its model that it cannot serve, and why
    languages: Sequence[str] = ()  # that a recogniser knows
    limits: Mapping[str, int] = {}
    capabilities = Capabilities(replayable=True)
    # `choose` is given the jobs that can wait along with the urgent ones, since some may join a step at little cost.
    takes_all_jobs = False
    max_steps_in_flight = 1  # see `OverlappingWorker`
    makes_speech = False  # it is a talker or a vocoder
    lead_seconds = 0.0  # the next stage needs its output this long before that plays

    @abstractmethod
    def open(self, options: Options) -> State:
        """Check the options and make the job's state."""

    def has_room(self, job: Job[State]) -> bool:
        """Whether the job's bounded state can take another chunk."""
        return True

    @abstractmethod
    def accept(self, job: Job[State], chunk: Chunk) -> None:
        """Take a chunk that has passed the input schema."""

    @abstractmethod
    def end_input(self, job: Job[State]) -> None: ...

    def has_work(self, job: Job[State]) -> bool:
        """If not, `choose` is not given it."""
        return True

    @abstractmethod
    def choose(self, jobs: Sequence[Job[State]]) -> list[tuple[Job[State], Work]]:
        """Pick the next step's rows from one or more jobs that may emit, given nearest deadline first."""

    def cost(self, row: Work) -> float:
        """A step's time is charged to its rows' jobs in proportion to this."""
        return 1

    @abstractmethod
    def run(self, rows: Sequence[Work]) -> Sequence[Any | MeshError]:
        """Return one result for each row. An error in a row's place fails only its job."""

    def launch(self, rows: Sequence[Work]) -> Callable[[], Sequence[Any | MeshError]]:
        """Start a step, and return what waits for the results of `run`."""
        results = self.run(rows)
        return lambda: results

    @abstractmethod
    def record(self, job: Job[State], row: Work, result: Any) -> None:
        """Take a row's result. Not called for a job that ended while the step ran."""

    def release(self, job: Job[State]) -> None:
        """Free what the job holds. Called once, on finish, cancel and error alike."""
        return

    def warm_up(self) -> None:
        """Run the model once, so that the first request pays for no lazy set-up."""
        return

    def gauges(self) -> Mapping[str, int]:
        return {}

    async def close(self) -> None:
        """The stage is stopping."""
        return


class OverlappingWorker(Worker[State, Work]):
    """A worker whose next step is chosen and launched while the last one is still on a GPU.

    So `choose` may be given a job whose last row is not yet recorded. Rows are launched and recorded in order.
    """

    max_steps_in_flight = 2

    @abstractmethod
    def launch(self, rows: Sequence[Work]) -> Callable[[], Sequence[Any | MeshError]]:
        """It must not wait for the device. What it returns may be called on another thread, during the next launch."""

    def run(self, rows: Sequence[Work]) -> Sequence[Any | MeshError]:
        return self.launch(rows)()


def fill_batch(candidates: Iterable[tuple[T, int]], max_rows: int, max_cost: int) -> list[T]:
    """The micro-batch: the longest run of (row, cost) within both bounds, but never empty-handed."""
    batch: list[T] = []
    for row, cost in candidates:
        max_cost -= cost
        if batch and (len(batch) == max_rows or max_cost < 0):
            break
        batch.append(row)
    return batch
