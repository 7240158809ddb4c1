"""What a request has chosen and delivered, so that another attempt can go on from just there."""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from voxmesh.core.chunk import Chunk
from voxmesh.core.metrics import FIRST_AUDIO, UNDERRUNS
from voxmesh.core.settings import STAGES
from voxmesh.media.audio import PcmStream
from voxmesh.v1.types_pb2 import Event, Options, ToolCall, Trail


class Progress:
    """An attempt repeats its streams from the start, or its speech from an utterance. Only what is new comes out."""

    def __init__(self, options: Options, pcm: PcmStream) -> None:
        self.trail = Trail()
        self._pcm = pcm
        self._listening = not options.batch
        self.rate = 0  # the vocoder's
        self.started_at = time.monotonic()
        self._dry_at = 0.0
        self.amount = 0  # it grows whenever the request gets further
        self.delivered: defaultdict[str, int] = defaultdict(int)
        self._received: defaultdict[str, int] = defaultdict(int)  # in this attempt
        self._trail_lengths: dict[tuple[str, str], int] = {}  # by stage and field, in this attempt

    @property
    def reply_has_begun(self) -> bool:
        return any(count for name, count in self.delivered.items() if name != "heard")

    def restart(self) -> dict[str, Any]:
        """Begin an attempt. Returns its fields of `Open`."""
        kept = samples = 0
        for utterance in self.trail.utterances:
            if samples + utterance.samples > self.delivered["samples"]:
                break
            kept = kept + 1
            samples = samples + utterance.samples
        del self.trail.utterances[kept:]
        self._received = defaultdict(int, samples=samples)
        self._trail_lengths = {(stage, "utterances"): kept for stage in STAGES} if kept else {}
        return {
            "replay": self.trail,
            "slack_seconds": max(0, self._dry_at - time.monotonic()),
            "replayed_seconds": (self.delivered["samples"] - samples) / (self.rate or 1),
        }

    def _new(self, name: str, items: Any) -> Any:
        num_repeated = self.delivered[name] - self._received[name]
        self._received[name] += len(items)
        if num_repeated > 0:
            items = items[num_repeated:]
        self.delivered[name] += len(items)
        self.amount += len(items)
        return items

    def _extend_trail(self, stage: str, more: Trail) -> None:
        """It deletes from `more` what is already held. Merging the rest needs no Python int for each code."""
        for field, choices in more.ListFields():
            place = stage, field.name
            length = self._trail_lengths.get(place, 0)
            self._trail_lengths[place] = length + len(choices)
            if (num_held := len(getattr(self.trail, field.name)) - length) > 0:
                del choices[:num_held]
        self.trail.MergeFrom(more)

    def events(self, stage: str, chunk: Chunk) -> Iterator[Event]:
        """The counts move with each event, so that a checkpoint covers only those that have been taken."""
        if chunk.trail is not None:
            self._extend_trail(stage, chunk.trail)
        # A transcript may come by way of a later stage, if the encoder died as it reported it.
        while self.delivered["heard"] < len(self.trail.heard):
            heard = self.trail.heard[self.delivered["heard"]]
            self.delivered["heard"] += 1
            self.amount += 1
            yield Event(heard=heard, language=chunk.language, segments=chunk.segments)
        if (event := self._event(chunk)) is not None:
            yield event

    def _event(self, chunk: Chunk) -> Event | None:
        if chunk.kind == "text":
            text = self._new("characters", chunk.text)
            tokens = self._new("tokens", chunk.tokens)
            logprobs = self._new("logprobs", chunk.logprobs) if chunk.logprobs else None
            if text or tokens or logprobs:
                return Event(text=text, tokens=tokens, logprobs=logprobs)
        elif chunk.kind == "reasoning":
            if reasoning := self._new("reasoning", chunk.text):
                return Event(reasoning=reasoning)
        elif chunk.tool_call:
            for call in self._new("calls", [chunk.tool_call]):
                call_id = call.id or f"call_{uuid.uuid4().hex[:24]}"
                return Event(tool_call=ToolCall(id=call_id, name=call.name, arguments=call.arguments))
        elif chunk.work:
            return Event(work=chunk.work)
        elif chunk.kind == "audio" and len(samples := self._new("samples", chunk.tensors["samples"])):
            self.rate = chunk.sample_rate
            self._play(len(samples) / self.rate)
            if audio := self._pcm.push(samples, self.rate):
                return Event(audio=audio)
        return None

    def _play(self, seconds: float) -> None:
        now = time.monotonic()
        if self._listening and not self._dry_at:
            FIRST_AUDIO.labels("gateway").observe(now - self.started_at)
        elif self._listening and now > self._dry_at:
            UNDERRUNS.labels("gateway").inc()
        self._dry_at = max(self._dry_at, now) + seconds
