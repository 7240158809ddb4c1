"""Decoding at the size of Qwen3.5-0.8B, on random weights, beside transformers at its best dtype."""

import argparse
import random
import statistics
import tempfile
import time
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3_5ForCausalLM, Qwen3_5TextConfig

from harness.common import alternate, ask, decode_rate, print_head, print_machine, print_row, ratio_cells
from omni.stages import random_module
from voxmesh.core.settings import Settings
from voxmesh_services.launch.launcher import Launcher

GEOMETRY = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
PROMPT_WORDS = 20


def write_tokenizer(folder: str, size: int) -> None:
    """Each number is a word and a token."""
    tokenizer = Tokenizer(models.WordLevel({str(number): number for number in range(size)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{{ messages[-1].content }}"
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(folder)


def question() -> str:
    return " ".join(map(str, random.sample(range(1000), PROMPT_WORDS)))


def ours(address: str, rows: int, tokens: int) -> float:
    requests = [{"messages": question(), "text_only": True} for _ in range(rows)]
    return decode_rate(ask(address, requests, tokens))


def theirs(model: Any, rows: int, tokens: int) -> float:
    times = []

    def record_time(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    ids = torch.randint(1000, (rows, PROMPT_WORDS))
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, logits_processor=[record_time], **lengths)
    return rows / statistics.median(later - earlier for earlier, later in pairwise(times))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=32, help="of our replies; transformers' have a quarter")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    arguments = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        model = random_module(Qwen3_5ForCausalLM, Qwen3_5TextConfig(**GEOMETRY))
        model.tie_weights()
        model.save_pretrained(folder)
        write_tokenizer(folder, model.config.vocab_size)
        peers = [model, Qwen3_5ForCausalLM.from_pretrained(folder, dtype=torch.float32)]
        print(f"{model.num_parameters():,} parameters\n")
        options = {"speculate": "off", "quantize": arguments.quantize, "admission": "off", "log_level": "warning"}
        settings = Settings(thinker=folder, device="cpu", http_port=0, grpc_port=0, **options)
        with Launcher(settings, ["thinker"]) as mesh:
            print_head("Tokens/s", "voxmesh", "transformers, in its faster dtype", "Ratio", "Target")
            for rows in (1, 8):
                measurements = [partial(ours, mesh.grpc_address, rows, arguments.tokens)]
                measurements += [partial(theirs, peer, rows, arguments.tokens // 4) for peer in peers]
                mine, *others = alternate(arguments.rounds, *measurements)
                print_row(f"batch {rows}", mine, max(others), *ratio_cells(mine / max(others), 2.5))


if __name__ == "__main__":
    main()
