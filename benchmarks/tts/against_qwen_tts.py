"""Qwen3-TTS 0.6B on the CPU, through the mesh and through the makers' package, in turns. `make tools` installs it.

Both load one checkpoint of random weights at the published size, and sample with its default settings.
"""

import argparse
import asyncio
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from harness.common import (
    QUESTION_WAV,
    StreamTiming,
    alternate,
    print_head,
    print_machine,
    print_row,
    ratio_cells,
    serve,
    target_cell,
    time_stream,
)
from harness.omni_load import SpeechWorkload
from tts.configs import PUBLISHED, write_configs
from tts.qwen_tts_peer import QwenTtsPeer
from voxmesh import AsyncClient
from voxmesh.runtime.cores import available_cores

TARGETS = {1: 3, 8: 6}  # Times the peer, by streams.
TARGET_FIRST_AUDIO_SECONDS = 0.5  # For int4, which should also run in real time.
FRAME_SECONDS = 0.08


def speak(address: str, workload: SpeechWorkload, streams: int, **options: Any) -> list[StreamTiming]:
    async def run() -> list[StreamTiming]:
        async with AsyncClient(address) as client:
            await client.status()
            requests = [workload.arguments() | options for _ in range(streams)]
            return await asyncio.gather(*(time_stream(client.speak(**request)) for request in requests))

    timings = asyncio.run(run())
    assert all(round(timing.audio_seconds / FRAME_SECONDS) == workload.frames for timing in timings)
    return timings


def mesh_rate(address: str, workload: SpeechWorkload, streams: int) -> float:
    timings = speak(address, workload, streams)
    return sum(timing.audio_seconds for timing in timings) / max(timing.end for timing in timings)


def peer_rate(peer: QwenTtsPeer, folder: Path, dtype: str, workload: SpeechWorkload, streams: int) -> float:
    texts = [workload.arguments()["text"] for _ in range(streams)]
    arguments = dtype, available_cores(), texts, workload.frames
    seconds, audio_seconds = peer.call("time_generation", folder, *arguments, speaker="serena")
    return audio_seconds / seconds


def compare(peer: QwenTtsPeer, folder: Path, workload: SpeechWorkload, rounds: int) -> None:
    print_head("Seconds of audio a second", "voxmesh, 16-bit", "qwen-tts float32", "bfloat16", "Ratio", "Target")
    with serve(str(folder), "--admission=off") as server:
        for streams, target in TARGETS.items():
            peers = [partial(peer_rate, peer, folder, dtype, workload, streams) for dtype in ("float32", "bfloat16")]
            ours, *theirs = alternate(rounds, partial(mesh_rate, server.grpc_address, workload, streams), *peers)
            print_row(f"{streams} at once", ours, *theirs, *ratio_cells(ours / max(theirs), target))


def print_latency(quantize: str, address: str, workload: SpeechWorkload, rounds: int, **options: Any) -> None:
    timings = [speak(address, workload, 1, **options)[0] for _ in range(rounds + 1)][1:]
    rate = statistics.median(timing.audio_seconds / timing.end for timing in timings)
    first_audio = statistics.median(timing.first_audio for timing in timings)
    is_met = rate >= 1 and first_audio <= TARGET_FIRST_AUDIO_SECONDS
    target = target_cell(f"1 and {TARGET_FIRST_AUDIO_SECONDS}", is_met) if quantize == "int4" else ""
    voice = "cloned" if "clone" in options else "named"
    print_row(f"{quantize}, a {voice} voice", rate, first_audio, target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["peer", "quantized", "cloned"])
    parser.add_argument("--frames", type=int, default=25, help="of each reply, whose text has a word for every four")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    parts = arguments.only or ["peer", "quantized", "cloned"]
    workload = SpeechWorkload(arguments.frames // 4, arguments.frames)
    print_machine()
    with tempfile.TemporaryDirectory() as temporary:
        named, base = (
            write_configs(Path(temporary, kind), PUBLISHED["0.6B"], kind) for kind in ("custom_voice", "base")
        )
        with QwenTtsPeer() as peer:
            for folder in [named, base] if "cloned" in parts else [named]:
                peer.call("write_weights", folder, end_scale=0, dtype="bfloat16")
            if "peer" in parts:
                compare(peer, named, workload, arguments.rounds)
        print()
        print_head("One stream", "Seconds of audio a second", "First audio, s", "Target")
        for quantize in ("int8", "int4") if "quantized" in parts else ():
            with serve(str(named), "--admission=off", f"--quantize={quantize}") as server:
                print_latency(quantize, server.grpc_address, workload, arguments.rounds)
        if "cloned" in parts:
            with serve(str(base), "--admission=off", "--quantize=int4") as server:
                clone = {"audio": QUESTION_WAV.read_bytes(), "transcript": "What is the capital of France?"}
                print_latency("int4", server.grpc_address, workload, arguments.rounds, clone=clone)


if __name__ == "__main__":
    main()
