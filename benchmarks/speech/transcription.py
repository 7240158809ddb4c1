"""Transcription of real speech, beside the fastest peer: faster-whisper for Whisper, and transformers for Parakeet.

The mesh is timed at its gRPC client, and a peer in this process. Each round gets the same recordings at another
volume, so that no cache has seen them. Neither is told the language, unless --language is given.
"""

import argparse
import io
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jiwer
import numpy as np
import psutil
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from harness.common import add_cpu_isa, print_head, print_machine, print_row
from harness.recordings import RATE, LabelledClip, read_manifest, to_wav
from voxmesh import start_mesh
from voxmesh.media.audio import decode_audio
from voxmesh.runtime.cores import available_cores
from voxmesh.runtime.isa import isa_environment

CLIP_SECONDS = (2, 20)
LONG_SECONDS = 300
PAUSE_SECONDS = 0.5
Transcribe = Callable[[bytes], str]


def joined(recordings: list[LabelledClip]) -> LabelledClip:
    """Join all the recordings, repeated as often as it takes to fill LONG_SECONDS."""
    pause = np.zeros(int(PAUSE_SECONDS * RATE), np.float32)
    samples = np.concatenate([part for recording in recordings for part in (recording.samples, pause)])
    times = -(-LONG_SECONDS * RATE // len(samples))
    return LabelledClip(np.tile(samples, times), " ".join([recording.text for recording in recordings] * times))


def faster_whisper(name: str, language: str | None) -> tuple[Transcribe, Transcribe]:
    """Return its model for clips and its batched pipeline for long recordings. Like the mesh, neither times words."""
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    with tempfile.TemporaryDirectory() as folder:
        TransformersConverter(name, copy_files=["tokenizer.json"]).convert(folder, quantization="int8", force=True)
        model = WhisperModel(folder, "cpu", compute_type="int8", cpu_threads=available_cores())

    def transcribe(pipeline: object, file: bytes) -> str:
        segments, _ = pipeline.transcribe(io.BytesIO(file), language=language, beam_size=1, without_timestamps=True)
        return "".join(segment.text for segment in segments)

    return partial(transcribe, model), partial(transcribe, BatchedInferencePipeline(model))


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


def compare(label: str, recordings: list[LabelledClip], rounds: int, ours: Transcribe, peer: Transcribe) -> None:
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
    print_row(label, f"{speeds[0]:.1f}", f"{speeds[1]:.1f}", float(speeds[0] / speeds[1]), *errors)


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
    clips = [clip for clip in recordings if CLIP_SECONDS[0] <= len(clip.samples) / RATE <= CLIP_SECONDS[1]]
    sample = to_wav(clips[0].samples[: 3 * RATE] / 2)
    if "parakeet" in arguments.ears.lower():
        peer, long_peer = transformers_parakeet(arguments.ears, sample), None
    else:
        peer, long_peer = faster_whisper(arguments.ears, arguments.language)
    settings = {name: getattr(arguments, name) for name in ("ears", "dtype", "cpu_isa")}
    with start_mesh(only="transcription", **settings) as mesh:

        def ours(file: bytes) -> str:
            return mesh.transcribe(file, timestamps="", language=arguments.language).text

        for transcribe in filter(None, (ours, peer, long_peer)):
            transcribe(sample)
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
