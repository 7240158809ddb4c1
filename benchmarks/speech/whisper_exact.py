"""A Whisper checkpoint in float32 against transformers, for those that are too large for the tests."""

import argparse
from pathlib import Path

import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from harness.recordings import RATE, read_manifest
from voxmesh.kernels import choose_kernels
from voxmesh.models.whisper.recognizer import Whisper
from voxmesh.stages.encoder.recognizer import Clip


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--manifest", type=Path, required=True, help="JSON lines of recordings: file, text, language")
    parser.add_argument("--ears", default="openai/whisper-large-v3-turbo")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth of those recordings")
    arguments = parser.parse_args()
    ours = Whisper(arguments.ears, choose_kernels("cpu", "float32"))
    processor = WhisperProcessor.from_pretrained(arguments.ears)
    reference = WhisperForConditionalGeneration.from_pretrained(arguments.ears, dtype=torch.float32)
    clips = [clip for clip in read_manifest(arguments.manifest)[:: arguments.every] if len(clip.samples) <= 30 * RATE]
    num_equal = 0
    for clip in clips:
        window = ours.open_window(clip.samples, Clip("en"))
        while (transcript := ours.transcribe([window])[0]) is None:
            pass
        features = processor(clip.samples, sampling_rate=RATE, return_tensors="pt").input_features
        expected = processor.decode(reference.generate(features, language="en")[0], skip_special_tokens=True)
        num_equal += transcript.text == expected
        if transcript.text != expected:
            print(f"ours:{transcript.text}\ntransformers:{expected}")
    print(f"{num_equal} of {len(clips)} transcripts equal those of transformers")


if __name__ == "__main__":
    main()
