"""The stack that people put together: faster-whisper int8, llama.cpp q8_0 and Piper, in one process."""

import io
import os
import re
import time
from pathlib import Path

from piper import PiperVoice

from harness.common import REPLY_TOKENS
from harness.llama_peer import FOLDER, Llama
from harness.smol_gguf import TOKENIZER
from voxmesh.core.settings import Settings
from voxmesh.models.piper.checkpoint import locate
from voxmesh.runtime.cores import available_cores
from voxmesh.runtime.isa import isa_environment

SENTENCE_END = re.compile(r"[.!?]$|\n")


class HandBuiltStack:
    """The stack runs the mesh's checkpoints. Piper's onnxruntime cannot be capped to an instruction set."""

    def __init__(self, settings: Settings) -> None:
        if settings.cpu_isa:
            os.environ["CT2_FORCE_CPU_ISA"] = settings.cpu_isa.upper()
            os.environ["ONEDNN_MAX_CPU_ISA"] = isa_environment(settings.cpu_isa)["ONEDNN_MAX_CPU_ISA"]
        from ctranslate2.converters import TransformersConverter
        from faster_whisper import WhisperModel

        converted = str(Path(FOLDER.name, "whisper"))
        TransformersConverter(settings.ears, copy_files=["tokenizer.json"]).convert(converted, quantization="int8")
        self._whisper = WhisperModel(converted, "cpu", compute_type="int8", cpu_threads=available_cores())
        self._llama = Llama("Q8_0")
        self._voice = PiperVoice.load(locate(settings.voice[0])[0])

    def _transcribe(self, clip: bytes) -> str:
        """faster-whisper is given the language, which the mesh detects, since detection would double its time."""
        options = {"language": "en", "beam_size": 1, "temperature": 0, "without_timestamps": True}
        segments, _ = self._whisper.transcribe(io.BytesIO(clip), **options)
        return "".join(segment.text for segment in segments).strip()

    def speak(self, text: str) -> float:
        """Returns the seconds of audio."""
        return sum(len(chunk.audio_float_array) / chunk.sample_rate for chunk in self._voice.synthesize(text))

    def first_audio_seconds(self, clip: bytes) -> float:
        """The first sentence is spoken as soon as it is written."""
        started_at = time.perf_counter()
        tokens = []
        for [token] in self._llama.generate([self._transcribe(clip)], REPLY_TOKENS):
            tokens.append(token)
            if SENTENCE_END.search(TOKENIZER.decode(token)):
                break
        self.speak(TOKENIZER.decode(tokens, skip_special_tokens=True))
        return time.perf_counter() - started_at

    def answer_all_seconds(self, clips: list[bytes]) -> float:
        """The replies are written as one batch."""
        started_at = time.perf_counter()
        steps = list(self._llama.generate([self._transcribe(clip) for clip in clips], REPLY_TOKENS))
        for tokens in zip(*steps, strict=True):
            self.speak(TOKENIZER.decode(tokens, skip_special_tokens=True))
        return time.perf_counter() - started_at
