"""How much silence ends a turn."""

from typing import NamedTuple

from voxmesh.v1.live_pb2 import TurnDetection


class EndpointingPreset(NamedTuple):
    """Each time is the length of silence that ends a turn in that case."""

    min_finished_score: float
    finished_ms: int  # after a finished sentence, once its reply is ready
    max_ms: int  # after a sentence that is plainly unfinished
    without_model_ms: int


EAGERNESS = {
    "high": EndpointingPreset(-0.3, 128, 1500, 300),
    "medium": EndpointingPreset(0, 192, 3000, 500),
    "low": EndpointingPreset(0.5, 480, 6000, 1000),
}
# A finished turn stays open until its reply is ready, since a caller who goes on meanwhile loses nothing by that.
MAX_REPLY_WAIT_MS = 500
MANUAL_REPLY_EXTRA_MS = 128  # this is added when no reply has been started for the pause
BASE_WAIT_FRACTION = 0.45  # a score that only just falls short waits for this fraction of `max_ms`
WAIT_FRACTION_PER_SCORE = 0.1


def is_semantic(rules: TurnDetection) -> bool:
    return not (rules.off or rules.HasField("silence_duration_ms"))


def required_silence(rules: TurnDetection, score: float | None, reply_is_ready: bool | None) -> tuple[str, float]:
    """Return the reason that `TurnEnd` will give, and the milliseconds of silence.

    `score` says how finished the turn seems, and is None without a turn model.
    `reply_is_ready` is None if no reply is being generated.
    """
    if not is_semantic(rules):
        return "silence", max(1, rules.silence_duration_ms)
    return silence_after(EAGERNESS[rules.eagerness or "medium"], score, reply_is_ready)


def silence_after(preset: EndpointingPreset, score: float | None, reply_is_ready: bool | None) -> tuple[str, float]:
    if score is None:
        return "silence", preset.without_model_ms
    if (shortfall := preset.min_finished_score - score) > 0:
        return "waited", preset.max_ms * min(1, BASE_WAIT_FRACTION + WAIT_FRACTION_PER_SCORE * shortfall)
    if reply_is_ready is None:
        return "finished", preset.finished_ms + MANUAL_REPLY_EXTRA_MS
    return "finished", preset.finished_ms if reply_is_ready else MAX_REPLY_WAIT_MS
