"""A clause as it should be read aloud."""

import re
import unicodedata
from dataclasses import dataclass
from itertools import groupby

import emoji

from voxmesh.reading.clauses import Muted
from voxmesh.reading.english import read_english
from voxmesh.reading.lexicon import Lexicon
from voxmesh.reading.markdown import read_markdown
from voxmesh.reading.rules import Rule, apply_rules

PARAGRAPH_SECONDS = 0.5
HEADING_SECONDS = 0.4
OVERRIDE = re.compile(r"\[([^\[\]]+)\]\(/([^/()]*[^\x00-\x7f][^/()]*)/\)")  # a path such as /docs/ is all ASCII
FIRST_PLACEHOLDER = 0xF0000  # in a private-use plane, which is taken out of users' text
ANY_LANGUAGE: list[Rule] = [
    (r"https?://(?:www\.)?([\w.-]*\w)(?:[^\s]*[\w/])?", r"\1"),
    (r"(?<=\w)_+(?=\w)", " "),
    (r"(?<!\S)[:;]-?[()DP](?!\S)", ""),
]
LEFTOVERS: list[Rule] = [
    (r"[*_`~\[\]]|(?<!\w)#", ""),
    (r"[<>{}\\]", " "),
    (r"\s*[—–]\s*| - ", ", "),
    (r"\s+(?=[.,!?](?!\d))", ""),
    (r"\s+", " "),
]


@dataclass
class Reader:
    """For one voice. If it `takes_phonemes`, a fixed pronunciation reaches it as [[phonemes]]."""

    language: str = "en"
    takes_phonemes: bool = False
    lexicon: Lexicon | None = None

    def read(self, clause: str, before: str = "", speed: float = 1) -> list[str | float]:
        """Texts to speak, and the seconds of pauses. `before` is the clause before it."""
        if isinstance(clause, Muted):
            return []
        fixed: list[str] = []  # the readings that placeholders stand for

        def fix(word: str, reading: str) -> str:
            if phonemes := re.fullmatch(r"/(.+)/", reading):
                if not self.takes_phonemes:
                    return word
                reading = f"[[{phonemes[1]}]]"
            fixed.append(reading)
            return chr(FIRST_PLACEHOLDER + len(fixed) - 1)

        text = emoji.replace_emoji(unicodedata.normalize("NFC", clause), " ")
        text = OVERRIDE.sub(lambda match: fix(match[1], f"/{match[2]}/"), _without_controls(text))
        items: list[str | float] = [PARAGRAPH_SECONDS / speed] if before and clause.startswith("\n\n") else []
        for is_text, group in groupby(read_markdown(text), lambda item: isinstance(item, str)):
            if not is_text:
                items += group
                continue
            text = "".join(map(str, group))
            if lexicon := self.lexicon:
                text = lexicon.pattern.sub(lambda match: fix(match[0], lexicon[match[0]]), text)
            if text := self._normalize(text, before):
                items.append(text.translate(dict(enumerate(fixed, FIRST_PLACEHOLDER))))
        if clause.endswith("\n") and items and isinstance(items[-1], str):
            items[-1] = re.sub(r"(?<=[\w\]])$", ".", items[-1])  # a heading or a list item ends like a sentence
            if re.match(r"\n+ *#+ ", clause):
                items.append(HEADING_SECONDS / speed)
        return items

    def _normalize(self, text: str, before: str) -> str:
        text = apply_rules(ANY_LANGUAGE, text)
        if self.language.startswith("en"):
            text = read_english(text, before, day_first=self.language.startswith("en-gb"))
        return apply_rules(LEFTOVERS, text).strip()


def _without_controls(text: str) -> str:
    return "".join(c for c in text if c.isspace() or not unicodedata.category(c).startswith("C"))
