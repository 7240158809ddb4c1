"""Separating a model's reasoning from its answer, as they stream."""

from enum import Enum, auto

from voxmesh.chat.markers import before_partial_marker

OPEN, CLOSE = "<think>", "</think>"


class Reasoning(Enum):
    NONE = auto()
    OPTIONAL = auto()  # the model may open a <think> block
    OPENED = auto()  # the prompt has opened one


def reasoning_after(prompt_end: str, knows_reasoning: bool) -> Reasoning:
    prompt_end = prompt_end.rstrip()
    if prompt_end.endswith(OPEN):
        return Reasoning.OPENED
    return Reasoning.OPTIONAL if knows_reasoning and not prompt_end.endswith(CLOSE) else Reasoning.NONE


class ReasoningReader:
    """Reasoning is a <think> block that opens the reply, or that the prompt has opened. A later one is ordinary text.

    The white space around the block and at its ends is dropped.
    """

    def __init__(self, opened: bool = False) -> None:
        self._held = ""
        self._in_block = opened
        self._has_reasoning = False
        self.has_block = opened
        self.in_answer = False

    def push(self, text: str, final: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that this text adds."""
        if self.in_answer:
            return "", text
        self._held += text
        if not self.has_block:
            opening = self._held.lstrip()
            if opening.startswith(OPEN):
                self._held = opening.removeprefix(OPEN)
                self._in_block = True
                self.has_block = True
            elif OPEN.startswith(opening) and not final:
                return "", ""
        reasoning = self._read_block(final) if self._in_block else ""
        if self._in_block:
            return reasoning, ""
        if self.has_block:
            self._held = self._held.lstrip()
        self.in_answer = bool(self._held)
        return reasoning, self._held

    def _read_block(self, final: bool) -> str:
        held = self._held if self._has_reasoning else self._held.lstrip()
        inside, closed, after = held.partition(CLOSE)
        if not (closed or final):
            inside = before_partial_marker(inside, CLOSE)
        reasoning = inside.rstrip()
        self._has_reasoning |= bool(reasoning)
        self._in_block = not closed
        self._held = after if closed else held[len(reasoning) :]
        return reasoning
