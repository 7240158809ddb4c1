"""The cascade with default settings, beside the hand-built stack on the same checkpoints, in one run."""

import argparse
import itertools
import random
import time
from collections.abc import Callable
from typing import Any

from harness.common import (
    StreamTiming,
    add_cpu_isa,
    alternate_on_inputs,
    ask,
    print_head,
    print_machine,
    print_row,
    ratio_cells,
)
from harness.llama_peer import describe_llama
from harness.stack import HandBuiltStack
from voxmesh import Client
from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.core.settings import Settings
from voxmesh.media.formats import make_encoder
from voxmesh_services.bench.prompts import QUESTIONS
from voxmesh_services.launch.launcher import Launcher

PASSAGE = (
    "Before we go on to {0}, here is a short summary of what was agreed at the last meeting. "
    "The new timetable starts on Monday, and everyone who has asked about {1} will get a letter within the week. "
    "Please tell us if anything is unclear."
)


def compare(
    label: str, target: float, inputs: list[Any], ours: Callable[[Any], float], theirs: Callable[[Any], float]
) -> None:
    """Both functions return a time. The first input is for warming up."""
    our_seconds, their_seconds = alternate_on_inputs(inputs, ours, theirs)
    print_row(label, f"{our_seconds:.3f}", f"{their_seconds:.3f}", *ratio_cells(their_seconds / our_seconds, target))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rounds", type=int, default=5, help="of eight questions; the other rows get three times as many"
    )
    add_cpu_isa(parser)
    arguments = parser.parse_args()
    rounds = arguments.rounds
    settings = Settings(http_port=0, grpc_port=0, log_level="warning", cpu_isa=arguments.cpu_isa)
    stack = HandBuiltStack(settings)
    print_machine(arguments.cpu_isa)
    print(describe_llama(), end="\n\n")
    questions = itertools.cycle(random.Random(0).sample(QUESTIONS, len(QUESTIONS)))
    seeds = itertools.count()
    replies: list[StreamTiming] = []
    with Launcher(settings) as mesh, Client(mesh.grpc_address) as client:

        def speak(text: str) -> bytes:
            return b"".join(event.audio for event in client.speak(text, seed=next(seeds)))

        def new_clips(count: int) -> list[bytes]:
            """The encoder has a cache, so no clip is used twice."""
            return [make_encoder("wav").encode(speak(next(questions)), last=True) for _ in range(count)]

        def first_audio(clip: bytes) -> float:
            replies.extend(ask(mesh.grpc_address, [{"audio": clip}]))
            return replies[-1].first_audio

        def last_end(clips: list[bytes]) -> float:
            timings = ask(mesh.grpc_address, [{"audio": clip} for clip in clips])
            replies.extend(timings)
            return max(timing.end for timing in timings)

        def real_time_factor(seconds_of_audio: Callable[[str], float]) -> Callable[[str], float]:
            def run(text: str) -> float:
                started_at = time.perf_counter()
                seconds = seconds_of_audio(text)
                return (time.perf_counter() - started_at) / seconds

            return run

        print_head("Seconds", "voxmesh", "The stack", "Ratio", "Target")
        compare(
            "spoken question to first audio", 2.5, new_clips(3 * rounds + 1), first_audio, stack.first_audio_seconds
        )
        batches = [new_clips(8) for _ in range(rounds + 1)]
        compare("eight spoken questions, until the last ends", 1.8, batches, last_end, stack.answer_all_seconds)
        topics = (question.split()[-1].strip("?.") for question in questions)
        passages = [PASSAGE.format(next(topics), next(topics)) for _ in range(3 * rounds + 1)]
        ours = real_time_factor(lambda text: len(speak(text)) / 2 / OUTPUT_RATE)
        compare("speech alone, for a second of audio", 1.3, passages, ours, real_time_factor(stack.speak))
    print_row("replies with a gap", f"{sum(reply.underruns > 0 for reply in replies)} of {len(replies)}", "", "", "")


if __name__ == "__main__":
    main()
