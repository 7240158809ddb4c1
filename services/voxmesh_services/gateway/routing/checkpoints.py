"""A reply's progress in the hands of its client, which can bring it to another gateway."""

from collections import Counter

from voxmesh.core.limits import MAX_RATE, OUTPUT_RATE
from voxmesh.errors import InvalidInput
from voxmesh.v1.types_pb2 import Checkpoint, Event, Options
from voxmesh_services.gateway.routing.progress import Progress

SETTLING_SECONDS = 0.1  # of audio that is made again, so that the resampler has its context
COUNTED = ("heard", "characters", "tokens", "logprobs", "reasoning", "calls")
MAX_AUDIO_BYTES = 2**40


class Checkpoints:
    """It restores `progress` and the seed of `options` from `resume`."""

    def __init__(self, resume: Checkpoint, options: Options, progress: Progress) -> None:
        _check(resume)
        self._options = options
        self._progress = progress
        self._audio_bytes = resume.audio_bytes
        if resume.HasField("seed"):
            options.seed = resume.seed
        # Speech goes on from a whole second, where samples of the vocoder's rate and of the client's coincide.
        bytes_per_second = 2 * (options.sample_rate or OUTPUT_RATE)
        seconds = max(0, int(resume.audio_bytes / bytes_per_second - SETTLING_SECONDS))
        self._repeated_bytes = resume.audio_bytes - seconds * bytes_per_second
        progress.trail.CopyFrom(resume.trail)
        progress.rate = resume.vocoder_rate
        progress.delivered.update({name: resume.delivered[name] for name in COUNTED})
        progress.delivered["samples"] = seconds * resume.vocoder_rate
        self._told = Counter({field.name: len(choices) for field, choices in resume.trail.ListFields()})

    def stamp(self, event: Event) -> bool:
        """Give the event what it adds to the checkpoint. False if the client has had all of it."""
        if self._repeated_bytes and event.audio:
            fresh = event.audio[self._repeated_bytes :]
            self._repeated_bytes -= len(event.audio) - len(fresh)
            if not fresh:
                return False
            event.audio = fresh
        self._audio_bytes += len(event.audio)
        progress = self._progress
        checkpoint = event.checkpoint
        checkpoint.seed = self._options.seed
        checkpoint.audio_bytes = self._audio_bytes
        checkpoint.vocoder_rate = progress.rate
        checkpoint.delivered.update({name: count for name in COUNTED if (count := progress.delivered[name])})
        for field, choices in progress.trail.ListFields():
            getattr(checkpoint.trail, field.name).extend(choices[self._told[field.name] :])
            self._told[field.name] = max(self._told[field.name], len(choices))
        return True


def _check(resume: Checkpoint) -> None:
    """The stages check its tokens and codes."""
    counts = [resume.audio_bytes, resume.vocoder_rate, *resume.delivered.values()]
    counts += [count for own in resume.trail.utterances for count in (own.characters, own.samples)]
    is_too_large = resume.audio_bytes > MAX_AUDIO_BYTES or resume.vocoder_rate > MAX_RATE
    if min(counts) < 0 or is_too_large or resume.audio_bytes % 2:
        raise InvalidInput("resume: it is not a checkpoint that a gateway gave")
