"""The user's own pronunciations, from --lexicon."""

import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path

from voxmesh.core.text_files import read_yaml_mapping
from voxmesh.errors import StartupError
from voxmesh.reading.rules import any_of


class Lexicon:
    """A lexicon maps words and phrases to other spellings or to /phonemes/. A lower-case key matches any case."""

    def __init__(self, entries: Mapping[str, str]) -> None:
        self._entries = entries
        any_case = any_of(word for word in entries if word.islower()) or "(?!)"
        self.pattern = re.compile(rf"(?<!\w)(?:{any_of(entries)}|(?i:{any_case}))(?!\w)")

    def __getitem__(self, word: str) -> str:
        return self._entries.get(word) or self._entries.get(word.lower(), word)


def load_lexicon(path: str) -> Lexicon | None:
    if not path:
        return None
    try:
        entries = read_yaml_mapping(Path(path), as_text=True)
    except StartupError as error:
        raise StartupError(f"--lexicon {error}") from None
    for word, reading in entries.items():
        if not (isinstance(word, str) and isinstance(reading, str) and word.strip() and reading.strip()):
            raise StartupError(f"--lexicon {path}: {word!r} needs a spelling or /phonemes/")
    return Lexicon({_normalize(word): _normalize(reading) for word, reading in entries.items()}) if entries else None


def _normalize(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())
