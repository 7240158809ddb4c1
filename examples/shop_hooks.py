"""Retrieval and a filter. In this folder, run: voxmesh serve --hooks shop_hooks:Shop"""

import re

FACTS = {
    "open": "The shop is open from nine to five.",
    "return": "Goods can be returned within thirty days.",
}
DIGIT = r"(?:\d|\b(?:zero|oh|one|two|three|four|five|six|seven|eight|nine)\b)"
# Thirteen digits or more, with any punctuation, spaces or line breaks between them.
CARD_NUMBER = re.compile(rf"{DIGIT}(?:[\W_]*{DIGIT}){{12,}}", re.IGNORECASE)


class Shop:
    def before_thinker(self, messages: list[dict]) -> list[dict]:
        question = str(messages[-1]["content"]).lower()
        facts = [fact for word, fact in FACTS.items() if word in question]
        if not facts:
            return messages
        return [{"role": "system", "content": "Answer from these facts: " + " ".join(facts)}, *messages]

    def filter_text(self, sentence: str) -> str:
        return CARD_NUMBER.sub("a card number", sentence)
