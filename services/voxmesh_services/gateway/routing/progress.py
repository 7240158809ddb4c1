"""What a request has chosen and delivered, so that another attempt can go on from just there."""

import time
import uuid
from collections import Counter
from collections.abc import Iterator
from typing import Any

from voxmesh.core.chunk import Chunk
from voxmesh.core.metrics import FIRST_AUDIO, UNDERRUNS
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
        self.delivered: Counter[str] = Counter()
        self._received: Counter[str] = Counter()  # in this attempt
        self._trails: dict[str, Counter[str]] = {}  # how far each stage's trail has come in it
        self._skipped_utterances = 0

    @property
    def amount(self) -> int:
        """It grows whenever the request gets further."""
        return self.delivered.total()

    @property
    def reply_has_begun(self) -> bool:
        return self.amount > self.delivered["heard"]

    def restart(self) -> dict[str, Any]:
        """Begin an attempt. Returns its fields of `Open`."""
        kept = samples = 0
        for utterance in self.trail.utterances:
            if samples + utterance.samples > self.delivered["samples"]:
                break
            kept = kept + 1
            samples = samples + utterance.samples
        del self.trail.utterances[kept:]
        self._received = Counter(samples=samples)
        self._trails = {}
        self._skipped_utterances = kept
        return {
            "replay": self.trail,
            "slack_seconds": max(0, self._dry_at - time.monotonic()),
            "replayed_seconds": (self.delivered["samples"] - samples) / (self.rate or 1),
        }

    def _new(self, name: str, items: Any) -> Any:
        fresh = items[max(0, self.delivered[name] - self._received[name]) :]
        self._received[name] += len(items)
        self.delivered[name] += len(fresh)
        return fresh

    def events(self, stage: str, chunk: Chunk) -> Iterator[Event]:
        if chunk.trail:
            reached = self._trails.setdefault(stage, Counter(utterances=self._skipped_utterances))
            for field, choices in chunk.trail.ListFields():
                held = getattr(self.trail, field.name)
                held.extend(choices[len(held) - reached[field.name] :])
                reached[field.name] += len(choices)
        # A transcript may come by way of a later stage, if the encoder died as it reported it.
        for heard in self.trail.heard[self.delivered["heard"] :]:
            self.delivered["heard"] += 1
            yield Event(heard=heard, language=chunk.language, segments=chunk.segments)
        if chunk.kind == "text":
            text = self._new("characters", chunk.text)
            tokens = self._new("tokens", chunk.tokens)
            logprobs = self._new("logprobs", chunk.logprobs) if chunk.logprobs else ()
            if text or tokens or logprobs:
                yield Event(text=text, tokens=tokens, logprobs=logprobs)
        elif chunk.kind == "reasoning":
            if reasoning := self._new("reasoning", chunk.text):
                yield Event(reasoning=reasoning)
        elif chunk.tool_call:
            for call in self._new("calls", [chunk.tool_call]):
                call_id = call.id or f"call_{uuid.uuid4().hex[:24]}"
                yield Event(tool_call=ToolCall(id=call_id, name=call.name, arguments=call.arguments))
        elif chunk.work:
            yield Event(work=chunk.work)
        elif chunk.kind == "audio" and len(samples := self._new("samples", chunk.tensors["samples"])):
            self.rate = chunk.sample_rate
            self._play(len(samples) / self.rate)
            if audio := self._pcm.push(samples, self.rate):
                yield Event(audio=audio)

    def _play(self, seconds: float) -> None:
        now = time.monotonic()
        if self._listening and not self._dry_at:
            FIRST_AUDIO.labels("gateway").observe(now - self.started_at)
        elif self._listening and now > self._dry_at:
            UNDERRUNS.labels("gateway").inc()
        self._dry_at = max(self._dry_at, now) + seconds
