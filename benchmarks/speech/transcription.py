"""Transcription of real speech, beside the fastest peer: faster-whisper for Whisper, and transformers for Parakeet.

The mesh is timed at its HTTP or gRPC client, and a peer in this process. With --through command, each side is a new
process that loads its model and transcribes one long file. Each round gets the same recordings at another volume, so
that no cache has seen them. Neither is told the language, unless --language is given.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import jiwer
import numpy as np
import openai
import psutil
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from harness import faster_whisper_peer
from harness.common import add_cpu_isa, print_head, print_machine, print_row, ratio_cells
from harness.faster_whisper_peer import Transcribe
from harness.recordings import RATE, LabelledClip, read_manifest, to_wav
from voxmesh import start_mesh
from voxmesh.media.audio import decode_audio
from voxmesh.runtime.cores import available_cores
from voxmesh.runtime.isa import isa_environment

CLIP_SECONDS = (2, 20)
PAUSE_SECONDS = 0.5
CLIPS_TARGET = 4  # times the peer's speed
LONG_TARGET = 3


def joined(recordings: list[LabelledClip], seconds: int) -> LabelledClip:
    """Join all the recordings, repeated as often as it takes to fill `seconds`."""
    pause = np.zeros(int(PAUSE_SECONDS * RATE), np.float32)
    samples = np.concatenate([part for recording in recordings for part in (recording.samples, pause)])
    times = -(-seconds * RATE // len(samples))
    return LabelledClip(np.tile(samples, times), " ".join([recording.text for recording in recordings] * times))


def run_command(command: list[str], file: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".wav") as saved:
        saved.write(file)
        saved.flush()
        return subprocess.check_output([*command, saved.name], text=True)


def transformers_parakeet(name: str, sample: bytes) -> Transcribe:
    """Run in whichever of float32 and bfloat16 transcribes the sample faster."""
    import torch
    from transformers import AutoConfig, AutoProcessor, ParakeetForCTC, ParakeetForTDT

    processor = AutoProcessor.from_pretrained(name)
    kind = ParakeetForCTC if AutoConfig.from_pretrained(name).model_type == "parakeet_ctc" else ParakeetForTDT

    def transcribe(model: torch.nn.Module, file: bytes) -> str:
        inputs = processor(decode_audio(file, RATE), sampling_rate=RATE).to(model.dtype)
        output = model.generate(**inputs)
        return processor.decode(getattr(output, "sequences", output)[0], skip_special_tokens=True)

    peers = [partial(transcribe, kind.from_pretrained(name, dtype=dtype)) for dtype in (torch.float32, torch.bfloat16)]
    best = min(peers, key=lambda peer: min(timed(peer, sample)[0] for _ in range(2)))
    print(f"transformers is fastest in {best.args[0].dtype}")
    return best


def timed(transcribe: Transcribe, file: bytes) -> tuple[float, str]:
    started_at = time.perf_counter()
    text = transcribe(file)
    return time.perf_counter() - started_at, text


def compare(
    label: str, target: float, recordings: list[LabelledClip], rounds: int, ours: Transcribe, peer: Transcribe
) -> None:
    """The mesh and the peer take turns on each file."""
    normalize = EnglishTextNormalizer({})
    seconds = np.zeros(2)
    texts = ([], [])
    for index in range(rounds):
        for recording in recordings:
            file = to_wav(recording.samples * (1 - 0.02 * index))
            for side, transcribe in enumerate((ours, peer)):
                elapsed, text = timed(transcribe, file)
                seconds[side] += elapsed
                texts[side].append(normalize(text))
    expected = [normalize(recording.text) for recording in recordings] * rounds
    speeds = rounds * sum(len(recording.samples) for recording in recordings) / RATE / seconds
    errors = [f"{jiwer.wer(expected, transcripts):.1%}" for transcripts in texts]
    print_row(label, f"{speeds[0]:.1f}", f"{speeds[1]:.1f}", *ratio_cells(speeds[0] / speeds[1], target), *errors)


def compare_commands(arguments: argparse.Namespace, long: LabelledClip, peer_folder: str) -> None:
    ours = [sys.executable, "-m", "voxmesh_services", "transcribe"]
    for name in ("ears", "dtype", "cpu_isa", "language"):
        if value := getattr(arguments, name):
            ours.append(f"--{name.replace('_', '-')}={value}")
    peer = [sys.executable, faster_whisper_peer.__file__, peer_folder, str(available_cores()), arguments.language or ""]
    label = f"one recording of {len(long.samples) // RATE} s, start-up included"
    compare(label, LONG_TARGET, [long], arguments.rounds, partial(run_command, ours), partial(run_command, peer))


def compare_served(
    arguments: argparse.Namespace, recordings: list[LabelledClip], long: LabelledClip, peer_folder: str
) -> None:
    clips = [clip for clip in recordings if CLIP_SECONDS[0] <= len(clip.samples) / RATE <= CLIP_SECONDS[1]]
    clips = clips[:: arguments.every]
    sample = to_wav(clips[0].samples[: 3 * RATE] / 2)
    if is_parakeet(arguments.ears):
        peer, long_peer = transformers_parakeet(arguments.ears, sample), None
    else:
        peer, long_peer = faster_whisper_peer.load(peer_folder, available_cores(), arguments.language)
    settings = {name: getattr(arguments, name) for name in ("ears", "dtype", "cpu_isa")}
    with start_mesh(only="transcription", **settings) as mesh:
        api = openai.OpenAI(base_url=f"{mesh.http_url}/v1", api_key="none")

        def ours(file: bytes) -> str:
            if arguments.through == "grpc":
                return mesh.transcribe(file, timestamps="", language=arguments.language).text
            language = arguments.language or openai.omit
            return api.audio.transcriptions.create(file=("clip.wav", file), model="whisper-1", language=language).text

        for transcribe in filter(None, (ours, peer, long_peer)):
            transcribe(sample)
        if arguments.only != "long":
            compare(f"{len(clips)} clips", CLIPS_TARGET, clips, arguments.rounds, ours, peer)
        if arguments.only != "clips" and long_peer:
            label = f"one recording of {len(long.samples) // RATE} s"
            compare(label, LONG_TARGET, [long], arguments.rounds, ours, long_peer)
        [encoder] = mesh.status().stages
        print(f"\nthe encoder holds {psutil.Process(encoder.pid).memory_info().rss >> 20} MiB")


def is_parakeet(name: str) -> bool:
    return "parakeet" in name.lower()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--manifest", type=Path, required=True, help="JSON lines of recordings: file, text, language")
    parser.add_argument("--ears", default="openai/whisper-tiny")
    parser.add_argument("--dtype", help="the mesh's; float16 keeps 16 bits")
    parser.add_argument("--language", help="told to both")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", choices=["clips", "long"])
    parser.add_argument("--through", choices=["http", "grpc", "command"], default="http")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth clip")
    parser.add_argument("--seconds", type=int, default=300, help="the least length of the long recording")
    add_cpu_isa(parser)
    arguments = parser.parse_args()
    if arguments.through == "command" and is_parakeet(arguments.ears):
        parser.error("Parakeet has no peer for long recordings")
    if arguments.cpu_isa:
        os.environ.update(isa_environment(arguments.cpu_isa), CT2_FORCE_CPU_ISA=arguments.cpu_isa.upper())
    print_machine(arguments.cpu_isa)
    recordings = read_manifest(arguments.manifest)
    long = joined(recordings, arguments.seconds)
    with tempfile.TemporaryDirectory() as peer_folder:
        if not is_parakeet(arguments.ears):
            faster_whisper_peer.convert(arguments.ears, peer_folder)
        print_head(arguments.ears, "Times real time", "The peer's", "Ratio", "Target", "Word errors", "The peer's")
        if arguments.through == "command":
            compare_commands(arguments, long, peer_folder)
        else:
            compare_served(arguments, recordings, long, peer_folder)


if __name__ == "__main__":
    main()
