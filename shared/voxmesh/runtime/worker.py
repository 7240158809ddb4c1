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
    due_in_seconds: float  # until its deadline, as of the start of the current `choose`
    is_urgent: bool  # it is due about as soon as the first job of the current `choose`, so the step is made for it
    is_last_stage: bool  # its output goes to the caller
    next_is_in_process: bool  # the next stage shares this process and device, so a chunk may hold device tensors
    waits_for_credit: bool  # a worker that clears this gets the job despite backpressure, and must bound its output
    text_hold_seconds: float  # text that is not needed at once is held this long, to be sent with the next
    cache_salt: str  # the name of its API key; a cache must not serve one name what it holds for another
    replay: Trail  # the choices of an earlier attempt, which the worker makes again

    @property
    def slack_seconds(self) -> float:
        """Seconds of audio that the client has buffered. It is negative during an underrun."""

    @property
    def can_wait(self) -> bool:
        """Whether the job is due so late that its work may wait for a larger batch."""

    def emit(self, chunk: Chunk) -> None:
        """Send output to the next stage, or to the caller from the last one. Its tensors must not change later."""

    def report(self, chunk: Chunk) -> None:
        """Send something to the caller."""

    def extend_deadline(self, seconds: float) -> None:
        """Count this much more audio for the client. That moves the deadline here and in the previous stage."""

    def record_for_replay(self, trail: Trail) -> None:
        """Record the choices that a retry must repeat. Call it before sending any output that depends on them."""

    def finish(self, finish: Finish) -> None: ...

    def defer(self, work: Callable[[], T], then: Callable[[T], None], is_long: bool = False) -> None:
        """Run slow preparation off the event loop, then call `then` on it unless the job has ended.

        With `is_long` it runs on other threads at a low priority, so that it delays no other job's preparation.
        """

    def call_later(self, seconds: float, callback: Callable[[], None]) -> None:
        """Call back on the event loop, unless the job has ended by then. This replaces the job's earlier timer."""

    def call_soon(self, callback: Callable[[], None]) -> None:
        """Call back once other jobs have had their turn on the event loop, unless the job has ended by then."""

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run a coroutine on the event loop. It is cancelled when the job ends, and its error ends the job."""


class Worker(ABC, Generic[State, Work]):
    """A stage's policy and model.

    `launch` and `run` are called on the compute thread. All other methods are called on the event loop, also while a
    step runs, so the rows that `choose` returns must hold all that `run` needs. An exception in a method that is
    given one job fails only that job.
    """

    model_name: str
    inputs: Edge
    outputs: Edge
    voices: Sequence[str] = ()
    voice_languages: Mapping[str, str] = {}
    voice_rates: Mapping[str, int] = {}
    refused_voices: Mapping[str, str] = {}  # the model's voices that this worker cannot serve, each with the reason
    languages: Sequence[str] = ()  # the languages that a recogniser knows, or that all of a talker's voices speak
    limits: Mapping[str, int] = {}
    capabilities = Capabilities(replayable=True)
    # If true, `choose` also gets the jobs that are not urgent, since they can piggyback on a step at little cost.
    takes_all_jobs = False
    max_steps_in_flight = 1  # see `OverlappingWorker`
    makes_speech = False  # true of talkers and vocoders
    lead_seconds = 0.0  # the next stage needs this stage's output this long before its audio plays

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
        """Whether the job has input for a step. `choose` gets only the jobs that do."""
        return True

    @abstractmethod
    def choose(self, jobs: Sequence[Job[State]]) -> list[tuple[Job[State], Work]]:
        """Schedule the next step's rows. `jobs` is never empty, and is sorted by earliest deadline first."""

    def cost(self, row: Work) -> float:
        """A step's time is charged to its rows' jobs in proportion to this."""
        return 1

    @abstractmethod
    def run(self, rows: Sequence[Work]) -> Sequence[Any | MeshError]:
        """Return one result for each row. An error in a row's place fails only its job."""

    def launch(self, rows: Sequence[Work]) -> Callable[[], Sequence[Any | MeshError]]:
        """Start a step, and return a function that waits for its results, which are those of `run`."""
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
        """Free what the worker holds, when the stage stops."""
        return


class OverlappingWorker(Worker[State, Work]):
    """A worker whose next step is chosen and launched while the last one is still on a GPU.

    So `choose` may be given a job whose last row is not yet recorded. Rows are launched and recorded in order.
    """

    max_steps_in_flight = 2

    @abstractmethod
    def launch(self, rows: Sequence[Work]) -> Callable[[], Sequence[Any | MeshError]]:
        """This must not wait for the device. The returned function may run on another thread during the next launch."""

    def run(self, rows: Sequence[Work]) -> Sequence[Any | MeshError]:
        return self.launch(rows)()


def fill_batch(candidates: Iterable[tuple[T, int]], max_rows: int, max_cost: int) -> list[T]:
    """Take (row, cost) pairs in order while they fit both bounds. The first row is taken whatever it costs."""
    batch: list[T] = []
    for row, cost in candidates:
        max_cost -= cost
        if batch and (len(batch) == max_rows or max_cost < 0):
            break
        batch.append(row)
    return batch
