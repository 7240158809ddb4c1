"""Word errors and CPU time of several recognisers, on real recordings or on short telephone answers.

The answers (yes, no and the digits) are synthetic: each --voice speaks them, and they go through G.711. Each is sent
as a file of its own, once with its language and once without. The times are the encoder's CPU seconds on one thread,
so they depend little on what else the machine runs.
"""

import argparse
from pathlib import Path

import jiwer
import numpy as np
import psutil
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from harness.common import print_head, print_machine, print_row
from harness.recordings import RATE, LabelledClip, read_manifest, to_wav
from voxmesh import start_mesh
from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.local import LocalMesh
from voxmesh.media.audio import decode_audio
from voxmesh.media.formats import G711_RATE, decode_g711, make_encoder

RECOGNIZERS = ["openai/whisper-tiny", "openai/whisper-base", "openai/whisper-small", "nvidia/parakeet-tdt-0.6b-v3"]
ANSWERS = ["Yes.", "No.", "Zero.", "One.", "Two.", "Three.", "Four.", "Five.", "Six.", "Seven.", "Eight.", "Nine."]
SILENCE = bytes(2 * int(0.3 * OUTPUT_RATE))  # before and after each answer
normalize = EnglishTextNormalizer({})


def through_g711(pcm: bytes) -> np.ndarray:
    samples = decode_audio(make_encoder("wav").encode(SILENCE + pcm + SILENCE, last=True), G711_RATE)
    pcm = (samples.clip(-1, 1) * 32767).astype("<i2").tobytes()
    narrowband = decode_g711("pcmu", make_encoder("pcmu").encode(pcm, last=True))
    return decode_audio(make_encoder("wav", G711_RATE).encode(narrowband, last=True), RATE)


def speak_answers(voices: list[str]) -> list[LabelledClip]:
    """`voices` are of one model, as those of a mesh must be."""
    clips = []
    with start_mesh(only="speech", voice=voices, threads=1) as mesh:
        for voice in voices:
            for answer in ANSWERS:
                pcm = b"".join(event.audio for event in mesh.speak(answer, voice=Path(voice).stem, seed=0))
                clips.append(LabelledClip(through_g711(pcm), answer))
    return clips


def transcribe_all(mesh: LocalMesh, clips: list[LabelledClip], language: str = "") -> tuple[list[str], float]:
    """Return the transcripts, and the CPU seconds that the encoder took for them."""
    [encoder] = mesh.status().stages
    process = psutil.Process(encoder.pid)
    seconds_before = sum(process.cpu_times()[:2])
    texts = [mesh.transcribe(to_wav(clip.samples), timestamps="", language=language).text for clip in clips]
    return texts, sum(process.cpu_times()[:2]) - seconds_before


def measure_recordings(recognizers: list[str], clips: list[LabelledClip]) -> None:
    audio_seconds = sum(len(clip.samples) for clip in clips) / RATE
    expected = [normalize(clip.text) for clip in clips]
    num_words = len(" ".join(expected).split())
    print_head(f"{len(clips)} clips, {audio_seconds:.0f} s, {num_words} words", "word errors", "CPU seconds")
    for name in recognizers:
        with start_mesh(only="transcription", ears=name, threads=1) as mesh:
            texts, cpu_seconds = transcribe_all(mesh, clips)
        print_row(name, f"{jiwer.wer(expected, [normalize(text) for text in texts]):.1%}", f"{cpu_seconds:.1f}")


def measure_answers(recognizers: list[str], clips: list[LabelledClip]) -> None:
    print_head(f"{len(clips)} synthetic answers", "language", "wrong", "CPU ms an answer", "heard as")
    for name in recognizers:
        with start_mesh(only="transcription", ears=name, threads=1) as mesh:
            for language, volume in (("", 1), ("en", 0.98)):  # At another volume, no cache has seen the clips.
                scaled = [LabelledClip(clip.samples * volume, clip.text) for clip in clips]
                texts, cpu_seconds = transcribe_all(mesh, scaled, language)
                mistakes = [
                    f"{clip.text} {text!r:.20}"
                    for clip, text in zip(clips, texts, strict=True)
                    if normalize(text.strip(" .!?")) != normalize(clip.text.strip("."))
                ]
                milliseconds = round(1000 * cpu_seconds / len(clips))
                print_row(name, language or "detected", len(mistakes), milliseconds, ", ".join(mistakes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ears", nargs="+", default=RECOGNIZERS)
    parser.add_argument("--manifest", type=Path, help="JSON lines of recordings: file, text, language")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth of those recordings")
    parser.add_argument("--voice", nargs="+", action="append", help="voices of one model; repeat it for another")
    arguments = parser.parse_args()
    if not (arguments.manifest or arguments.voice):
        parser.error("give --manifest, --voice or both")
    print_machine()
    if arguments.manifest:
        measure_recordings(arguments.ears, read_manifest(arguments.manifest)[:: arguments.every])
    if arguments.voice:
        measure_answers(arguments.ears, [clip for voices in arguments.voice for clip in speak_answers(voices)])


if __name__ == "__main__":
    main()
