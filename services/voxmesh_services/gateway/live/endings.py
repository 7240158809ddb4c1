"""How much silence ends a turn. Pure policy."""

from typing import NamedTuple

from voxmesh.v1.live_pb2 import TurnDetection


class Patience(NamedTuple):
    """The times are of silence."""

    least_score: float  # of a finished sentence
    finished_ms: int  # after a finished sentence, once its reply is ready
    limit_ms: int  # after a sentence that is plainly unfinished
    without_model_ms: int


EAGERNESS = {
    "high": Patience(-0.3, 128, 1500, 300),
    "medium": Patience(0, 192, 3000, 500),
    "low": Patience(0.5, 480, 6000, 1000),
}
# A finished turn stays open until its reply is ready, since a caller who goes on meanwhile loses nothing by that.
HOLD_MS = 500
MANUAL_REPLY_MS = 128  # more, if the reply is not ours to start
DOUBTFUL_SHARE = 0.45  # of the limit, for a score that only just falls short
SHARE_PER_SCORE = 0.1


def goes_by_meaning(rules: TurnDetection) -> bool:
    return not (rules.off or rules.HasField("silence_duration_ms"))


def needed_silence(rules: TurnDetection, score: float | None, reply_is_ready: bool | None) -> tuple[str, float]:
    """The reason that `TurnEnd` will give, and the milliseconds.

    `score` says how finished it seems, or None without a turn model.
    `reply_is_ready` is None if none is being made.
    """
    if not goes_by_meaning(rules):
        return "silence", max(1, rules.silence_duration_ms)
    patience = EAGERNESS[rules.eagerness or "medium"]
    if score is None:
        return "silence", patience.without_model_ms
    if (shortfall := patience.least_score - score) > 0:
        return "waited", patience.limit_ms * min(1, DOUBTFUL_SHARE + SHARE_PER_SCORE * shortfall)
    if reply_is_ready is None:
        return "finished", patience.finished_ms + MANUAL_REPLY_MS
    return "finished", patience.finished_ms if reply_is_ready else HOLD_MS
