"""Taking a model's reasoning out of its streamed reply."""

OPEN, CLOSE = "<think>", "</think>"


class ReasoningFilter:
    """Drops a <think> block that opens the reply, and the white space around it. A later one is ordinary text."""

    def __init__(self) -> None:
        self._held = ""
        self._in_block = False
        self._after_block = False
        self._in_answer = False

    def push(self, text: str, final: bool = False) -> str:
        if self._in_answer:
            return text
        self._held += text
        if not (self._in_block or self._after_block):
            opening = self._held.lstrip()
            if opening.startswith(OPEN):
                self._in_block = True
            elif OPEN.startswith(opening) and not final:
                return ""
        if self._in_block:
            _, closed, answer = self._held.partition(CLOSE)
            if not closed:
                self._held = self._held[-len(CLOSE) :]
                return ""
            self._held = answer
            self._in_block = False
            self._after_block = True
        if self._after_block:
            self._held = self._held.lstrip()
        self._in_answer = bool(self._held)
        return self._held
