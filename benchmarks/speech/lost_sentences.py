"""How many sentences vanish when a manifest's recordings are joined, in seeded orders, into one recording.

Only sentences that the recogniser hears rightly alone take part. One is lost if under a third of its words have any
word in their place. It is misheard if they have, but under a third are right.
"""

import argparse
import re
import time
from itertools import accumulate, pairwise
from pathlib import Path

import jiwer
import numpy as np
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from harness.common import print_head, print_row
from harness.recordings import RATE, read_manifest, to_wav
from voxmesh import start_mesh

PAUSE_SECONDS = 0.3
MAX_SENTENCE_SECONDS = 20
MAX_ERRORS_ALONE = 0.3
MIN_WORDS_KEPT = 1 / 3
NORMALIZER = EnglishTextNormalizer({})


def normalize(text: str) -> str:
    """Words are normalised one by one, or the numbers of two sentences would be joined into one."""
    return " ".join(" ".join(map(NORMALIZER, re.findall(r"[\w']+", text))).split())


def missing(sentences: list[str], transcript: str, kept_types: tuple[str, ...]) -> list[str]:
    """Return the sentences that have too few words in alignment runs of the `kept_types`."""
    [alignment] = jiwer.process_words(" ".join(sentences), transcript).alignments
    edges = [0, *accumulate(len(sentence.split()) for sentence in sentences)]
    is_kept = np.zeros(edges[-1], bool)
    for run in alignment:
        is_kept[run.ref_start_idx : run.ref_end_idx] = run.type in kept_types
    shares = [is_kept[start:end].mean() for start, end in pairwise(edges)]
    return [sentence for sentence, share in zip(sentences, shares, strict=True) if share < MIN_WORDS_KEPT]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--manifest", type=Path, required=True, help="JSON lines of recordings: file, text, language")
    parser.add_argument("--ears", default="openai/whisper-tiny")
    parser.add_argument("--sentences", type=int, default=1000, help="orders are added until there are this many")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    random = np.random.default_rng(arguments.seed)
    pause = np.zeros(int(PAUSE_SECONDS * RATE), np.float32)
    with start_mesh(only="transcription", ears=arguments.ears) as mesh:

        def transcribe(samples: np.ndarray) -> str:
            return normalize(mesh.transcribe(to_wav(samples), timestamps="").text)

        clips = [
            clip._replace(text=normalize(clip.text))
            for clip in read_manifest(arguments.manifest)
            if len(clip.samples) <= MAX_SENTENCE_SECONDS * RATE
            and jiwer.wer(normalize(clip.text), transcribe(clip.samples)) <= MAX_ERRORS_ALONE
        ]
        num_orders = -(-arguments.sentences // len(clips))
        expected, transcripts, lost = [], [], []
        num_wrong = 0
        started_at = time.perf_counter()
        for _ in range(num_orders):
            order = [clips[index] for index in random.permutation(len(clips))]
            expected.append(" ".join(clip.text for clip in order))
            transcripts.append(transcribe(np.concatenate([part for clip in order for part in (clip.samples, pause)])))
            sentences = [clip.text for clip in order]
            lost += missing(sentences, transcripts[-1], ("equal", "substitute"))
            num_wrong += len(missing(sentences, transcripts[-1], ("equal",)))
        speed = num_orders * sum(len(clip.samples) for clip in clips) / RATE / (time.perf_counter() - started_at)
    print_head("ears", "sentences", "lost", "misheard", "word errors", "times real time")
    errors = f"{jiwer.wer(expected, transcripts):.1%}"
    print_row(
        arguments.ears, str(num_orders * len(clips)), str(len(lost)), str(num_wrong - len(lost)), errors, f"{speed:.1f}"
    )
    for sentence in lost:
        print(f"lost: {sentence}")


if __name__ == "__main__":
    main()
