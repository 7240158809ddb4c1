"""All of Qwen3-Omni at the published sizes on a CPU, from audio in to audio out, on random int4 weights."""

import argparse
import json
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil

from harness.common import print_head, print_machine, print_row
from omni.stages import PUBLISHED, settings_for
from voxmesh import Client
from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.media.formats import make_encoder
from voxmesh_services.launch.launcher import Launcher

CLIP_SECONDS, TOKENS, FRAMES = 3, 24, 50


def measure(client: Client, seed: int) -> Counter:
    """Return the seconds of each stage's steps, and of the request."""
    noise = np.random.default_rng(seed).integers(-3000, 3000, CLIP_SECONDS * OUTPUT_RATE, np.int16)
    clip = make_encoder("wav").encode(noise.tobytes(), last=True)
    figures = Counter()
    started_at = time.perf_counter()
    for event in client.chat(
        audio=clip, seed=seed, max_tokens=TOKENS, max_frames=FRAMES, ignore_eos=True, timeline=True
    ):
        now = figures["end"] = time.perf_counter() - started_at
        if event.HasField("work"):
            figures[event.work.stage] += event.work.seconds
            figures[f"{event.work.stage} first"] = figures[f"{event.work.stage} first"] or event.work.seconds
        elif event.audio:
            figures["first audio"] = figures["first audio"] or now
            figures["audio"] += len(event.audio) / 2 / OUTPUT_RATE
        elif event.HasField("finish"):
            figures["prompt"] = event.finish.usage.prompt_tokens
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=48, help="the thinker's; each takes 0.35 GiB")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print_machine()
    config = json.loads((PUBLISHED / "config.json").read_text())
    config["thinker_config"]["text_config"]["num_hidden_layers"] = arguments.layers
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        settings = settings_for(Path(folder), quantize="int4", kv_cache_tokens=2048, speculate="off")
        started_at = time.perf_counter()
        with Launcher(settings) as mesh, Client(mesh.grpc_address) as client:
            print(f"Ready after {time.perf_counter() - started_at:.0f} s\n")
            runs = [measure(client, seed) for seed in range(arguments.rounds + 1)][1:]
            memory = {
                child.name: psutil.Process(child.process.pid).memory_full_info().pss / 2**30 for child in mesh.children
            }
    median = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    frames = 12.5 * median["audio"]
    decode_rate = (TOKENS - 1) / (median["thinker"] - median["thinker first"])
    speeds = {
        "encoder": f"{CLIP_SECONDS / median['encoder']:.1f} times real time",
        "thinker": f"prefill {median['prompt'] / median['thinker first']:.1f}, decode {decode_rate:.1f} tokens/s",
        "talker": f"{frames / median['talker']:.1f} frames/s",
        "vocoder": f"{frames / median['vocoder']:.1f} frames/s",
    }
    print_head("Stage", "memory, GiB", "seconds of its steps", "speed")
    for stage, speed in speeds.items():
        print_row(stage, memory[stage], float(median[stage]), speed)
    whole = f"first audio after {median['first audio']:.1f} s, {median['audio']:.1f} s of audio"
    print_row("the request", sum(memory.values()), median["end"], whole)


if __name__ == "__main__":
    main()
