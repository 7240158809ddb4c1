"""Following the language of a text that arrives a clause at a time."""

from collections.abc import Collection
from functools import cache

from py3langid.langid import MODEL_FILE, LanguageIdentifier

CONTEXT_CHARACTERS = 120  # A clause is judged with this much of the text before it, so that a name changes nothing.
MIN_ODDS = 10  # Another language must be this many times as likely as the current one.
MIN_SHARE_OF_BEST = 0.3  # It must also be near the likeliest of all, or the text is in some third language.


@cache
def language_identifier() -> LanguageIdentifier:
    """It takes about 80 MB, so only a talker with voices of several languages loads it."""
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


class LanguageTracker:
    """The language changes only on clear evidence, and depends on the text alone, so that a reply can resume."""

    def __init__(self, language: str, candidates: Collection[str], previous_text: str = "") -> None:
        """`previous_text`, such as the question, gives the language of an opening that is too short to judge."""
        self.language = language
        self._candidates = sorted(candidates)
        self._previous_text = previous_text[-2 * CONTEXT_CHARACTERS :]
        self._context = ""

    def push(self, clause: str) -> None:
        if self._previous_text:
            self._judge(self._previous_text)
            self._previous_text = ""
        text = self._context + clause
        self._judge(text)
        self._context = text[-CONTEXT_CHARACTERS:]

    def _judge(self, text: str) -> None:
        probs = dict(language_identifier().rank(text))
        if self.language not in probs:  # Text in a language that the model does not know would pass for another.
            return
        best = max(self._candidates, key=lambda language: probs.get(language, 0))
        if probs.get(best, 0) > max(MIN_ODDS * probs[self.language], MIN_SHARE_OF_BEST * max(probs.values())):
            self.language = best
