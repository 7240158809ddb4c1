"""Text normalisation turns a written clause into the words and pauses to speak."""

import re
import unicodedata
from dataclasses import dataclass
from itertools import groupby

import emoji

from voxmesh.reading import french, spanish
from voxmesh.reading.blocks import CodeLine, Fence, LeftOutCode, UnspokenText
from voxmesh.reading.digits import spell_numbers
from voxmesh.reading.english import read_english
from voxmesh.reading.german import read_german
from voxmesh.reading.lexicon import Lexicon
from voxmesh.reading.markdown import read_inline, rewrite_extensions, without_block_marks
from voxmesh.reading.marks import read_keys, read_ticks
from voxmesh.reading.mathematics import read_symbols
from voxmesh.reading.rules import Rule, apply_rules
from voxmesh.reading.tables import TableText, read_row
from voxmesh.reading.vocabulary import word_for
from voxmesh.reading.words import visible

PARAGRAPH_PAUSE_SECONDS = 0.5
HEADING_PAUSE_SECONDS = 0.4
# [word](/phonemes/) needs a symbol outside ASCII, which tells it from a link to a path such as /docs/.
PHONEME_LINK = re.compile(r"\[([^\[\]]+)\]\(/([^/()]*[^\x00-\x7f][^/()]*)/\)")
FIRST_PLACEHOLDER = 0xF0000  # Placeholders are private-use characters, which are removed from users' text.
RULES_FOR_ALL_LANGUAGES: list[Rule] = [
    (r"\s+", " "),
    (r"https?://(?:www\.)?([\w.-]*\w)(?:[:/?#][!#-;=?-~]*[A-Za-z\d_/])?", r"\1"),
    (r"(?<=\d)_(?=\d{3}\b)", ""),
    (r"(?<=\w)_+(?=\w)", " "),
    (r"(?<!\S)[:;]-?[()DP](?!\S)", ""),
]
RULES_BY_LANGUAGE = {"fr": french.RULES, "es": spanish.RULES}
CLEANUP_RULES: list[Rule] = [
    (r"(?<=\w)[*_`~\[\]]+(?=\w)", " "),  # Removing a mark must not join two words or two numbers.
    (r"[*_`~\[\]]|(?<!\w)#", ""),
    (r"\s*\|+\s*", ", "),
    (r"[<>{}\\]", " "),
    (r"\s*[—–]\s*| - ", ", "),
    (r"\s+(?=[.,!?](?![\w-])|[;:](?!\S))", ""),
    (r"\s+", " "),
]


@dataclass
class TextNormalizer:
    """A normalizer serves one voice. If that `takes_phonemes`, a user's /phonemes/ reach it as [[phonemes]]."""

    language: str = "en"
    takes_phonemes: bool = False
    lexicon: Lexicon | None = None
    markdown: bool = True
    spells_numbers: bool = False  # Otherwise plain numbers are left to espeak-ng.

    def normalize(self, clause: str, previous_clause: str = "", speed: float = 1) -> list[str | float]:
        """Return the texts to speak and the seconds of the pauses, in order."""
        if isinstance(clause, LeftOutCode):
            return [word_for("code left out", self.language)]
        if isinstance(clause, UnspokenText | Fence):
            return []
        is_markdown = self.markdown and not isinstance(clause, CodeLine)
        previous_clause = visible(previous_clause)
        pronunciations: list[str] = []  # Placeholders stand in for these, so that no rule rewrites them.

        def to_placeholder(word: str, reading: str) -> str:
            if phonemes := re.fullmatch(r"/(.+)/", reading):
                if not self.takes_phonemes:
                    return word
                reading = f"[[{phonemes[1]}]]"
            pronunciations.append(reading)
            return chr(FIRST_PLACEHOLDER + len(pronunciations) - 1)

        text = _printable(clause)
        if is_markdown:
            text = without_block_marks(text)
            if isinstance(clause, TableText):
                text = read_row(text, [_printable(name) for name in clause.column_names], clause.startswith("\n"))
            text = PHONEME_LINK.sub(lambda match: to_placeholder(match[1], f"/{match[2]}/"), text)
            text = rewrite_extensions(text, self.language, "" if clause.startswith("\n") else previous_clause)
        text = emoji.replace_emoji(read_ticks(text, self.language, previous_clause), " ")
        text = read_keys(text, self.language, previous_clause)
        items: list[str | float] = []
        if previous_clause and clause.startswith("\n\n"):
            items.append(PARAGRAPH_PAUSE_SECONDS / speed)
        for is_text, group in groupby(read_inline(text) if is_markdown else [text], lambda item: isinstance(item, str)):
            if not is_text:
                items += group
                continue
            text = "".join(map(str, group))
            if lexicon := self.lexicon:
                text = lexicon.pattern.sub(lambda match: to_placeholder(match[0], lexicon[match[0]]), text)
            if text := self._apply_rules(text, previous_clause):
                items.append(text.translate(dict(enumerate(pronunciations, FIRST_PLACEHOLDER))))
        if clause.endswith("\n") and items and isinstance(items[-1], str):
            items[-1] = re.sub(r"(?<=[\w\]%])$", ".", items[-1])  # A heading or a list item ends like a sentence.
            if is_markdown and re.match(r"\n+ *#+ ", clause):
                items.append(HEADING_PAUSE_SECONDS / speed)
        return items

    def _apply_rules(self, text: str, previous_clause: str) -> str:
        text = read_symbols(apply_rules(RULES_FOR_ALL_LANGUAGES, text), self.language)
        language = self.language.partition("-")[0]
        if language == "de":
            text = read_german(text, previous_clause)
        elif language in RULES_BY_LANGUAGE:
            text = apply_rules(RULES_BY_LANGUAGE[language], text)
        elif self.language.startswith("en"):
            text = read_english(text, previous_clause, day_first=self.language.startswith("en-gb"))
        text = apply_rules(CLEANUP_RULES, text).strip()
        return spell_numbers(text, self.language) if self.spells_numbers else text


def _printable(text: str) -> str:
    text = unicodedata.normalize("NFC", visible(text))
    return "".join(c for c in text if c.isspace() or not unicodedata.category(c).startswith("C"))
