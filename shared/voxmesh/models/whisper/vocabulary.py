"""Whisper's special tokens, and the decoder's prompt that is built from them."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from voxmesh.v1.types_pb2 import Hearing
from voxmesh.weights.checkpoint import Checkpoint


class WhisperVocabulary:
    """Text tokens come before `eos`, and all others after it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        with checkpoint.reading("tokenizer.json"):
            self.tokenizer = Tokenizer.from_file(str(checkpoint.file("tokenizer.json")))
        generation = checkpoint.json("generation_config.json")
        self.is_multilingual = bool(generation.get("is_multilingual"))
        self.start: int = generation["decoder_start_token_id"]
        self.eos: int = generation["eos_token_id"]
        self._no_timestamps: int = generation["no_timestamps_token_id"]
        self.no_speech = self._no_timestamps - 1
        self._previous_text = self._no_timestamps - 2
        self._tasks: dict[str, int] = generation.get("task_to_id", {})
        names: dict[str, int] = generation["lang_to_id"] if self.is_multilingual else {"<|en|>": self.start}
        self.languages = {name.strip("<|>"): token for name, token in names.items()}
        self.suppressed = [token for token in generation.get("suppress_tokens") or () if token < self.eos]
        self.suppressed_at_first: list[int] = generation.get("begin_suppress_tokens") or []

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
