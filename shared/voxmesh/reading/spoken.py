"""Text normalisation turns a written clause into the words and pauses to speak."""

import re
import unicodedata
from dataclasses import dataclass
from itertools import groupby

import emoji

from voxmesh.reading.clauses import UnspokenText
from voxmesh.reading.english import read_english
from voxmesh.reading.lexicon import Lexicon
from voxmesh.reading.markdown import read_markdown
from voxmesh.reading.rules import Rule, apply_rules

PARAGRAPH_PAUSE_SECONDS = 0.5
HEADING_PAUSE_SECONDS = 0.4
# [word](/phonemes/) needs a symbol outside ASCII, which tells it from a link to a path such as /docs/.
PHONEME_LINK = re.compile(r"\[([^\[\]]+)\]\(/([^/()]*[^\x00-\x7f][^/()]*)/\)")
FIRST_PLACEHOLDER = 0xF0000  # Placeholders are private-use characters, which are removed from users' text.
RULES_FOR_ALL_LANGUAGES: list[Rule] = [
    (r"https?://(?:www\.)?([\w.-]*\w)(?:[^\s]*[\w/])?", r"\1"),
    (r"(?<=\w)_+(?=\w)", " "),
    (r"(?<!\S)[:;]-?[()DP](?!\S)", ""),
]
CLEANUP_RULES: list[Rule] = [
    (r"[*_`~\[\]]|(?<!\w)#", ""),
    (r"[<>{}\\]", " "),
    (r"\s*[—–]\s*| - ", ", "),
    (r"\s+(?=[.,!?](?!\d))", ""),
    (r"\s+", " "),
]


@dataclass
class TextNormalizer:
    """A normalizer serves one voice. If that `takes_phonemes`, a user's /phonemes/ reach it as [[phonemes]]."""

    language: str = "en"
    takes_phonemes: bool = False
    lexicon: Lexicon | None = None
    markdown: bool = True

    def normalize(self, clause: str, previous_clause: str = "", speed: float = 1) -> list[str | float]:
        """Return the texts to speak and the seconds of the pauses, in order."""
        if isinstance(clause, UnspokenText):
            return []
        pronunciations: list[str] = []  # Placeholders stand in for these, so that no rule rewrites them.

        def to_placeholder(word: str, reading: str) -> str:
            if phonemes := re.fullmatch(r"/(.+)/", reading):
                if not self.takes_phonemes:
                    return word
                reading = f"[[{phonemes[1]}]]"
            pronunciations.append(reading)
            return chr(FIRST_PLACEHOLDER + len(pronunciations) - 1)

        text = emoji.replace_emoji(unicodedata.normalize("NFC", clause), " ")
        text = _without_control_characters(text)
        if self.markdown:
            text = PHONEME_LINK.sub(lambda match: to_placeholder(match[1], f"/{match[2]}/"), text)
        items: list[str | float] = []
        if previous_clause and clause.startswith("\n\n"):
            items.append(PARAGRAPH_PAUSE_SECONDS / speed)
        for is_text, group in groupby(
            read_markdown(text) if self.markdown else [text], lambda item: isinstance(item, str)
        ):
            if not is_text:
                items += group
                continue
            text = "".join(map(str, group))
            if lexicon := self.lexicon:
                text = lexicon.pattern.sub(lambda match: to_placeholder(match[0], lexicon[match[0]]), text)
            if text := self._apply_rules(text, previous_clause):
                items.append(text.translate(dict(enumerate(pronunciations, FIRST_PLACEHOLDER))))
        if clause.endswith("\n") and items and isinstance(items[-1], str):
            items[-1] = re.sub(r"(?<=[\w\]])$", ".", items[-1])  # A heading or a list item ends like a sentence.
            if re.match(r"\n+ *#+ ", clause):
                items.append(HEADING_PAUSE_SECONDS / speed)
        return items

    def _apply_rules(self, text: str, previous_clause: str) -> str:
        text = apply_rules(RULES_FOR_ALL_LANGUAGES, text)
        if self.language.startswith("en"):
            text = read_english(text, previous_clause, day_first=self.language.startswith("en-gb"))
        return apply_rules(CLEANUP_RULES, text).strip()


def _without_control_characters(text: str) -> str:
    return "".join(c for c in text if c.isspace() or not unicodedata.category(c).startswith("C"))
