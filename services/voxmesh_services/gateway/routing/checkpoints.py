"""Checkpoints of a reply's progress. The client keeps them, and can resume from one on another gateway."""

from collections import Counter

from voxmesh.core.limits import MAX_RATE, OUTPUT_RATE
from voxmesh.errors import InvalidInput
from voxmesh.v1.types_pb2 import Checkpoint, Event, Options
from voxmesh_services.gateway.routing.progress import CallProgress

RESAMPLER_WARMUP_SECONDS = 0.1  # this much audio is made again, to fill the resampler's history
DELIVERED_COUNTERS = ("heard", "characters", "tokens", "logprobs", "reasoning", "calls", "skipped", "word_times")
MAX_AUDIO_BYTES = 2**40


class ReplyCheckpoints:
    """The constructor restores `progress` and the seed of `options` from `resume`."""

    def __init__(self, resume: Checkpoint, options: Options, progress: CallProgress) -> None:
        _check(resume)
        self._options = options
        self._progress = progress
        self._audio_bytes = resume.audio_bytes
        if resume.HasField("seed"):
            options.seed = resume.seed
        # Speech goes on from a whole second, where samples of the vocoder's rate and of the client's coincide.
        bytes_per_second = 2 * (options.sample_rate or OUTPUT_RATE)
        seconds = max(0, int(resume.audio_bytes / bytes_per_second - RESAMPLER_WARMUP_SECONDS))
        self._repeated_bytes = resume.audio_bytes - seconds * bytes_per_second
        progress.trail.CopyFrom(resume.trail)
        progress.vocoder_rate = resume.vocoder_rate
        progress.delivered.update({name: resume.delivered[name] for name in DELIVERED_COUNTERS})
        progress.delivered["samples"] = seconds * resume.vocoder_rate
        self._sent_lengths = Counter({field.name: len(choices) for field, choices in resume.trail.ListFields()})

    def attach(self, event: Event) -> bool:
        """Attach the checkpoint's changes to the event. Return False if the client already has all of its audio."""
        if self._repeated_bytes and event.audio:
            unsent = event.audio[self._repeated_bytes :]
            self._repeated_bytes -= len(event.audio) - len(unsent)
            if not unsent:
                return False
            event.audio = unsent
        self._audio_bytes += len(event.audio)
        progress = self._progress
        checkpoint = event.checkpoint
        checkpoint.seed = self._options.seed
        checkpoint.audio_bytes = self._audio_bytes
        checkpoint.vocoder_rate = progress.vocoder_rate
        checkpoint.delivered.update({name: count for name in DELIVERED_COUNTERS if (count := progress.delivered[name])})
        for field, choices in progress.trail.ListFields():
            getattr(checkpoint.trail, field.name).extend(choices[self._sent_lengths[field.name] :])
            self._sent_lengths[field.name] = max(self._sent_lengths[field.name], len(choices))
        return True


def _check(resume: Checkpoint) -> None:
    """Check a checkpoint's counts. The stages check its tokens and codes."""
    counts = [resume.audio_bytes, resume.vocoder_rate, *resume.delivered.values()]
    counts += [count for utterance in resume.trail.utterances for count in (utterance.characters, utterance.samples)]
    is_too_large = resume.audio_bytes > MAX_AUDIO_BYTES or resume.vocoder_rate > MAX_RATE
    if min(counts) < 0 or is_too_large or resume.audio_bytes % 2:
        raise InvalidInput("resume: it is not a checkpoint that a gateway gave")
