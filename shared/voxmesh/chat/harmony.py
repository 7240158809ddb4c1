"""gpt-oss's harmony format, in which a reply is several messages and each has a header that names its channel."""

import json
import re

from voxmesh.chat import tools
from voxmesh.chat.markers import before_partial_marker

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
ENDS = ("<|end|>", "<|call|>", "<|return|>")
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, *ENDS)
OPENINGS = (START, CHANNEL, "to=functions.")  # The prompt has usually written the start of the first header.
END = re.compile("|".join(map(re.escape, ENDS)))
CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*(\w*)")
RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")
MAX_HEADER_CHARACTERS = 1000


class HarmonyReader:
    """The answer is the final channel and any commentary to the user. A call joins it, in <tool_call> tags."""

    def __init__(self) -> None:
        self._held = ""
        self._in_header = True
        self._in_call = False
        self._has_answer = False
        self.in_reasoning = False

    @property
    def in_answer(self) -> bool:
        return not (self._in_header or self.in_reasoning)

    @property
    def holding(self) -> bool:
        return bool(self._held)

    def push(self, text: str, final: bool) -> tuple[str, str]:
        """The reasoning and the answer that this text adds."""
        self._held += text
        reasoning = ""
        answer = ""
        while True:
            if self._in_header:
                header, found, self._held = self._held.partition(MESSAGE)
                if not found:
                    self._held = header[-MAX_HEADER_CHARACTERS:]
                    return reasoning, answer
                answer += self._open_message(header)
            end = END.search(self._held)
            body = self._held[: end.start()] if end else self._held
            if not (end or final):
                body = before_partial_marker(body, *ENDS)
            self._held = self._held[end.end() if end else len(body) :]
            if self.in_reasoning:
                reasoning += body
            else:
                answer += body if self._has_answer else body.lstrip()
                self._has_answer |= bool(answer)
            if not (end or final):
                return reasoning, answer
            answer += self._close_message()

    def _open_message(self, header: str) -> str:
        """Return the text that goes before the message in the answer."""
        self._in_header = False
        if recipient := RECIPIENT.search(header):
            self._in_call = True
            return f'{tools.OPEN}{{"name": {json.dumps(recipient[1])}, "arguments": '
        channel = CHANNEL_NAME.search(header)
        name = channel[1] if channel else "final"
        self.in_reasoning = not (name == "final" or (name == "commentary" and CONSTRAIN not in header))
        return "\n\n" if self._has_answer and self.in_answer else ""

    def _close_message(self) -> str:
        ending = "}" + tools.CLOSE if self._in_call else ""
        self._in_header = True
        self._in_call = False
        self.in_reasoning = False
        return ending
