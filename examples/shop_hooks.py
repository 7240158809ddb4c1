"""Retrieval and a filter. In this folder, run: voxmesh serve --hooks shop_hooks:Shop"""

import re

FACTS = {
    "open": "The shop is open from nine to five.",
    "return": "Goods can be returned within thirty days.",
}


class Shop:
    def before_thinker(self, messages: list[dict]) -> list[dict]:
        question = str(messages[-1]["content"]).lower()
        facts = [fact for word, fact in FACTS.items() if word in question]
        if not facts:
            return messages
        return [{"role": "system", "content": "Answer from these facts: " + " ".join(facts)}, *messages]

    def filter_text(self, sentence: str) -> str:
        return re.sub(r"\d(?:[ -]?\d){12,18}", "a card number", sentence)
