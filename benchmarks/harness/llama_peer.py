"""llama.cpp's own decode loop on the default thinker: greedy, with no server or stream around it."""

import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import llama_cpp
import numpy as np

from harness.smol_gguf import CONFIG, TOKENIZER, write_gguf
from voxmesh.runtime.cores import available_cores

FOLDER = TemporaryDirectory()
QUIET = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(QUIET, None)


@cache
def gguf_file(kind: str) -> Path:
    """llama.cpp makes the quantized files, with its usual mix of types."""
    path = Path(FOLDER.name, kind)
    if kind in ("F16", "BF16"):
        write_gguf(path, kind)
    else:
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        assert llama_cpp.llama_model_quantize(bytes(gguf_file("F16")), bytes(path), options) == 0
    return path


def chat_tokens(question: str) -> list[int]:
    return TOKENIZER.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True).input_ids


def describe_llama() -> str:
    return f"llama-cpp-python {llama_cpp.__version__}: {llama_cpp.llama_print_system_info().decode()}"


class Llama:
    """Each of the `rows` keeps in its KV cache the prefix that its last text shares with the next."""

    def __init__(self, kind: str, rows: int = 8, context_tokens: int = 256, flash_attention: bool = True) -> None:
        self.name = kind if flash_attention else f"{kind}, no flash attention"
        model = llama_cpp.llama_model_load_from_file(bytes(gguf_file(kind)), llama_cpp.llama_model_default_params())
        options = llama_cpp.llama_context_default_params()
        options.n_threads = options.n_threads_batch = available_cores()
        options.n_ctx = options.n_batch = rows * context_tokens
        options.n_seq_max = rows
        options.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(model, options)
        self._batch = llama_cpp.llama_batch_init(options.n_ctx, 0, 1)
        self._computed: list[list[int]] = [[] for _ in range(rows)]

    def _keep_shared_prefix(self, row: int, text: list[int]) -> None:
        computed = self._computed[row]
        pairs = zip(computed, text[:-1], strict=False)
        kept = next((at for at, (old, new) in enumerate(pairs) if old != new), min(len(computed), len(text) - 1))
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), row, kept, -1)
        del computed[kept:]

    def _forward(self, texts: list[list[int]], all_logits: bool = False) -> list[np.ndarray]:
        batch = self._batch
        sampled = []
        at = 0
        for row, (text, computed) in enumerate(zip(texts, self._computed, strict=False)):
            for position in range(len(computed), len(text)):
                batch.token[at], batch.pos[at], batch.n_seq_id[at] = text[position], position, 1
                batch.seq_id[at][0] = row
                batch.logits[at] = needs_logits = all_logits or position == len(text) - 1
                if needs_logits:
                    sampled.append(at)
                computed.append(text[position])
                at += 1
        batch.n_tokens = at
        assert llama_cpp.llama_decode(self._context, batch) == 0
        pointers = (llama_cpp.llama_get_logits_ith(self._context, at) for at in sampled)
        return [np.ctypeslib.as_array(pointer, [CONFIG.vocab_size]) for pointer in pointers]

    def generate(self, questions: list[str], num_tokens: int) -> Iterator[list[int]]:
        """Yield each step's token for each question."""
        texts = [chat_tokens(question) for question in questions]
        for row, text in enumerate(texts):
            self._keep_shared_prefix(row, text)
        for _ in range(num_tokens):
            tokens = [int(logits.argmax()) for logits in self._forward(texts)]
            for text, token in zip(texts, tokens, strict=True):
                text.append(token)
            yield tokens

    def step_times(self, questions: list[str], num_tokens: int) -> list[float]:
        started_at = time.perf_counter()
        return [time.perf_counter() - started_at for _ in self.generate(questions, num_tokens)]

    def teacher_forced_logits(self, tokens: list[int]) -> np.ndarray:
        self._keep_shared_prefix(0, [-1])
        return np.stack(self._forward([tokens], all_logits=True))
