"""Text to IPA. Only this module and `espeak_child` import piper-tts, which is GPL-3.0, as espeak-ng is."""

import json
import re
import subprocess
import sys
import threading
import unicodedata
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from voxmesh.errors import InvalidInput

INLINE_PHONEMES = re.compile(r"\[\[(.*?)\]\]([.,;:!?]?)")
TASKEEN_THRESHOLD = 0.8  # Piper's runtime uses this value for Arabic diacritics.
CHILD_SCRIPT = Path(__file__).with_name("espeak_child.py")
# espeak-ng copies an abbreviation such as "a.b.c." into 160 bytes with no check, so it gets 12 such dots at a time.
UP_TO_12_DOTS = re.compile(r"(?:.*?(?:[^\d.]\.+|\Z)){1,12}", re.DOTALL)
# It drops the rest of a word or a clause whose phonemes fill its buffer. A result under these sizes is whole.
MAX_WORD_SYMBOLS = 80
MAX_SENTENCE_SYMBOLS = 600
# Its result does not show that a long number was cut short, and a very long word can crash it.
LONG_NUMBER_OR_WORD = re.compile(r"\d[\d.,]{24}|\S{101}")
WORD = re.compile(r"\S+")
NUMBER_OR_CHARACTER = re.compile(r"\d[\d.,]{0,14}|\S")

Sentences = list[list[str]]
VowelClusters = Collection[Sequence[str]]


class EspeakProcess:
    """espeak-ng runs in a child process, so that a crash or a hang fails only the text that caused it."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def phonemize(self, text: str, language: str, vowel_clusters: VowelClusters) -> Sentences:
        request = json.dumps([language, text, list(vowel_clusters)]).encode() + b"\n"
        with self._lock:
            # A child that has run before may have ended, or been damaged by an earlier text, so a new one tries again.
            reply = (self._child and self._ask(request)) or self._ask(request)
        if not reply:
            raise InvalidInput(f"espeak-ng failed to pronounce {text!r:.80} in the language {language}")
        return json.loads(reply)

    def _ask(self, request: bytes) -> bytes | None:
        """Return None if the child dies."""
        child = self._child = self._child or _start_child()
        assert child.stdin and child.stdout
        with suppress(BrokenPipeError):
            child.stdin.write(request)
            child.stdin.flush()
        if (reply := child.stdout.readline()).endswith(b"\n"):
            return reply
        self._child = None
        child.communicate()  # This closes the pipes and reaps the child.
        return None


def _start_child() -> "subprocess.Popen[bytes]":
    piper = find_spec("piper")
    assert piper and piper.origin
    command = [sys.executable, "-I", "-S", str(CHILD_SCRIPT), str(Path(piper.origin).parent)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


_espeak = EspeakProcess()


@cache
def _diacritizer() -> Any:
    from piper.tashkeel import TashkeelDiacritizer

    return TashkeelDiacritizer()


def phonemize(text: str, language: str, vowel_clusters: VowelClusters = ()) -> Sentences:
    """Return the phonemes of each sentence, and of each [[inline pronunciation]]."""
    sentences = []
    plain, *rest = INLINE_PHONEMES.split(text)
    while True:
        if language == "ar":  # Arabic is written without its short vowels.
            plain = _diacritizer()(plain, taskeen_threshold=TASKEEN_THRESHOLD)
        for piece in filter(None, UP_TO_12_DOTS.findall(plain)):
            sentences += _phonemize_whole(piece, language, vowel_clusters)
        if not rest:
            return [sentence for sentence in sentences if sentence]
        phonemes, punctuation, plain, *rest = rest
        sentences.append(list(unicodedata.normalize("NFD", phonemes + punctuation)))


def _phonemize_whole(text: str, language: str, vowel_clusters: VowelClusters) -> Sentences:
    """Halve a text that is too long for espeak-ng: between words if it has several, and not within a number."""
    words = list(WORD.finditer(text))
    units = words if len(words) > 1 else list(NUMBER_OR_CHARACTER.finditer(text))
    if not LONG_NUMBER_OR_WORD.search(text):
        sentences = _espeak.phonemize(text, language, vowel_clusters)
        if len(units) < 2 or not any(map(_may_be_cut_short, sentences)):
            return sentences
    middle = units[len(units) // 2].start()
    halves = text[:middle], text[middle:]
    return [sentence for half in halves for sentence in _phonemize_whole(half, language, vowel_clusters)]


def _may_be_cut_short(sentence: list[str]) -> bool:
    words = "".join(sentence).split()
    return len(sentence) >= MAX_SENTENCE_SYMBOLS or max(map(len, words), default=0) >= MAX_WORD_SYMBOLS
