"""SmolLM2's decode through the mesh, beside llama.cpp's own decode loop.

It needs `pip install llama-cpp-python gguf`, which compiles llama.cpp for this CPU.
"""

import argparse
import itertools
import tempfile
import time
from functools import partial
from pathlib import Path

import llama_cpp
import numpy as np

from common import (
    FILLER,
    REPLY_TOKENS,
    alternate,
    ask,
    bandwidth_meter,
    decode_rate,
    print_head,
    print_machine,
    print_row,
)
from smol_gguf import CONFIG, TENSORS, TOKENIZER, write_gguf
from voxmesh import Client
from voxmesh.core.settings import Settings
from voxmesh.runtime.cores import available_cores
from voxmesh_services.bench.listener import QUESTIONS
from voxmesh_services.launch.launcher import Launcher


class Peer:
    """Greedy, with no server, tokenizer or stream around it."""

    def __init__(self, folder: Path, kind: str) -> None:
        write_gguf(path := folder / kind, kind)
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        options = llama_cpp.llama_context_default_params()
        options.n_threads = options.n_threads_batch = available_cores()
        options.n_ctx, options.n_seq_max = 2048, 8
        self._context, self._batch = (
            llama_cpp.llama_init_from_model(model, options),
            llama_cpp.llama_batch_init(2048, 0, 1),
        )

    def _step(self, texts: list[list[int]], computed: list[int]) -> None:
        batch, sampled = self._batch, []
        batch.n_tokens = 0
        for row, text in enumerate(texts):
            for position in range(computed[row], len(text)):
                at, batch.n_tokens = batch.n_tokens, batch.n_tokens + 1
                batch.token[at], batch.pos[at], batch.n_seq_id[at], batch.seq_id[at][0] = (
                    text[position],
                    position,
                    1,
                    row,
                )
                batch.logits[at] = position == len(text) - 1
            sampled.append(batch.n_tokens - 1)
            computed[row] = len(text)
        assert llama_cpp.llama_decode(self._context, batch) == 0
        for text, at in zip(texts, sampled, strict=True):
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, at), [CONFIG.vocab_size])
            text.append(int(logits.argmax()))

    def rate(self, questions: list[str]) -> float:
        chats = [[{"role": "user", "content": question}] for question in questions]
        texts, computed = (TOKENIZER.apply_chat_template(chats, add_generation_prompt=True).input_ids, [0] * len(chats))
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), True)
        self._step(texts, computed)
        started_at = time.perf_counter()
        for _ in range(REPLY_TOKENS - 1):
            self._step(texts, computed)
        self.reply = TOKENIZER.decode(texts[0][-REPLY_TOKENS:])
        return len(texts) * (REPLY_TOKENS - 1) / (time.perf_counter() - started_at)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    rounds = parser.parse_args().rounds
    quiet = llama_cpp.llama_log_callback(lambda *_: None)
    llama_cpp.llama_log_set(quiet, None)
    print_machine()
    meter, weights = bandwidth_meter(), sum(tensor.numel() for tensor in TENSORS.values())
    print(f"llama-cpp-python {llama_cpp.__version__}")
    print(llama_cpp.llama_print_system_info().decode(), end="\n\n")
    print_head("Tokens/s", "voxmesh", "llama.cpp", "gain", "our share of the bandwidth")
    questions = itertools.cycle(f"{question} {FILLER}" for question in QUESTIONS)

    def timed(run, rows: int) -> float:
        time.sleep(0.05)  # for the other's threads to stop spinning
        return run(list(itertools.islice(questions, rows)))

    for quantize, kinds, weight_bytes in ((None, ["F16", "BF16"], 2), ("int8", ["Q8_0"], 34 / 32)):
        settings = Settings(http_port=0, grpc_port=0, speculate="off", quantize=quantize, log_level="warning")
        with (
            tempfile.TemporaryDirectory() as folder,
            Launcher(settings, ["thinker"]) as mesh,
            Client(mesh.grpc_address) as client,
        ):
            peers = [Peer(Path(folder), kind) for kind in kinds]
            ours = "".join(event.text for event in client.chat("What is the capital of France?", text_only=True))
            for peer in peers:
                peer.rate(["What is the capital of France?"])
                assert peer.reply[:30] == ours[:30], "the peer does not run the same model"

            def our_rate(batch: list[str], address: str = mesh.grpc_address) -> float:
                return decode_rate(ask(address, [{"messages": text, "text_only": True} for text in batch]))

            for rows in (1, 8):
                bandwidth, mine, *theirs = alternate(
                    rounds, meter, *(partial(timed, run, rows) for run in [our_rate, *(p.rate for p in peers)])
                )
                shown = ", ".join(f"{rate:.1f} ({kind})" for rate, kind in zip(theirs, kinds, strict=True))
                share = f"{mine / rows * weights * weight_bytes / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s"
                print_row(f"{quantize or '16-bit'}, batch {rows}", mine, shown, mine / max(theirs), share)


if __name__ == "__main__":
    main()
