"""What a call has sampled and delivered, so that another attempt can continue from exactly there."""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from voxmesh.core.chunk import Chunk
from voxmesh.core.metrics import FIRST_AUDIO, UNDERRUNS
from voxmesh.core.settings import STAGES
from voxmesh.media.audio import PcmStream
from voxmesh.scheduling.playback import PlaybackClock
from voxmesh.v1.types_pb2 import Event, Options, ToolCall, Trail


class CallProgress:
    """An attempt repeats its streams from the start, or its speech from an utterance. Only what is new comes out."""

    def __init__(self, options: Options, pcm: PcmStream) -> None:
        self.trail = Trail()
        self._pcm = pcm
        self._streams_audio = not options.batch
        self.vocoder_rate = 0
        self.encoded_voice: Chunk | None = None  # the talker's answer to a voice sample
        self._started_at = time.monotonic()
        self._clock = PlaybackClock()
        self.total_delivered = 0  # this sums unlike units, and only shows whether an attempt made progress
        self.delivered: defaultdict[str, int] = defaultdict(int)
        self._received: defaultdict[str, int] = defaultdict(int)  # in this attempt
        self._trail_lengths: dict[tuple[str, str], int] = {}  # by stage and field, in this attempt

    @property
    def reply_has_begun(self) -> bool:
        return any(count for name, count in self.delivered.items() if name != "heard")

    def begin_attempt(self) -> dict[str, Any]:
        """Rewind to the last utterance that was delivered whole, and return the attempt's fields of `Open`."""
        num_played = samples = 0
        for utterance in self.trail.utterances:
            if samples + utterance.samples > self.delivered["samples"]:
                break
            num_played += 1
            samples += utterance.samples
        del self.trail.utterances[num_played:]
        self._received = defaultdict(int, samples=samples)
        self._trail_lengths = {(stage, "utterances"): num_played for stage in STAGES} if num_played else {}
        return {
            "replay": self.trail,
            "slack_seconds": self._clock.buffered_seconds(time.monotonic()),
            "replayed_seconds": (self.delivered["samples"] - samples) / (self.vocoder_rate or 1),
        }

    def _skip_delivered(self, name: str, items: Any) -> Any:
        num_repeated = self.delivered[name] - self._received[name]
        self._received[name] += len(items)
        if num_repeated > 0:
            items = items[num_repeated:]
        self.delivered[name] += len(items)
        self.total_delivered += len(items)
        return items

    def _extend_trail(self, stage: str, update: Trail) -> None:
        """Delete from `update` what the trail already holds, and merge the rest, which makes no Python int per code."""
        for field, choices in update.ListFields():
            key = stage, field.name
            length = self._trail_lengths.get(key, 0)
            self._trail_lengths[key] = length + len(choices)
            if (num_held := len(getattr(self.trail, field.name)) - length) > 0:
                del choices[:num_held]
        self.trail.MergeFrom(update)

    def events(self, stage: str, chunk: Chunk) -> Iterator[Event]:
        """The counts move with each event, so that a checkpoint covers only those that have been taken."""
        if chunk.trail is not None:
            self._extend_trail(stage, chunk.trail)
        # A transcript may come by way of a later stage, if the encoder died as it reported it.
        while self.delivered["heard"] < len(self.trail.heard):
            heard = self.trail.heard[self.delivered["heard"]]
            self.delivered["heard"] += 1
            self.total_delivered += 1
            yield Event(heard=heard, language=chunk.language, segments=chunk.segments)
        if chunk.trail is not None:
            yield from self._utterance_events()
        if (event := self._event(chunk)) is not None:
            yield event

    def _utterance_events(self) -> Iterator[Event]:
        """The count for each kind of event is that of the utterances which have been looked at for it."""
        utterances = self.trail.utterances
        while self.delivered["skipped"] < len(utterances):
            utterance = utterances[self.delivered["skipped"]]
            self.delivered["skipped"] += 1
            if utterance.HasField("skipped"):
                yield Event(skipped=utterance.skipped)
        while self.delivered["word_times"] < len(utterances):
            utterance = utterances[self.delivered["word_times"]]
            self.delivered["word_times"] += 1
            if utterance.word_times.words:
                yield Event(word_times=utterance.word_times)

    def _event(self, chunk: Chunk) -> Event | None:
        if chunk.kind == "text":
            text = self._skip_delivered("characters", chunk.text)
            tokens = self._skip_delivered("tokens", chunk.tokens)
            logprobs = self._skip_delivered("logprobs", chunk.logprobs) if chunk.logprobs else None
            if text or tokens or logprobs:
                return Event(text=text, tokens=tokens, logprobs=logprobs)
        elif chunk.kind == "reasoning":
            if reasoning := self._skip_delivered("reasoning", chunk.text):
                return Event(reasoning=reasoning)
        elif chunk.tool_call:
            for call in self._skip_delivered("calls", [chunk.tool_call]):
                call_id = call.id or f"call_{uuid.uuid4().hex[:24]}"
                return Event(tool_call=ToolCall(id=call_id, name=call.name, arguments=call.arguments))
        elif chunk.work:
            return Event(work=chunk.work)
        elif chunk.kind == "audio" and len(samples := self._skip_delivered("samples", chunk.tensors["samples"])):
            self.vocoder_rate = chunk.sample_rate
            self._record_playback(len(samples) / self.vocoder_rate)
            if audio := self._pcm.push(samples, self.vocoder_rate):
                return Event(audio=audio)
        elif chunk.kind == "encoded_voice":
            self.encoded_voice = chunk
        return None

    def _record_playback(self, seconds: float) -> None:
        now = time.monotonic()
        if self._streams_audio and not self._clock.ends_at:
            FIRST_AUDIO.labels("gateway").observe(now - self._started_at)
        elif self._streams_audio and self._clock.underrun_seconds(now):
            UNDERRUNS.labels("gateway").inc()
        self._clock.add_audio(now, seconds)
