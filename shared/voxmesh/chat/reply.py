"""A reply as it grows: where it ends, what of it can be shown, and what can be spoken."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from voxmesh.chat.detokenizer import Detokenizer
from voxmesh.chat.markers import split_markup
from voxmesh.chat.reasoning import ReasoningReader
from voxmesh.chat.speech_filter import SpeechFilter
from voxmesh.chat.template import Template
from voxmesh.chat.token_limit import TokenLimit
from voxmesh.chat.tools import BareCallReader, CallForm, ToolCallReader
from voxmesh.v1.types_pb2 import Options, TokenLogprob, ToolCall


@dataclass
class ReplyUpdate:
    reasoning: str = ""
    text: str = ""
    tokens: list[int] = field(default_factory=list)  # all the tokens since the last update that had text
    logprobs: list[TokenLogprob] = field(default_factory=list)  # one for each token of `text`
    spoken_text: str = ""  # `text` without what `SpeechFilter` leaves out, or any malformed tool call
    spoken: list[int] = field(default_factory=list)  # the spoken tokens, for a talker that takes tokens
    tool_calls: list[ToolCall] = field(default_factory=list)
    reason: str = ""  # why the reply ended, if it did


class ReplyBuilder:
    def __init__(
        self,
        template: Template,
        options: Options,
        eos_tokens: Collection[int | None],
        limit: TokenLimit,
        in_reasoning: bool = False,
    ) -> None:
        self._template = template
        self._limit = limit
        self._options = options
        self._eos_tokens = () if options.ignore_eos else eos_tokens
        self._detokenizer = Detokenizer(template, options.stop)
        self._reasoning = ReasoningReader(in_reasoning, template.reasoning_form)
        self._speech = SpeechFilter(options.tools)
        is_bare = template.call_form == CallForm.BARE_JSON
        self._call_reader = BareCallReader(options.tools) if is_bare else ToolCallReader(options.tools)
        self._in_json = False  # the answer has begun, and is the JSON that was asked for
        self._num_calls = 0
        self.length = 0
        self.num_reasoning_tokens = 0
        self._closing: list[int] = []
        self._unreported: list[int] = []
        # These are of the tokens that may begin reasoning, a stop string or a tool call, with the text that does not.
        self._held_logprobs: list[TokenLogprob] = []
        self._held_text = ""
        self._held_tokens: list[int] = []
        self._held_speech = ""
        self._holds_silent_tokens = False

    @property
    def in_tool_call(self) -> bool:
        return self._call_reader.holding

    @property
    def _max_tokens(self) -> int:
        return min(self._limit.total, self.num_reasoning_tokens + self._limit.answer)

    @property
    def max_tokens_ahead(self) -> int:
        """No token past this length may be drawn yet: the reply may end there, or get its `closing_tokens`."""
        if self._reasoning.in_answer or self.length >= self._limit.reasoning:
            return self._max_tokens
        return min(self._max_tokens, self._limit.reasoning)

    def closing_tokens(self) -> list[int]:
        """The tokens that must come next, if the reasoning has used up its share."""
        return self._closing[self.length - self._limit.reasoning :]

    def _encode_markup(self, markup: str) -> list[int]:
        tokens = []
        for piece in split_markup(markup):
            token = self._template.added_token(piece)
            tokens += self._template.encode_text(piece) if token is None else [token]
        return tokens

    def extend(self, tokens: Sequence[int], logprobs: Sequence[TokenLogprob] = ()) -> ReplyUpdate:
        """Take tokens up to the first that ends the reply."""
        update = ReplyUpdate()
        for index, token in enumerate(tokens):
            self.length += 1
            self._unreported.append(token)
            self._add_token(token, logprobs[index : index + 1], update)
            if update.reason:
                break
        if update.text or update.reason:
            update.tokens = self._unreported
            self._unreported = []
        return update

    def _add_token(self, token: int, logprobs: Sequence[TokenLogprob], update: ReplyUpdate) -> None:
        detokenizer = self._detokenizer
        ended = token in self._eos_tokens
        decoded = "" if ended else detokenizer.push(token)
        if ended or detokenizer.stopped:
            update.reason = "stop"
        elif self.length >= self._max_tokens:
            update.reason = "length"
        was_answering = self._reasoning.in_answer
        self._read(decoded, update)
        if update.reason:
            self._read(detokenizer.flush(), update, final=True)
        if self.length == self._limit.reasoning and self._reasoning.open_form:
            self._closing = self._encode_markup(self._reasoning.open_form.close)
        if self._num_calls and (update.reason == "stop" or self._options.single_tool_call):
            update.reason = "tool_calls"
        is_around_reasoning = self._reasoning.has_block and not was_answering
        if is_around_reasoning and not self._reasoning.in_answer:
            self.num_reasoning_tokens = self.length
            self._held_logprobs = []
        elif not ended:
            self._held_logprobs += logprobs
        # As in transformers, the talker never gets a reply's last token, unless it is the only one.
        if not update.reason or (update.reason == "length" and self.length == 1):
            self._held_tokens.append(token)
        is_cut_off = bool(update.reason) and self.in_tool_call
        if detokenizer.stopped or self._call_reader.dropped_text or is_around_reasoning or is_cut_off:
            self._call_reader.dropped_text = False
            self._holds_silent_tokens = True
            self._trim_logprobs_to_answer()
        if update.reason or not (self._reasoning.holding or detokenizer.holding or self._call_reader.holding):
            update.logprobs += self._held_logprobs
            self._held_logprobs = []
            self._held_text = ""
            if not self._speech.holding:
                update.spoken += self._release_spoken_tokens()

    def _release_spoken_tokens(self) -> list[int]:
        has_silent_text = self._holds_silent_tokens or self._speech.dropped_text
        tokens = self._template.encode_text(self._held_speech) if has_silent_text else self._held_tokens
        self._held_tokens = []
        self._held_speech = ""
        self._holds_silent_tokens = False
        self._speech.dropped_text = False
        return tokens

    def _read(self, decoded: str, update: ReplyUpdate, final: bool = False) -> None:
        """Add the decoded text to the update as reasoning, text or calls."""
        reasoning, text = self._reasoning.push(decoded, final)
        calls: list[ToolCall | str] = []
        if self._options.tools and not self._in_json:
            # A call that the token limit cuts off stays in the reader.
            text, calls = self._call_reader.push(text, final and update.reason != "length")
        self._in_json |= self._options.HasField("json_format") and bool(text.strip())
        valid_calls = [call for call in calls if isinstance(call, ToolCall)]
        self._num_calls += len(valid_calls)
        self._held_text += text
        update.reasoning += reasoning
        speech = self._speech.push(text, final)
        self._held_speech += speech
        update.spoken_text += speech
        update.text += text + "".join(call for call in calls if isinstance(call, str))
        update.tool_calls += valid_calls

    def _trim_logprobs_to_answer(self) -> None:
        """Cut the held logprobs down to `_held_text`, since the rest is not part of the answer."""
        num_bytes = len(self._held_text.encode())
        kept = []
        for logprob in self._held_logprobs:
            if num_bytes > 0:
                kept.append(logprob)
            num_bytes -= len(logprob.token)
        self._held_logprobs = kept
