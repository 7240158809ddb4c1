"""Separating a model's reasoning from its answer, as they stream."""

from dataclasses import dataclass
from enum import Enum, auto

from voxmesh.chat import harmony
from voxmesh.chat.markers import before_partial_marker


@dataclass(frozen=True)
class ReasoningForm:
    """The markup around a model's reasoning."""

    open: str
    close: str
    skip: str = ""  # what opens an answer that has no reasoning before it


THINK = ReasoningForm("<think>", "</think>")
BLOCK_FORMS = (
    THINK,
    ReasoningForm("<|channel>thought", "<channel|>"),  # Gemma 4
    ReasoningForm("[THINK]", "[/THINK]"),  # Mistral
)
HARMONY = ReasoningForm(  # gpt-oss
    open="<|channel|>analysis<|message|>",
    close="<|end|><|start|>assistant<|channel|>final<|message|>",
    skip="<|channel|>final<|message|>",
)
OPENINGS = (*(form.open for form in BLOCK_FORMS), *harmony.OPENINGS)


class Reasoning(Enum):
    NONE = auto()
    OPTIONAL = auto()  # the model may open a block
    OPENED = auto()  # the prompt has opened one


def find_reasoning_form(template_source: str) -> ReasoningForm | None:
    if harmony.CHANNEL in template_source and harmony.MESSAGE in template_source:
        return HARMONY
    return next((form for form in BLOCK_FORMS if form.close in template_source), None)


def reasoning_after(prompt_end: str, form: ReasoningForm | None) -> Reasoning:
    prompt_end = prompt_end.rstrip()
    if prompt_end.endswith((form or THINK).open):
        return Reasoning.OPENED
    if form is None or prompt_end.endswith(form.skip or form.close):
        return Reasoning.NONE
    return Reasoning.OPTIONAL


class ReasoningReader:
    """Reasoning is a block that opens the reply or that the prompt has opened, or one of harmony's channels.

    The white space around a block and at its ends is dropped. A later block stays in the answer.
    """

    def __init__(self, opened: bool = False, form: ReasoningForm | None = None) -> None:
        """`form` is that of the block that the prompt has opened. Any other is recognized by its opening."""
        self._held = ""
        self._harmony: harmony.HarmonyReader | None = None
        self._has_reasoning = False
        self.open_form = (form or THINK) if opened else None  # of the reasoning that is being written
        self.has_block = opened
        self.in_answer = False
        if self.open_form == HARMONY:
            self._harmony = harmony.HarmonyReader()
            self._harmony.push(HARMONY.open, final=False)

    @property
    def holding(self) -> bool:
        """Whether the latest text is not, or not yet known to be, part of the answer."""
        return not self.in_answer or bool(self._harmony and self._harmony.holding)

    def push(self, text: str, final: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that this text adds."""
        if self.in_answer and not self._harmony:
            return "", text
        self._held += text
        if not self.has_block:
            opening = self._held.lstrip()
            if opening.startswith(OPENINGS):
                self._open(opening)
            elif not final and any(marker.startswith(opening) for marker in OPENINGS):
                return "", ""
        if self._harmony:
            return self._read_channels(self._harmony, final)
        reasoning = self._read_block(self.open_form.close, final) if self.open_form else ""
        if self.open_form:
            return reasoning, ""
        if self.has_block:
            self._held = self._held.lstrip()
        self.in_answer = bool(self._held)
        return reasoning, self._held

    def _open(self, opening: str) -> None:
        self.has_block = True
        self.open_form = next((form for form in BLOCK_FORMS if opening.startswith(form.open)), None)
        if self.open_form:
            self._held = opening.removeprefix(self.open_form.open)
        else:
            self._harmony = harmony.HarmonyReader()

    def _read_channels(self, reader: harmony.HarmonyReader, final: bool) -> tuple[str, str]:
        reasoning, answer = reader.push(self._held, final)
        self._held = ""
        self.in_answer = bool(answer) or (self.in_answer and (reader.in_answer or final))
        self.open_form = HARMONY if reader.in_reasoning else None
        return reasoning, answer

    def _read_block(self, close: str, final: bool) -> str:
        held = self._held if self._has_reasoning else self._held.lstrip()
        inside, closed, after = held.partition(close)
        if not (closed or final):
            inside = before_partial_marker(inside, close)
        reasoning = inside.rstrip()
        self._has_reasoning |= bool(reasoning)
        if closed:
            self.open_form = None
        self._held = after if closed else held[len(reasoning) :]
        return reasoning
