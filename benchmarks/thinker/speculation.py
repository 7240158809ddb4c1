"""The default thinker through the mesh, with ngram speculation and without, taking turns."""

import argparse
import asyncio
import time

import numpy as np

from harness.common import print_head, print_machine, print_row, time_stream
from voxmesh import AsyncClient
from voxmesh.core.settings import Settings
from voxmesh_services.launch.launcher import Launcher

PASSAGES = [
    "The ferry leaves the north pier at seven every morning and reaches the island about an hour later. "
    "Passengers with bicycles should board first, and dogs must stay on the lower deck. In winter the "
    "last boat returns at four, so walkers need to watch the time.",
    "Thank you for your order. Your parcel left our warehouse on Tuesday and should arrive by Friday "
    "afternoon. If nobody is at home, the driver will leave it with a neighbour or take it to the "
    "nearest post office, where it will be kept for ten days.",
]
TASKS = ["Repeat this text word for word:", "Fix the spelling in this text:"]
REPEATING = [f"{task}\n\n{passage}" for task in TASKS for passage in PASSAGES]
ORDINARY = [
    "Why is the sky blue?",
    "Give me an idea for dinner tonight.",
    "How do vaccines label?",
    "Tell me a short story about a fox.",
    "What should I see in Lisbon?",
    "How can I sleep better?",
    "What is inflation?",
    "Is it hard to learn the guitar?",
]


async def seconds_and_tokens(address: str, prompts: list[str], temperature: float) -> tuple[float, int]:
    async with AsyncClient(address) as client:
        await client.status()
        started_at = time.perf_counter()
        streams = (
            client.chat(text, text_only=True, max_tokens=64, temperature=temperature, seed=1) for text in prompts
        )
        timings = await asyncio.gather(*map(time_stream, streams))
        return time.perf_counter() - started_at, sum(len(timing.token_times) for timing in timings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print_machine()
    print_head("Tokens/s", "Off", "`ngram`", "Ratio")
    ngram, off = (
        Launcher(Settings(speculate=mode, http_port=0, grpc_port=0, log_level="warning"), ["thinker"])
        for mode in ("ngram", "off")
    )
    with ngram, off:
        for label, batches, temperature in [
            ("quoting and editing, 1 stream", [[text] for text in REPEATING], 0),
            ("ordinary chat, 1 stream", [[text] for text in ORDINARY], 0),
            ("ordinary chat, 8 streams", [ORDINARY] * 3, 0),
            ("ordinary chat at temperature 0.8, 1 stream", [[text] for text in ORDINARY], 0.8),
            ("ordinary chat at temperature 0.8, 8 streams", [ORDINARY] * 3, 0.8),
        ]:
            runs = [
                [
                    [asyncio.run(seconds_and_tokens(mesh.grpc_address, batch, temperature)) for mesh in (off, ngram)]
                    for batch in batches
                ]
                for _ in range(rounds)
            ]
            seconds, tokens = np.median(runs, axis=0).sum(axis=0).T  # This sums each batch's median.
            plain, speculating = tokens / seconds
            print_row(label, plain, speculating, speculating / plain)


if __name__ == "__main__":
    main()
