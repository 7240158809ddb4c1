"""How many tokens a reply may take."""

from dataclasses import dataclass
from typing import Self

DEFAULT_MAX_TOKENS = 1024
MAX_REASONING_TOKENS = 8192


@dataclass
class TokenLimit:
    """A request's own `max_tokens` counts its reasoning, as with OpenAI. The default counts only the answer."""

    total: int
    answer: int
    reasoning: int  # reasoning that is still open after this many tokens is closed, so that an answer follows

    @classmethod
    def exactly(cls, max_tokens: int) -> Self:
        return cls(max_tokens, max_tokens, max_tokens)

    @classmethod
    def of(cls, max_tokens: int, free_context_tokens: int) -> Self:
        """`max_tokens` is 0 if the request sets none."""
        if max_tokens:
            return cls.exactly(min(max_tokens, free_context_tokens))
        kept_for_answer = min(DEFAULT_MAX_TOKENS, free_context_tokens // 4)
        return cls(
            total=min(MAX_REASONING_TOKENS + DEFAULT_MAX_TOKENS, free_context_tokens),
            answer=min(DEFAULT_MAX_TOKENS, free_context_tokens),
            reasoning=min(MAX_REASONING_TOKENS, free_context_tokens - kept_for_answer),
        )
