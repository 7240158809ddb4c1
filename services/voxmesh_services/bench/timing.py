"""The timing of one reply, as a client that plays its audio would experience it."""

from dataclasses import dataclass, field

from voxmesh.scheduling.playback import PlaybackClock


@dataclass
class ReplyTiming:
    """Times are seconds from the start of the request. Playback starts with the first sample."""

    first_token: float | None = None
    first_audio: float | None = None
    end: float = 0
    audio_seconds: float = 0
    playback: PlaybackClock = field(default_factory=PlaybackClock)
    underruns: int = 0
    silent_seconds: float = 0
    http_status: int | None = None
    error: str = ""

    def add_audio(self, now: float, seconds: float) -> None:
        if self.first_audio is None:
            self.first_audio = now
        if silent_seconds := self.playback.underrun_seconds(now):
            self.underruns += 1
            self.silent_seconds += silent_seconds
        self.playback.add_audio(now, seconds)
        self.audio_seconds += seconds
