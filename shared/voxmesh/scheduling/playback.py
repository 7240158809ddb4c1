"""How much audio a client has buffered, if it plays each chunk as soon as the one before has ended."""

from dataclasses import dataclass


@dataclass(slots=True)
class PlaybackClock:
    ends_at: float = 0.0  # when the audio sent so far will have played; 0 until there is some

    def buffered_seconds(self, now: float) -> float:
        return max(0.0, self.ends_at - now)

    def underrun_seconds(self, now: float) -> float:
        """How long the client has been waiting since its audio ran out. The wait for first audio does not count."""
        return max(0.0, now - self.ends_at) if self.ends_at else 0.0

    def add_audio(self, now: float, seconds: float) -> None:
        self.ends_at = max(self.ends_at, now) + seconds
