"""Keywords as a trie over tokens. Only letters and digits count, so "vox mesh" is a way to say "VoxMesh"."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
from tokenizers import Tokenizer

from voxmesh.models.parakeet.lattice import Emission
from voxmesh.v1.types_pb2 import Hearing

WORD_START = "▁"
MIN_LETTERS = 2
MAX_LETTERS = 50
MAX_LISTED_WORDS = 3
SPELLED_LETTER = re.compile(r"[\W_]*[^\W_](?:[\W_]+$)?")  # with the marks before it, and after it if it is the last


def letters_of(text: str) -> str:
    return "".join(character.lower()[0] for character in text if character.isalnum())


def keywords_of(hearing: Hearing) -> list[str]:
    return [*(term for line in hearing.prompt.splitlines() for term in _terms(line)), *hearing.keywords]


def _terms(line: str) -> list[str]:
    """Return the entries of a list. Of prose, return the words with a capital, except each sentence's first."""
    entries = [entry.strip() for entry in re.split("[,;]", line.rpartition(": ")[2].strip().removesuffix("."))]
    if all(len(entry.split()) <= MAX_LISTED_WORDS and not re.search(r"[.!?](\s|$)", entry) for entry in entries):
        return entries
    sentences = [re.findall(r"\w+", sentence) for sentence in re.split(r"[.!?]\s", line)]
    return [word for words in sentences for word in words[1:] if word != word.lower()]


class TokenLetters:
    """The letters of each token of a vocabulary."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.letters: dict[int, str] = {}
        self.word_starts: set[int] = set()
        self.by_letters: dict[str, list[int]] = defaultdict(list)
        for piece, token in tokenizer.get_vocab().items():
            text = piece.removeprefix(WORD_START)
            if text != piece:
                self.word_starts.add(token)
            if text.isalnum() or not text:
                self.letters[token] = letters_of(text)
                self.by_letters[self.letters[token]].append(token)

    def ends_word(self, token: int) -> bool:
        """Whether a word is over when this token follows it."""
        return token in self.word_starts or token not in self.letters


class KeywordTrie:
    """A node is the letters so far."""

    def __init__(self, keywords: Iterable[str], vocabulary: TokenLetters) -> None:
        self.vocabulary = vocabulary
        spellings = {letters_of(keyword): " ".join(keyword.split()) for keyword in keywords}
        self.spellings = {key: text for key, text in spellings.items() if MIN_LETTERS <= len(key) <= MAX_LETTERS}
        self._next_tokens: dict[str, np.ndarray] = {}

    def next_tokens(self, prefix: str) -> np.ndarray:
        """Return the tokens that lead from `prefix` towards a keyword."""
        if prefix not in self._next_tokens:
            rests = [key.removeprefix(prefix) for key in self.spellings if key.startswith(prefix) and key != prefix]
            pieces = {rest[:end] for rest in rests for end in range(len(rest) + 1)}
            tokens = [token for piece in pieces for token in self.vocabulary.by_letters.get(piece, ())]
            self._next_tokens[prefix] = np.array(sorted(tokens), np.int64)
        return self._next_tokens[prefix]

    def respell(self, key: str, emissions: Sequence[Emission]) -> list[Emission]:
        """Share a keyword's spelling among the emissions that say it."""
        spelled = iter(SPELLED_LETTER.findall(" " + self.spellings[key]))
        return [
            emission._replace(text="".join(islice(spelled, len(self.vocabulary.letters[emission.token]))))
            for emission in emissions
        ]
