"""Whisper's special tokens, and the decoder's prompt that is built from them."""

from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from voxmesh.v1.types_pb2 import Hearing
from voxmesh.weights.checkpoint import Checkpoint


def _load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    if checkpoint.has("tokenizer.json") or not checkpoint.has("vocab.json"):
        with checkpoint.reading("tokenizer.json"):
            return Tokenizer.from_file(str(checkpoint.file("tokenizer.json")))
    # These two files lack the special tokens, but only text tokens are ever encoded or decoded.
    with checkpoint.reading("merges.txt"):
        files = [str(checkpoint.file(name)) for name in ("vocab.json", "merges.txt")]
        tokenizer = Tokenizer(models.BPE.from_file(*files))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


class WhisperVocabulary:
    """Text tokens come before `eos`, and all others after it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.tokenizer = _load_tokenizer(checkpoint)
        generation = checkpoint.json("generation_config.json")
        self.is_multilingual = bool(generation.get("is_multilingual"))
        self.start: int = generation["decoder_start_token_id"]
        eos = generation["eos_token_id"]
        self.eos: int = min(eos) if isinstance(eos, list) else eos
        self._no_timestamps: int = generation["no_timestamps_token_id"]
        self.no_speech = self._no_timestamps - 1
        self._previous_text = self._no_timestamps - 2
        self._tasks: dict[str, int] = generation.get("task_to_id", {})
        names: dict[str, int] = generation["lang_to_id"] if self.is_multilingual else {"<|en|>": self.start}
        self.languages = {name.strip("<|>"): token for name, token in names.items()}
        self.suppressed = [token for token in generation.get("suppress_tokens") or () if token < self.eos]
        self.suppressed_at_first: list[int] = generation.get("begin_suppress_tokens") or []

    def language_probs(self, logits: Tensor, codes: Sequence[str]) -> np.ndarray:
        """Return the probability of each of `codes` among all languages, from the logits after `start`."""
        total = logits[list(self.languages.values())].logsumexp(0)
        return (logits[[self.languages[code] for code in codes]] - total).exp().numpy()

    def context(self, hearing: Hearing, max_tokens: int) -> list[int]:
        """Tokenize the prompt and then the keywords, and keep the end. Text that spells a special token stays text."""
        keywords = ", ".join(hearing.keywords) + "." if hearing.keywords else ""
        text = " ".join(f"{hearing.prompt} {keywords}".split())
        if not text:
            return []
        words = self.tokenizer.pre_tokenizer.pre_tokenize_str(" " + text)
        tokens = [token.id for word, _ in words for token in self.tokenizer.model.tokenize(word)]
        return [self._previous_text, *tokens[1 - max_tokens :]]

    def task(self, language: str, translate: bool) -> Sequence[int]:
        """Return the tokens between `start` and the text."""
        if not self.is_multilingual:
            return [self._no_timestamps]
        return [self.languages[language], self._tasks["translate" if translate else "transcribe"], self._no_timestamps]
