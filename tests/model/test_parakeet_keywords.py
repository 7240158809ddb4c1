"""Keyword search, on CTC scores that are written out."""

import numpy as np
import pytest
from tokenizers import Tokenizer, models

from voxmesh.models.parakeet.heads import CtcLattice
from voxmesh.models.parakeet.keywords import KeywordTrie, TokenLetters, keywords_of
from voxmesh.models.parakeet.search import decode
from voxmesh.runtime.time_slicing import run_to_end
from voxmesh.v1.types_pb2 import Hearing

PIECES = ["▁use", "▁box", "▁vox", "▁mesh", "▁mess", "es", "▁now", ".", "_"]
UNLIKELY = -30


def heard(frames, *keywords):
    """A frame is its likeliest piece, or that and a rival with its logprob. `_` is the blank."""
    logprobs = np.full((len(frames), len(PIECES)), UNLIKELY, np.float32)
    for row, frame in zip(logprobs, frames, strict=True):
        best, rival, logprob = (frame, frame, 0) if isinstance(frame, str) else frame
        row[[PIECES.index(best), PIECES.index(rival)]] = 0, logprob
    vocabulary = TokenLetters(Tokenizer(models.BPE({piece: index for index, piece in enumerate(PIECES)}, [])))
    emissions = run_to_end(decode(CtcLattice(logprobs, PIECES.index("_")), KeywordTrie(keywords, vocabulary)))
    return "".join(PIECES[token].replace("▁", " ") if text is None else text for token, *_, text in emissions)


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        (["▁use", ("▁box", "▁vox", -2), "_", "▁mesh", "▁mesh", "_", "▁now"], " use VoxMesh now"),
        ([("▁box", "▁vox", -1), ("▁mess", "▁mesh", -1), "."], " VoxMesh."),
        (["▁vox", "▁mesh"], " VoxMesh"),
        ([("▁box", "▁vox", -20), "▁mesh"], " box mesh"),
        ([("▁box", "▁vox", -0.1), "▁now"], " box now"),
        (["▁vox", "▁mesh", "_", "es"], " vox meshes"),
    ],
    ids=["one rival", "two rivals", "respelled", "too unlikely", "only its start", "inside a longer word"],
)
def test_a_keyword_wins_only_whole_and_within_its_bonus(frames, expected):
    assert heard(frames, "VoxMesh") == expected


def test_the_longer_of_two_keywords_wins_and_keeps_its_marks():
    assert heard(["▁vox", "_", "▁mesh", "▁now"], "VOX", "Vox-Mesh++") == " Vox-Mesh++ now"


@pytest.mark.parametrize(
    ("prompt", "terms"),
    [
        ("Glossary: voxmesh, Node.js, Ada Lovelace.", ["voxmesh", "Node.js", "Ada Lovelace"]),
        ("This is a call about Grafana. The caller has an iPhone.", ["Grafana", "iPhone"]),
        ("voxmesh, redis\n and then we went to Paris", ["voxmesh", "redis", "Paris"]),
        ("Mm-hmm. Okay. Stop.", []),
    ],
)
def test_a_prompt_gives_its_names_and_terms(prompt, terms):
    assert keywords_of(Hearing(prompt=prompt, keywords=["last"])) == [*terms, "last"]
