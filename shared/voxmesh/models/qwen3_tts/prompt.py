"""The talker's prompt. Each row adds a text token to a frame's codes, and either part may be missing."""

import hashlib
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from voxmesh.core.limits import check_size
from voxmesh.core.voices import choose_voice
from voxmesh.errors import InvalidInput
from voxmesh.models.qwen3_tts.source import Source
from voxmesh.stages.talker.codec_model import NO_TOKEN
from voxmesh.v1.types_pb2 import EncodedVoice, Options

ISO_CODES = {
    "chinese": "zh",
    "english": "en",
    "french": "fr",
    "german": "de",
    "italian": "it",
    "japanese": "ja",
    "korean": "ko",
    "portuguese": "pt",
    "russian": "ru",
    "spanish": "es",
}
DEFAULT_VOICE = "default"  # A checkpoint without named speakers has this one voice.
MAX_PROMPT_CHARACTERS = 4096  # This limits the instructions, and a reference's transcript.


class Reference(NamedTuple):
    """Speech that the talker continues, as if it had just spoken it."""

    text_tokens: Sequence[int]
    codes: np.ndarray


@dataclass
class Voice:
    """What the prompts of all of a request's segments share."""

    header: np.ndarray  # These rows come before the text. One without a text token takes `speaker_embedding`.
    speaker_embedding: np.ndarray  # It is [0 or 1, width].
    reference: Reference
    has_speaker: bool  # Without a speaker or a reference, each prompt would invent another voice.


class PromptBuilder:
    def __init__(self, source: Source, tokenize: Callable[[str], list[int]], max_reference_frames: int) -> None:
        self._config = source.config
        self._talker = source.talker
        self._codebook_size = source.codec_decoder.codebook_size
        self._tokenize = tokenize
        self._max_reference_frames = max_reference_frames
        self._newline = tokenize("\n")
        self._embedding_sizes = (0, self._talker.hidden_size) if source.kind == "base" else (0,)
        self._speakers: dict[str, int] = self._talker.spk_id or {}
        self.voices = list(self._speakers) or [DEFAULT_VOICE]
        language_ids = self._talker.codec_language_id
        self.languages = {ISO_CODES[name]: code for name, code in language_ids.items() if name in ISO_CODES}
        # The makers' package drops the instructions for these checkpoints, which were not trained on any.
        self.takes_instructions = source.kind != "base" and source.config.tts_model_size != "0b6"

    def voice(self, options: Options) -> Voice:
        config = self._config
        talker = self._talker
        speaker = choose_voice("" if options.HasField("encoded_voice") else options.voice, self.voices)
        speaker_embedding, reference = self._check(options.encoded_voice)
        tokens = []
        if self.takes_instructions and (instructions := options.instructions.strip()):
            check_size("instructions", len(instructions), MAX_PROMPT_CHARACTERS, "characters")
            turn = self._tokenize(f"user\n{instructions}")
            tokens += [config.im_start_token_id, *turn, config.im_end_token_id, *self._newline]
        tokens += [config.im_start_token_id, config.assistant_token_id, *self._newline]
        if (language := self._language_code(options.speech_language, speaker)) is None:
            codes = [talker.codec_nothink_id, talker.codec_think_bos_id, talker.codec_think_eos_id]
        else:
            codes = [talker.codec_think_id, talker.codec_think_bos_id, language, talker.codec_think_eos_id]
        if self._speakers:
            codes.append(self._speakers[speaker])
        pairs = [
            *((token, NO_TOKEN) for token in tokens),
            *((config.tts_pad_token_id, code) for code in codes),
            *[(NO_TOKEN, NO_TOKEN)] * len(speaker_embedding),
            (config.tts_bos_token_id, talker.codec_pad_id),
        ]
        header = self._empty_rows(len(pairs))
        header[:, :2] = pairs
        return Voice(header, speaker_embedding, reference, bool(self._speakers or len(speaker_embedding)))

    def _language_code(self, language: str, speaker: str) -> int | None:
        if language and language not in self.languages:
            raise InvalidInput(
                f"language: this model does not speak {language!r:.40}, only {', '.join(self.languages)}"
            )
        if language in ("", "zh") and self._speakers and (dialect := self._talker.spk_is_dialect.get(speaker)):
            return self._talker.codec_language_id[dialect]
        return self.languages.get(language)

    def _check(self, voice: EncodedVoice) -> tuple[np.ndarray, Reference]:
        """Return the speaker embedding and the reference. A client of the stage may have made them up."""
        embedding = np.array(voice.speaker_embedding, np.float32)
        codes = np.array(voice.codes, np.int64)
        num_frames, num_extra_codes = divmod(len(codes), self._talker.num_code_groups)
        has_valid_codes = not num_extra_codes and ((codes >= 0) & (codes < self._codebook_size)).all()
        has_valid_embedding = len(embedding) in self._embedding_sizes and np.isfinite(embedding).all()
        if not (has_valid_codes and has_valid_embedding and num_frames <= self._max_reference_frames):
            raise InvalidInput("encoded_voice: this model did not make it")
        check_size("the voice's transcript", len(voice.transcript), MAX_PROMPT_CHARACTERS, "characters")
        text_tokens = self._tokenize(" ".join(voice.transcript.split())) if num_frames else []
        reference = Reference(text_tokens, codes.reshape(-1, self._talker.num_code_groups))
        return embedding.reshape(-1, self._talker.hidden_size), reference

    def rows(self, voice: Voice, num_leading_tokens: int) -> np.ndarray:
        """Return a segment's prompt. The rows after the header take the text's tokens in order, and then padding.

        `num_leading_tokens` of them come before any audio: the whole text, or none if each frame is to read one.
        """
        rows = self._empty_rows(num_leading_tokens + 1 + len(voice.reference.codes))
        rows[:num_leading_tokens, 1] = self._talker.codec_pad_id
        rows[num_leading_tokens, 1] = self._talker.codec_bos_id
        rows[num_leading_tokens + 1 :, 1:] = voice.reference.codes
        return np.concatenate([voice.header, rows])

    def _empty_rows(self, count: int) -> np.ndarray:
        return np.full((count, 1 + self._talker.num_code_groups), NO_TOKEN)


def prefix_cache_keys(prompt: np.ndarray, speaker_embedding: np.ndarray) -> list[int]:
    """Return a key for each row. The last is random, so that no other request reuses the frames that follow it."""
    speaker = hashlib.blake2b(speaker_embedding.tobytes()).digest()
    digests = (hashlib.blake2b(speaker + row.tobytes(), digest_size=7).digest() for row in prompt[:-1])
    return [*map(int.from_bytes, digests), secrets.randbits(63)]
