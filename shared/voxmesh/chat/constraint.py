"""Holding a reply to its grammar: the tokens that may come next."""

import random
import re
import secrets
import string
from collections.abc import Collection, Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from voxmesh.chat.template import Template
from voxmesh.errors import InvalidInput

MAX_CLOSING_TOKENS = 4096
BRACKETED_STRING = re.compile(r'(?<=[\[{,:]")[<\[][^"\\]+(?=")')  # in compact JSON
ONLY_IN_STRINGS = "axAX@_/"


class GrammarVocabulary:
    """A model's tokens as llguidance needs them. Making one holds the GIL for up to a second."""

    def __init__(self, template: Template, size: int, eos_tokens: Collection[int | None]) -> None:
        self.size = size
        self.eos_tokens = sorted(token for token in eos_tokens if token is not None and token < size)
        self._mark = secrets.token_hex(16)
        controls = set(template.controls)

        def rename(found: re.Match[str]) -> str:
            """llguidance tokenizes the text that a grammar forces, and a schema's text must not spell a control."""
            name = found[0]
            return name[0] + self._mark + name[1:] if name in controls else name

        description = BRACKETED_STRING.sub(rename, template.tokenizer_json())
        try:
            self.tokenizer = LLTokenizer(description, n_vocab=size, eos_token=min(self.eos_tokens, default=None))
        except ValueError as error:
            raise InvalidInput(f"this model's tokenizer allows no JSON, tools or logprobs: {error}") from None

    def bytes_of(self, token: int) -> bytes:
        return self.tokenizer.decode_bytes([token]).replace(self._mark.encode(), b"")


class Constraint:
    """A constraint follows one reply, on one thread at a time. Nothing after an end token is constrained."""

    def __init__(self, vocabulary: GrammarVocabulary, lark: str) -> None:
        self._vocabulary = vocabulary
        self._matcher = LLMatcher(vocabulary.tokenizer, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
        self._ended = False
        self.num_tokens = 0  # the reply's tokens that have been consumed
        self._check("the JSON schema or a tool's parameters cannot be enforced")

    def _check(self, problem: str) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            cause = cause.rpartition("failed to compile JSON schema: ")[2]  # what precedes is a position in our grammar
            raise InvalidInput(f"{problem}: {cause:.300}")

    def advance(self, tokens: Sequence[int]) -> None:
        self.num_tokens += len(tokens)
        for token in tokens:
            self._ended |= token in self._vocabulary.eos_tokens
            if not self._ended:
                self._matcher.consume_token(token)
        self._check("the reply does not fit its schema")

    def forbidden(self, drafts: Sequence[int]) -> np.ndarray:
        """Masks [1 + drafts, vocabulary] for the next token, and after each draft up to the first forbidden one."""
        masks = np.zeros((1 + len(drafts), self._vocabulary.size), bool)
        if self._ended:
            return masks
        masks[0] = self._forbidden_now()
        num_consumed = 0
        for draft in drafts:
            if masks[num_consumed, draft] or draft in self._vocabulary.eos_tokens:
                break
            self._matcher.consume_token(draft)
            num_consumed += 1
            masks[num_consumed] = self._forbidden_now()
        if num_consumed:
            self._matcher.rollback(num_consumed)
        self._check("the schema is too complex to enforce")
        return masks

    def _forbidden_now(self) -> np.ndarray:
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        forbidden = np.unpackbits(~allowed, count=self._vocabulary.size, bitorder="little").view(bool)
        forbidden[self._vocabulary.eos_tokens] = forbidden[
            self._vocabulary.tokenizer.eos_token
        ]  # llguidance has one EOS
        return forbidden

    def closing(self) -> list[int]:
        """A short way to the end of the JSON, or nothing if none is found. It uses the constraint up."""
        tokenize = self._vocabulary.tokenizer.greedy_tokenize
        quote, brace, bracket, null, zero = (tokenize(character)[0] for character in '"}]n0')
        characters = [tokenize(character)[0] for character in string.printable.strip()]
        letters = [tokenize(character)[0] for character in ONLY_IN_STRINGS]
        rng = random.Random(0)  # a fixed choice could circle in a pattern for ever
        tokens: list[int] = []
        while not (self._ended or self._matcher.is_accepting()):
            forbidden = self._forbidden_now()
            if self._matcher.is_error() or len(tokens) == MAX_CLOSING_TOKENS:
                return []
            in_string = not forbidden[letters].all()
            preferred = [quote] if in_string else [brace, bracket, quote]
            if len(tokens) < MAX_CLOSING_TOKENS // 16 and not in_string:
                preferred += [null, zero]
            choices = [token for token in preferred if not forbidden[token]][:1]
            choices = choices or [token for token in characters if not forbidden[token]]
            tokens.append(rng.choice(choices or np.flatnonzero(~forbidden).tolist()))
            self._matcher.consume_token(tokens[-1])
        return tokens
