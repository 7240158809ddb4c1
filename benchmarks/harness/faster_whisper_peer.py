"""faster-whisper in int8 with beam 1. As a script it transcribes one file, as a user's own script would."""

import io
import sys
from collections.abc import Callable
from functools import partial

from faster_whisper import BatchedInferencePipeline, WhisperModel

Transcribe = Callable[[bytes], str]


def convert(name: str, folder: str) -> None:
    from ctranslate2.converters import TransformersConverter

    files = ["tokenizer.json", "preprocessor_config.json"]
    TransformersConverter(name, copy_files=files).convert(folder, quantization="int8", force=True)


def load(folder: str, threads: int, language: str | None) -> tuple[Transcribe, Transcribe]:
    """Return its model for clips and its batched pipeline for long recordings. Like the mesh, neither times words."""
    model = WhisperModel(folder, "cpu", compute_type="int8", cpu_threads=threads)

    def transcribe(pipeline: WhisperModel | BatchedInferencePipeline, file: bytes) -> str:
        segments, _ = pipeline.transcribe(io.BytesIO(file), language=language, beam_size=1, without_timestamps=True)
        return "".join(segment.text for segment in segments)

    return partial(transcribe, model), partial(transcribe, BatchedInferencePipeline(model))


if __name__ == "__main__":
    folder, threads, language, path = sys.argv[1:]
    with open(path, "rb") as file:
        print(load(folder, int(threads), language or None)[1](file.read()))
