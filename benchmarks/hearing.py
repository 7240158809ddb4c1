"""Hearing real speech, side by side with the fastest peer: faster-whisper for Whisper, and transformers for Parakeet.

The mesh is timed at its gRPC client, and a peer in this process. Each round gets the same recordings at another
volume, so that no cache has seen them. Nobody is told the language, unless --language is given.
"""

import argparse
import io
import json
import os
import tempfile
import time
import wave
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jiwer
import numpy as np
import psutil
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from common import add_cpu_isa, print_head, print_machine, print_row
from voxmesh import start_mesh
from voxmesh.media.audio import decode_audio
from voxmesh.runtime.cores import available_cores
from voxmesh.runtime.isa import isa_environment

RATE = 16_000
CLIP_SECONDS = (2, 20)
LONG_SECONDS = 300
PAUSE_SECONDS = 0.5
Hear = Callable[[bytes], str]


class Recording(NamedTuple):
    samples: np.ndarray
    text: str


def read_manifest(path: Path) -> list[Recording]:
    """The English recordings that have a transcript."""
    entries = [json.loads(line) for line in path.read_text().splitlines()]
    return [
        Recording(decode_audio((path.parent / entry["file"]).read_bytes(), RATE), entry["text"])
        for entry in entries
        if entry["text"] and entry["language"] == "en"
    ]


def joined(recordings: list[Recording]) -> Recording:
    """All of them, as often as it takes to fill LONG_SECONDS."""
    pause = np.zeros(int(PAUSE_SECONDS * RATE), np.float32)
    samples = np.concatenate([part for recording in recordings for part in (recording.samples, pause)])
    times = -(-LONG_SECONDS * RATE // len(samples))
    return Recording(np.tile(samples, times), " ".join([recording.text for recording in recordings] * times))


def to_wav(samples: np.ndarray) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return file.getvalue()


def faster_whisper(name: str, language: str | None) -> tuple[Hear, Hear]:
    """For clips, and its batched pipeline for a long recording. Without timestamps, as the mesh is asked."""
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    with tempfile.TemporaryDirectory() as folder:
        TransformersConverter(name, copy_files=["tokenizer.json"]).convert(folder, quantization="int8", force=True)
        model = WhisperModel(folder, "cpu", compute_type="int8", cpu_threads=available_cores())

    def hear(pipeline: object, file: bytes) -> str:
        segments, _ = pipeline.transcribe(io.BytesIO(file), language=language, beam_size=1, without_timestamps=True)
        return "".join(segment.text for segment in segments)

    return partial(hear, model), partial(hear, BatchedInferencePipeline(model))


def transformers_parakeet(name: str, sample: bytes) -> Hear:
    """In whichever of float32 and bfloat16 hears the sample faster."""
    import torch
    from transformers import AutoConfig, AutoProcessor, ParakeetForCTC, ParakeetForTDT

    processor = AutoProcessor.from_pretrained(name)
    kind = ParakeetForCTC if AutoConfig.from_pretrained(name).model_type == "parakeet_ctc" else ParakeetForTDT

    def hear(model: torch.nn.Module, file: bytes) -> str:
        inputs = processor(decode_audio(file, RATE), sampling_rate=RATE).to(model.dtype)
        output = model.generate(**inputs)
        return processor.decode(getattr(output, "sequences", output)[0], skip_special_tokens=True)

    peers = [partial(hear, kind.from_pretrained(name, dtype=dtype)) for dtype in (torch.float32, torch.bfloat16)]
    best = min(peers, key=lambda peer: min(timed(peer, sample)[0] for _ in range(2)))
    print(f"transformers is fastest in {best.args[0].dtype}")
    return best


def timed(hear: Hear, file: bytes) -> tuple[float, str]:
    started_at = time.perf_counter()
    text = hear(file)
    return time.perf_counter() - started_at, text


def compare(work: str, recordings: list[Recording], rounds: int, ours: Hear, peer: Hear) -> None:
    """They take turns on each file."""
    normalize = EnglishTextNormalizer({})
    seconds = np.zeros(2)
    texts = ([], [])
    for index in range(rounds):
        for recording in recordings:
            file = to_wav(recording.samples * (1 - 0.02 * index))
            for side, hear in enumerate((ours, peer)):
                elapsed, text = timed(hear, file)
                seconds[side] += elapsed
                texts[side].append(normalize(text))
    expected = [normalize(recording.text) for recording in recordings] * rounds
    speeds = rounds * sum(len(recording.samples) for recording in recordings) / RATE / seconds
    errors = [f"{jiwer.wer(expected, own):.1%}" for own in texts]
    print_row(work, f"{speeds[0]:.1f}", f"{speeds[1]:.1f}", float(speeds[0] / speeds[1]), *errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--manifest", type=Path, required=True, help="JSON lines of recordings: file, text, language")
    parser.add_argument("--ears", default="openai/whisper-tiny")
    parser.add_argument("--dtype", help="the mesh's; float16 keeps 16 bits")
    parser.add_argument("--language", help="told to both")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", choices=["clips", "long"])
    add_cpu_isa(parser)
    arguments = parser.parse_args()
    if arguments.cpu_isa:
        os.environ.update(isa_environment(arguments.cpu_isa), CT2_FORCE_CPU_ISA=arguments.cpu_isa.upper())
    print_machine(arguments.cpu_isa)
    recordings = read_manifest(arguments.manifest)
    clips = [own for own in recordings if CLIP_SECONDS[0] <= len(own.samples) / RATE <= CLIP_SECONDS[1]]
    sample = to_wav(clips[0].samples[: 3 * RATE] / 2)
    if "parakeet" in arguments.ears.lower():
        peer, long_peer = transformers_parakeet(arguments.ears, sample), None
    else:
        peer, long_peer = faster_whisper(arguments.ears, arguments.language)
    settings = {name: getattr(arguments, name) for name in ("ears", "dtype", "cpu_isa")}
    with start_mesh(only="transcription", **settings) as mesh:

        def ours(file: bytes) -> str:
            return mesh.transcribe(file, timestamps="", language=arguments.language).text

        for hear in filter(None, (ours, peer, long_peer)):
            hear(sample)
        print_head(arguments.ears, "times real time", "the peer", "ratio", "word errors", "the peer")
        if arguments.only != "long":
            compare(f"{len(clips)} clips", clips, arguments.rounds, ours, peer)
        if arguments.only != "clips" and long_peer:
            long = joined(recordings)
            compare(f"one recording of {len(long.samples) // RATE} s", [long], arguments.rounds, ours, long_peer)
        [encoder] = mesh.status().stages
        print(f"\nthe encoder holds {psutil.Process(encoder.pid).memory_info().rss >> 20} MiB")


if __name__ == "__main__":
    main()
