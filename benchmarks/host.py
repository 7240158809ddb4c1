"""What the host costs when a model runs at a GPU's pace. Every figure is simulated, and no GPU is needed.

The processes, actors, scheduler and sockets are real. Only the device is replaced, by the plug-in `simulated_card`.
"""

import argparse
import json
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from harness.common import RunningServer, print_head, print_machine, print_row, serve, target_cell
from harness.omni_load import (
    START_DELAY_SECONDS,
    AnyWorkload,
    CallerPool,
    SpeechWorkload,
    Workload,
    audio_rate,
    first_audio_ms,
)
from harness.simulated_card.card import PUBLISHED, Card, least_first_audio_seconds
from tts.configs import Sizes, transformer, write_configs
from voxmesh.core.device_defaults import GIB, with_card_defaults
from voxmesh.core.settings import Settings

WORKLOAD = Workload(tokens_in=100, tokens_out=20, frames=64)
FRAME_SECONDS = 0.08
THINKER_TOKENS = WORKLOAD.tokens_in + 8  # The chat template adds these.
TALKER_TOKENS = WORKLOAD.tokens_in + 13  # The talker prefills the user's turn and the opening of the assistant's.
SPEECH = SpeechWorkload(words=25, frames=100)
SPEECH_TOKENS = 40  # This is about the length of its prompt.
CARD_BYTES = 79 * GIB
BURST = 32
NARROW = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}


def write_omni(folder: Path) -> None:
    """Write the published config with tiny layers."""
    config = json.loads(json.dumps(PUBLISHED))
    thinker, talker = config["thinker_config"], config["talker_config"]
    for decoder in (thinker["text_config"], talker["text_config"], talker["code_predictor_config"]):
        decoder |= NARROW | {"num_hidden_layers": 1, "head_dim": 16}
        decoder.pop("layer_types", None)
        if "num_experts" in decoder:
            decoder |= {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
    config["code2wav_config"] |= NARROW | {"num_hidden_layers": 1, "decoder_dim": 16}
    talker |= {"thinker_hidden_size": 16, "accept_hidden_layer": 1}
    (folder / "config.json").write_text(json.dumps(config))


def write_tts(folder: Path) -> None:
    narrow = transformer(16, 16, 1, 1, 1, 16)
    sizes = Sizes("1b7", narrow, narrow, text_width=16, decoder=narrow, waveform_width=16)
    write_configs(folder, sizes, "custom_voice")


def write_plugin_metadata(folder: Path) -> None:
    (metadata := folder / "simulated_card-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: simulated-card\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        "[voxmesh.models]\nqwen3_omni_moe = harness.simulated_card:OMNI\nqwen3_tts = harness.simulated_card:TTS\n"
    )


@contextmanager
def simulated_mesh(write_model: Callable[[Path], None], options: list[str]) -> Iterator[tuple[RunningServer, Card]]:
    """Serve with the defaults of a large card. To the runtime, any device but plain `cpu` is asynchronous."""
    defaults = with_card_defaults(Settings(), CARD_BYTES).model_dump(exclude_unset=True)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in defaults.items()]
    flags += ["--device=cpu:1", "--threads=1", "--random-weights", "--kv-cache-tokens=65536"]
    flags += ["--speculate=off", "--share-process=talker,vocoder"]
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        write_plugin_metadata(Path(folder))
        paths = [folder, str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
        with serve(folder, *flags, *options) as server:
            yield server, Card(Path(folder))


def cpu_seconds(server: RunningServer) -> dict[str, float]:
    """Return the CPU time of the gateway and of each stage, by the name in its process title."""
    titles = {child: " ".join(child.cmdline()).split() for child in psutil.Process(server.pid).children(recursive=True)}
    return {title[2]: sum(child.cpu_times()[:2]) for child, title in titles.items() if title[1:2] == ["stage"]}


def cpu_us_per_frame(
    server: RunningServer, callers: CallerPool, workload: AnyWorkload, streams: int, rounds: int
) -> dict[str, float]:
    before = cpu_seconds(server)
    replies = [reply for _ in range(rounds) for reply in callers.run(workload, streams)]
    frames = sum(round(reply.audio_seconds / FRAME_SECONDS) for reply in replies)
    assert frames == rounds * streams * workload.frames, "a reply was cut short"
    return {name: round(1e6 * (seconds - before[name]) / frames, 1) for name, seconds in cpu_seconds(server).items()}


def idle_fraction(card: Card, load: Callable[[], object], seconds: float) -> float:
    """Return the fraction of `seconds` for which the card is idle, starting one second into the load."""
    running = threading.Thread(target=load)
    running.start()
    time.sleep(START_DELAY_SECONDS + 1)
    started_at, before = time.monotonic(), card.busy_seconds()
    time.sleep(seconds)
    fraction = 1 - (card.busy_seconds() - before) / (time.monotonic() - started_at)
    assert running.is_alive(), "the load ended before the measurement"
    running.join()
    return round(fraction, 3)


def first_audio(callers: CallerPool, workload: AnyWorkload, count: int, rounds: int) -> dict[str, float]:
    if isinstance(workload, SpeechWorkload):
        least_seconds = least_first_audio_seconds("qwen3_tts", count, 0, SPEECH_TOKENS)
    else:
        least_seconds = least_first_audio_seconds("qwen3_omni_moe", count, THINKER_TOKENS, TALKER_TOKENS)
    times = [first_audio_ms(callers.run(workload, count)) for _ in range(rounds)]
    return {
        "median_ms": round(statistics.median(map(np.median, times)), 1),
        "last_ms": round(statistics.median(map(max, times)), 1),
        "least_ms": round(1000 * least_seconds, 1),
    }


def kept_busy(callers: CallerPool) -> dict[str, float]:
    """Measure with the longer replies that `gpu.py` uses."""
    replies = callers.run(Workload(100, 100, 200), BURST, "busy", 10, ramp_seconds=3)
    with_gaps = sum(reply.underruns > 0 for reply in replies)
    return {
        "first_audio_ms": round(np.median(first_audio_ms(replies)), 1),
        "with_gaps": round(with_gaps / len(replies), 3),
    }


def measure_omni(server: RunningServer, card: Card, streams: int, rounds: int) -> dict[str, Any]:
    with CallerPool(server.grpc_address, 1) as callers:
        for count in (1, streams, streams):
            callers.run(WORKLOAD, count)
        return {
            "simulated": True,
            "streams": streams,
            "cpu_us_per_frame": cpu_us_per_frame(server, callers, WORKLOAD, streams, rounds),
            "first_audio_one": first_audio(callers, WORKLOAD, 1, 2 * rounds),
            "first_audio_burst": first_audio(callers, WORKLOAD, BURST, rounds),
            "idle_share_busy": idle_fraction(
                card, lambda: callers.run(WORKLOAD, streams, "busy", 6, ramp_seconds=1), 4
            ),
            "kept_busy": kept_busy(callers),
            "idle_share_lone_thinker": idle_fraction(card, lambda: callers.run(Workload(100, 1500, 0), 1), 2),
        }


def print_with_limit(label: str, measured: float, limit: float) -> None:
    print_row(label, measured, target_cell(limit, measured <= limit))


def report_omni(figures: dict[str, Any]) -> None:
    cpu, one, burst = (figures[name] for name in ("cpu_us_per_frame", "first_audio_one", "first_audio_burst"))
    print_head("Simulated", "Measured", "Target")
    print_with_limit(f"CPU µs for a frame, at {figures['streams']} streams", round(sum(cpu.values())), 200)
    for name, microseconds in cpu.items():
        print_row(f"of which `{name}`", round(microseconds), target_cell(80, microseconds <= 80))
    for load, name in (("one text stream", "idle_share_lone_thinker"), ("all streams kept busy", "idle_share_busy")):
        print_row(f"the GPU is idle, with {load}", f"{figures[name]:.1%}", target_cell("5%", figures[name] <= 0.05))
    label = f"first audio for one caller, ms beyond the steps' {one['least_ms']}"
    print_with_limit(label, one["median_ms"] - one["least_ms"], 5)
    for name in ("median", "last"):
        label = f"first audio for {BURST} at once, the {name}, times the least possible {burst['least_ms']} ms"
        print_with_limit(label, burst[f"{name}_ms"] / burst["least_ms"], 1.5)
    print_row(f"first audio with {BURST} streams kept busy, ms", round(figures["kept_busy"]["first_audio_ms"]), "")
    print_row("of those replies, with a gap", f"{figures['kept_busy']['with_gaps']:.0%}", "")


def measure_tts(server: RunningServer, card: Card, streams: int, rounds: int) -> dict[str, Any]:
    with CallerPool(server.grpc_address, 1) as callers:
        for count in (1, streams, streams):
            callers.run(SPEECH, count)
        return {
            "simulated": True,
            "streams": streams,
            "cpu_us_per_frame": cpu_us_per_frame(server, callers, SPEECH, streams, rounds),
            "first_audio_one": first_audio(callers, SPEECH, 1, 2 * rounds),
            "audio_rate": audio_rate(callers, SPEECH, streams, rounds)[0],
            "idle_share_busy": idle_fraction(card, lambda: callers.run(SPEECH, streams, "busy", 6, ramp_seconds=1), 4),
        }


def report_tts(figures: dict[str, Any]) -> None:
    cpu, one = figures["cpu_us_per_frame"], figures["first_audio_one"]
    print_head("Simulated", "Measured", "Target")
    label = f"first audio for one caller, ms, of which the steps take {one['least_ms']}"
    print_with_limit(label, one["median_ms"], 15)
    rate = round(figures["audio_rate"])
    print_row(f"seconds of audio a second, at {figures['streams']} streams", rate, target_cell("1,000", rate >= 1000))
    print_row("the GPU is idle, with all streams kept busy", f"{figures['idle_share_busy']:.1%}", "")
    for name, microseconds in cpu.items():
        print_row(f"CPU µs for a frame, in `{name}`", round(microseconds), "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `voxmesh serve`.")
    parser.add_argument("--tts", action="store_true", help="serve Qwen3-TTS 1.7B in place of Qwen3-Omni")
    parser.add_argument("--streams", type=int, help="64 by default, or 128 with --tts")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--json", action="store_true", help="end with the figures as one line of JSON")
    arguments, options = parser.parse_known_args()
    print_machine()
    if arguments.tts:
        with simulated_mesh(write_tts, ["--only=speech", *options]) as (server, card):
            figures = measure_tts(server, card, arguments.streams or 128, arguments.rounds)
        report_tts(figures)
    else:
        with simulated_mesh(write_omni, ["--only=text,speech", *options]) as (server, card):
            figures = measure_omni(server, card, arguments.streams or 64, arguments.rounds)
        report_omni(figures)
    if arguments.json:
        print(json.dumps(figures))


if __name__ == "__main__":
    main()
