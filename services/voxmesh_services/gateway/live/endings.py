"""How much silence ends a turn. Pure policy."""

from typing import NamedTuple

from voxmesh.v1.live_pb2 import TurnDetection


class Patience(NamedTuple):
    """Milliseconds of silence."""

    finished_ms: int  # after a finished sentence, once its reply is ready
    limit_ms: int  # after a sentence that is plainly unfinished
    without_model_ms: int


EAGERNESS = {"high": Patience(128, 1500, 300), "medium": Patience(192, 3000, 500), "low": Patience(480, 6000, 1000)}
# A finished turn stays open until its reply is ready, since a caller who goes on meanwhile loses nothing by that.
HOLD_MS = 500
MANUAL_REPLY_MS = 128  # more, if the reply is not ours to start
DOUBTFUL_SHARE = 0.45  # of the limit, for a score just under zero
SHARE_PER_SCORE = 0.1


def goes_by_meaning(rules: TurnDetection) -> bool:
    return not (rules.off or rules.HasField("silence_duration_ms"))


def needed_silence(rules: TurnDetection, score: float | None, reply_is_ready: bool | None) -> tuple[str, float]:
    """The reason that `TurnEnd` will give, and the milliseconds.

    `score` is zero or more if it seems finished, or None without a turn model.
    `reply_is_ready` is None if none is being made.
    """
    if not goes_by_meaning(rules):
        return "silence", max(1, rules.silence_duration_ms)
    patience = EAGERNESS[rules.eagerness or "medium"]
    if score is None:
        return "silence", patience.without_model_ms
    if score < 0:
        return "waited", patience.limit_ms * min(1, DOUBTFUL_SHARE - SHARE_PER_SCORE * score)
    if reply_is_ready is None:
        return "finished", patience.finished_ms + MANUAL_REPLY_MS
    return "finished", patience.finished_ms if reply_is_ready else HOLD_MS
